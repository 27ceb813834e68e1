"""Translates rotary position embeddings between a transformers config and GGUF keys."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nybble._models.conversion.architectures.settings import Header, Hyperparameters, Row
from nybble._models.conversion.fields import Fields

ROPE_TYPES = ("default", "dynamic", "linear", "proportional", "yarn")
_DIVISORS_TENSOR = "rope_freqs.weight"
_DYNAMIC_KEY = "nybble.rope.dynamic_factor"
_DEFAULT_BASE = 10000.0
USUAL_RAMP = {"beta_fast": 32, "beta_slow": 1}


@dataclass(frozen=True)
class Rope:
    base: float
    scaling: str = "none"
    """The kind of scaling, as GGUF names it: none, linear or yarn."""
    factor: float = 1.0
    original_context: int = 0
    attention_gain: float = 1.0
    """A factor on YaRN's own attention factor."""
    divisors: tuple[float, ...] = ()
    """A divisor for each frequency, or none. GGUF stores Llama 3's scaling this way, as a tensor."""
    dynamic_factor: float | None = None
    """The factor of a scaling that starts beyond the context. llama.cpp has none, so only nybble reads its key."""

    @classmethod
    def from_config(
        cls, config: Fields, rope: Fields, head_size: int, context: int, types: tuple[str, ...], partial: bool = False
    ) -> "Rope":
        """Reads the section `rope` of a config. `head_size` counts only the values that rotate."""
        base = rope_base(rope if "rope_theta" in rope else config, "rope_theta")
        kind = rope.choice("rope_type" if "rope_type" in rope else "type", *types)
        if kind == "default":  # Most models then rotate the whole of a head, whatever partial_rotary_factor says.
            return cls(base)
        if not partial or kind == "proportional":
            (rope if "partial_rotary_factor" in rope else config).choice("partial_rotary_factor", 1.0)
        if kind == "dynamic":
            return cls(base, dynamic_factor=rope.number("factor"))
        if kind in ("linear", "proportional"):  # These two differ only when just a part of a head rotates.
            return cls(base, "linear", rope.number("factor", 1.0 if kind == "proportional" else None))
        key = "original_max_position_embeddings"
        original_context = (config if key in config else rope).count(key, context)
        if kind == "llama3":
            return cls(base, divisors=_llama3_divisors(rope, base, head_size, original_context))
        factor = rope.number("factor", context / original_context)
        _check_yarn_ramp(rope, base, head_size, original_context)
        wanted = usual = yarn_attention_factor(factor)
        if rope.get("mscale") and rope.get("mscale_all_dim"):
            over, under = (yarn_attention_factor(factor, rope.number(key)) for key in ("mscale", "mscale_all_dim"))
            wanted = over / under
        return cls(base, "yarn", factor, original_context, rope.number("attention_factor", wanted) / usual)

    @classmethod
    def from_metadata(cls, metadata: Fields, prefix: str, context: int) -> "Rope":
        base = rope_base(metadata, f"{prefix}.freq_base")
        scaling = metadata.choice(f"{prefix}.scaling.type", "linear", "none", "yarn")
        factor_key = f"{prefix}.scaling.factor" if f"{prefix}.scaling.factor" in metadata else f"{prefix}.scale_linear"
        unscaled = scaling == "none" or np.array_equal(metadata.get(factor_key, 0), 0)
        factor = 1.0 if unscaled else metadata.number(factor_key)
        if _DYNAMIC_KEY in metadata and factor != 1:
            raise metadata.invalid(_DYNAMIC_KEY, "none in a file with another rope scaling")
        if scaling != "yarn":
            metadata.choice(f"{prefix}.scaling.attn_factor", 1.0)
            dynamic_factor = metadata.number(_DYNAMIC_KEY) if _DYNAMIC_KEY in metadata else None
            kind = "none" if factor == 1 else "linear"
            return cls(base, kind, factor, dynamic_factor=dynamic_factor)
        original_context = metadata.count(f"{prefix}.scaling.original_context_length", context)
        return cls(base, "yarn", factor, original_context, metadata.number(f"{prefix}.scaling.attn_factor", 1.0))

    def with_divisors(self, divisors: tuple[float, ...], origin: str) -> "Rope":
        """Adds the values of a file's tensor of divisors to what its keys say."""
        if self.scaling == "yarn" or self.dynamic_factor:
            key = _DYNAMIC_KEY if self.dynamic_factor else "a rope.scaling.type of yarn"
            raise ValueError(f"{origin} has both {_DIVISORS_TENSOR} and {key}; expected one rope scaling")
        return replace(self, divisors=divisors)

    def to_metadata(self) -> dict[str, Any]:
        metadata: dict[str, Any] = {"rope.freq_base": np.float32(self.base)}
        if self.scaling != "none":
            metadata["rope.scaling.type"] = self.scaling
            metadata["rope.scaling.factor"] = np.float32(self.factor)
        if self.scaling == "yarn":
            metadata["rope.scaling.original_context_length"] = np.uint32(self.original_context)
        if self.attention_gain != 1:
            metadata["rope.scaling.attn_factor"] = np.float32(self.attention_gain)
        if self.dynamic_factor:
            metadata[_DYNAMIC_KEY] = np.float32(self.dynamic_factor)
        return metadata

    def to_config(self, context: int) -> dict[str, Any]:
        """The value of a transformers config's `rope_parameters`."""
        parameters: dict[str, Any] = {"rope_type": "default", "rope_theta": self.base}
        if self.divisors:
            # Llama 3's four parameters cannot be recovered from the divisors, but LongRoPE takes them as they are.
            divisors = [divisor * self.factor for divisor in self.divisors]
            parameters.update(rope_type="longrope", short_factor=divisors, long_factor=divisors)
            parameters.update(factor=1.0, attention_factor=1.0, original_max_position_embeddings=context)
        elif self.dynamic_factor:
            parameters.update(rope_type="dynamic", factor=self.dynamic_factor)
        elif self.scaling != "none":
            parameters.update(rope_type=self.scaling, factor=self.factor)
        if self.scaling == "yarn":
            parameters["original_max_position_embeddings"] = self.original_context
        if self.attention_gain != 1:
            parameters["attention_factor"] = self.attention_gain * yarn_attention_factor(self.factor)
        return parameters


