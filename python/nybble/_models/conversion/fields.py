"""Checked access to settings that come from a user's file: a JSON object or GGUF metadata."""

import reprlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from nybble._models.conversion import limits
from nybble._models.conversion.inputs import parse_json, read_model_file

_U32_MAX = 2**32 - 1
_F32 = np.finfo(np.float32)
_Value = TypeVar("_Value")


def is_unicode(texts: Iterable[str]) -> bool:
    """Whether there are no lone surrogates, which JSON can spell and which stand for GGUF bytes that are not UTF-8."""
    try:
        "".join(texts).encode()
    except UnicodeEncodeError:
        return False
    return True


class Fields:
    """Named values and the file they came from. A null counts as absent; an error names the file, key and value."""

    def __init__(self, values: Mapping[str, Any], origin: str | Path) -> None:
        self.values = values
        self.origin = str(origin)

    @classmethod
    def read(cls, path: Path, most_bytes: int = limits.SETTINGS_BYTES, *, optional: bool = False) -> "Fields":
        """Reads a JSON object. An optional file that does not exist has no fields."""
        if optional and not path.exists():
            return cls({}, path)
        return cls.parse(read_model_file(path, most_bytes), path)

    @classmethod
    def parse(cls, data: str | bytes, origin: str | Path) -> "Fields":
        if not isinstance(values := parse_json(data, origin), dict):
            raise ValueError(f"{origin} holds {reprlib.repr(values)}; expected a JSON object")
        return cls(values, origin)

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(key)
        if isinstance(value, np.floating):
            return float(str(value))  # The shortest decimal: an f32 1e-05 comes back as 1e-05.
        if isinstance(value, np.generic):
            return value.item()
        return default if value is None else value

    def invalid(self, key: str, expected: str) -> ValueError:
        shortener = reprlib.Repr()
        shortener.maxstring = 80
        found = shortener.repr(self.get(key)) if key in self else "missing"
        return ValueError(f"{self.origin}: {key} is {found}; expected {expected}")

    def typed(
        self,
        key: str,
        kind: type[_Value],
        expected: str,
        default: Any = None,
        valid: Callable[[_Value], bool] | None = None,
    ) -> _Value:
        """The key's value, which must be `valid` and of exactly this type, so that true does not pass for 1."""
        value = self.get(key, default)
        if type(value) is not kind or (valid and not valid(value)):
            raise self.invalid(key, expected)
        return value

    def list_of(self, key: str, kind: type[_Value], expected: str, default: Any = None) -> list[_Value]:
        return self.typed(key, list, expected, default, lambda items: all(type(item) is kind for item in items))

    def count(self, key: str, default: int | None = None, *, most: int = _U32_MAX) -> int:
        return self.typed(key, int, f"a positive integer of at most {most}", default, lambda count: 0 < count <= most)

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not float(_F32.tiny) <= value <= float(_F32.max):
            raise self.invalid(key, "a positive number within f32's range")
        return float(value)

    def flag(self, key: str, default: bool) -> bool:
        return self.typed(key, bool, "true or false", default)

    def text(self, key: str) -> str:
        return self.typed(key, str, "a string of valid UTF-8", valid=lambda text: is_unicode([text]))

    def strings(self, key: str) -> list[str]:
        if not is_unicode(value := self.list_of(key, str, "a list of strings")):
            raise ValueError(f"{self.origin}: {key} has an entry that is not valid UTF-8")
        return value

    def section(self, key: str) -> "Fields":
        """A nested object, which has no fields if it is absent."""
        return Fields(self.typed(key, dict, "an object", {}), f"{self.origin}: {key}")

    def objects(self, key: str) -> list["Fields"]:
        """A list of nested objects, which is empty if it is absent."""
        items = self.list_of(key, dict, "a list of objects", [])
        return [Fields(item, f"{self.origin}: {key}[{index}]") for index, item in enumerate(items)]

    def embedded(self, key: str, most_bytes: int = limits.SETTINGS_BYTES) -> "Fields":
        """The JSON object in a string of a GGUF file, which has no fields if it is absent."""
        if len((text := self.text(key) if key in self else "{}").encode()) > most_bytes:
            raise self.invalid(key, f"at most {most_bytes >> 20} MiB of JSON")
        return Fields.parse(text, f"{self.origin}: {key}")

    def absent(self, key: str, reason: str) -> None:
        """Refuses any value but an empty or false one."""
        if self.get(key):
            raise self.invalid(key, f"none, because {reason}")

    def choice(self, key: str, *accepted: Any, required: bool = False, because: str = "") -> Any:
        """The key's value, which must be one of `accepted`. The first of those is the default."""
        value = self.get(key, None if required else accepted[0])
        if isinstance(value, np.ndarray) or value not in accepted:
            choices = ("one of " if len(accepted) > 1 else "") + ", ".join(map(repr, accepted))
            raise self.invalid(key, f"{choices}, because {because}" if because else choices)
        return value
