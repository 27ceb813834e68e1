"""DeepSeek-V3, which llama.cpp runs as deepseek2: latent attention, and experts that are chosen by groups.

Attention projects each token to a short latent vector, and from there to every head's key and value. A key also has a
part that rotates, which all heads share.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from nybble._models.conversion import limits
from nybble._models.conversion.architectures import common, shared_experts
from nybble._models.conversion.architectures.attention import NoWindow
from nybble._models.conversion.architectures.base import Architecture
from nybble._models.conversion.architectures.drafting import DraftLayers
from nybble._models.conversion.architectures.rope import Rope, Rotation
from nybble._models.conversion.architectures.settings import Check, Count, FixedField, FixedKey, Header, Hyperparameters
from nybble._models.conversion.architectures.tensors import Indices, Tensor, only_if, weight
from nybble._models.conversion.fields import Fields

_LOG_MULTIPLIER_KEY = "rope.scaling.yarn_log_multiplier"


class _QueryRank(Count):
    """The length of the queries' own latent vector, if they have one. A file has 0 for none."""

    def from_config(self, config: Fields, model: Hyperparameters) -> None:
        super().from_config(config, model)
        if model.query_rank and self._is_ignored(model):
            raise model.invalid(self.name, f"null, since llama.cpp reads none in a model of {model.layers} layers")

    def to_metadata(self, model: Hyperparameters) -> dict[str, Any]:
        return {str(self.key): np.uint32(model.query_rank or 0)}

    def from_metadata(self, header: Header, model: Hyperparameters) -> None:
        model.query_rank = None
        if not self._is_ignored(model) and not np.array_equal(header.get(model.key(str(self.key))), 0):
            super().from_metadata(header, model)

    def _is_ignored(self, model: Hyperparameters) -> bool:
        """llama.cpp knows DeepSeek-V2-Lite and its like by their sizes."""
        return model.layers in (26, 27) or (model.layers, model.vocabulary) == (48, 128256)


class _KeySize(Count):
    """Sets `still_size`, the part of a key that does not rotate, and `absorbed`.

    llama.cpp *absorbs* the projection from the latent vector into the queries and the output, and so attends with one
    head of latent vectors. Its older files keep that projection whole, and have the usual keys for the heads' sizes.
    """

    def from_config(self, config: Fields, model: Hyperparameters) -> None:
        super().from_config(config, model)
        model.absorbed = True

    def to_metadata(self, model: Hyperparameters) -> dict[str, Any]:
        sizes = {"key_length_mla": model.still_size + model.rope_size, **self._attended(model)}
        return {f"attention.{key}": np.uint32(size) for key, size in sizes.items()}

    def from_metadata(self, header: Header, model: Hyperparameters) -> None:
        model.absorbed = model.key("attention.key_length_mla") in header
        key = model.key("attention.key_length_mla" if model.absorbed else "attention.key_length")
        model.still_size = header.count(key, most=self.most + model.rope_size) - model.rope_size
        if model.still_size < 1:
            raise header.invalid(key, f"more than the {model.rope_size} values that rotate")
        for name, size in (self._attended(model) if model.absorbed else {"head_count_kv": model.heads}).items():
            header.choice(model.key(f"attention.{name}"), size, required=model.absorbed)

    def to_config(self, model: Hyperparameters) -> dict[str, Any]:
        return {**super().to_config(model), "num_key_value_heads": model.heads}

    def _attended(self, model: Hyperparameters) -> dict[str, int]:
        return {"head_count_kv": 1, "key_length": model.rank + model.rope_size, "value_length": model.rank}


class _ValueSize(Count):
    def from_metadata(self, header: Header, model: Hyperparameters) -> None:
        key = str(self.key) if model.absorbed else "attention.value_length"
        model.value_size = header.count(model.key(key), most=self.most)


