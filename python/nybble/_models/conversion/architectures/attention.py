"""Translates which tokens each token attends to, between a transformers config and GGUF keys.

For most architectures llama.cpp has no sliding window. A file then limits llama.cpp's context to the window, within
which the two agree, and describes the window in keys that only nybble reads.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from nybble._models.conversion import limits
from nybble._models.conversion.architectures.settings import Header, Hyperparameters, Row
from nybble._models.conversion.fields import Fields

WINDOW_KEY = "nybble.attention.sliding_window"
SLIDING_LAYERS_KEY = "nybble.attention.sliding_layers"
FULL, SLIDING = "full_attention", "sliding_attention"


@dataclass(frozen=True)
class Attention:
    causal: bool = True
    window: int | None = None
    sliding: tuple[bool, ...] = ()
    """For each layer, whether it has the window.

    It is empty for a model whose code knows no window. transformers' cache heeds a config's `sliding_window` all the
    same, so such a model reads a whole prompt and then generates from the last tokens alone.
    """

    @classmethod
    def with_window(cls, config: Fields, window: int | None, sliding: tuple[bool, ...]) -> "Attention":
        """The attention of a model whose code has a window, in the layers that `sliding` marks."""
        if window is None or not any(sliding):
            return cls(_is_causal(config))
        return cls(_is_causal(config), window, sliding)

    @classmethod
    def without_window(cls, config: Fields, layers: int, cache_window: int | None) -> "Attention":
        """The attention of a model whose code has no window, or has it off. Only the cache reads these fields."""
        if (listed := listed_layers(config, layers)) is None:
            if cache_window is None:
                config.absent("attention_chunk_size", "a GGUF file cannot ask for attention in chunks")
        elif not any(listed):
            cache_window = None
        elif cache_window is not None and not all(listed):
            raise config.invalid("layer_types", "one type for all layers, since this model_type has one attention mask")
        return cls(_is_causal(config), cache_window)

    @classmethod
    def from_metadata(cls, metadata: Fields, prefix: str, layers: int) -> "Attention":
        causal = metadata.flag(f"{prefix}.causal", True)
        if WINDOW_KEY not in metadata:
            return cls(causal)
        window = metadata.count(WINDOW_KEY, most=limits.CONTEXT)
        if (sliding := metadata.get(SLIDING_LAYERS_KEY)) is None:
            return cls(causal, window)
        if not (isinstance(sliding, np.ndarray) and sliding.dtype == bool and len(sliding) == layers and sliding.any()):
            raise metadata.invalid(SLIDING_LAYERS_KEY, f"a boolean for each of the {layers} layers, not all false")
        return cls(causal, window, tuple(sliding.tolist()))

    def to_metadata(self) -> dict[str, Any]:
        metadata: dict[str, Any] = {} if self.causal else {"attention.causal": False}
        if self.window:
            metadata[WINDOW_KEY] = np.uint32(self.window)
        if self.sliding:
            metadata[SLIDING_LAYERS_KEY] = np.array(self.sliding)
        return metadata

    def to_config(self) -> dict[str, Any]:
        config: dict[str, Any] = {} if self.causal else {"is_causal": False}
        if self.window:
            config["sliding_window"] = self.window
        return config

    def layer_types(self) -> list[str]:
        return [SLIDING if slides else FULL for slides in self.sliding]

    def context_without_window(self, context: int) -> int:
        """The part of a context in which attending to every token gives the same result."""
        return min(context, self.window) if self.window and self.sliding else context


class OwnWindow(Row):
    """Sets `attention` for an architecture in which llama.cpp has no window. A subclass knows the config's fields."""

    def attention_of(self, config: Fields, layers: int) -> Attention:
        raise NotImplementedError

    def fields_for(self, attention: Attention) -> dict[str, Any]:
        """The fields, beside `sliding_window`, that ask for this attention."""
        return {}

    def from_config(self, config: Fields, model: Hyperparameters) -> None:
        model.attention = self.attention_of(config, model.layers)
        model.context = model.attention.context_without_window(model.original_context)
        if model.context < model.original_context:
            model.notes.append(f"llama.cpp's context is limited to the model's sliding window, {model.context} tokens")

    def to_metadata(self, model: Hyperparameters) -> dict[str, Any]:
        return dict(model.attention.to_metadata())

    def from_metadata(self, header: Header, model: Hyperparameters) -> None:
        model.attention = Attention.from_metadata(header, model.key("attention"), model.layers)

    def to_config(self, model: Hyperparameters) -> dict[str, Any]:
        return {"sliding_window": None, **model.attention.to_config(), **self.fields_for(model.attention)}


class NoWindow(OwnWindow):
    """For a model whose code in transformers has no window either."""

    def attention_of(self, config: Fields, layers: int) -> Attention:
        return Attention.without_window(config, layers, window_size(config))

    def from_metadata(self, header: Header, model: Hyperparameters) -> None:
        super().from_metadata(header, model)
        if model.attention.sliding:
            raise header.invalid(SLIDING_LAYERS_KEY, f"none, because {model.architecture} has no sliding window")

    def to_config(self, model: Hyperparameters) -> dict[str, Any]:
        return dict(model.attention.to_config())


