"""The rows of an architecture's table that translate between a config's fields and a GGUF file's keys.

Both sides are read into one set of hyperparameters, and written from it. Rows are read in the table's order, so each
may use what those above it have found.
"""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nybble._models.conversion import limits
from nybble._models.conversion.fields import Fields


class Hyperparameters:
    """What a table's rows have found out about a model, as attributes that the rows name."""

    def __init__(self, architecture: str) -> None:
        self.architecture = architecture
        self.notes: list[str] = []
        """What a conversion should tell the user."""
        self.origins: dict[str, tuple[Fields, str]] = {}
        """The file and the field or key from which each attribute was read."""

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"no row of the table has set {name}")

    def __setattr__(self, name: str, value: Any) -> None:
        vars(self)[name] = value

    def key(self, name: str) -> str:
        """A key's whole name. Most keys start with the architecture's."""
        return name if name.startswith(("nybble.", "tokenizer.")) else f"{self.architecture}.{name}"

    def invalid(self, name: str, expected: str) -> ValueError:
        """An error about an attribute, under the name that it has in the user's file."""
        fields, key = self.origins[name]
        return fields.invalid(key, expected)


Formula = Callable[[Hyperparameters], Any]


def evaluated(value: Any, model: Hyperparameters) -> Any:
    """Most values in a table may be given as they are, or as a `Formula`."""
    return value(model) if callable(value) else value


class Header(Fields):
    """A GGUF file's keys and the shapes of its tensors. It notes which of them the rows have asked for."""

    def __init__(
        self, metadata: Fields, shapes: Mapping[str, tuple[int, ...]], read: Callable[[str], NDArray[np.float32]]
    ) -> None:
        super().__init__(metadata.values, metadata.origin)
        self.shapes, self._read = shapes, read
        self.asked: set[str] = set()

    def get(self, key: str, default: Any = None) -> Any:
        self.asked.add(key)
        return super().get(key, default)

    def positive_vector(self, name: str, length: int) -> tuple[float, ...]:
        """The values of a small tensor that holds settings and not weights, or none if the file lacks it."""
        if name not in self.shapes:
            return ()
        self.asked.add(name)
        if self.shapes[name] != (length,):
            raise ValueError(
                f"{self.origin}: tensor {name} has shape {list(self.shapes[name])}; its metadata calls for [{length}]"
            )
        if not np.all(np.isfinite(values := self._read(name)) & (values > 0)):
            raise ValueError(f"{self.origin}: tensor {name} does not hold a positive float in each place")
        return tuple(values.tolist())


class Row:
    """One row of a table. A kind of row overrides the directions in which it has something to do."""

    def from_config(self, config: Fields, model: Hyperparameters) -> None:
        """Reads a config.json into `model`, and refuses a setting that a GGUF file cannot carry."""

    def to_metadata(self, model: Hyperparameters) -> dict[str, Any]:
        """GGUF keys as `Hyperparameters.key` takes them, each with the type that llama.cpp demands."""
        return {}

    def to_tensors(self, model: Hyperparameters) -> dict[str, tuple[float, ...]]:
        """The settings that GGUF keeps as small tensors."""
        return {}

    def from_metadata(self, header: Header, model: Hyperparameters) -> None:
        """Reads a GGUF file into `model`, with llama.cpp's defaults, and refuses what transformers cannot compute."""

    def to_config(self, model: Hyperparameters) -> dict[str, Any]:
        """Arguments of transformers' config."""
        return {}


