"""A transformers model filled from a folder of safetensors, which another program may have quantized."""

import copy
import itertools
import math
import os
import re
import warnings
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open
from torch import nn
from transformers import AutoConfig, GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from nybble._models.conversion import quantized, shards
from nybble._models.conversion.adapter.settings import CONFIG_FILE
from nybble._models.conversion.checkpoint import check_readable
from nybble._models.conversion.fields import Fields
from nybble._models.conversion.locate import local_folder
from nybble._models.conversion.quantized.stored import FLOATS, QuantizedTensor, invalid
from nybble._models.conversion.shards import StoredTensor
from nybble._text import printable
from nybble.torch._coded_layers import read_codes
from nybble.torch._config import NAME
from nybble.torch._hosts import make_ready
from nybble.torch._kernels import FLOAT_TYPES
from nybble.torch._unread import Matrices, Unread
from nybble.torch._weight import QuantizedWeight, _suited

_MOST_DECODED = 0.05
"""The share of the quantized weights that may become floats without a warning. Routers are well below it."""
_OLD_MASKS = re.compile(r"(attn|attention)\.(masked_bias|bias|causal_mask)$")
"""Earlier releases of transformers saved these constants beside the weights."""


@torch.inference_mode(False)  # In that mode, torch would not break its operators into those that an `Unread` knows.
def load_checkpoint(
    name: str | os.PathLike[str], activations: str, dtype: torch.dtype | None, revision: str | None
) -> PreTrainedModel:
    """Checks the settings before it fetches the weights, so a refusal needs no download."""
    folder, fetch = local_folder(name, revision)
    if (folder / CONFIG_FILE).exists():
        raise ValueError(f"{os.fspath(name)} has an adapter; load its base model, and give that to PEFT")
    if not (folder / "config.json").exists():
        raise FileNotFoundError(
            f"{folder} has no config.json; expected a model as transformers saves it, or a GGUF file"
        )
    fields = Fields.read(folder / "config.json")
    settings = quantized.settings_of(folder, fields)
    is_own = settings is not None and settings.get("quant_method") == NAME
    check_readable(folder, None if is_own else settings)
    kind = _class_of(fields)
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    fetch(shards.shard_names(folder, fields))
    if is_own:
        model = kind.from_pretrained(folder, dtype=dtype)
        _set_activations(model, activations)
    else:
        tensors = quantized.read_layers(settings, shards.list_tensors(folder, fields))
        dtype = dtype or (config.dtype if config.dtype in FLOAT_TYPES else torch.float32)
        model = _filled(kind, _without_quantization(config), dtype, tensors, folder, matrices := Matrices())
        _warn_of_floats(matrices, read_codes(model, activations))
        make_ready(model)
    model.name_or_path = model.config.name_or_path = os.fspath(name)
    return model


def _class_of(config: Fields) -> type[PreTrainedModel]:
    """The class that saved the checkpoint, or else the one that generates text. No code of the checkpoint's is run."""
    if (model_type := config.text("model_type")) not in transformers.CONFIG_MAPPING:
        raise config.invalid("model_type", f"one that transformers {transformers.__version__} has")
    config_class = transformers.CONFIG_MAPPING[model_type]
    for name in config.list_of("architectures", str, "a list of class names", []):
        kind = getattr(transformers, name, None)
        if isinstance(kind, type) and issubclass(kind, PreTrainedModel) and kind.config_class is config_class:
            return kind
    if config_class not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise config.invalid("architectures", f"the name of a class that transformers has for {model_type}")
    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[config_class]  # type: ignore[return-value]


def _without_quantization(config: PreTrainedConfig) -> PreTrainedConfig:
    for part in (config, *(getattr(config, name, None) for name in config.sub_configs)):
        if part is not None:
            for key in ("quantization_config", "compression_config"):
                vars(part).pop(key, None)
    return config


def _set_activations(model: nn.Module, activations: str) -> None:
    """With the default, each weight keeps what it was saved with."""
    for weight in model.parameters():
        if isinstance(weight, QuantizedWeight) and activations != "auto":
            weight._activations = _suited(activations, weight.quantized)


def _filled(
    kind: type[PreTrainedModel],
    config: PreTrainedConfig,
    dtype: torch.dtype,
    tensors: dict[str, StoredTensor],
    folder: Path,
    matrices: Matrices,
) -> PreTrainedModel:
    """Has transformers load the floats, and an `Unread` for each quantized weight."""
    with torch.device("meta"):
        skeleton = kind(copy.deepcopy(config))
    has_generation = (folder / "generation_config.json").exists()
    loaded: Any = kind.from_pretrained(
        None,
        config=config,
        state_dict=_state(skeleton, tensors, dtype, matrices),
        dtype=dtype,
        generation_config=GenerationConfig.from_pretrained(folder)
        if has_generation
        else GenerationConfig.from_model_config(config),
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # They are refused below, by name.
    )
    model: PreTrainedModel = loaded[0]
    _check_loading(model, loaded[1], folder)
    return model


