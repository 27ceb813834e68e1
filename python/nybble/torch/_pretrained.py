"""`from_pretrained`: finds out what a name stands for, and gives the model its type and its device."""

import os
import re
from typing import Literal

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from nybble._formats import ACTIVATIONS
from nybble._models.conversion.locate import is_hub_id
from nybble.torch._checkpoint import load_checkpoint
from nybble.torch._kernels import FLOAT_TYPES
from nybble.torch._model import load_gguf_model
from nybble.torch._weight import QuantizedWeight, wrap


def from_pretrained(
    path: str | os.PathLike[str],
    *,
    activations: str = "auto",
    dtype: torch.dtype | str | None = None,
    device: torch.device | str | int | None = None,
    map_experts: bool | Literal["auto"] = False,
    revision: str | None = None,
) -> PreTrainedModel:
    """Loads a GGUF file or a checkpoint as a transformers model for inference.

    Quantized matrices keep their codes, as `QuantizedWeight` tensors inside the usual modules, and floats stay floats.
    A checkpoint may be GPTQ, AWQ, compressed-tensors, FP8, bitsandbytes' 4 bits, or one that nybble has saved.

    Args:
        path: A GGUF file or the first of its shards, a model folder, or a Hugging Face id. A GGUF file on Hugging Face
            is "OWNER/REPO/FILE.gguf".
        activations: How a layer's input is represented in its product, as for `nybble.matmul`.
        dtype: float32, float16 or bfloat16, for all but the codes and their scales. The default is the one that a
            checkpoint names, and float32 for a GGUF file.
        device: The CPU, which is the default, or a CUDA device.
        map_experts: Whether a GGUF file's experts stay in the mapped file, where they take no memory of the process's
            own, or are copied into the faster packed layout. With "auto" they stay only if the model would not fit
            otherwise. The file must not be written to while they are in use, as `cp` would. Renaming over it does no
            harm.
        revision: The branch, tag or commit of a model on Hugging Face.

    Raises:
        OSError: A file is missing, or cannot be read or fetched.
        ValueError: It is malformed, or its architecture, a key, a format or a variant is not supported.
    """
    ACTIVATIONS.number(activations)  # A wrong argument fails now, not after a download or at the first product.
    if not isinstance(map_experts, bool) and map_experts != "auto":
        raise TypeError(f"map_experts is {map_experts!r}; it must be True, False, or 'auto' to go by the spare memory")
    float_type, place = _float_type(dtype), _device(device)
    if os.path.isdir(path) or is_hub_id(path):
        if map_experts is True:
            raise ValueError(f"map_experts needs a GGUF file, and {os.fspath(path)} is a checkpoint")
        model = load_checkpoint(path, activations, float_type, revision)
    else:
        model = load_gguf_model(path, activations, map_experts, revision)
        if float_type not in (None, torch.float32):
            _cast(model, float_type)
    if place.type != "cpu":
        torch.nn.Module.to(model, place)
    return model


def _float_type(dtype: object) -> torch.dtype | None:
    for each in FLOAT_TYPES:
        if dtype in (each, str(each).removeprefix("torch.")):
            return each
    if dtype not in (None, "auto"):
        raise ValueError(f"dtype is {dtype!r}; expected one of {', '.join(map(str, FLOAT_TYPES))}")
    return None


def _device(device: torch.device | str | int | None) -> torch.device:
    try:
        place = torch.device("cpu" if device is None else device)
    except RuntimeError as error:
        raise ValueError(f"device is {device!r}; expected the CPU or a CUDA device ({error})") from error
    if place.type != "cpu" and (place.type != "cuda" or (place.index or 0) >= torch.cuda.device_count()):
        raise ValueError(f"device is {device!r}; expected the CPU, or one of {torch.cuda.device_count()} CUDA devices")
    return place


def _cast(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """Gives each parameter the type that transformers would load it in. `to` would round rotary frequencies too."""
    exceptions = model._get_dtype_plan(dtype)
    for name, parameter in model.named_parameters():
        if any(re.search(pattern.replace("*", ".*"), name) for pattern in exceptions):
            continue
        if isinstance(parameter, QuantizedWeight):
            parameter.data = wrap((parameter._memory, parameter._description), *parameter._settings()[:2], dtype)
        else:
            parameter.data = parameter.data.to(dtype)
    for module in model.modules():
        if isinstance(config := getattr(module, "config", None), PreTrainedConfig):
            config.dtype = dtype
