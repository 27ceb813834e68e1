"""nybble as one of diffusers' quantizers. Pickled models name this module, so it stays here.

It is imported only once diffusers' quantizers are.
"""

from typing import Any

import torch
from diffusers.quantizers import auto
from diffusers.quantizers.base import DiffusersQuantizer

from nybble.torch._config import NAME, NybbleConfig
from nybble.torch._loading import Loading
from nybble.torch._offloading import put_on_disk, store_of
from nybble.torch._rebuilding import rebuild
from nybble.torch._record import is_record, with_records
from nybble.torch._weight import QuantizedWeight, frozen


class DiffusersNybbleQuantizer(DiffusersQuantizer):
    """diffusers calls these methods in the order in which they stand. Until the last of loading, there is state."""

    quantization_config: Any
    is_serializable = is_trainable = is_compileable = use_keep_in_fp32_modules = True
    supports_parallel_loading = False  # The search has all the threads already.

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        """diffusers calls this again once it has turned "auto" into a map."""
        self._device_map = device_map

    def update_torch_dtype(self, torch_dtype: torch.dtype | None) -> torch.dtype:
        """With no type, diffusers would cast records to floats."""
        self._dtype = torch_dtype or torch.get_default_dtype()
        return self._dtype

    def maybe_update_loaded_keys(self, loaded_keys: list[str], checkpoint_files: list[str]) -> list[str]:
        self._keys = set(loaded_keys)
        return loaded_keys

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        self._kept = options["keep_in_fp32_modules"] or ()
        self._shard: dict[str, torch.Tensor] = options.get("state_dict", {})
        if "state_dict" in options:  # from_single_file takes every checkpoint for a quantized one.
            self.pre_quantized = False
        if self.pre_quantized:
            rebuild(model, self._keys.__contains__)
        self._loading = Loading(model, None if self.pre_quantized else self.quantization_config, {}, self._read)

    def _read(self, name: str) -> torch.Tensor | None:
        return self._shard[name].to(self._dtype_of(name)) if name in self._shard else None

    def _dtype_of(self, name: str) -> torch.dtype:
        return torch.float32 if any(kept in name.split(".") for kept in self._kept) else self._dtype

    def _device_of(self, name: str) -> Any:
        parts, places = name.split("."), self._device_map or {}
        paths = (".".join(parts[:depth]) for depth in range(len(parts), -1, -1))
        return next((places[path] for path in paths if path in places), "cpu")

    def get_special_dtypes_update(self, model: Any, torch_dtype: torch.dtype) -> dict[str, torch.dtype]:
        """`device_map="auto"` goes by types, so it counts a byte for each value of a matrix that may be quantized."""
        names = self._loading.uses if self.pre_quantized else self._loading.plan
        return {name: torch.int8 for name in names if len(self._loading.shapes[name]) == 2}

    def maybe_update_state_dict(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """Takes its weights out of a shard. With any module on disk, diffusers would not offer it a single one."""
        if not hasattr(self, "_loading"):  # from_single_file has not yet renamed the tensors.
            return state_dict
        self._shard, model, rest = state_dict, self._loading.model, {}
        for name, value in state_dict.items():
            if self.check_if_quantized_param(model, value, name) and (device := self._device_of(name)) != "disk":
                self.create_quantized_param(model, value, name, device)
            else:
                rest[name] = value
        return rest

    def check_if_quantized_param(self, model: Any, value: torch.Tensor, name: str, *_: Any, **__: Any) -> bool:  # type: ignore[override]
        if self.pre_quantized:
            return name in self._loading.uses and is_record(value)
        return name in self._loading.plan and value.shape == self._loading.shapes[name]

    def create_quantized_param(
        self, model: Any, value: torch.Tensor, name: str, device: Any, *_: Any, **__: Any
    ) -> Any:
        parameter = frozen(self._weight(name, value, device))
        for use in self._loading.uses[name]:
            setattr(use.module, use.attribute, parameter)

    def _weight(self, name: str, value: torch.Tensor, device: Any) -> QuantizedWeight:
        if self.pre_quantized:
            return self._loading.restored(name, value, self._dtype_of(name), device)
        weight = self._loading.quantized(name, value, self._dtype_of(name))
        return weight.to(device)  # type: ignore[return-value]

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        """diffusers has written what belongs on disk as it found it, and only now says where."""
        for name, uses in self._loading.uses.items():
            if self._device_of(name) == "disk" and (place := store_of(model, name)):
                store, key = place
                if self.check_if_quantized_param(model, value := store[key], name):
                    put_on_disk(
                        store, key, next(use for use in uses if use.name == name), self._weight(name, value, "cpu")
                    )
        self._loading.finish()
        del self._loading, self._shard
        vars(self).pop("_keys", None)
        self.attach(model)

    def attach(self, model: Any) -> None:
        model.hf_quantizer = self
        model.register_to_config(quantization_config=self.quantization_config)

    def get_state_dict_and_metadata(self, state_dict: dict[str, Any], *_: Any, **__: Any) -> tuple[Any, Any]:
        return with_records(state_dict), {}


# diffusers has no function that registers a quantizer.
auto.AUTO_QUANTIZER_MAPPING[NAME] = DiffusersNybbleQuantizer
auto.AUTO_QUANTIZATION_CONFIG_MAPPING[NAME] = NybbleConfig