@dataclass(frozen=True)
class Rotation(Row):
    """Sets `rope`, and `rotated`, which is how many of a head's values rotate."""

    types: tuple[str, ...] = ROPE_TYPES
    partial: bool = False
    """Whether the model's code heeds `partial_rotary_factor`."""
    size: str = "head_size"
    """The hyperparameter of which that factor is a share."""

    def from_config(self, config: Fields, model: Hyperparameters) -> None:
        rope = self.section(config)
        model.rotated = size = getattr(model, self.size)
        if self.partial:
            fields = rope if "partial_rotary_factor" in rope else config
            model.rotated = int(size * fields.number("partial_rotary_factor", 1.0))
            self._check_rotated(fields, "partial_rotary_factor", model)
        model.rope = self.rope_of(config, rope, model)

    def section(self, config: Fields) -> Fields:
        """The part of the config that describes the rotation."""
        rope = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
        for layer_type in ("full_attention", "sliding_attention"):
            rope.absent(layer_type, "all the layers of this architecture rotate alike")
        return rope

    def rope_of(self, config: Fields, rope: Fields, model: Hyperparameters) -> Rope:
        return Rope.from_config(config, rope, model.rotated, model.original_context, self.types, self.partial)

    def to_metadata(self, model: Hyperparameters) -> dict[str, Any]:
        return {"rope.dimension_count": np.uint32(model.rotated), **model.rope.to_metadata()}

    def to_tensors(self, model: Hyperparameters) -> dict[str, tuple[float, ...]]:
        return {_DIVISORS_TENSOR: model.rope.divisors} if model.rope.divisors else {}

    def from_metadata(self, header: Header, model: Hyperparameters) -> None:
        self.read_rotated(header, model)
        model.rope = Rope.from_metadata(header, model.key("rope"), model.context)
        if divisors := header.positive_vector(_DIVISORS_TENSOR, model.rotated // 2):
            model.rope = model.rope.with_divisors(divisors, header.origin)

    def read_rotated(self, header: Header, model: Hyperparameters) -> None:
        key, size = model.key("rope.dimension_count"), getattr(model, self.size)
        model.rotated = header.count(key, size) if self.partial else int(header.choice(key, size))
        self._check_rotated(header, key, model)

    def to_config(self, model: Hyperparameters) -> dict[str, Any]:
        parameters, size = model.rope.to_config(model.original_context), getattr(model, self.size)
        if self.partial:  # transformers rounds the product down, so a share that is a little too small loses a value.
            share = model.rotated / size
            parameters["partial_rotary_factor"] = math.nextafter(share, 1) if size * share < model.rotated else share
        return {"rope_parameters": parameters}

    def _check_rotated(self, fields: Fields, key: str, model: Hyperparameters) -> None:
        size = getattr(model, self.size)
        if not 0 < model.rotated <= size or model.rotated % 2:
            raise fields.invalid(key, f"a value by which an even number of a head's {size} values rotate")


def rope_base(fields: Fields, key: str) -> float:
    if np.float32(base := fields.number(key, _DEFAULT_BASE)) <= 1:
        raise fields.invalid(key, "a number above 1")
    return base


def yarn_attention_factor(factor: float, strength: float = 1.0) -> float:
    return 1 + 0.1 * strength * math.log(max(factor, 1))


def _check_yarn_ramp(rope: Fields, base: float, head_size: int, original_context: int) -> None:
    """YaRN blends the frequencies between two ends. llama.cpp takes the usual ones, whatever a file says."""

    def pair_that_turns(times: float) -> float:
        """The index of the pair of values that turns so many times within the original context."""
        return head_size / 2 * math.log(original_context / (2 * math.pi * times), base)

    ends: dict[str, Callable[[float], int]] = {
        "beta_fast": lambda times: max(math.floor(pair_that_turns(times)), 0),
        "beta_slow": lambda times: min(math.ceil(pair_that_turns(times)), head_size - 1),
    }
    for key, end in ends.items():
        if rope.get(key) and end(rope.number(key)) != end(USUAL_RAMP[key]):
            raise rope.invalid(key, f"{USUAL_RAMP[key]}, the only value that llama.cpp runs")
    if not rope.values.get("truncate", True):
        raise rope.invalid("truncate", "true, the only value that llama.cpp runs")


def _llama3_divisors(rope: Fields, base: float, head_size: int, original_context: int) -> tuple[float, ...]:
    """Slows the frequencies that turn rarely within the original context, keeps the fast ones and blends between."""
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    if high < low:
        raise rope.invalid("high_freq_factor", f"at least low_freq_factor, {low}")
    turns = original_context * base ** (-np.arange(0, head_size, 2) / head_size) / (2 * math.pi)
    return tuple(1 / np.interp(turns, [low, high], [1 / rope.number("factor"), 1]))
