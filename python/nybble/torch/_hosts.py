"""Makes nybble known to the *hosts*, transformers and diffusers, and to accelerate and sentence-transformers."""

import sys
from importlib import import_module

from torch import nn
from transformers import PreTrainedModel

from nybble.torch import _offloading, _sentence_transformers
from nybble.torch._config import NybbleConfig
from nybble.torch._importing import when_imported
from nybble.torch._saving import extend_saving
from nybble.torch._shortcuts import add_shortcuts
from nybble.torch._transformers import TransformersQuantizer
from nybble.torch._weight import has_quantized_weights

_DIFFUSERS_MODELS = "diffusers.models.modeling_utils"


def make_ready(model: nn.Module, config: NybbleConfig | None = None) -> None:
    """The last step for a model that got quantized weights outside of a host's `from_pretrained`."""
    add_shortcuts(model)
    for module in model.modules():
        _give_quantizer(module, config)


def _give_quantizer(model: nn.Module, config: NybbleConfig | None = None) -> None:
    """A host's model is saved by its quantizer. Another library's stays, and then refuses nybble's weights."""
    hosts = PreTrainedModel, getattr(sys.modules.get(_DIFFUSERS_MODELS), "ModelMixin", PreTrainedModel)
    if not isinstance(model, hosts) or vars(model).get("hf_quantizer") is not None or not has_quantized_weights(model):
        return
    config = config or NybbleConfig(None)
    if isinstance(model, PreTrainedModel):
        vars(model)["hf_quantizer"] = TransformersQuantizer(config)
    else:
        from nybble.torch._diffusers import DiffusersNybbleQuantizer

        DiffusersNybbleQuantizer(config).attach(model)  # type: ignore[arg-type]


extend_saving(PreTrainedModel, _give_quantizer)
when_imported(_DIFFUSERS_MODELS, lambda own: extend_saving(own.ModelMixin, _give_quantizer))
when_imported("diffusers.quantizers.auto", lambda _: import_module("nybble.torch._diffusers"))
when_imported("accelerate.utils.offload", _offloading.teach)
when_imported("sentence_transformers.base.modules.dense", _sentence_transformers.teach)
