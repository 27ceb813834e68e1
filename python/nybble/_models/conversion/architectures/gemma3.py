"""Gemma 3: Gemma 2 with norms on the heads of Q and K, and another rotation in the layers that have the window."""

from typing import Any

import numpy as np

from nybble._models.conversion.architectures import common, gemma2
from nybble._models.conversion.architectures.attention import FULL, SLIDING, NativeWindow
from nybble._models.conversion.architectures.base import Architecture
from nybble._models.conversion.architectures.rope import Rotation, rope_base
from nybble._models.conversion.architectures.settings import FixedKey, Header, Hyperparameters, Number
from nybble._models.conversion.architectures.tensors import PLUS_ONE
from nybble._models.conversion.fields import Fields

_LOCAL_BASE_KEY = "rope.freq_base_swa"


class _Rotations(Rotation):
    """`rope` is that of the layers with full attention. The others have a `local_base`, and no scaling."""

    def section(self, config: Fields) -> Fields:
        full = config.section("rope_parameters").section(FULL)
        scaling = config.section("rope_scaling")
        origin = scaling.origin if scaling.values else full.origin
        return Fields({**(full.values or {"rope_type": "default"}), **scaling.values}, origin)

    def from_config(self, config: Fields, model: Hyperparameters) -> None:
        super().from_config(config, model)
        local = config.section("rope_parameters").section(SLIDING)
        kind = "rope_type" if "rope_type" in local else "type"
        local.choice(kind, "default", because="llama.cpp scales only the layers with full attention")
        source = (local, "rope_theta") if "rope_theta" in local else (config, "rope_local_base_freq")
        model.local_base = rope_base(*source)

    def to_metadata(self, model: Hyperparameters) -> dict[str, Any]:
        return {**super().to_metadata(model), _LOCAL_BASE_KEY: np.float32(model.local_base)}

    def from_metadata(self, header: Header, model: Hyperparameters) -> None:
        super().from_metadata(header, model)
        model.local_base = rope_base(header, model.key(_LOCAL_BASE_KEY))

    def to_config(self, model: Hyperparameters) -> dict[str, Any]:
        local = {"rope_type": "default", "rope_theta": model.local_base}
        return {"rope_parameters": {FULL: super().to_config(model)["rope_parameters"], SLIDING: local}}


GEMMA3 = Architecture(
    name="gemma3",
    model_type="gemma3_text",
    with_tower={"gemma3": {"tie_word_embeddings": True}},
    defaults=gemma2.DEFAULTS | {"vocab_size": 262208, "max_position_embeddings": 131072, "rope_theta": 1e6},
    settings=(
        *gemma2.settings(layers_of_27b=62),
        _Rotations(("default", "linear", "proportional")),
        FixedKey("rope.scaling.type", "none", "linear"),
        NativeWindow(period=6, period_field="sliding_window_pattern"),
        Number("logit_cap", "final_logit_softcapping", "final_logit_softcapping", optional=True),
    ),
    before=common.TOKENS,
    layer=gemma2.layer(common.head_norms(values=PLUS_ONE)),
    after=gemma2.FINAL_NORM,
)
