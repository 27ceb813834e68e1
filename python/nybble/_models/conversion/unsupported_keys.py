"""The GGUF keys that make llama.cpp compute something that nybble does not.

Together with those that an architecture's table reads, they are all that its loader acts on for that architecture. A
key that the table reads is supported, even if it is listed here.
"""

from collections.abc import Iterator

import numpy as np
from gguf import PoolingType

from nybble._models.conversion.fields import Fields

_ROTATED = "prism.hadamard."
# For each key, without the architecture's name: the values that change nothing, and what any other stands for.
_KEYS: dict[str, tuple[tuple[int | str, ...], str]] = {
    "nextn_predict_layers": ((0,), "layers that predict further tokens"),
    "expert_count": ((0,), "experts"),
    "expert_used_count": ((0,), "experts"),
    "expert_group_count": ((0, 1), "experts that are chosen by groups"),
    "rope.section_order": (("tyxz",), "positions with several axes"),
    "classifier_free_guidance": ((False,), "a model that runs beside a second, unprompted sequence"),
    "decision.type": ((), "a model that scores choices"),
}


def unsupported_keys(metadata: Fields) -> Iterator[tuple[str, str]]:
    """Yields each such key that the file has, with what it stands for."""
    for key in metadata.values:
        if key.startswith(_ROTATED):
            yield key, "weights that are stored rotated, and need their inputs rotated too"
    prefix = f"{metadata.get('general.architecture')}."
    width = metadata.get(f"{prefix}embedding_length")
    projection = {"embedding_length_out": ((0, width), "embeddings that are projected to another width")}
    for name, (harmless, meaning) in (_KEYS | projection).items():
        value = metadata.get(prefix + name)
        if value is not None and not any(np.array_equal(value, each) for each in harmless):
            yield prefix + name, meaning
    if np.array_equal(metadata.get(f"{prefix}pooling_type"), PoolingType.RANK):
        yield f"{prefix}pooling_type", "a model that ranks documents"
