"""The rows that many tables share."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from nybble._models.conversion import limits
from nybble._models.conversion.architectures.base import EMBEDDING, OUTPUT
from nybble._models.conversion.architectures.settings import (
    Check,
    Count,
    Derived,
    FixedField,
    FixedKey,
    Flag,
    Formula,
    Header,
    Hyperparameters,
    Number,
    Row,
)
from nybble._models.conversion.architectures.tensors import Indices, Size, Tensor, weight
from nybble._models.conversion.fields import Fields

_ANY_LENGTH_KEY = "nybble.any_length"
_ORIGINAL_CONTEXT_KEY = "nybble.context_length"


class Vocabulary(Count):
    """A file's vocabulary is as large as its embedding, whatever the key says."""

    def from_metadata(self, header: Header, model: Hyperparameters) -> None:
        if EMBEDDING not in header.shapes:
            raise ValueError(f"{header.origin}: tensor {EMBEDDING} is missing")
        if len(shape := header.shapes[EMBEDDING]) != 2 or not 0 < shape[0] <= self.most:
            raise ValueError(
                f"{header.origin}: tensor {EMBEDDING} has shape {list(shape)}; "
                f"expected a row for each of at most {self.most} tokens"
            )
        model.vocabulary = shape[0]


class Context(Count):
    """Sets `context` for llama.cpp, and `original_context` for transformers. A later row may shorten the first.

    `any_length` is whether the file is known to compute what the original does past the context too.
    """

    def from_config(self, config: Fields, model: Hyperparameters) -> None:
        super().from_config(config, model)
        model.original_context, model.any_length = model.context, True

    def to_metadata(self, model: Hyperparameters) -> dict[str, Any]:
        longer = model.original_context != model.context
        original = {_ORIGINAL_CONTEXT_KEY: np.uint32(model.original_context)} if longer else {}
        return {**super().to_metadata(model), **original, _ANY_LENGTH_KEY: model.any_length}

    def from_metadata(self, header: Header, model: Hyperparameters) -> None:
        super().from_metadata(header, model)
        model.original_context = header.count(_ORIGINAL_CONTEXT_KEY, model.context, most=self.most)
        model.any_length = header.flag(_ANY_LENGTH_KEY, False)

    def to_config(self, model: Hyperparameters) -> dict[str, Any]:
        return {self.fields[-1]: model.original_context}


class Tying(Flag):
    """Whether the token embedding is also the output layer, which a file then lacks."""

    def from_metadata(self, header: Header, model: Hyperparameters) -> None:
        model.tied = OUTPUT not in header.shapes


@dataclass(frozen=True)
class InnerEpsilon(Row):
    """For a model with a `place` where llama.cpp uses the norms' epsilon, and transformers always uses 1e-6.

    Published models have at most 1e-5. That moves values of about 1 by a few millionths.
    """

    place: str

    def from_config(self, config: Fields, model: Hyperparameters) -> None:
        difference = f"llama.cpp also uses it in {self.place}, where transformers uses 1e-06"
        if model.epsilon > 1e-5:
            raise model.invalid("epsilon", f"at most 1e-05, because {difference}")
        if model.epsilon != 1e-6:
            model.notes.append(f"rms_norm_eps is {model.epsilon}, and {difference}")


