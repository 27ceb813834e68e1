"""Finds where in a file each of a module's tensors lies, and checks that the two agree. It reads no values."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from itertools import accumulate, product

import numpy as np
from torch import nn

from nybble._gguf import GgufFile, without_leading_ones
from nybble._models.conversion.floats import DIFFUSION_PREFIX
from nybble._text import counted, printable
from nybble.torch._filling.namings import naming_of, swaps_halves

Shape = tuple[int, ...]
_ORIGINAL_SHAPE = "comfy.gguf.orig_shape."
"""ComfyUI-GGUF stores a tensor in rows of 256 if its own rows are not whole blocks, and its shape in such a key."""
_NAMES_SHOWN = 3


@dataclass(frozen=True)
class Source:
    """The part of a file's tensor that fills one of the module's."""

    name: str
    shape: Shape
    """That of the file's whole tensor, as the module needs it."""
    rows: tuple[slice, ...] = ()
    """The runs of rows to join, or none for the whole tensor."""


@dataclass(frozen=True)
class _Reading:
    """One way to understand a file's names."""

    prefix: str
    keys: dict[str, list[str]]
    """For each tensor that the file should have, the module's keys that it fills."""
    is_translated: bool


def find_sources(
    module: nn.Module, shapes: Mapping[str, Shape], ties: Iterable[list[str]], file: GgufFile, names: Collection[str]
) -> dict[str, Source]:
    """Gives the sources by the module's keys. Of each list of tied keys, at least one has a source.

    Args:
        shapes: Those of the module's tensors.
        names: Those of the file's tensors that are to be used.
    """
    readings = (_reading(module, shapes, names, *way) for way in product(("", DIFFUSION_PREFIX), (False, True)))
    reading = max(readings, key=lambda each: sum(name in names for name in each.keys))
    wanted = {key: name for name, keys in reading.keys.items() for key in keys}
    found = {name: keys for name, keys in reading.keys.items() if name in names}

    absent = (keys[0] for keys in ties if not any(wanted.get(key) in found for key in keys))
    missing = dict.fromkeys(wanted.get(key, key) for key in absent)
    # What lies outside the prefix belongs to the checkpoint's other models, such as its autoencoder.
    left_over = [name for name in names if name.startswith(reading.prefix) and name not in found]
    sources, misshapen = {}, []
    for name, keys in found.items():
        whole = shapes[keys[0]]
        if len(keys) > 1:
            whole = (sum(shapes[key][0] for key in keys), *whole[1:])
        if without_leading_ones(stored := _shape_of(file, name)) != without_leading_ones(whole):
            target = "the module" if keys == [name] else " + ".join(keys)
            misshapen.append(f"{name} is {list(stored)} where {target} has {list(whole)}")
        elif reading.is_translated and swaps_halves(module, keys[0]):
            half = whole[0] // 2
            sources[keys[0]] = Source(name, whole, (slice(half, None), slice(half)))
        elif len(keys) > 1:
            for key, end in zip(keys, accumulate(shapes[key][0] for key in keys), strict=True):
                sources[key] = Source(name, whole, (slice(end - shapes[key][0], end),))
        else:
            sources[keys[0]] = Source(name, whole)

    faults = {"missing from the file": list(missing), "left over in the file": left_over, "of another shape": misshapen}
    if lines := [f"\n  {_listed(kind, items)}" for kind, items in faults.items() if items]:
        raise ValueError(f"it does not fit this {type(module).__name__}{''.join(lines)}{_advice(missing)}")
    return sources


def _reading(
    module: nn.Module, keys: Collection[str], names: Collection[str], prefix: str, translated: bool
) -> _Reading:
    if not translated or (naming := naming_of(module)) is None:
        return _Reading(prefix, {prefix + key: [key] for key in keys}, False)
    filled = {}
    for name, candidates in naming.tensors(module):
        if present := [key for key in candidates if key in keys]:
            usual = prefix + name
            others = (usual.removesuffix(old) + new for old, new in naming.spellings.items() if usual.endswith(old))
            filled[next((other for other in others if other in names), usual)] = present
    return _Reading(prefix, filled, True)


def _shape_of(file: GgufFile, name: str) -> Shape:
    stored = file.infos[name].shape
    if (given := file.metadata.get(_ORIGINAL_SHAPE + name)) is None:
        return stored
    extents = np.asarray(given)
    if extents.ndim != 1 or extents.dtype.kind not in "iu" or math.prod(extents.tolist()) != math.prod(stored):
        raise ValueError(
            f"{printable(_ORIGINAL_SHAPE + name)} is not a list of integers whose product is the tensor's size, "
            f"{math.prod(stored)}"
        )
    return tuple(extents.tolist())


def _listed(kind: str, items: list[str]) -> str:
    rest = f"; and {len(items) - _NAMES_SHOWN} more" if len(items) > _NAMES_SHOWN else ""
    return f"{counted(len(items), 'tensor')} {kind}: {printable('; '.join(items[:_NAMES_SHOWN]))}{rest}"


def _advice(missing: Iterable[str]) -> str:
    if any(part in name for name in missing for part in (".base_layer.", ".to_qkv.", "_orig_mod.")):
        return "\n  Load the file before you add adapters, fuse projections or compile the module."
    return ""