@dataclass(frozen=True)
class WindowInEveryLayer(OwnWindow):
    switch: str | None = None
    """The field that turns the window on, if it takes one."""

    def attention_of(self, config: Fields, layers: int) -> Attention:
        if (self.switch and not config.flag(self.switch, False)) or (window := window_size(config)) is None:
            return Attention.without_window(config, layers, None)
        return Attention.with_window(config, window, (True,) * layers)

    def fields_for(self, attention: Attention) -> dict[str, Any]:
        return {self.switch: bool(attention.sliding)} if self.switch else {}

    def from_metadata(self, header: Header, model: Hyperparameters) -> None:
        super().from_metadata(header, model)
        if not all(model.attention.sliding):
            raise header.invalid(SLIDING_LAYERS_KEY, "a window in every layer or in none")


@dataclass(frozen=True)
class NativeWindow(Row):
    """Sets `attention` for an architecture in which llama.cpp has a window, in all but the last layer of each period.

    Only some releases of llama.cpp read a list of the layers, and some crash without a layer of full attention, so a
    config must have such a period.
    """

    period: int
    """The period that llama.cpp and transformers both assume."""
    key_default: int | None = None
    """The window of a file that names none. If there is one, llama.cpp cannot run the model without a window."""
    period_field: str | None = None

    def from_config(self, config: Fields, model: Hyperparameters) -> None:
        if not _is_causal(config):
            raise config.invalid("is_causal", "true, because llama.cpp's sliding window looks only backwards")
        if (sliding := listed_layers(config, model.layers)) is None:
            period = config.count(self.period_field, self.period) if self.period_field else self.period
            sliding = periodic(period, model.layers)
        if all(sliding) or sliding != periodic(_period_of(sliding), model.layers):
            fields = ", ".join(filter(None, ("layer_types", self.period_field, "num_hidden_layers")))
            raise ValueError(f"{config.origin}: llama.cpp needs layers of {FULL} at regular intervals ({fields})")
        if self.key_default and not any(sliding):
            raise config.invalid("layer_types", f"some {SLIDING!r}, because llama.cpp's {model.architecture} has them")
        model.attention = Attention()
        if any(sliding):
            model.attention = Attention(True, config.count("sliding_window", most=limits.CONTEXT), sliding)

    def to_metadata(self, model: Hyperparameters) -> dict[str, Any]:
        if not model.attention.window:
            return {}
        keys = {"attention.sliding_window": np.uint32(model.attention.window)}
        period = _period_of(model.attention.sliding)
        return keys if period == self.period else keys | {"attention.sliding_window_pattern": np.uint32(period)}

    def from_metadata(self, header: Header, model: Hyperparameters) -> None:
        header.choice(model.key("attention.causal"), True)
        for key in ("attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"):
            header.choice(model.key(key), model.head_size)
        window_key, pattern_key = (model.key(f"attention.sliding_window{ending}") for ending in ("", "_pattern"))
        model.attention = Attention()
        if self.key_default is None and np.array_equal(header.get(window_key, 0), 0):
            return
        if isinstance(listed := header.get(pattern_key), np.ndarray) and listed.shape == (model.layers,):
            sliding = tuple(listed.astype(bool).tolist())
        else:
            sliding = periodic(header.count(pattern_key, self.period), model.layers)
        model.attention = Attention(True, header.count(window_key, self.key_default, most=limits.CONTEXT), sliding)

    def to_config(self, model: Hyperparameters) -> dict[str, Any]:
        return {**model.attention.to_config(), "layer_types": model.attention.layer_types() or [FULL] * model.layers}


def _period_of(sliding: tuple[bool, ...]) -> int:
    return sliding.index(False) + 1


def periodic(period: int, layers: int) -> tuple[bool, ...]:
    """For each layer, whether it is not the last of a period."""
    return tuple((layer + 1) % period != 0 for layer in range(layers))


def window_size(config: Fields) -> int | None:
    return config.count("sliding_window", most=limits.CONTEXT) if "sliding_window" in config else None


def listed_layers(config: Fields, layers: int) -> tuple[bool, ...] | None:
    """Which layers slide, if the config lists their types."""
    if "layer_types" not in config:
        return None
    types = config.strings("layer_types")
    if len(types) != layers or not set(types) <= {FULL, SLIDING, "attention"}:  # The last is an old name for full.
        raise config.invalid("layer_types", f"{FULL!r} or {SLIDING!r} for each of the {layers} layers")
    return tuple(each == SLIDING for each in types)


def _is_causal(config: Fields) -> bool:
    if config.values.get("is_causal", True) is None:  # transformers would be causal only in batches without padding.
        raise ValueError(f"{config.origin}: is_causal is null; expected true or false")
    causal = config.flag("is_causal", True)
    if causal and config.get("use_bidirectional_attention") is True and "auto_map" in config:
        raise config.invalid("use_bidirectional_attention", "is_causal false beside it: only the model's code reads it")
    return causal
