"""Reads the values of one of a GGUF file's tensors from a checkpoint, with its adapter's changes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nybble._dtypes import dtype_of
from nybble._models.conversion.adapter.update import Update
from nybble._models.conversion.architectures.tensors import TensorSpec
from nybble._models.conversion.parts import InParts
from nybble._models.conversion.shards import StoredTensor

Read = Callable[[], NDArray[Any]]


def matrix_reader(spec: TensorSpec, stored: StoredTensor, update: Update | None) -> Read:
    """For a tensor that is no stack. One that is stored as the file wants it can be read in parts."""
    if update is None and spec.moves_only_rows and spec.rows is None and not spec.row.transposed:
        return InParts(spec.shape[0], stored.read_part)

    def read() -> NDArray[Any]:
        values = stored.read().swapaxes(-1, -2) if spec.row.transposed else stored.read()
        if update:
            update.apply(values := _widened(values))
        return spec.arranged(values)

    return read


@dataclass(frozen=True)
class StackReader:
    spec: TensorSpec
    stored: StoredTensor | Sequence[StoredTensor]
    """The whole parameter, or each expert's matrix."""
    stack_update: Update | None
    expert_updates: Mapping[int, Update]

    def __call__(self, experts: range) -> NDArray[Any]:
        tensors = [self.stored] if isinstance(self.stored, StoredTensor) else self.stored
        dtypes = {tensor.dtype.lower() for tensor in tensors}
        is_exact = len(dtypes) == 1 and not (self.stack_update or self.expert_updates or self.spec.row.values)
        stack = np.empty((len(experts), *self.spec.shape[1:]), dtype_of(dtypes.pop() if is_exact else "f32"))
        for expert, matrix in zip(experts, stack, strict=True):
            matrix[...] = self._stored_matrix(expert)
            if self.stack_update:
                self.stack_update.apply_to_expert(matrix, expert, self.spec.shape[0], self.spec.rows)
            if expert in self.expert_updates:
                self.expert_updates[expert].apply(matrix)
        return stack

    def _stored_matrix(self, expert: int) -> NDArray[Any]:
        spec, stored = self.spec, self.stored
        if not isinstance(stored, StoredTensor):
            return stored[expert].read()
        if spec.moves_only_rows and not spec.row.transposed and spec.rows is not None and all(np.diff(spec.rows) == 1):
            values = stored.empty(spec.shape[1:])  # Only this tensor's part of a fused parameter is read.
            return stored.read_into(values, (expert * stored.shape[1] + int(spec.rows[0])) * values[0].size)
        (values,) = stored.read_part(range(expert, expert + 1))
        return spec.arranged(values.T if spec.row.transposed else values)


def _widened(values: NDArray[Any]) -> NDArray[np.float32]:
    """An adapter is merged in f32, since a change can be smaller than the gaps between narrower floats."""
    return np.ascontiguousarray(values, np.float32)
