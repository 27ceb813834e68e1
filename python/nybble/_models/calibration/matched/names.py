"""What llama.cpp's converter would call a parameter, by the `gguf` package's name map."""

from collections.abc import Iterable

import gguf

# The map has each name as some published checkpoint spells it, with or without one of these.
_PREFIXES = ("", "model.", "transformer.")


class Names:
    """It knows none for an architecture that is newer than the package."""

    def __init__(self, architecture: str, layers: int) -> None:
        known = (kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
        self._maps = [gguf.get_tensor_name_map(kind, layers) for kind in known if kind in gguf.MODEL_TENSORS]

    def of(self, spellings: Iterable[str]) -> set[str]:
        words = [spelling.removesuffix(".weight").split(".") for spelling in spellings]
        keys = {prefix + ".".join(each[first:]) for each in words for first in range(len(each)) for prefix in _PREFIXES}
        return {f"{names[key]}.weight" for names in self._maps for key in keys if key in names}
