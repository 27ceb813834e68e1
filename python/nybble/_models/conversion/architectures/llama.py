"""Llama: RMS norms, rotary positions, grouped queries and a gated feed-forward layer."""

import math

import numpy as np

from nybble._models.conversion.architectures import common
from nybble._models.conversion.architectures.attention import NoWindow
from nybble._models.conversion.architectures.base import Architecture
from nybble._models.conversion.architectures.rope import ROPE_TYPES, Rotation
from nybble._models.conversion.architectures.settings import Header, Hyperparameters, Presence, Row


class _UsualScale(Row):
    """The file can give attention another scale, and builds of llama.cpp differ on whether they heed it."""

    def from_metadata(self, header: Header, model: Hyperparameters) -> None:
        key, usual = model.key("attention.scale"), model.head_size**-0.5
        if not np.array_equal(header.get(key, 0), 0) and not math.isclose(header.number(key), usual, rel_tol=1e-6):
            raise header.invalid(key, f"0 or the usual 1 / sqrt(head size), {usual:.7g}")


DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
}
ROTATION = Rotation((*ROPE_TYPES, "llama3"))
USUAL_SCALE = _UsualScale()
SETTINGS = (common.SILU, *common.DECODER, ROTATION, USUAL_SCALE)
"""What all the files that call themselves llama have in common."""
BIASES = (
    Presence("attention_bias", "attention_bias", "blk.0.attn_q.bias", default=False),
    Presence("mlp_bias", "mlp_bias", "blk.0.ffn_up.bias", default=False),
)

LLAMA = Architecture(
    name="llama",
    model_type="llama",
    defaults=DEFAULTS,
    settings=(*SETTINGS, NoWindow(), *BIASES),
    before=common.TOKENS,
    layer=(
        common.ATTENTION_NORM,
        *common.attention(bias="attention_bias", output_bias="attention_bias", interleaved=True),
        common.FEED_FORWARD_NORM,
        *common.gated_mlp(bias="mlp_bias"),
    ),
    after=common.FINAL_NORM,
)
