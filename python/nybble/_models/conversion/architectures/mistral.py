"""Mistral: Llama without biases, and with a sliding window. Its files call themselves llama."""

from typing import Any

from nybble._models.conversion.architectures import common, llama
from nybble._models.conversion.architectures.attention import (
    SLIDING_LAYERS_KEY,
    Attention,
    OwnWindow,
    listed_layers,
    window_size,
)
from nybble._models.conversion.architectures.base import Architecture
from nybble._models.conversion.fields import Fields


class _Window(OwnWindow):
    """transformers' Mistral has the window in every layer, and its Ministral in those that the config lists."""

    def attention_of(self, config: Fields, layers: int) -> Attention:
        if (window := window_size(config)) is None:
            return Attention.without_window(config, layers, None)
        return Attention.with_window(config, window, listed_layers(config, layers) or (True,) * layers)

    def fields_for(self, attention: Attention) -> dict[str, Any]:
        return {} if all(attention.sliding) else {"model_type": "ministral", "layer_types": attention.layer_types()}


DEFAULTS = llama.DEFAULTS | {"intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072}

MISTRAL = Architecture(
    name="llama",
    model_type="mistral",
    claims=lambda metadata: SLIDING_LAYERS_KEY in metadata,
    defaults=DEFAULTS | {"sliding_window": 4096},
    settings=(*llama.SETTINGS, _Window()),
    before=common.TOKENS,
    layer=(common.ATTENTION_NORM, *common.attention(interleaved=True), common.FEED_FORWARD_NORM, *common.gated_mlp()),
    after=common.FINAL_NORM,
)
