"""Makes nybble known to the *hosts*, transformers and diffusers, and to accelerate."""

import sys
from importlib import import_module

from torch import nn
from transformers import PreTrainedModel

from nybble.torch import _offloading
from nybble.torch._config import NybbleConfig
from nybble.torch._importing import when_imported
from nybble.torch._shortcuts import add_shortcuts
from nybble.torch._transformers import TransformersQuantizer
from nybble.torch._weight import QuantizedWeight

when_imported("diffusers.quantizers.auto", lambda _: import_module("nybble.torch._diffusers"))
when_imported("accelerate.utils.offload", _offloading.teach)


def make_ready(model: nn.Module, config: NybbleConfig | None = None) -> None:
    """The last step for a model that got quantized weights outside of a host's `from_pretrained`.

    It adds the shortcuts, and gives each host's model within it the quantizer that `save_pretrained` asks for.
    """
    add_shortcuts(model)
    config = config or NybbleConfig(None)
    diffusers_model = getattr(sys.modules.get("diffusers.models.modeling_utils"), "ModelMixin", ())
    for module in model.modules():
        if isinstance(module, PreTrainedModel) and _needs_quantizer(module):
            vars(module)["hf_quantizer"] = TransformersQuantizer(config)
        elif isinstance(module, diffusers_model) and _needs_quantizer(module):
            from nybble.torch._diffusers import DiffusersNybbleQuantizer

            DiffusersNybbleQuantizer(config).attach(module)  # type: ignore[arg-type]


def _needs_quantizer(model: nn.Module) -> bool:
    """Another library's quantizer stays, and its `save_pretrained` then refuses nybble's weights."""
    has_none = vars(model).get("hf_quantizer") is None
    return has_none and any(isinstance(weight, QuantizedWeight) for weight in model.parameters())