class _ScaledRotation(Rotation):
    """A rotation whose YaRN also scales attention as a whole. It sets `log_multiplier` and `neighbours_rotate` too.

    YaRN gives the rotating values a *magnitude*, and all of each query and key a *sharpness*. transformers sets the two
    apart. llama.cpp takes the sharpness to be the magnitude times 1 + log_multiplier x ln(factor), and leaves YaRN's
    usual factor out of the magnitude unless that multiplier is 0. Published models have a magnitude of 1.
    """

    def from_config(self, config: Fields, model: Hyperparameters) -> None:
        super().from_config(config, model)
        model.neighbours_rotate = config.flag("rope_interleave", False)

    def rope_of(self, config: Fields, rope: Fields, model: Hyperparameters) -> Rope:
        found, model.log_multiplier = super().rope_of(config, rope, model), 0.0
        if found.dynamic_factor:
            rope.absent("mscale_all_dim", "llama.cpp heeds it only with a rope_type of yarn")
        if found.scaling != "yarn":
            return found
        if found.factor < 1 or (np.float32(found.factor) == 1 and found.attention_gain != 1):
            raise rope.invalid("factor", "more than 1, or 1 without an attention_factor")
        growth = math.log(found.factor)
        magnitude = found.attention_gain * (1 + 0.1 * growth)
        sharpness = 1 + 0.1 * growth * (rope.number("mscale_all_dim") if rope.get("mscale_all_dim") else 0)
        if math.isclose(sharpness, magnitude):
            return found
        model.log_multiplier = (sharpness / magnitude - 1) / growth
        return replace(found, attention_gain=float(np.float32(magnitude)))

    def to_metadata(self, model: Hyperparameters) -> dict[str, Any]:
        multiplier = {_LOG_MULTIPLIER_KEY: np.float32(model.log_multiplier)} if model.log_multiplier else {}
        return {**super().to_metadata(model), **multiplier}

    def from_metadata(self, header: Header, model: Hyperparameters) -> None:
        super().from_metadata(header, model)
        model.neighbours_rotate = True
        model.log_multiplier = header.typed(model.key(_LOG_MULTIPLIER_KEY), float, "a number", 0.0, math.isfinite)
        if model.rope.factor == 1:
            header.choice(model.key("rope.scaling.attn_factor"), 1.0)
        elif model.rope.factor < 1 or model.rope.scaling != "yarn":
            raise header.invalid(model.key("rope.scaling.factor"), "1, or more with a rope.scaling.type of yarn")

    def to_config(self, model: Hyperparameters) -> dict[str, Any]:
        parameters = super().to_config(model)["rope_parameters"]
        if growth := math.log(model.rope.factor):
            magnitude = model.rope.attention_gain * (1 if model.log_multiplier else 1 + 0.1 * growth)
            sharpness = magnitude * (1 + model.log_multiplier * growth)
            parameters |= {"attention_factor": magnitude, "mscale_all_dim": 10 * (sharpness - 1) / growth}
        return {"rope_parameters": parameters, "rope_interleave": True}


def _paired(model: Hyperparameters, still: int, heads: int = 1) -> Indices:
    """The rows of heads whose last values rotate, in the order in which neighbours do, as llama.cpp needs."""
    rows = np.arange(heads * (still + model.rope_size)).reshape(heads, -1)
    if not model.neighbours_rotate:
        rows[:, still:] = rows[:, still:].reshape(heads, 2, -1).swapaxes(1, 2).reshape(heads, -1)
    return rows.ravel()


def _queries(name: str, module: str, depth: str) -> tuple[Tensor, ...]:
    def size(model: Hyperparameters) -> Any:
        return model.heads * (model.still_size + model.rope_size)

    return weight(name, f"self_attn.{module}", size, depth, rows=lambda m: _paired(m, m.still_size, m.heads))


def _from_latent(name: str, **steps: Any) -> tuple[Tensor, ...]:
    """The projection whose rows are each head's key and then its value."""
    return weight(name, "self_attn.kv_b_proj", lambda m: m.heads * (m.still_size + m.value_size), "rank", **steps)


def _by_head(model: Hyperparameters) -> Indices:
    return np.arange(model.heads * (model.still_size + model.value_size)).reshape(model.heads, -1)


