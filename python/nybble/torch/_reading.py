"""What nybble does with each tensor that transformers reads from a checkpoint."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from safetensors import safe_open
from transformers import PreTrainedModel
from transformers.core_model_loading import WeightConverter
from transformers.integrations.accelerate import get_device

from nybble.torch._config import NybbleConfig
from nybble.torch._loading import Loading
from nybble.torch._offloading import stand_in, store_of
from nybble.torch._rebuilding import rebuild
from nybble.torch._record import is_record, record_of, weight_in
from nybble.torch._weight import frozen


class Reading:
    """transformers' part of a `Loading`. Its methods give the tensors to put into the model, by their names there."""

    def __init__(
        self,
        model: PreTrainedModel,
        config: NybbleConfig | None,
        files: Sequence[str],
        device_map: Any,
    ) -> None:
        self._model, self._is_quantized, self.device_map = model, config is None, device_map
        opened: list[Any] = [safe_open(file, "pt") for file in files if file.endswith(".safetensors")]
        self.slices: dict[str, Any] = {key: file.get_slice(key) for file in opened for key in file.keys()}  # noqa: SIM118
        if self._is_quantized:
            rebuild(model, lambda name: self._slice_of(name) is not None)
            self._untie_floats_from_records()
        dtype: Any = model.config.dtype
        self._dtype_plan = model._get_dtype_plan(dtype)
        self._ties: dict[str, str] = dict(getattr(model, "all_tied_weights_keys", {}))
        self.arriving: dict[str, Callable[[], torch.Tensor] | None] = {}
        """The names that the checkpoint has, each with what reads it if it is stored as the model has it."""
        self.loading = Loading(model, config, self._ties, self._read)
        self._on_disk: dict[str, torch.dtype] = {}

    def __deepcopy__(self, memo: object) -> "Reading":
        """transformers copies a converter for each weight."""
        return self

    def _slice_of(self, name: str) -> Any:
        """A model with a head and its base model load each other's checkpoints, whose keys differ by a prefix."""
        prefix = f"{self._model.base_model_prefix}."
        keys = (name, prefix + name, name.removeprefix(prefix))
        return next((self.slices[key] for key in keys if key in self.slices), None)

    def _untie_floats_from_records(self) -> None:
        """A config may tie two weights that the saved model had apart. transformers would compare their values."""
        ties = getattr(self._model, "all_tied_weights_keys", {})
        for pair in list(ties.items()):
            if {_is_record(each) for each in map(self._slice_of, pair) if each is not None} == {True, False}:
                del ties[pair[0]]

    def _read(self, name: str) -> torch.Tensor | None:
        return read() if callable(read := self.arriving.get(name)) else None

    def device_of(self, name: str) -> Any:
        return get_device(self.device_map, name)

    def _dtype_of(self, name: str) -> torch.dtype:
        """The type that transformers would give a parameter of floats."""
        kept = (dtype for pattern, dtype in self._dtype_plan.items() if re.search(pattern.replace("*", ".*"), name))
        return next(kept, self._model.get_parameter(name).dtype)

    def require_whole(self, name: str) -> None:
        if name in self.loading.uses and hasattr(self._model.get_parameter(name), "device_mesh"):
            raise ValueError(f"{name} is sharded over processes, which nybble cannot do; use device_map instead")

    def applicable(self, conversions: list[Any]) -> list[Any]:
        """A saved model has its tensors as the model had them, so at most their names may need changing."""
        if not self._is_quantized or (self.slices and not any(map(_is_record, self.slices.values()))):
            return conversions
        if self.slices and self.slices.keys() <= self._model.state_dict().keys():
            return []
        return [each for each in conversions if not isinstance(each, WeightConverter)]

    def quantized_bytes(self, name: str) -> int | None:
        if name in self.loading.plan:
            return self.loading.planned_bytes(name)
        stored = self._slice_of(name) if self._is_quantized else None
        return stored.get_shape()[0] if stored is not None and _is_record(stored) else None

    def take(self, name: str, value: torch.Tensor, report: Any, is_as_stored: bool) -> dict[str, torch.Tensor]:
        """Handles a whole tensor. `report` is transformers' list of missing and mismatched keys."""
        if (shape := self.loading.shapes.get(name)) is None:
            return {name: value}
        on_disk = self.device_of(name) == "disk"
        if self._is_quantized and len(shape) > 1 and is_record(value):
            if not on_disk:
                return {name: frozen(self.loading.restored(name, value, self._dtype_of(name), self.device_of(name)))}
            self._on_disk[name] = self.loading.stored(name, value, self._dtype_of(name)).dtype
        elif value.shape != shape:  # transformers leaves this check to a quantizer.
            report.missing_keys.discard(name)
            report.mismatched_keys.add((name, value.shape, shape))
            return {}
        elif name in self.loading.plan:
            return self._take_floats(name, value)
        elif value.is_floating_point():
            value = value.to(self._dtype_of(name))
        if on_disk and is_as_stored and self.slices:  # It is read from the checkpoint, and needs no second file.
            report.missing_keys.discard(name)
            return {}
        return {name: value}

    def _take_floats(self, name: str, value: torch.Tensor) -> dict[str, torch.Tensor]:
        """Of tied weights only the source is quantized. transformers ties the others to it, as they are missing."""
        source = self._ties.get(name, name)
        if source not in self.arriving and source in self.loading.plan:
            name = source
        elif source != name and (other := self._read(source)) is not None and torch.equal(other.cpu(), value.cpu()):
            return {}
        return self.quantize(name, value)

    def quantize(self, name: str, floats: torch.Tensor | Iterable[torch.Tensor]) -> dict[str, torch.Tensor]:
        weight = self.loading.quantized(name, floats, self._dtype_of(name))
        if (device := self.device_of(name)) != "disk":
            return {name: frozen(weight.to(device))}  # type: ignore[arg-type]
        self._on_disk[name] = weight.dtype
        return {name: record_of(weight)}

    def finish(self) -> None:
        """Has the hooks that transformers has just attached fetch weights where it left records."""
        for name, dtype in self._on_disk.items():
            places = {use: store_of(self._model, use.name) for use in self.loading.uses[name]}
            store, key = next(place for use, place in places.items() if use.name == name and place)
            entry = store.index[key]
            with safe_open(entry["safetensors_file"], "pt") as file:
                weight = weight_in(file.get_tensor(entry["weight_name"]), dtype, verify=False)
            for use, place in places.items():
                if place and (use.name == name or use.name not in self._on_disk):
                    store.state_dict[place[1]] = weight
                    stand_in(use, weight)
        self.loading.finish()


def _is_record(stored: Any) -> bool:
    return bool(stored.get_dtype() == "U8" and len(stored.get_shape()) == 1)
