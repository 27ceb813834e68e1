"""Writes to a quantized weight. Each takes effect in the weight's own format, or raises and changes nothing."""

import json
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

import nybble as nb
from nybble._dtypes import FLOAT_FORMATS
from nybble._formats import format_info
from nybble._models.conversion.scales import Scaled, quantize_scaled
from nybble.torch import _memory, _tails
from nybble.torch._kernels import PANEL_ROWS
from nybble.torch._refusal import refuse
from nybble.torch._small_changes import generator_for, surviving
from nybble.torch._splitting import is_part
from nybble.torch._weight import QuantizedWeight, frozen, wrap

_DECODED = 1 << 20
"""How many weights an update holds as floats at a time."""
_COARSE_SCALES = ("mxfp4", "nvfp4", "f8_e4m3")
"""The formats whose scales have a few bits of precision, or none."""
_COUNTS = "_nybble_counts"
"""The attribute of a weight's memory that holds the counts of `generator_for`."""


def quantized_like(weight: QuantizedWeight, values: torch.Tensor) -> QuantizedWeight:
    """Quantizes rows or matrices in the weight's format, on the CPU. `values` are not transposed, even if it is."""
    values = values.detach().cpu()
    result = _rounded(weight, values)
    # A per-tensor type keeps its one scale. Rounding, even by chance, moves a value by two steps at most.
    if (step := result.stored.scale) and (torch.from_numpy(result.floats()) - values).abs().max() > 2 * step:
        refuse("a write past the range of its scale", weight, way_out="quantize the new values, and replace the weight")
    return QuantizedWeight(result.stored, *weight._settings(), scales=result.scale)


def _rounded(weight: QuantizedWeight, values: torch.Tensor) -> Scaled:
    q = weight.quantized
    method = "best" if q.scale is None else "fast"  # A per-tensor type has no scales to search for.
    quantize = partial(nb.quantize, format=q.format, method=method, **q._options())
    return quantize_scaled(values, weight.format, quantize, may_scale=weight.scales is not None)


def _open(weight: QuantizedWeight) -> None:
    if is_part(weight):
        refuse(
            "a write to a read-only part",
            weight,
            way_out="assign to the rows of the whole weight, or clone() the part for a weight of your own",
        )
    _memory.make_writable(weight._memory)
    torch.autograd.graph.increment_version(weight._memory)


def copy_into(target: QuantizedWeight, source: torch.Tensor) -> None:
    """A quantized source's bytes are copied as they are, and floats are quantized."""
    if source.shape != target.shape:
        raise ValueError(f"a tensor of shape {list(source.shape)} cannot be copied into {target}")
    if target.is_meta:
        return
    if not isinstance(source, QuantizedWeight):
        target, source = as_stored(target, source)
        warnings.warn(
            "floats that are loaded into a quantized model are quantized with no care for outlier channels; "
            "for the best result, load them first and then call quantize_",
            stacklevel=1,
        )
        source = quantized_like(target, source.mT if target.transposed else source)
    _require_room(target, source)
    _open(target)
    tail = _memory.split(source._memory, source._description)[1]
    _memory.fill(target._memory, target._description, source.quantized, torch.ones(()) if tail is None else tail)
    if (target.activations, source.activations) == ("auto", "int16"):  # Calibration may have found that it needs them.
        target._activations = "int16"


def as_stored(
    weight: QuantizedWeight, values: torch.Tensor, are_factors: bool = False
) -> tuple[QuantizedWeight, torch.Tensor]:
    """If the weight's columns are reordered or scaled, gives a view of them as they are stored, and values to suit."""
    form, axis = _memory.tail_of(weight._description), -2 if weight.transposed else -1
    if form is None or not (form.kind == "order" or (form.shape == (1, weight.shape[axis]) and form.kind == "grid")):
        return weight, values
    _open(weight)
    stored, tail = _memory.split(weight._memory, weight._description)
    fields = {key: value for key, value in json.loads(weight._description).items() if key not in _tails.KEYS}
    if tail is not None and form.kind == "order" and values.stride(axis):
        values = values.gather(axis, tail.to(values.device, torch.int64).unsqueeze(-3 - axis).expand_as(values))
    if tail is not None and form.kind == "grid" and not are_factors:
        values = values / (tail.T if weight.transposed else tail).to(values.device)
    return wrap((stored, json.dumps(fields)), *weight._settings()), values


def _require_room(target: QuantizedWeight, source: QuantizedWeight) -> None:
    if (source.format, source.transposed) != (target.format, target.transposed):
        raise TypeError(f"{source} cannot be copied into {target} without loss; expected one format and orientation")
    own, given = (_memory.tail_of(each._description) for each in (target, source))
    if own == given or (own and own.kind == "rows" and (given is None or given.kind == "rows")):
        return
    has, room = (_tails.MEANINGS[each.kind] if each else "no scales" for each in (given, own))
    raise TypeError(f"{source} has {has}, and {target} has {room}; load it with assign=True")


