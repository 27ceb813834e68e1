"""A model's name, licence, authors and the like, as the `general.*` keys that llama.cpp's converter writes.

The gguf package has that converter's rules. It trusts a model card to be well formed, so the card is read here.
"""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import yaml  # type: ignore[import-untyped]

from nybble._models.conversion import limits
from nybble._models.conversion.fields import Fields, is_unicode
from nybble._models.conversion.source import SourceTensor

CARD_FILE = "README.md"
_NULLS = ("", "~", "null", "Null", "NULL")
_TEXT_LISTS = ("license", "tags", "pipeline_tag", "language", "languages")
_SOURCE_LISTS = ("base_model", "base_models", "base_model_sources", "dataset", "datasets", "dataset_sources")


def describe(
    folder: Path, hub_id: str | None, config: Fields, tensors: Sequence[SourceTensor]
) -> tuple[dict[str, Any], list[str]]:
    """Gives the keys, and a note if the card could not be read. The card changes no result, so that is no error."""
    card, notes = {}, []
    try:
        card = _read_card(folder / CARD_FILE)
    except (yaml.YAMLError, ValueError, RecursionError, OSError) as error:
        cause = " ".join(str(error).split())
        notes.append(f"the name and licence in {folder / CARD_FILE} were left out: {cause}")
    # A snapshot's folder is named after its commit, which says nothing about the model.
    name = os.fsencode(os.path.basename(hub_id or os.path.abspath(folder))).decode(errors="replace")
    saved_as = {key: config.get(key) for key in ["_name_or_path"] if _is_text(config.get(key))}
    total = _parameter_counts(tensors)[0]
    described = gguf.Metadata.apply_metadata_heuristic(gguf.Metadata(), card, saved_as, Path(name), total)
    described.name = hub_id or described.name or name
    described.size_label = described.size_label or size_label(tensors)

    writer = gguf.GGUFWriter(None, "")
    writer.add_type(gguf.GGUFType.MODEL)
    described.set_gguf_meta_model(writer)
    keys = {key: entry.value for key, entry in writer.kv_data[0].items() if key != gguf.Keys.General.ARCHITECTURE}
    return {key: np.uint32(value) if isinstance(value, int) else value for key, value in keys.items()}, notes


def size_label(tensors: Sequence[SourceTensor]) -> str:
    """The count of parameters as model names have it, such as 7B, or 8x7B for a mixture of experts."""
    return gguf.size_label(*_parameter_counts(tensors))


def _parameter_counts(tensors: Sequence[SourceTensor]) -> tuple[int, int, int, int]:
    """Counts all parameters, those outside the experts and those of one expert, and then the experts."""
    stacks = [tensor.shape for tensor in tensors if "_exps." in tensor.name and len(tensor.shape) > 1]
    total = sum(math.prod(tensor.shape) for tensor in tensors)
    in_one = sum(math.prod(shape[1:]) for shape in stacks)
    return total, total - sum(map(math.prod, stacks)), in_one, stacks[0][0] if stacks else 0


def _read_card(path: Path) -> dict[str, Any]:
    """Reads those fields of a model card's YAML header whose types the gguf package can write."""
    if not path.is_file():
        return {}
    with path.open("rb") as file:
        start = file.read(limits.CARD_HEADER_BYTES)
    first, *lines = [line.rstrip() for line in start.removeprefix(b"\xef\xbb\xbf").splitlines()] or [b""]
    if first != b"---":
        return {}
    if b"---" not in lines:
        raise ValueError(f"its header does not end within {limits.CARD_HEADER_BYTES >> 10} KiB")
    header = b"\n".join([*lines[: lines.index(b"---")], b""]).decode().replace("\t", "  ")
    if any(isinstance(token, yaml.AliasToken) for token in yaml.scan(header)):  # A few can expand to gigabytes.
        raise ValueError("its header has YAML aliases")
    fields = yaml.load(header, yaml.BaseLoader)  # It makes only strings, so Norwegian, "no", is not false.
    card: dict[str, Any] = {}
    for key, value in fields.items() if isinstance(fields, dict) else ():
        if _is_text(value):
            card[key] = value
        elif isinstance(value, list) and key in _TEXT_LISTS:
            card[key] = list(filter(_is_text, value))
        elif isinstance(value, list) and key in _SOURCE_LISTS:
            card[key] = [source for source in map(_source, value[: limits.CARD_SOURCES]) if source]
    return card


def _source(entry: object) -> object:
    """A base model or a data set is a name, or a table that describes it."""
    if isinstance(entry, dict):
        return {key: value for key, value in entry.items() if _is_text(value)}
    return entry if _is_text(entry) else None


def _is_text(value: object) -> bool:
    return isinstance(value, str) and value not in _NULLS and is_unicode([value])