def _unrotated_queries(model: Hyperparameters) -> tuple[str, Indices]:
    by_head = np.arange(model.heads * (model.still_size + model.rope_size)).reshape(model.heads, -1)
    return "attn_q_b.weight" if model.query_rank else "attn_q.weight", by_head[:, : model.still_size]


_ATTENTION = (
    *only_if(
        "query_rank",
        *weight("attn_q_a", "self_attn.q_a_proj", "query_rank", "width"),
        common.norm("attn_q_a_norm", "self_attn.q_a_layernorm", "query_rank"),
        *_queries("attn_q_b", "q_b_proj", "query_rank"),
    ),
    *only_if(lambda m, _: not m.query_rank, *_queries("attn_q", "q_proj", "width")),
    *weight(
        "attn_kv_a_mqa",
        "self_attn.kv_a_proj_with_mqa",
        lambda m: m.rank + m.rope_size,
        "width",
        rows=lambda m: _paired(m, m.rank),
    ),
    common.norm("attn_kv_a_norm", "self_attn.kv_a_layernorm", "rank"),
    *only_if(
        "absorbed",
        *_from_latent(
            "attn_k_b",
            rows=lambda m: _by_head(m)[:, : m.still_size].ravel(),
            reshaped=("heads", "still_size", "rank"),
            swapped=True,
            fed_by=_unrotated_queries,
        ),
        *_from_latent(
            "attn_v_b", rows=lambda m: _by_head(m)[:, m.still_size :].ravel(), reshaped=("heads", "value_size", "rank")
        ),
    ),
    *only_if(lambda m, _: not m.absorbed, *_from_latent("attn_kv_b")),
    *weight("attn_output", "self_attn.o_proj", "width", lambda m: m.heads * m.value_size),
)

DEEPSEEK2 = Architecture(
    name="deepseek2",
    model_type="deepseek_v3",
    defaults={
        "vocab_size": 129280,
        "hidden_size": 7168,
        "intermediate_size": 18432,
        "num_hidden_layers": 61,
        "num_attention_heads": 128,
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-6,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_rope_head_dim": 64,
        "qk_nope_head_dim": 128,
        "v_head_dim": 128,
        "rope_interleave": True,
        "first_k_dense_replace": 3,
        "n_routed_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 2048,
        "n_shared_experts": 1,
        "routed_scaling_factor": 2.5,
        "norm_topk_prob": True,
        "n_group": 8,
        "topk_group": 4,
    },
    settings=(
        common.SILU,
        common.NO_ATTENTION_BIAS,
        *common.SIZES,
        common.TIED,
        DraftLayers(),
        *shared_experts.settings(sigmoid_is_default=False),
        common.RMS_EPSILON,
        common.InnerEpsilon("the norms of the latent vectors"),
        _QueryRank("query_rank", "q_lora_rank", "attention.q_lora_rank", optional=True),
        Count("rank", "kv_lora_rank", "attention.kv_lora_rank"),
        Count("rope_size", "qk_rope_head_dim", "rope.dimension_count", most=limits.HEAD_SIZE),
        Check("rope_size", lambda m: m.rope_size % 2 == 0, "an even number, since values rotate in pairs"),
        FixedField("head_dim", lambda m: m.rope_size, because="transformers rotates that many: qk_rope_head_dim"),
        _KeySize("still_size", "qk_nope_head_dim", None, most=limits.HEAD_SIZE),
        _ValueSize("value_size", "v_head_dim", "attention.value_length_mla", most=limits.HEAD_SIZE),
        _ScaledRotation(("default", "dynamic", "yarn"), size="rope_size"),
        FixedKey("attention.temperature_scale", 0),
        NoWindow(),
    ),
    before=common.TOKENS,
    layer=(common.ATTENTION_NORM, *_ATTENTION, common.FEED_FORWARD_NORM, *shared_experts.FEED_FORWARD),
    after=common.FINAL_NORM,
)