VOCABULARY = Vocabulary("vocabulary", "vocab_size", "vocab_size", most=limits.VOCABULARY)
TIED = Tying("tied", "tie_word_embeddings", None, default=False)
FEED_FORWARD = Count("feed_forward", "intermediate_size", "feed_forward_length")
SIZES = (
    VOCABULARY,
    Count("layers", "num_hidden_layers", "block_count", most=limits.LAYERS),
    Context("context", "max_position_embeddings", "context_length", most=limits.CONTEXT),
    Count("width", "hidden_size", "embedding_length"),
    FEED_FORWARD,
    Count("heads", "num_attention_heads", "attention.head_count", most=limits.HEADS),
)
RMS_EPSILON = Number("epsilon", "rms_norm_eps", "attention.layer_norm_rms_epsilon")
GROUPED_HEADS = (
    Count("kv_heads", "num_key_value_heads", "attention.head_count_kv", default=lambda m: m.heads),
    Check("kv_heads", lambda m: m.heads % m.kv_heads == 0, lambda m: f"a divisor of the {m.heads} attention heads"),
    Count("head_size", "head_dim", "attention.key_length", default=lambda m: m.width // m.heads, most=limits.HEAD_SIZE),
    Check("head_size", lambda m: m.head_size % 2 == 0, lambda m: f"an even head size, not {m.head_size}"),
    FixedKey("attention.value_length", lambda m: m.head_size, written=np.uint32),
    Derived("queries", lambda m: m.heads * m.head_size),
    Derived("keys", lambda m: m.kv_heads * m.head_size),
)
PLAIN_HEADS = (
    Check("heads", lambda m: m.width % m.heads == 0, lambda m: f"a divisor of the width, {m.width}"),
    FixedKey("attention.head_count_kv", lambda m: m.heads),
    FixedKey("attention.key_length", lambda m: m.width // m.heads),
    FixedKey("attention.value_length", lambda m: m.width // m.heads),
)
"""For a model whose heads divide its width among them, each with keys of its own."""
HEADS_FILL_WIDTH = Check(
    "head_size",
    lambda m: m.queries == m.width,
    lambda m: f"hidden_size / num_attention_heads, which llama.cpp assumes for {m.architecture}",
)
DECODER = (*SIZES, TIED, RMS_EPSILON, *GROUPED_HEADS)
"""The sizes of a model like Llama."""
SILU = FixedField("hidden_act", "silu", "swish")
TANH_GELUS = ("gelu_new", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_fast", "gelu_accurate")
NO_ATTENTION_BIAS = FixedField("attention_bias", False)


def expert_counts(*fields: str) -> tuple[Count | Check, ...]:
    """Sets `experts`, whose number has these names in a config, and `experts_used` by each token."""
    return (
        Count("experts", fields, "expert_count", most=limits.EXPERTS),
        Count("experts_used", "num_experts_per_tok", "expert_used_count", most=limits.EXPERTS),
        Check(
            "experts_used",
            lambda m: m.experts_used <= m.experts,
            lambda m: f"at most the number of experts, {m.experts}",
        ),
    )


TOKENS = weight("token_embd", "model.embed_tokens", "vocabulary", "width")


def norm(name: str, module: str, size: Size = "width", **steps: Any) -> Tensor:
    return weight(name, module, size, **steps)[0]


ATTENTION_NORM = norm("attn_norm", "input_layernorm")
FEED_FORWARD_NORM = norm("ffn_norm", "post_attention_layernorm")
FINAL_NORM = (norm("output_norm", "model.norm"),)


def attention(
    *,
    bias: bool | str = False,
    output_bias: bool | str = False,
    interleaved: bool = False,
    norms: tuple[Tensor, ...] = (),
) -> tuple[Tensor, ...]:
    """Q, K, V and the output. `norms` are those of Q and of K, if they have any.

    transformers rotates the two halves of a head against each other. Where llama.cpp rotates neighbours instead, the
    rows of the halves are `interleaved`.
    """

    def pairs(heads: str) -> Formula | None:
        return (lambda m: _interleaved(getattr(m, heads), m.head_size)) if interleaved else None

    return (
        *weight("attn_q", "self_attn.q_proj", "queries", "width", bias=bias, rows=pairs("heads")),
        *norms[:1],
        *weight("attn_k", "self_attn.k_proj", "keys", "width", bias=bias, rows=pairs("kv_heads")),
        *norms[1:],
        *weight("attn_v", "self_attn.v_proj", "keys", "width", bias=bias),
        *weight("attn_output", "self_attn.o_proj", "width", "queries", bias=output_bias),
    )


def _interleaved(heads: int, head_size: int) -> Indices:
    return np.arange(heads * head_size).reshape(heads, 2, -1).swapaxes(1, 2).ravel()


def head_norms(**steps: Any) -> tuple[Tensor, ...]:
    """Norms that apply to each head of Q and of K."""
    return tuple(norm(f"attn_{part}_norm", f"self_attn.{part}_norm", "head_size", **steps) for part in "qk")


def gated_mlp(
    module: str = "mlp", inner: Size = "feed_forward", *, suffix: str = "", bias: bool | str = False
) -> tuple[Tensor, ...]:
    return (
        *weight(f"ffn_gate{suffix}", f"{module}.gate_proj", inner, "width", bias=bias),
        *weight(f"ffn_up{suffix}", f"{module}.up_proj", inner, "width", bias=bias),
        *weight(f"ffn_down{suffix}", f"{module}.down_proj", "width", inner, bias=bias),
    )


def routed_experts(inner: str, parts: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")) -> tuple[Tensor, ...]:
    """A router and its experts. `parts` names each expert's gate, up and down in a checkpoint that keeps them apart."""

    def stack(name: str, parameter: str, part: str, *shape: Size, rows: Formula | None = None) -> Tensor:
        names = f"ffn_{name}_exps.weight", f"mlp.experts.{parameter}"
        return Tensor(*names, ("experts", *shape), stack=True, per_expert=f"mlp.experts.*.{part}.weight", rows=rows)

    def both(model: Hyperparameters) -> Any:
        return 2 * getattr(model, inner)

    gate, up, down = parts
    return (
        *weight("ffn_gate_inp", "mlp.gate", "experts", "width"),
        stack("gate", "gate_up_proj", gate, both, "width", rows=lambda m: np.arange(both(m) // 2)),
        stack("up", "gate_up_proj", up, both, "width", rows=lambda m: np.arange(both(m) // 2, both(m))),
        stack("down", "down_proj", down, "width", inner),
    )
