"""nybble itself, called from Python, with int8 activations like its peers."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

import nybble as nb
from peers import Product


def products(q: nb.Tensor, x: NDArray[np.float32], copies: int, threads: int) -> Iterator[Product]:
    nb.set_num_threads(threads)
    copied = [(nb.pack(q), np.empty((len(x), q.shape[0]), np.float32)) for _ in range(copies)]
    yield lambda: [nb.matmul(x, w, activations="int8", out=out) for w, out in copied][-1]