def put_rows(target: QuantizedWeight, ids: torch.Tensor, rows: QuantizedWeight, matrix: tuple[int, ...] = ()) -> None:
    """Replaces the rows `ids`, which are distinct, and keeps the bits of all others. `matrix` picks one of a stack."""
    _require_room(target, rows)
    scales = target.scales
    _open(target)
    first = int(ids.min()) // PANEL_ROWS * PANEL_ROWS
    room = _matrix_in(target.quantized, matrix)[first : (int(ids.max()) // PANEL_ROWS + 1) * PANEL_ROWS]
    order = np.arange(len(room))
    order[ids.cpu().numpy() - first] = len(room) + np.arange(len(ids))
    room.copy_from(nb.concatenate(q.to("cpu", "rows") for q in (room, rows.quantized)).take(order))
    if scales is not None:
        scales[matrix][ids] = 1 if rows.scales is None else rows.scales.to(target.device)


def update(
    weight: QuantizedWeight, operation: Callable[[torch.Tensor, torch.Tensor], torch.Tensor], other: Any
) -> None:
    """Sets the weight to `operation(weight, other)`, elementwise. A row whose values stay keeps its bits."""
    operand = other.dequantize() if isinstance(other, QuantizedWeight) else other
    operand = (operand if torch.is_tensor(operand) else torch.tensor(operand, dtype=torch.float32)).detach()
    operand = operand.expand(weight.shape)
    if weight.is_meta:
        return
    memory, counts, generator = weight._memory, Counter[int](getattr(weight._memory, _COUNTS, ())), None
    are_factors = operation in (torch.mul, torch.div)
    weight, operand = as_stored(weight, operand, are_factors)
    operand = operand.mT if weight.transposed else operand
    # A factor for a whole row stretches its grid along with its values, if the format's scales are fine enough.
    is_coarse = weight.format in _COARSE_SCALES or weight.quantized.scale is not None
    stretches = are_factors and operand.stride(-1) == 0 and not is_coarse
    results = []
    for place, old in _pieces(weight):
        values = torch.from_numpy(old.floats())
        wanted = operation(values, operand[place].to("cpu", torch.float32))
        if not wanted.isfinite().all():
            refuse("a write of values that are not finite", weight, way_out="look for NaN in what is written to it")
        changed = (wanted != values).any(-1)
        if not changed.any():
            continue
        if not (stretches or weight.format in FLOAT_FORMATS):
            group = old.stored.group_size or format_info(weight.format).group_size or values.shape[-1]
            change = wanted - values
            generator = generator or generator_for(change[changed][0], counts)
            wanted = values + surviving(change, values, group, partial(_after_rounding, weight), generator)
        results.append((place, changed, quantized_like(weight, wanted[changed])))
    for (*matrix, run), changed, rows in results:
        put_rows(weight, changed.nonzero()[:, 0] + run.start, rows, tuple(matrix))
    setattr(memory, _COUNTS, counts)


def _after_rounding(weight: QuantizedWeight, values: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(_rounded(weight, values).floats())


def _pieces(weight: QuantizedWeight) -> Iterator[tuple[tuple[Any, ...], Scaled]]:
    """Runs of rows on the CPU, each with the index that picks it: a slice, after the matrix's number in a stack."""
    q, scales = weight.quantized, weight.scales
    *stack, rows, depth = q.shape
    height = -(-_DECODED // (depth * PANEL_ROWS)) * PANEL_ROWS
    for matrix in np.ndindex(*stack):
        for first in range(0, rows, height):
            place = (*matrix, slice(first, first + height))
            stored = _matrix_in(q, matrix)[place[-1]].to("cpu")
            yield place, Scaled(stored, None if scales is None else scales[place].cpu().numpy())


def _matrix_in(q: nb.Tensor, matrix: tuple[int, ...]) -> nb.Tensor:
    return q[matrix[0]] if matrix else q


def become(target: torch.Tensor, source: QuantizedWeight) -> None:
    """Turns a float parameter into a copy of `source`, in place, so that every module that has it sees the change."""
    if source.shape != target.shape:
        raise ValueError(f"{source} cannot be copied into a parameter of shape {list(target.shape)}")
    # The two users are the parameter, and the storage object that is asked.
    if torch._C._storage_Use_Count(target.untyped_storage()._cdata) > 2:
        refuse("a copy into floats that another tensor shares", source, way_out="make it a new Parameter instead")
    weight: Any = source.to(target.device, target.dtype, copy=True)
    torch.utils.swap_tensors(target, frozen(weight))  # type: ignore[no-untyped-call]