def _state(
    skeleton: nn.Module, tensors: dict[str, StoredTensor], dtype: torch.dtype, matrices: Matrices
) -> dict[str, torch.Tensor]:
    """A checkpoint's names may have another prefix than the model's, so layers are recognized by their last parts."""
    turned = tuple(f"{_last(name, 2)}.weight" for name, each in skeleton.named_modules() if isinstance(each, Conv1D))
    parameters = {_last(name, 2) for name, _ in skeleton.named_parameters(remove_duplicate=False)}

    def has_no_place(bias: str) -> bool:
        is_known = _last(bias, 2).removesuffix("bias") + "weight" in parameters or ".experts." in bias
        return is_known and _last(bias, 2) not in parameters

    state: dict[str, torch.Tensor] = {}
    with ExitStack() as stack:
        files = {path: stack.enter_context(safe_open(path, "pt")) for path in {each.path for each in tensors.values()}}
        for name, tensor in tensors.items():
            if isinstance(tensor, QuantizedTensor):
                state[name] = Unread.of(tensor, tensor.is_turned_for_conv1d and name.endswith(turned), dtype, matrices)
            elif tensor.dtype.startswith("F8") or (name.endswith(".weight") and tensor.dtype not in (*FLOATS, "F64")):
                raise invalid(tensor, f"has type {tensor.dtype}, which no quantization_config accounts for")
            elif not (has_no_place(name) and quantized.is_blank_bias(name, tensors)):
                state[name] = files[tensor.path].get_tensor(name)
    if any(type(module).__name__ == "Llama4TextExperts" for module in skeleton.modules()):
        _stack_llama4_experts(state)
    return state


def _stack_llama4_experts(state: dict[str, torch.Tensor]) -> None:
    """Quantizers take Llama 4's stacks apart into linear layers, and transformers has no rule to put those together."""
    for layer in [match[1] for name in state if (match := re.fullmatch(r"(.*\.experts)\.0\.down_proj\.weight", name))]:
        for stack, parts in (("gate_up_proj", ("gate_proj", "up_proj")), ("down_proj", ("down_proj",))):
            names = ([f"{layer}.{expert}.{part}.weight" for part in parts] for expert in itertools.count())
            experts = list(itertools.takewhile(lambda each: all(name in state for name in each), names))
            if experts and len({state[name].shape for each in experts for name in each}) == 1:
                rows = [torch.cat([state.pop(name) for name in each]) for each in experts]
                state[f"{layer}.{stack}"] = torch.stack(rows).transpose(1, 2)


def _last(name: str, count: int) -> str:
    return ".".join(name.split(".")[-count:])


def _check_loading(model: PreTrainedModel, report: Mapping[str, Any], folder: Path) -> None:
    """transformers would only warn, and go on with random weights or without a layer's tensor."""
    where = f"the {type(model).__name__} that config.json describes"
    for name, found, wanted in sorted(report["mismatched_keys"]):
        raise ValueError(f"{folder}: tensor {name} has shape {list(found)}; {where} calls for {list(wanted)}")
    for name in sorted(report["missing_keys"]):
        others = f", and has no place for {min(report['unexpected_keys'])}" if report["unexpected_keys"] else ""
        raise ValueError(f"{folder}: tensor {name} is missing; {where} calls for it{printable(others)}")
    paths = {path for path, _ in model.named_modules(remove_duplicate=False)}
    paths |= {path.removeprefix(f"{model.base_model_prefix}.") for path in paths}
    for name in sorted(report["unexpected_keys"]):
        # A whole part that the model lacks, such as another head or a draft layer, changes nothing that it computes.
        layer = re.match(r".*?\.\d+(?=\.)", name)
        if not _OLD_MASKS.search(name) and (layer[0] if layer else name.rpartition(".")[0]) in paths:
            raise ValueError(f"{folder}: tensor {printable(name)} is unexpected; {where} has no such weight")


def _warn_of_floats(matrices: Matrices, kept: Iterable[Unread]) -> None:
    def size_of(number: int) -> int:
        return math.prod(matrices.places[number][0].shape[-2:])

    coded = {number for unread in kept for number in unread.sources()}
    decoded = matrices.decoded - coded
    if (size := sum(map(size_of, decoded))) > _MOST_DECODED * (total := sum(map(size_of, decoded | coded))):
        warnings.warn(
            f"{size / total:.0%} of the quantized weights were decoded to floats, since their layers cannot run on "
            f"nybble's kernels; the largest is {printable(matrices.places[max(decoded, key=size_of)][0].name)}",
            stacklevel=5,
        )
