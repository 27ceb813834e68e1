"""Matrices that a GGUF file holds joined, one's rows after the other's, where the table has them apart."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from nybble._gguf import TensorInfo, tensor_info
from nybble._models.conversion.architectures.base import Architecture
from nybble._models.conversion.architectures.tensors import TensorSpec


class Place(NamedTuple):
    """Where a matrix lies within a larger one."""

    name: str
    rows: slice


def unfused(
    architecture: Architecture, specs: Iterable[TensorSpec], infos: Mapping[str, TensorInfo], origin: str
) -> tuple[dict[str, TensorInfo], dict[str, Place]]:
    """The file's tensors with each joined one taken apart, and the places of those parts."""
    shapes, apart, places = {spec.name: spec.shape for spec in specs}, dict(infos), {}
    for name, info in infos.items():
        layer, _, role = name.removesuffix(".weight").rpartition(".")
        parts = [f"{layer}.{part}.weight" for part in architecture.fused.get(role, ())]
        if not parts or not all(part in shapes and part not in infos for part in parts):
            continue
        if info.shape != (shape := (sum(shapes[part][0] for part in parts), shapes[parts[0]][1])):
            raise ValueError(
                f"{origin}: tensor {name} has shape {list(info.shape)}; its metadata calls for {list(shape)}"
            )
        del apart[name]
        start = 0
        for part in parts:
            apart[part] = tensor_info(part, info.format, shapes[part])
            places[part] = Place(name, slice(start, start := start + shapes[part][0]))
    return apart, places
