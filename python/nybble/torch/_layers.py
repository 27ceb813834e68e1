"""Finds a model's weights, who shares each, and which of them can be quantized."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from nybble.torch import _experts
from nybble.torch._kernels import FLOAT_TYPES
from nybble.torch._rows import ReadOnlyRows
from nybble.torch._weight import QuantizedWeight

Filter = Callable[[nn.Module, str], bool]
FILTERED = "the filter left it out"

_POSITIONS = re.compile(r"position|(^|_)(pos|wpe|rel|relative|token_type|segment)(_|$)")
_ADAPTERS = re.compile(r"(^|\.)(lora_\w+|modules_to_save|prompt_encoder)(\.|$)")
_ROUTERS = ("gate", "shared_expert_gate")
_TASK_HEADS = ("classifier", "score", "qa_outputs")
# The layers of these packages derive from torch's, but compute on the weight's values in order to round them.
_QUANTIZING_PACKAGES = ("bitsandbytes.", "torch.ao.", "torchao.", "transformers.integrations.")
_ATTENTION_WEIGHTS = ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight")
# These classes multiply their experts by themselves, in ways that a quantized weight serves. Each has the names of its
# weights, and whether they are transposed.
_OWN_EXPERTS = {
    "DbrxExpertGLU": {"w1": False, "v1": False, "w2": False},
    "InklingSharedExperts": {"gate_proj": False, "up_proj": False, "down_proj": False},
    "JetMoeParallelExperts": {"weight": False},
    "Llama4TextExperts": {"gate_up_proj": True, "down_proj": True},
}
# These classes compute on the values of some of their layers' weights, which therefore stay floats.
_POSITION_BIASES = ("rel_pos_bias", "rel_pos_x_bias", "rel_pos_y_bias")
_READERS = {
    "LayoutLMv2Encoder": _POSITION_BIASES,
    "LayoutLMv3Encoder": _POSITION_BIASES,
    "LSHSelfAttention": ("query_key", "value"),  # Reformer's, once it has generated more than a chunk.
    "MobileBertLMPredictionHead": ("dense", "decoder"),
}


@dataclass(frozen=True)
class Use:
    """A place where a weight is a parameter."""

    module: nn.Module
    path: str
    """The module's name in the model."""
    attribute: str

    @property
    def name(self) -> str:
        return f"{self.path}.{self.attribute}" if self.path else self.attribute

    @property
    def weight(self) -> torch.Tensor:
        weight: torch.Tensor = getattr(self.module, self.attribute)
        return weight

    @property
    def is_stack(self) -> bool:
        if _experts.is_experts(self.module):
            return self.attribute in _experts.stack_names(self.module)
        return self.attribute in self._own_experts and self.weight.ndim == 3

    @property
    def _own_experts(self) -> dict[str, bool]:
        return _OWN_EXPERTS.get(type(self.module).__name__, {})

    @property
    def is_matrix(self) -> bool:
        """Whether it is the weight of a linear layer or an embedding, a projection of torch's attention, or experts."""
        if self.attribute in self._own_experts:
            return not self.is_stack
        if isinstance(self.module, nn.MultiheadAttention):
            return self.attribute in _ATTENTION_WEIGHTS
        return self.attribute == "weight" and isinstance(self.module, nn.Linear | Conv1D | nn.Embedding)

    @property
    def is_table(self) -> bool:
        return isinstance(self.module, nn.Embedding)

    @property
    def transposed(self) -> bool:
        """Whether the inputs run along the weight's last axis but one."""
        if self.is_stack and _experts.is_experts(self.module):
            return bool(self.module.is_transposed)
        return self._own_experts.get(self.attribute, isinstance(self.module, Conv1D))


def weights_of(model: nn.Module) -> list[list[Use]]:
    """The uses of each parameter of two or more axes. Parameters over the same values count as one."""
    found: dict[object, list[Use]] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        for attribute, weight in module.named_parameters(recurse=False, remove_duplicate=False):
            if not nn.parameter.is_lazy(weight) and weight.ndim >= 2:
                found.setdefault(identity(weight), []).append(Use(module, path, attribute))
    return list(found.values())


def is_plain(tensor: torch.Tensor) -> bool:
    return type(tensor) in (nn.Parameter, torch.Tensor, ReadOnlyRows) and tensor.layout == torch.strided


def is_foreign(use: Use) -> bool:
    """Whether the layer is one of another quantizer's."""
    return type(use.module).__module__.startswith(_QUANTIZING_PACKAGES)


def identity(weight: torch.Tensor) -> object:
    """A key that is equal for two tensors over the same values."""
    if is_plain(weight) and weight.data_ptr():
        return weight.device, weight.data_ptr(), weight.shape, weight.stride(), weight.dtype
    return id(weight)


def reason_to_leave(model: nn.Module, uses: list[Use], filter: Filter | None, loading: bool = False) -> str | None:
    """Why a weight must stay as it is, or None. A shared weight stays shared, so a reason in one use holds for all.

    `loading` says that the model's values are yet to come, so that being on the meta device is no reason.
    """
    for use in uses:
        for reason in _reasons(model, use, filter, loading):
            return reason if use is uses[0] else f"as {use.name}, {reason}"
    if len({use.transposed for use in uses}) > 1:
        return "its layers multiply it along different axes"
    return None


def _reasons(model: nn.Module, use: Use, filter: Filter | None, loading: bool) -> Iterator[str]:
    weight, parts = use.weight, use.path.split(".")
    if isinstance(weight, QuantizedWeight):
        yield f"it is {weight.format} already"
    if not (use.is_stack or use.is_matrix):
        yield f"it is not the weight of a linear layer, an embedding or experts, but is in {type(use.module).__name__}"
    if filter is not None and not filter(use.module, use.path):
        yield FILTERED
    if is_foreign(use):
        yield f"its layer is another quantizer's {type(use.module).__name__}; start from the float model"
    if not is_plain(weight):
        yield f"it is not a plain, dense parameter, but a {type(weight).__name__} of layout {weight.layout}"
    if weight.dtype not in FLOAT_TYPES:
        yield f"its type is {weight.dtype}, not float32, float16 or bfloat16"
    if weight.is_meta and not loading:
        yield "it is on meta, as a weight is when offloaded or not yet loaded; load the whole model into memory"
    if not (weight.is_cpu or weight.is_cuda or weight.is_meta):
        yield f"it is on {weight.device}, not the CPU or a CUDA device"
    if weight.numel() == 0 or weight.ndim != (3 if use.is_stack else 2):
        yield "it is empty, or does not have its layer's usual axes"
    if _ADAPTERS.search(use.path) or (weight.requires_grad and hasattr(model, "peft_config")):
        yield "it belongs to an adapter, which is there to be trained"
    if use.is_table and use.module.max_norm is not None:
        yield "max_norm rewrites its rows"
    if use.is_table and _POSITIONS.search(parts[-1]):
        yield "a table of positions or segments is small, and its error would reach every token"
    for index, part in enumerate(parts):
        owner = model.get_submodule(".".join(parts[:index]))
        if part == "router" or (part in _ROUTERS and hasattr(owner, "experts")):
            yield "a router is small, and its error would change the choice of experts"
        if part in _TASK_HEADS and isinstance(owner, PreTrainedModel):
            yield "a task's head is small, and is trained along with an adapter"
        if part in _READERS.get(type(owner).__name__, ()):
            yield f"{type(owner).__name__} computes on its values"
