"""The change that LoRA makes to one matrix."""

from dataclasses import dataclass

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

    def apply_to_expert(self, stack: Floats, held: range, expert: int) -> None:
        """Adds the update to one expert, if it is among those that the stack holds."""
        if expert in held:
            self.apply(stack[expert - held.start])

    def apply_to_stack(self, stack: Floats, held: range, experts: int, first_row: int) -> None:
        """Adds the update of all the `experts` to a stack [G, N, K] with the rows from `first_row` on of those `held`.

        PEFT keeps the experts' A one after another, and interleaves the columns of their B.
        """
        _, rows, depth = stack.shape
        a, b = _floats(self.a).reshape(experts, -1, depth), _floats(self.b)[first_row : first_row + rows]
        for expert, matrix in zip(held, stack, strict=True):
            _add_product(matrix, b[:, expert::experts], a[expert], self.scale)


def _floats(stored: StoredTensor) -> Floats:
    values = stored.read().astype(np.float32)
    for index in np.argwhere(~np.isfinite(values))[:1].tolist():
        raise ValueError(f"{stored.path}: tensor {stored.name} has {values[tuple(index)]} at index {index}")
    return values


def _add_product(matrix: Floats, left: Floats, right: Floats, scale: float) -> None:
    """Adds scale * left @ right a few rows at a time, with nybble's product, whose bits are the same everywhere."""
    weights = as_tensor(right.T)
    rows = max(_PIECE_VALUES // matrix.shape[1], 1)
    for start in range(0, len(matrix), rows):
        with THREAD_POOL:
            matrix[start : start + rows] += nb.matmul(left[start : start + rows] * np.float32(scale), weights)
