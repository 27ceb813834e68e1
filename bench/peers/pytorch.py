"""PyTorch's int4 kernel for the CPU."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

import nybble as nb
from peers import Product


def products(q: nb.Tensor, x: NDArray[np.float32], copies: int, threads: int) -> Iterator[Product]:
    torch.set_num_threads(threads)
    codes, scales, _ = q.to_affine()
    packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(torch.from_numpy(codes.astype(np.int32) + 8), 1)
    table = torch.from_numpy(np.stack([scales.T, np.zeros_like(scales.T)], axis=-1)).contiguous()

    def run(inputs: torch.Tensor, weights: list[tuple[torch.Tensor, torch.Tensor]]) -> NDArray[np.float32]:
        results = [torch.ops.aten._weight_int4pack_mm_for_cpu(inputs, w, q.group_size, t) for w, t in weights]
        return np.asarray(results[-1][:1].float())

    for dtype in (torch.bfloat16, torch.float32):
        weights = [(packed.clone(), table.to(dtype, copy=True)) for _ in range(copies)]
        yield partial(run, torch.from_numpy(x).to(dtype), weights)
