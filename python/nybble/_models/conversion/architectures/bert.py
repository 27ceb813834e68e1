"""BERT: an encoder, whose result is a vector for each token. Its layer norms follow each sum."""

from typing import Any

from nybble._models.conversion.architectures import common
from nybble._models.conversion.architectures.base import Architecture
from nybble._models.conversion.architectures.settings import (
    Count,
    FixedField,
    FixedKey,
    Header,
    Hyperparameters,
    Number,
    Row,
)
from nybble._models.conversion.architectures.tensors import weight
from nybble._models.conversion.fields import Fields

_TANH_KEY = "nybble.tanh_gelu"


class _Gelu(Row):
    """llama.cpp approximates GELU by tanh, whichever the model has. Nearly every BERT has the exact one."""

    def from_config(self, config: Fields, model: Hyperparameters) -> None:
        model.tanh = config.choice("hidden_act", "gelu", "gelu_python", *common.TANH_GELUS) in common.TANH_GELUS

    def to_metadata(self, model: Hyperparameters) -> dict[str, Any]:
        return {_TANH_KEY: True} if model.tanh else {}

    def from_metadata(self, header: Header, model: Hyperparameters) -> None:
        model.tanh = header.flag(_TANH_KEY, False)

    def to_config(self, model: Hyperparameters) -> dict[str, Any]:
        return {"hidden_act": common.TANH_GELUS[0] if model.tanh else "gelu"}


class _BothWays(FixedKey):
    def from_config(self, config: Fields, model: Hyperparameters) -> None:
        for field in ("is_decoder", "is_causal"):
            config.absent(field, "a BERT is converted as an encoder")

    def from_metadata(self, header: Header, model: Hyperparameters) -> None:
        header.choice(model.key(self.key), False, required=True)  # Without the key, llama.cpp is causal.


BERT = Architecture(
    name="bert",
    model_type="bert",
    defaults={
        "vocab_size": 30522,
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "max_position_embeddings": 512,
        "type_vocab_size": 2,
        "layer_norm_eps": 1e-12,
    },
    settings=(
        FixedField("add_cross_attention", False),
        _BothWays("attention.causal", False, written=bool),
        FixedField("position_embedding_type", "absolute"),
        _Gelu(),
        *common.SIZES,
        *common.PLAIN_HEADS,
        Count("token_types", "type_vocab_size", "tokenizer.ggml.token_type_count"),
        Number("epsilon", "layer_norm_eps", "attention.layer_norm_epsilon"),
    ),
    output=None,
    arguments={"add_pooling_layer": False},
    base_prefix="",
    layers_module="encoder.layer",
    renames={r"^bert\.": "", r"LayerNorm\.gamma$": "LayerNorm.weight", r"LayerNorm\.beta$": "LayerNorm.bias"},
    dropped={
        r"embeddings\.(position|token_type)_ids$|pooler\.": "",
        r"cls\.": "the heads for pretraining were left out, so the model gives vectors and does not fill in masks",
    },
    before=(
        *weight("token_embd", "embeddings.word_embeddings", "vocabulary", "width"),
        *weight("token_types", "embeddings.token_type_embeddings", "token_types", "width"),
        *weight("position_embd", "embeddings.position_embeddings", "context", "width"),
        *weight("token_embd_norm", "embeddings.LayerNorm", "width", bias=True),
    ),
    layer=(
        *weight("attn_q", "attention.self.query", "width", "width", bias=True),
        *weight("attn_k", "attention.self.key", "width", "width", bias=True),
        *weight("attn_v", "attention.self.value", "width", "width", bias=True),
        *weight("attn_output", "attention.output.dense", "width", "width", bias=True),
        *weight("attn_output_norm", "attention.output.LayerNorm", "width", bias=True),
        *weight("ffn_up", "intermediate.dense", "feed_forward", "width", bias=True),
        *weight("ffn_down", "output.dense", "width", "feed_forward", bias=True),
        *weight("layer_output_norm", "output.LayerNorm", "width", bias=True),
    ),
    after=(),
)
