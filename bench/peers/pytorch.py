"""PyTorch's int4 kernel for the CPU, with bf16 activations: with f32 it is several times slower."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray

import nybble as nb
from peers import Product


def products(q: nb.Tensor, x: NDArray[np.float32], copies: int, threads: int) -> Iterator[Product]:
    torch.set_num_threads(threads)
    codes, scales, _ = q.to_affine()
    packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(torch.from_numpy(codes.astype(np.int32) + 8), 1)
    table = torch.from_numpy(np.stack([scales.T, np.zeros_like(scales.T)], axis=-1)).bfloat16().contiguous()
    weights = [(packed.clone(), table.clone()) for _ in range(copies)]
    inputs = torch.from_numpy(x).bfloat16()

    def run() -> NDArray[np.float32]:
        results = [torch.ops.aten._weight_int4pack_mm_for_cpu(inputs, w, q.group_size, t) for w, t in weights]
        return np.asarray(results[-1][:1].float())

    yield run