@dataclass(frozen=True)
class Setting(Row):
    """An attribute that is one field of the config and one key of the file."""

    name: str
    field: str | tuple[str, ...]
    """If transformers knows it by several names, the first that the config has counts, and the last is written."""
    key: str | None
    _: KW_ONLY
    default: Any = None
    """Its value where the field or the key is absent. None means that it is required, unless it is `optional`."""
    key_default: Any = None
    """Its value where the key is absent, if that is not `default`."""
    optional: bool = False
    """Whether it may be None, for which no key is written."""

    @property
    def fields(self) -> tuple[str, ...]:
        return (self.field,) if isinstance(self.field, str) else self.field

    def checked(self, fields: Fields, key: str, default: Any) -> Any:
        raise NotImplementedError

    def stored(self, value: Any) -> Any:
        return value

    def from_config(self, config: Fields, model: Hyperparameters) -> None:
        self._read(config, next((each for each in self.fields if each in config), self.fields[-1]), self.default, model)

    def to_metadata(self, model: Hyperparameters) -> dict[str, Any]:
        value = getattr(model, self.name)
        return {} if value is None or self.key is None else {self.key: self.stored(value)}

    def from_metadata(self, header: Header, model: Hyperparameters) -> None:
        assert self.key is not None
        self._read(header, model.key(self.key), self.default if self.key_default is None else self.key_default, model)

    def to_config(self, model: Hyperparameters) -> dict[str, Any]:
        return {self.fields[-1]: getattr(model, self.name)}

    def _read(self, fields: Fields, key: str, default: Any, model: Hyperparameters) -> None:
        is_unset = self.optional and key not in fields and default is None
        setattr(model, self.name, None if is_unset else self.checked(fields, key, evaluated(default, model)))
        model.origins[self.name] = fields, key


@dataclass(frozen=True)
class Count(Setting):
    most: int = limits.WIDTH

    def checked(self, fields: Fields, key: str, default: Any) -> int:
        return fields.count(key, default, most=self.most)

    def stored(self, value: int) -> np.uint32:
        return np.uint32(value)


class Number(Setting):
    """A positive float. Where its key may be absent, llama.cpp reads 0 as absent."""

    def checked(self, fields: Fields, key: str, default: Any) -> float | None:
        if isinstance(fields, Header) and np.array_equal(fields.get(key), 0) and (self.optional or default is not None):
            return None if default is None else float(default)
        return fields.number(key, default)

    def stored(self, value: float) -> np.float32:
        return np.float32(value)


class Flag(Setting):
    def checked(self, fields: Fields, key: str, default: Any) -> bool:
        return fields.flag(key, default)


class Presence(Flag):
    """A flag of the config for which a file has no key. `key` names the tensor that the file has if it is set."""

    def to_metadata(self, model: Hyperparameters) -> dict[str, Any]:
        return {}

    def from_metadata(self, header: Header, model: Hyperparameters) -> None:
        setattr(model, self.name, self.key in header.shapes)


@dataclass(frozen=True)
class Derived(Row):
    """An attribute that follows from others."""

    name: str
    value: Any

    def from_config(self, config: Fields, model: Hyperparameters) -> None:
        setattr(model, self.name, evaluated(self.value, model))

    def from_metadata(self, header: Header, model: Hyperparameters) -> None:
        self.from_config(header, model)


@dataclass(frozen=True)
class Check(Row):
    """A rule that a config and a file must both keep. The error is about the field or key of the attribute `name`."""

    name: str
    holds: Formula
    expected: str | Formula

    def from_config(self, config: Fields, model: Hyperparameters) -> None:
        if not self.holds(model):
            raise model.invalid(self.name, evaluated(self.expected, model))

    def from_metadata(self, header: Header, model: Hyperparameters) -> None:
        self.from_config(header, model)


class FixedField(Row):
    """A field that GGUF has no key for. The accepted values mean the same, and a loaded model gets the first."""

    def __init__(self, field: str, *accepted: Any, because: str = "", required: bool = False) -> None:
        self.field, self.accepted, self.because, self.required = field, accepted, because, required

    def from_config(self, config: Fields, model: Hyperparameters) -> None:
        accepted = [evaluated(value, model) for value in self.accepted]
        config.choice(self.field, *accepted, required=self.required, because=self.because)

    def to_config(self, model: Hyperparameters) -> dict[str, Any]:
        return {self.field: evaluated(self.accepted[0], model)}


class FixedKey(Row):
    """A key that the config has no field for. If it has a type to be `written` in, it gets the first accepted value."""

    def __init__(self, key: str, *accepted: Any, written: Callable[[Any], Any] | None = None) -> None:
        self.key, self.accepted, self.written = key, accepted, written

    def to_metadata(self, model: Hyperparameters) -> dict[str, Any]:
        return {self.key: self.written(evaluated(self.accepted[0], model))} if self.written else {}

    def from_metadata(self, header: Header, model: Hyperparameters) -> None:
        header.choice(model.key(self.key), *(evaluated(value, model) for value in self.accepted))
