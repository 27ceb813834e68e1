"""Qwen 2: Llama with biases on Q, K and V."""

from typing import Any

from nybble._models.conversion.architectures import common, llama
from nybble._models.conversion.architectures.attention import Attention, OwnWindow, listed_layers, window_size
from nybble._models.conversion.architectures.base import Architecture
from nybble._models.conversion.architectures.rope import Rotation
from nybble._models.conversion.fields import Fields


class QwenWindow(OwnWindow):
    """A switch turns the window on. It is in the last layers, unless the layers are listed."""

    def attention_of(self, config: Fields, layers: int) -> Attention:
        window = window_size(config) if config.flag("use_sliding_window", False) else None
        if (sliding := listed_layers(config, layers)) is None:
            full_layers = layers if window is None else config.typed("max_window_layers", int, "an integer", 28)
            sliding = tuple(layer >= full_layers for layer in range(layers))
        return Attention.with_window(config, window, sliding)

    def fields_for(self, attention: Attention) -> dict[str, Any]:
        return {"use_sliding_window": True, "layer_types": attention.layer_types()} if attention.sliding else {}


DEFAULTS = llama.DEFAULTS | {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
}

QWEN2 = Architecture(
    name="qwen2",
    model_type="qwen2",
    defaults=DEFAULTS,
    settings=(common.SILU, *common.DECODER, common.HEADS_FILL_WIDTH, Rotation(), QwenWindow()),
    before=common.TOKENS,
    layer=(common.ATTENTION_NORM, *common.attention(bias=True), common.FEED_FORWARD_NORM, *common.gated_mlp()),
    after=common.FINAL_NORM,
)
