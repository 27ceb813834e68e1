"""The mean square of each input of each weight matrix, from llama.cpp's importance files or from the model itself."""

import math
import os
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import nybble as nb
from nybble._dtypes import FLOAT_FORMATS
from nybble._models.conversion import fused, limits
from nybble._models.conversion.architectures.base import EMBEDDING, OUTPUT
from nybble._models.conversion.floats import DIFFUSION_PREFIX, is_weight_matrix
from nybble._models.conversion.inputs import check_model_file
from nybble._models.conversion.source import Source

Importance = NDArray[np.float32]
KEYS_PREFIX = "quantize.imatrix."
DATASETS_KEY = "imatrix.datasets"
CHUNKS_KEY = "imatrix.chunk_count"
_LONGEST_PATH = 4096
# llama-imatrix also records the products with a view of a matrix, under names such as "NAME (reshaped)".
_VIEW = re.compile(r" \([a-z]+\)$")
_EXPECTED = "expected a file from llama-imatrix"


def read_importance(
    path: str | os.PathLike[str], shapes: Mapping[str, tuple[int, ...]], needed: Collection[str]
) -> dict[str, Importance]:
    """Gives [K], or [G, K] for experts, by name. `shapes` has the model's tensors, and `needed` those it must cover."""
    check_model_file(path := Path(path))
    found: dict[str, Importance] = {}
    # The values come mapped, so they take no memory before their count is checked.
    entries = _gguf_entries(path) if _is_gguf(path) else _binary_entries(path, {})
    for name, values in ((name, values) for stored, values in entries for name in _names_in_model(stored, shapes)):
        if name not in shapes:
            raise ValueError(f"{path} is for another model: it has tensor {name}, which this one lacks")
        if len(shapes[name]) > 2 and not is_weight_matrix(name, shapes[name]):
            continue  # The inputs of a convolution are whole patches.
        shape = (*shapes[name][:-2], shapes[name][-1])
        if values.size != math.prod(shape):
            raise ValueError(
                f"{path} is for another model: it has {values.size} values for {name}, "
                f"whose shape {list(shapes[name])} calls for {math.prod(shape)}"
            )
        if name in found:
            raise ValueError(f"{path} has tensor {name} twice; {_EXPECTED}")
        found[name] = _checked(np.array(values).reshape(shape), f"{path}: the importance of {name}")
    if missing := [name for name in needed if name not in found]:
        raise ValueError(
            f"{path} has no importance for {missing[0]}, and lacks {len(missing)} of this model's tensors in all; "
            "make it again with llama-imatrix, from this model, or keep the tensor a float with an override"
        )
    return found


def _names_in_model(name: str, names: Collection[str]) -> list[str]:
    if _VIEW.search(name):
        return []
    if name in names:
        return [name]
    if (others := fused.counterparts(name, names)) is not None:
        return others
    return [EMBEDDING if name == OUTPUT else name.removeprefix(DIFFUSION_PREFIX)]


def importance_keys(path: str | os.PathLike[str]) -> dict[str, object]:
    """The keys by which llama-quantize records an importance file. They name no folder, since models are published."""
    if _is_gguf(path := Path(path)):
        about, entries = nb.load(path).metadata, sum(1 for _ in _gguf_entries(path))
    else:
        about = {}
        entries = sum(1 for _ in _binary_entries(path, about))
    keys: dict[str, object] = {"file": base_name(path.name)}
    if isinstance(datasets := about.get(DATASETS_KEY), list) and datasets and datasets[0]:
        keys["dataset"] = base_name(datasets[0])
    keys["entries_count"] = np.uint32(entries)
    if isinstance(chunks := about.get(CHUNKS_KEY), int | np.integer) and 0 < chunks < 2**32:
        keys["chunks_count"] = np.uint32(chunks)
    return {KEYS_PREFIX + key: value for key, value in keys.items()}


def base_name(path: str) -> str:
    name = path.replace("\\", "/").rpartition("/")[2]
    return name.encode(errors="surrogateescape")[: limits.NAME_BYTES].decode(errors="replace")


def _is_gguf(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"


def output_importance(source: Source) -> dict[str, Importance]:
    """Guesses the output layer's importance from the norm before it, whose gains can differ a hundredfold."""
    tensors = {tensor.name: tensor for tensor in source.tensors}
    name = OUTPUT if OUTPUT in tensors else EMBEDDING
    norm = [tensor for tensor in source.tensors if tensor.name.startswith("output_norm.")]
    if (
        name not in tensors
        or not norm
        or any(each.shape != tensors[name].shape[-1:] or each.format not in FLOAT_FORMATS for each in norm)
    ):
        return {}
    squares = np.sum([np.asarray(tensor.read(), np.float64) ** 2 for tensor in norm], axis=0)
    # Every column keeps some importance, since a tied matrix is also the model's input.
    importance = squares + np.median(squares) / 10
    if not np.all(importance <= np.finfo(np.float32).max):  # A NaN is reported when the norm itself is written.
        return {}
    return {name: importance.astype(np.float32)}


def _checked(values: Importance, what: str) -> Importance:
    for index in np.argwhere(~(np.isfinite(values) & (values >= 0)))[:1]:
        raise ValueError(
            f"{what} is {values[tuple(index)]} at index {index.tolist()}; it must be finite and not negative"
        )
    return values


def _gguf_entries(path: Path) -> Iterator[tuple[str, Importance]]:
    """Reads the GGUF form: sums of squares, and each expert's count of tokens. Only ratios within an expert matter."""
    file = nb.load(path)
    names = [name.removesuffix(".in_sum2") for name in file if name.endswith(".in_sum2")]
    if not names:
        raise ValueError(f"{path} is a GGUF file with no importance in it; {_EXPECTED}")
    for name in names:
        sums, counts = file[f"{name}.in_sum2"], file.get(f"{name}.counts")
        if not (isinstance(sums, np.ndarray) and isinstance(counts, np.ndarray) and sums.dtype == counts.dtype == "f4"):
            raise ValueError(f"{path}: {name} needs both its in_sum2 and its counts, in f32; {_EXPECTED}")
        if counts.size > limits.EXPERTS:
            raise ValueError(f"{path} has {counts.size} counts for {name}; expected at most {limits.EXPERTS}")
        _checked(counts.ravel(), f"{path}: the count of {name}")
        yield name, sums


def _binary_entries(path: Path, about: dict[str, object]) -> Iterator[tuple[str, Importance]]:
    """Reads the older form: a count of entries, each a sized name, a number of calls and a sized array of f32.

    A count of chunks and the sized name of the text may follow. They go into `about`, under the GGUF form's keys.
    """
    not_one = ValueError(f"{path} is cut off, or is not an importance file; {_EXPECTED}")
    if not path.stat().st_size:
        raise not_one
    left = np.asarray(np.memmap(path, np.uint8, "r"))

    def take(count: int) -> NDArray[np.uint8]:
        nonlocal left
        if not 0 <= count <= len(left):
            raise not_one
        taken, left = left[:count], left[count:]
        return taken

    def number() -> int:
        return int.from_bytes(take(4).tobytes(), "little", signed=True)

    if not 0 < (entries := number()) <= len(left) // 12:
        raise not_one
    for _ in range(entries):
        if (length := number()) > limits.NAME_BYTES:
            raise not_one
        name = take(length).tobytes().decode(errors="backslashreplace")
        number()
        yield name, take(4 * number()).view("<f4")
    with suppress(ValueError):
        about[CHUNKS_KEY] = number()
        about[DATASETS_KEY] = [take(number())[-_LONGEST_PATH:].tobytes().decode(errors="replace")]
