"""SmolLM3: Llama in which every fourth layer does not rotate its queries and keys."""

from nybble._models.conversion.architectures import common, llama, mistral, qwen2
from nybble._models.conversion.architectures.attention import Attention, listed_layers, periodic, window_size
from nybble._models.conversion.architectures.base import Architecture
from nybble._models.conversion.architectures.rope import Rotation
from nybble._models.conversion.architectures.settings import FixedField, Hyperparameters, Row
from nybble._models.conversion.fields import Fields

_PERIOD = 4


class _EveryFourthLayer(Row):
    def from_config(self, config: Fields, model: Hyperparameters) -> None:
        # Despite its name, the list has a 1 for each layer that rotates.
        if (field := "no_rope_layers") in config:
            rotating = tuple(map(bool, config.list_of(field, int, "a list of integers")[: model.layers]))
        else:
            rotating = periodic(config.count(field := "no_rope_layer_interval", _PERIOD), model.layers)
        if rotating != periodic(_PERIOD, model.layers):
            raise config.invalid(field, "no rotation in just every fourth layer, which llama.cpp assumes")


class _Window(qwen2.QwenWindow):
    """Unless the layers are listed, a switch gives the window to those that do not rotate."""

    def attention_of(self, config: Fields, layers: int) -> Attention:
        if (sliding := listed_layers(config, layers)) is None:
            sliding = tuple(config.flag("use_sliding_window", False) and not each for each in periodic(_PERIOD, layers))
        return Attention.with_window(config, window_size(config), sliding)


SMOLLM3 = Architecture(
    name="smollm3",
    model_type="smollm3",
    defaults={
        **llama.DEFAULTS,
        "vocab_size": 128256,
        "hidden_size": 2048,
        "num_hidden_layers": 36,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
    },
    settings=(
        common.SILU,
        common.NO_ATTENTION_BIAS,
        FixedField("mlp_bias", False),
        *common.DECODER,
        Rotation(),
        _EveryFourthLayer(),
        _Window(),
    ),
    before=common.TOKENS,
    layer=mistral.MISTRAL.layer,
    after=common.FINAL_NORM,
)
