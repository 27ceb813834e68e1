"""GPT-2: layer norms, a table of positions, and linear layers that transformers keeps transposed."""

from typing import Any

from nybble._models.conversion import limits
from nybble._models.conversion.architectures import common
from nybble._models.conversion.architectures.attention import NoWindow
from nybble._models.conversion.architectures.base import Architecture
from nybble._models.conversion.architectures.settings import Count, FixedField, Hyperparameters, Number
from nybble._models.conversion.architectures.tensors import weight


class _Inner(Count):
    """Published configs leave the usual width of the feed-forward layer unset."""

    def to_config(self, model: Hyperparameters) -> dict[str, Any]:
        return {} if model.feed_forward == 4 * model.width else super().to_config(model)


GPT2 = Architecture(
    name="gpt2",
    model_type="gpt2",
    defaults={
        "vocab_size": 50257,
        "n_embd": 768,
        "n_layer": 12,
        "n_head": 12,
        "n_positions": 1024,
        "layer_norm_epsilon": 1e-5,
        "tie_word_embeddings": True,
    },
    settings=(
        FixedField("activation_function", *common.TANH_GELUS),
        FixedField("scale_attn_weights", True),
        FixedField("scale_attn_by_inverse_layer_idx", False),
        FixedField("add_cross_attention", False),
        common.VOCABULARY,
        common.TIED,
        # transformers also takes the names that other models use, and prefers them.
        Count("layers", ("num_hidden_layers", "n_layer"), "block_count", most=limits.LAYERS),
        common.Context("context", ("max_position_embeddings", "n_positions"), "context_length", most=limits.CONTEXT),
        Count("width", ("hidden_size", "n_embd"), "embedding_length"),
        _Inner("feed_forward", "n_inner", "feed_forward_length", default=lambda m: 4 * m.width),
        Count("heads", ("num_attention_heads", "n_head"), "attention.head_count", most=limits.HEADS),
        *common.PLAIN_HEADS,
        Number("epsilon", "layer_norm_epsilon", "attention.layer_norm_epsilon"),
        NoWindow(),
    ),
    base_prefix="transformer.",
    layers_module="transformer.h",
    dropped={r".*\.attn\.(masked_)?bias$": ""},
    before=(
        *weight("token_embd", "transformer.wte", "vocabulary", "width"),
        *weight("position_embd", "transformer.wpe", "context", "width"),
    ),
    layer=(
        *weight("attn_norm", "ln_1", "width", bias=True),
        *weight("attn_qkv", "attn.c_attn", lambda m: 3 * m.width, "width", bias=True, transposed=True),
        *weight("attn_output", "attn.c_proj", "width", "width", bias=True, transposed=True),
        *weight("ffn_norm", "ln_2", "width", bias=True),
        *weight("ffn_up", "mlp.c_fc", "feed_forward", "width", bias=True, transposed=True),
        *weight("ffn_down", "mlp.c_proj", "width", "feed_forward", bias=True, transposed=True),
    ),
    after=weight("output_norm", "transformer.ln_f", "width", bias=True),
)
