"""Layers that draft further tokens for speculative decoding, also called MTP or NextN. No logit depends on them."""

import re
from collections.abc import Iterable

from nybble._models.conversion.architectures.settings import Header, Hyperparameters, Row

NOTE = "the layers that draft further tokens (MTP) were left out; only speculative decoding uses them"


class DraftLayers(Row):
    """A file counts them among its layers, as the last ones. This row comes before any that uses `layers`."""

    def from_metadata(self, header: Header, model: Hyperparameters) -> None:
        key, total = model.key("nextn_predict_layers"), model.layers
        model.layers -= header.typed(key, int, f"fewer than the {total} layers", 0, lambda count: 0 <= count < total)
        prefixes = tuple(f"blk.{layer}." for layer in range(model.layers, total))
        header.asked.update(name for name in header.shapes if name.startswith(prefixes))


def draft_prefixes(parameters: Iterable[str], layers: int) -> tuple[str, ...]:
    """How the names of a checkpoint's draft layers start.

    Qwen keeps them in a module of their own. Others number them after the model's layers, where only the projection of
    their two inputs tells them from a layer that the config has miscounted.
    """
    found = (re.fullmatch(r"(model\.layers\.(\d{1,9})\.)eh_proj\.weight", name) for name in parameters)
    return "model.mtp.", *(match[1] for match in found if match and int(match[2]) >= layers)
