"""Layers that draft further tokens for speculative decoding, also called MTP or NextN. No logit depends on them."""

import re
from collections.abc import Iterable

from nybble._models.conversion import limits
from nybble._models.conversion.architectures.settings import Header, Hyperparameters, Row
from nybble._models.conversion.fields import Fields

NOTE = "the layers that draft further tokens (MTP) were left out; only speculative decoding uses them"


class DraftLayers(Row):
    """A file counts them among its layers, as the last ones. This row comes before any that uses `layers`."""

    def from_metadata(self, header: Header, model: Hyperparameters) -> None:
        prefixes = file_prefixes(header)
        model.layers -= len(prefixes)
        header.asked.update(name for name in header.shapes if name.startswith(prefixes))


def count_key(metadata: Fields) -> str:
    return f"{metadata.get('general.architecture')}.nextn_predict_layers"


def file_prefixes(metadata: Fields) -> tuple[str, ...]:
    """How the names of a GGUF file's draft layers start."""
    if (key := count_key(metadata)) not in metadata:
        return ()
    total = metadata.count(f"{metadata.get('general.architecture')}.block_count", most=limits.LAYERS)
    count = metadata.typed(key, int, f"fewer than the {total} layers", valid=lambda count: 0 <= count < total)
    return tuple(f"blk.{layer}." for layer in range(total - count, total))


def checkpoint_prefixes(parameters: Iterable[str], layers: int) -> tuple[str, ...]:
    """How the names of a checkpoint's draft layers start.

    Qwen keeps them in a module of their own. Others number them after the model's layers, where only the projection of
    their two inputs tells them from a layer that the config has miscounted.
    """
    found = (re.fullmatch(r"(model\.layers\.(\d{1,9})\.)eh_proj\.weight", name) for name in parameters)
    return "model.mtp.", *(match[1] for match in found if match and int(match[2]) >= layers)
