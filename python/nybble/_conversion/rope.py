"""Rotary position embeddings, between a transformers config and GGUF keys."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from nybble._conversion.fields import Fields

DIVISORS_TENSOR = "rope_freqs.weight"
_DEFAULT_BASE = 10000.0


@dataclass(frozen=True)
class Rope:
    base: float
    scaling: str = "none"
    """As GGUF names it: none, linear or yarn."""
    factor: float = 1.0
    original_context: int = 0
    attention_gain: float = 1.0
    """What multiplies YaRN's own attention factor."""
    divisors: tuple[float, ...] = ()
    """One for each frequency, or none. GGUF stores Llama 3's scaling this way, as a tensor."""

    @classmethod
    def from_config(cls, config: Fields, head_size: int, context: int, types: tuple[str, ...]) -> "Rope":
        rope = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
        for fields in (config, rope):
            fields.choice("partial_rotary_factor", 1.0)
        base = _base(rope if "rope_theta" in rope else config, "rope_theta")
        kind = rope.choice("rope_type" if "rope_type" in rope else "type", *types)
        if kind in ("default", "dynamic"):  # Dynamic scaling starts only beyond the model's context.
            return cls(base)
        factor = rope.number("factor")
        if kind == "linear":
            return cls(base, "linear", factor)
        key = "original_max_position_embeddings"
        original_context = (config if key in config else rope).count(key, context)
        if kind == "llama3":
            return cls(base, divisors=_llama3_divisors(rope, base, head_size, original_context))
        # llama.cpp runs YaRN with these values whatever a file says.
        for name, fixed in (("beta_fast", 32), ("beta_slow", 1), ("truncate", True), ("mscale_all_dim", 0)):
            rope.choice(name, fixed)
        usual = _yarn_attention_factor(factor)
        return cls(base, "yarn", factor, original_context, rope.number("attention_factor", usual) / usual)

    @classmethod
    def from_metadata(cls, metadata: Fields, prefix: str, context: int, divisors: tuple[float, ...]) -> "Rope":
        base = _base(metadata, f"{prefix}.freq_base")
        scaling = metadata.choice(f"{prefix}.scaling.type", "linear", "none", "yarn")
        factor_key = f"{prefix}.scaling.factor" if f"{prefix}.scaling.factor" in metadata else f"{prefix}.scale_linear"
        unscaled = scaling == "none" or np.array_equal(metadata.get(factor_key, 0), 0)
        factor = 1.0 if unscaled else metadata.number(factor_key)
        if scaling != "yarn":
            metadata.choice(f"{prefix}.scaling.attn_factor", 1.0)
            return cls(base, "none" if factor == 1 else "linear", factor, divisors=divisors)
        if divisors:
            raise metadata.invalid(f"{prefix}.scaling.type", f"'none' or 'linear' in a file with {DIVISORS_TENSOR}")
        original_context = metadata.count(f"{prefix}.scaling.original_context_length", context)
        return cls(base, "yarn", factor, original_context, metadata.number(f"{prefix}.scaling.attn_factor", 1.0))

    def to_metadata(self, prefix: str) -> dict[str, Any]:
        metadata: dict[str, Any] = {f"{prefix}.freq_base": np.float32(self.base)}
        if self.scaling != "none":
            metadata[f"{prefix}.scaling.type"] = self.scaling
            metadata[f"{prefix}.scaling.factor"] = np.float32(self.factor)
        if self.scaling == "yarn":
            metadata[f"{prefix}.scaling.original_context_length"] = np.uint32(self.original_context)
        if self.attention_gain != 1:
            metadata[f"{prefix}.scaling.attn_factor"] = np.float32(self.attention_gain)
        return metadata

    def to_config(self, context: int) -> dict[str, Any]:
        """The value of a transformers config's `rope_parameters`."""
        parameters: dict[str, Any] = {"rope_type": "default", "rope_theta": self.base}
        if self.divisors:
            # Llama 3's four parameters cannot be recovered from the divisors, but LongRoPE takes them as they are.
            divisors = [divisor * self.factor for divisor in self.divisors]
            parameters.update(rope_type="longrope", short_factor=divisors, long_factor=divisors)
            parameters.update(factor=1.0, attention_factor=1.0, original_max_position_embeddings=context)
        elif self.scaling != "none":
            parameters.update(rope_type=self.scaling, factor=self.factor)
        if self.scaling == "yarn":
            parameters["original_max_position_embeddings"] = self.original_context
        if self.attention_gain != 1:
            parameters["attention_factor"] = self.attention_gain * _yarn_attention_factor(self.factor)
        return parameters


def _base(fields: Fields, key: str) -> float:
    if (base := fields.number(key, _DEFAULT_BASE)) <= 1:
        raise fields.invalid(key, "a number above 1")
    return base


def _yarn_attention_factor(factor: float) -> float:
    return 1 + 0.1 * math.log(max(factor, 1))


def _llama3_divisors(rope: Fields, base: float, head_size: int, original_context: int) -> tuple[float, ...]:
    """Slows the frequencies that turn rarely within the original context, keeps the fast ones and blends between."""
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    if high < low:
        raise rope.invalid("high_freq_factor", f"at least low_freq_factor, {low}")
    turns = original_context * base ** (-np.arange(0, head_size, 2) / head_size) / (2 * math.pi)
    return tuple(1 / np.interp(turns, [low, high], [1 / rope.number("factor"), 1]))
