"""The change that LoRA makes to one matrix."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

import nybble as nb
from nybble._models.conversion.shards import StoredTensor
from nybble._models.waiting import THREAD_POOL
from nybble._tensor import as_tensor

Floats = NDArray[np.float32]
_PIECE_VALUES = 1 << 20


@dataclass(frozen=True)
class Update:
    """W + scale * B @ A. With DoRA, each output's weights are then brought to the length that `magnitudes` gives."""

    a: StoredTensor
    b: StoredTensor
    scale: float
    magnitudes: StoredTensor | None = None
    is_table: bool = False
    """Whether W is an embedding, whose rows are its inputs and not its outputs."""

    def apply(self, matrix: Floats) -> None:
        """Adds the update in place to a matrix [N, K]."""
        a, b = _floats(self.a), _floats(self.b)
        _add_product(matrix, *((a.T, b.T) if self.is_table else (b, a)), self.scale)
        if self.magnitudes:
            by_output = matrix.T if self.is_table else matrix
            lengths = np.sqrt(np.einsum("nk,nk->n", by_output, by_output, dtype=np.float64))
            with np.errstate(all="ignore"):  # A value that is not finite is reported when the tensor is written.
                by_output *= (_floats(self.magnitudes) / lengths).astype(np.float32)[:, None]

    def apply_to_expert(self, matrix: Floats, expert: int, experts: int, rows: NDArray[np.intp] | None) -> None:
        """Adds one expert's part of a stack's update in place to a matrix that holds these `rows` of it, or all.

        PEFT keeps the experts' A one after another, and interleaves the columns of their B.
        """
        rank = self.a.shape[0] // experts
        a, b = _floats(self.a, np.s_[expert * rank : (expert + 1) * rank]), _floats(self.b, np.s_[:, expert::experts])
        _add_product(matrix, b if rows is None else b[rows], a, self.scale)


def _floats(stored: StoredTensor, part: Any = ...) -> Floats:
    values = stored.read()
    wanted: Floats = values[part].astype(np.float32)
    if not np.isfinite(wanted).all():
        index = np.argwhere(~np.isfinite(values := values.astype(np.float32)))[0].tolist()
        raise ValueError(f"{stored.path}: tensor {stored.name} has {values[tuple(index)]} at index {index}")
    return wanted


def _add_product(matrix: Floats, left: Floats, right: Floats, scale: float) -> None:
    """Adds scale * left @ right a few rows at a time, with nybble's product, whose bits are the same everywhere."""
    weights = as_tensor(right.T)
    rows = max(_PIECE_VALUES // matrix.shape[1], 1)
    for start in range(0, len(matrix), rows):
        with THREAD_POOL, np.errstate(all="ignore"):  # An overflow is reported when the tensor is written.
            matrix[start : start + rows] += nb.matmul(left[start : start + rows] * np.float32(scale), weights)
