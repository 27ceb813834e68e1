"""The model that a GGUF file was converted from: its empty modules, and each parameter when it is asked for."""

import copy
import os
import reprlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from safetensors import safe_open
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from nybble._gguf import PathLike
from nybble._models.conversion import shards
from nybble._models.conversion.fields import Fields
from nybble._models.conversion.locate import local_folder
from nybble._models.conversion.source import Source
from nybble.torch._config import NybbleConfig
from nybble.torch._converters import keeps_experts_apart

_PLAIN = {"attn_implementation": "eager", "experts_implementation": "eager", "trust_remote_code": False}
"""A config may ask for kernels that are fetched from the Hub, so the plain implementations are named."""


@contextmanager
def failing_as(message: str) -> Iterator[None]:
    """transformers meets a config or a tokenizer that it cannot use with any of Python's errors."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        raise ValueError(f"{message}: {(str(error).strip() or repr(error)).splitlines()[0]}") from error


class Original:
    """The constructor fetches and checks only the small files."""

    def __init__(self, model: PathLike, source: Source) -> None:
        self.name = os.fspath(model)
        self.folder, self.fetch = local_folder(model, None)
        self.fields = Fields.read(self.folder / "config.json")
        self.fields.absent("quantization_config", "the original must have the float weights")
        if (kind := self.fields.text("model_type")) not in transformers.CONFIG_MAPPING:
            raise ValueError(
                f"{self.fields.origin}: model_type is {reprlib.repr(kind)}, which transformers "
                f"{transformers.__version__} does not have; nybble never runs a repository's own code"
            )
        with failing_as(f"transformers does not accept {self.fields.origin}"):
            self._config = transformers.AutoConfig.from_pretrained(self.folder, trust_remote_code=False)
            layers = getattr(self._config.get_text_config(), "num_hidden_layers", None) or 0
        if layers > len(source.tensors):
            raise ValueError(f"{self.name} has {layers} layers, so it is not the original of {source.metadata.origin}")
        if hasattr(self._config, "rescale_every"):  # RWKV would scale its weights in place, which only f16 needs.
            self._config.rescale_every = 0
        self._kind = _auto_class(self._config, source)

    def empty_model(self) -> PreTrainedModel:
        with failing_as(f"transformers cannot build a text model from {self.fields.origin}"):
            with torch.device("meta"):
                model: PreTrainedModel = self._kind.from_config(
                    copy.deepcopy(self._config), dtype=torch.float32, **_PLAIN
                )
            for module in model.modules():  # As in `from_pretrained`, initializing fills the buffers that are computed.
                for name in module._non_persistent_buffers_set:
                    if (buffer := getattr(module, name)) is not None:
                        setattr(module, name, torch.zeros_like(buffer, device="cpu"))
            with torch.random.fork_rng([]):
                model.initialize_weights()  # type: ignore[no-untyped-call]
        return model.eval()  # type: ignore[no-untyped-call,no-any-return]

    def quantized_model(self, type: str) -> PreTrainedModel:
        """The whole model, with each weight quantized as it is read. `Parameters` has fetched them."""
        with failing_as(f"transformers cannot load {self.name}"):
            model: PreTrainedModel = self._kind.from_pretrained(
                self.folder,
                config=copy.deepcopy(self._config),
                dtype=torch.float32,
                use_safetensors=True,
                quantization_config=NybbleConfig(type, method="fast"),
                **_PLAIN,
            )
        return model


def _auto_class(config: Any, source: Source) -> Any:
    """The file says which parts it has, since an encoder may come from a checkpoint with a decoder or any head."""
    firsts = {tensor.name.partition(".")[0] for tensor in source.tensors}
    if "enc" in firsts:
        return transformers.AutoModelForSeq2SeqLM if "dec" in firsts else transformers.AutoModelForTextEncoding
    if source.metadata.flag(f"{source.architecture}.attention.causal", True):
        if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            return transformers.AutoModelForImageTextToText
        if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            return transformers.AutoModelForCausalLM
    return transformers.AutoModel


@dataclass
class _Recipe:
    """How transformers makes one or more parameters out of a checkpoint's tensors."""

    target: str
    converter: WeightConverter | None
    keys: dict[str | None, list[str]] = field(default_factory=lambda: defaultdict(list))
    """The tensors, by the converter's pattern that they match."""

    @property
    def merges_experts(self) -> bool:
        """Whether each expert has tensors of its own, and can be made without the others."""
        if self.converter is None:
            return False
        first, *others = self.converter.operations
        return type(first) is MergeModulelist and first.dim == 0 and all(map(keeps_experts_apart, others))


