"""A transformers model whose parameters have no values yet, built from GGUF metadata that its tensors agree with."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from huggingface_hub.errors import StrictDataclassError
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from nybble._formats import format_info, formats
from nybble._gguf import TensorInfo
from nybble._models.conversion.architectures import architecture_of_metadata
from nybble._models.conversion.architectures.base import EMBEDDING, Architecture
from nybble._models.conversion.architectures.settings import Header, Hyperparameters
from nybble._models.conversion.architectures.tensors import Floats, TensorSpec
from nybble._models.conversion.fields import Fields
from nybble._models.conversion.fused import Place, taken_apart
from nybble._models.conversion.scales import idle_scales
from nybble._models.conversion.tokenizer.stored import role_ids, token_texts
from nybble._models.conversion.unsupported_keys import unsupported_keys
from nybble.torch._context import refuse_positions_past_context


class Skeleton(NamedTuple):
    model: PreTrainedModel
    architecture: Architecture
    sizes: Hyperparameters
    specs: list[TensorSpec]
    """The tensors that are to fill the model."""
    places: dict[str, Place]
    """Where those are that the file holds within another."""


def empty_model(metadata: Fields, infos: Mapping[str, TensorInfo], read: Callable[[str], Floats]) -> Skeleton:
    """Builds the model for inference."""
    architecture = architecture_of_metadata(metadata)

    def read_checked(name: str) -> Floats:
        _check_format(infos[name], metadata.origin)
        return read(name)

    header = Header(metadata, {name: info.shape for name, info in infos.items()}, read_checked)
    sizes = architecture.from_metadata(header)
    for key, meaning in unsupported_keys(metadata):
        if key not in header.asked:
            raise ValueError(f"{header.origin}: {key} stands for {meaning}; llama.cpp can run that, and nybble cannot")
    if len(tokens := token_texts(metadata)) > sizes.vocabulary:
        raise ValueError(f"{metadata.origin} has {len(tokens)} tokens, but {EMBEDDING} has {sizes.vocabulary} rows")
    specs = list(architecture.tensors(sizes))
    weights = {name: info for name, info in infos.items() if name not in header.asked}
    weights, places = taken_apart(specs, weights, metadata.origin)
    _check_tensors({spec.name: spec.shape for spec in specs}, weights, architecture, metadata.origin)
    kind: Any = AutoModelForCausalLM if architecture.output else AutoModel
    with torch.device("meta"):
        model = kind.from_config(_config(architecture, sizes, metadata), dtype=torch.float32, **architecture.arguments)
    _compute_buffers(model)
    if not sizes.any_length and hasattr(model.base_model, "rotary_emb"):
        model.base_model.rotary_emb.register_forward_pre_hook(refuse_positions_past_context, with_kwargs=True)
    return Skeleton(model.eval(), architecture, sizes, specs, places)


def _compute_buffers(model: PreTrainedModel) -> None:
    """Fills what is computed and not stored, such as rotary frequencies, for which the meta device kept no values."""
    for module in model.modules():
        computed = [name for name in module._non_persistent_buffers_set if getattr(module, name) is not None]
        for name in computed:
            setattr(module, name, torch.empty_like(getattr(module, name), device="cpu"))
        if computed:
            model._init_weights(module)  # type: ignore[no-untyped-call]


def _config(architecture: Architecture, sizes: Hyperparameters, metadata: Fields) -> PreTrainedConfig:
    roles = role_ids(metadata, sizes.vocabulary)
    token_ids: dict[str, Any] = {f"{role}_token_id": roles.get(role) for role in ("bos", "eos", "pad")}
    try:
        config: PreTrainedConfig = AutoConfig.for_model(**architecture.to_config(sizes), **token_ids)
    except StrictDataclassError as error:
        raise ValueError(f"{metadata.origin}: transformers does not accept this model: {error.__cause__}") from error
    return config


def _check_tensors(
    shapes: Mapping[str, tuple[int, ...]], infos: Mapping[str, TensorInfo], architecture: Architecture, origin: str
) -> None:
    """Checks that the file holds tensors of these shapes that nybble can compute with, and nothing else."""
    for name, shape in shapes.items():
        if (info := infos.get(name)) is None:
            raise ValueError(f"{origin}: tensor {name} is missing; the file's metadata calls for it")
        if info.shape != shape and (1, *info.shape) != shape:  # llama-quantize drops a first axis of length 1.
            raise ValueError(
                f"{origin}: tensor {name} has shape {list(info.shape)}; its metadata calls for {list(shape)}"
            )
        _check_format(info, origin)

    idle = set(idle_scales(infos))
    for name in (name for name in infos if name not in shapes and name not in idle):
        raise ValueError(f"{origin}: tensor {name} is unexpected; this {architecture.name} model has no such weight")


def _check_format(info: TensorInfo, origin: str) -> None:
    if not format_info(info.format).computable:
        raise ValueError(
            f"{origin}: tensor {info.name} has type {info.format}, which nybble cannot compute with; "
            f"expected one of {', '.join(each.name for each in formats() if each.computable and each.in_gguf)}"
        )
