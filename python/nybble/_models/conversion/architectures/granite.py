"""Granite: Llama with factors on the embedding, on attention's scores, on each part's output and on the logits."""

from dataclasses import replace

from nybble._models.conversion.architectures import common, llama
from nybble._models.conversion.architectures.attention import NoWindow
from nybble._models.conversion.architectures.settings import FixedKey, Number

GRANITE = replace(
    llama.LLAMA,
    name="granite",
    model_type="granite",
    defaults=llama.DEFAULTS | {"attention_multiplier": 1.0, "logits_scaling": 1.0},
    settings=(
        common.SILU,
        *common.DECODER,
        llama.ROTATION,
        FixedKey("rope.scaling.finetuned", True),  # For Granite, false means that nothing rotates.
        NoWindow(),
        *llama.BIASES,
        Number("embedding_factor", "embedding_multiplier", "embedding_scale", default=1.0),
        Number("score_factor", "attention_multiplier", "attention.scale", key_default=lambda m: m.head_size**-0.5),
        Number("residual_factor", "residual_multiplier", "residual_scale", default=1.0),
        Number("logit_divisor", "logits_scaling", "logit_scale"),
    ),
)
