"""The rows of an architecture's table that translate between transformers' parameters and a GGUF file's tensors."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nybble._models.conversion.architectures.settings import Formula, Hyperparameters, evaluated

Size = int | str | Formula
"""A number, the name of a hyperparameter, or a formula."""
Condition = Callable[[Hyperparameters, int], Any]
"""A function of the model and the number of a layer."""
Floats = NDArray[np.float32]
Indices = NDArray[np.intp]


class ValueMap(NamedTuple):
    """A function that GGUF applies to each value of a parameter, and its inverse."""

    forward: Callable[[Floats], Floats]
    backward: Callable[[Floats], Floats]


PLUS_ONE = ValueMap(lambda values: values + np.float32(1), lambda values: values - np.float32(1))
"""For a norm that multiplies by 1 + its weight in transformers."""


@dataclass(frozen=True)
class Tensor:
    """A tensor of the file, and the parameter that it is made from. Within a layer, both names are relative to it.

    The options from `transposed` on are the steps from the parameter to the tensor, in their order. Several tensors may
    take their `rows` from one parameter, which loading then joins again.
    """

    name: str
    parameter: str
    shape: tuple[Size, ...]
    """The parameter's shape."""
    _: KW_ONLY
    when: tuple[Condition, ...] = ()
    stack: bool = False
    """Whether the first axis counts experts. The rows are then the second axis, and otherwise the first."""
    per_expert: str | None = None
    """The names of a stack's finished matrices in a checkpoint that stores each by itself, with * for the number."""
    transposed: bool = False
    """Whether transformers keeps a matrix as [K, N]."""
    rows: Formula | None = None
    """The index of the parameter's row for each of the tensor's."""
    columns: Formula | None = None
    """The same for the last axis, where it must be a permutation."""
    values: ValueMap | None = None
    reshaped: tuple[Size, ...] | None = None
    swapped: bool = False
    """Whether the last two axes are swapped at the end."""
    fed_by: Callable[[Hyperparameters], tuple[str, Indices]] | None = None
    """For a swapped tensor, the one whose outputs llama.cpp multiplies it by, and that one's rows for each head."""

    def spec(self, model: Hyperparameters) -> "TensorSpec":
        """The row with one model's numbers in it."""
        rows, columns = (None if each is None else np.asarray(each(model)) for each in (self.rows, self.columns))
        if columns is not None and np.all(np.diff(columns) > 0):
            columns = None  # With these sizes no column moves, so the weight loads as an ordinary one.
        parameter_shape = sizes_of(self.shape, model)
        selected = list(_swapped(parameter_shape, self.transposed))
        if rows is not None:
            selected[self.stack] = len(rows)
        shape = _swapped(selected if self.reshaped is None else sizes_of(self.reshaped, model), self.swapped)
        return TensorSpec(
            self, self.name, self.parameter, self.per_expert, shape, parameter_shape, tuple(selected), rows, columns
        )


@dataclass(frozen=True, eq=False)
class TensorSpec:
    """One tensor of one model's file, with its whole names."""

    row: Tensor
    name: str
    parameter: str
    per_expert: str | None
    shape: tuple[int, ...]
    parameter_shape: tuple[int, ...]
    selected_shape: tuple[int, ...]
    """The shape after `rows` are taken, and before it is reshaped."""
    rows: Indices | None
    columns: Indices | None

    def within(self, layer: int, module: str) -> "TensorSpec":
        """The same tensor in a layer, where `module` is transformers' list of them."""
        prefix = f"{module}.{layer}."
        per_expert = self.per_expert and prefix + self.per_expert
        return replace(self, name=f"blk.{layer}.{self.name}", parameter=prefix + self.parameter, per_expert=per_expert)

    @property
    def oriented_shape(self) -> tuple[int, ...]:
        """The parameter's shape once it is no longer transposed."""
        return _swapped(self.parameter_shape, self.row.transposed)

    @property
    def moves_only_rows(self) -> bool:
        """Whether the tensor's rows are the parameter's own, so that they can stay quantized on loading."""
        return self.columns is None and not (self.row.values or self.row.reshaped or self.row.swapped)

    def arranged(self, values: NDArray[Any]) -> NDArray[Any]:
        """The tensor, or one expert's part of a stack, from the same part of the parameter in `oriented_shape`."""
        values = values if self.rows is None else values[self.rows]
        values = values if self.columns is None else values[..., self.columns]
        if self.row.values:
            with np.errstate(all="ignore"):  # A value that is not finite is reported when the tensor is written.
                values = self.row.values.forward(values.astype(np.float32))
        if self.row.reshaped:
            values = values.reshape(_swapped(self.shape, self.row.swapped)[self.row.stack :])
        return values.swapaxes(-1, -2) if self.row.swapped else values


def by_parameter(specs: Iterable[TensorSpec]) -> dict[str, list[TensorSpec]]:
    """The tensors from which each parameter is made."""
    groups: dict[str, list[TensorSpec]] = {}
    for spec in specs:
        groups.setdefault(spec.parameter, []).append(spec)
    return groups


def restored(parts: Sequence[tuple[TensorSpec, Floats]]) -> Floats:
    """A parameter in its `oriented_shape`, from all the tensors that were made of it."""
    pieces = []
    for spec, values in parts:
        values = (values.swapaxes(-1, -2) if spec.row.swapped else values).reshape(spec.selected_shape)
        values = spec.row.values.backward(values) if spec.row.values else values
        pieces.append(values if spec.columns is None else values[..., np.argsort(spec.columns)])
    axis, order = int(parts[0][0].row.stack), original_order([spec for spec, _ in parts])
    whole = pieces[0] if len(pieces) == 1 else np.concatenate(pieces, axis)
    return np.ascontiguousarray(whole if order is None else whole.take(order, axis))


def original_order(specs: Sequence[TensorSpec]) -> Indices | None:
    """Where each of a parameter's rows is among those of its tensors, or None if they are in order already."""
    taken = [spec.rows for spec in specs if spec.rows is not None]
    if not taken or np.all(np.diff(rows := np.concatenate(taken)) > 0):
        return None
    return np.argsort(rows)


def sizes_of(shape: Iterable[Size], model: Hyperparameters) -> tuple[int, ...]:
    return tuple(getattr(model, size) if isinstance(size, str) else evaluated(size, model) for size in shape)


def _swapped(shape: Sequence[int], swaps: bool) -> tuple[int, ...]:
    return (*shape[:-2], shape[-1], shape[-2]) if swaps else tuple(shape)


def only_if(condition: str | Condition, *tensors: Tensor) -> tuple[Tensor, ...]:
    """Tensors that exist only if the hyperparameter of this name is set, or the condition holds."""
    holds = condition if callable(condition) else lambda model, _: getattr(model, condition)
    return tuple(replace(tensor, when=(holds, *tensor.when)) for tensor in tensors)


def weight(name: str, module: str, *shape: Size, bias: bool | str = False, **steps: Any) -> tuple[Tensor, ...]:
    """A linear layer of shape [N, K], a table or a norm. `bias` may name the hyperparameter that decides on one."""
    main = Tensor(f"{name}.weight", f"{module}.weight", shape[::-1] if steps.get("transposed") else shape, **steps)
    offset = Tensor(f"{name}.bias", f"{module}.bias", shape[:1], rows=main.rows)
    if isinstance(bias, str):
        return main, *only_if(bias, offset)
    return (main, offset) if bias else (main,)
