"""How many bytes a GGUF file will take, before it is written. src/gguf/container.hpp describes its parts."""

from collections.abc import Iterable, Mapping
from typing import Any

from nybble._gguf import TensorInfo
from nybble._gguf.metadata import add_metadata, encode_text

ALIGNMENT_KEY = "general.alignment"
_DEFAULT_ALIGNMENT = 32


class FileSize:
    """A running count of the bytes of a file with this metadata, as tensors are added to it."""

    def __init__(self, metadata: Mapping[str, Any], infos: Iterable[TensorInfo] = ()) -> None:
        self.alignment = max(int(metadata.get(ALIGNMENT_KEY, _DEFAULT_ALIGNMENT)), 1)  # The writer checks it.
        self._header, self.data_bytes = 24, 0
        for key, value in metadata.items():
            add_metadata(self, key, value)
        for info in infos:
            self.add_tensor(info)

    @property
    def nbytes(self) -> int:
        return self._padded(self._header) + self.data_bytes

    def add_tensor(self, info: TensorInfo) -> None:
        self._header += 24 + len(encode_text(info.name, "a tensor's name")) + 8 * len(info.shape)
        self.data_bytes += self._padded(info.nbytes)

    def add_strings(self, key: bytes, is_array: bool, strings: list[bytes], /) -> None:
        self._add_key(key, is_array, 8 * len(strings) + sum(map(len, strings)))

    def add_numbers(self, key: bytes, _type: int, is_array: bool, _count: int, data: bytes, /) -> None:
        self._add_key(key, is_array, len(data))

    def _add_key(self, key: bytes, is_array: bool, value_bytes: int) -> None:
        self._header += 12 + len(key) + 12 * is_array + value_bytes

    def _padded(self, nbytes: int) -> int:
        return nbytes + -nbytes % self.alignment