class Parameters:
    """Reads a model's parameters and stored buffers as `from_pretrained` would, but one at a time."""

    def __init__(self, original: Original, model: PreTrainedModel) -> None:
        original.fetch(shards.shard_names(original.folder, original.fields))
        self._stored = shards.list_tensors(original.folder, original.fields)
        self._origin, self._model = original.name, model
        self._shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
        self._recipes: dict[str, _Recipe] = {}
        self._latest: tuple[_Recipe, dict[str, torch.Tensor]] | None = None
        for recipe in self._found_recipes():
            with failing_as(f"{self._origin}: transformers cannot make {recipe.target} out of its tensors"):
                made = self._made(recipe, lambda key: torch.empty(self._stored[key].shape, device="meta"))
            for name in made.keys() & self._shapes.keys():
                if (shape := made[name].shape) != self._shapes[name]:
                    raise ValueError(
                        f"{self._origin}: tensor {name} has shape {list(shape)}; "
                        f"config.json calls for {list(self._shapes[name])}"
                    )
                self._recipes[name] = recipe
        self._twins = self._found_twins()

    def __contains__(self, name: str) -> bool:
        return self._twins.get(name, name) in self._recipes

    def names(self, name: str) -> list[str]:
        """What the model and the checkpoint call a parameter."""
        name = self._twins.get(name, name)
        return [name, *(keys[0] for keys in self._recipes[name].keys.values())]

    def read(self, name: str, member: int | None = None) -> torch.Tensor:
        """A parameter, or one matrix of a stack, in its stored type. Mostly that is a view of the mapped file."""
        if name not in self:
            raise ValueError(f"{self._origin} lacks the tensor {name}")
        recipe = self._recipes[name := self._twins.get(name, name)]
        if member is not None and recipe.merges_experts:
            return self._made(recipe, self._mapped, slice(member, member + 1))[name][0]
        if self._latest is None or self._latest[0] is not recipe:
            self._latest = recipe, self._made(recipe, self._mapped)
        return self._latest[1][name] if member is None else self._latest[1][name][member]

    def _found_recipes(self) -> list[_Recipe]:
        transforms = get_model_conversion_mapping(self._model)
        renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        converters = [each for each in transforms if isinstance(each, WeightConverter)]
        by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
        prefix, recipes = self._model.base_model_prefix, dict[str, _Recipe]()
        for key in sorted(self._stored, key=dot_natural_key):
            target, pattern = rename_source_key(key, renamings, converters, prefix, self._shapes)
            if target not in self._shapes and key in self._shapes:  # It has the model's name already.
                target, pattern = key, None
            if target in self._shapes:
                recipes.setdefault(target, _Recipe(target, by_pattern.get(pattern or ""))).keys[pattern].append(key)
        return list(recipes.values())

    def _found_twins(self) -> dict[str, str]:
        """For each parameter that is not stored, one that is and that it is tied to, or is the same as."""
        same = defaultdict(list)
        for name, parameter in self._model.named_parameters(remove_duplicate=False):
            same[id(parameter)].append(name)
        tied = defaultdict(list)
        for name, first in self._model.all_tied_weights_keys.items():
            tied[first].append(name)
        twins: dict[str, str] = {}
        for names in (*([first, *others] for first, others in tied.items()), *same.values()):
            if stored := [name for name in names if name in self._recipes]:
                twins = {name: stored[0] for name in names if name not in self._recipes} | twins
        return twins

    def _made(self, recipe: _Recipe, read: Any, experts: slice = slice(None)) -> dict[str, torch.Tensor]:
        if recipe.converter is None:
            return {recipe.target: read(recipe.keys[None][0])}
        converter = copy.deepcopy(recipe.converter)
        for pattern, keys in recipe.keys.items():
            for key in keys[experts]:
                converter.add_tensor(recipe.target, key, pattern, read(key))  # type: ignore[arg-type]
        made = converter.convert(recipe.target, model=self._model, config=self._model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in made.items()}

    def _mapped(self, key: str) -> torch.Tensor:
        with safe_open(self._stored[key].path, framework="pt") as file:
            return file.get_tensor(key)  # type: ignore[no-any-return]
