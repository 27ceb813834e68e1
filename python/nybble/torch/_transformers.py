"""nybble as one of transformers' quantizers. Pickled models name this module, so it stays here."""

import copy
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer

from nybble.torch._config import NAME, NybbleConfig
from nybble.torch._context import refuse_positions_past_context
from nybble.torch._converters import QuantizeOperation, intercepted
from nybble.torch._offloading import full_state
from nybble.torch._reading import Reading
from nybble.torch._rebuilding import require_rebuildable
from nybble.torch._record import with_records
from nybble.torch._weight import QuantizedWeight

register_quantization_config(NAME)(NybbleConfig)


@register_quantizer(NAME)
class TransformersQuantizer(HfQuantizer):
    """transformers calls these methods in the order in which they stand. Until the last of loading, there is state."""

    quantization_config: NybbleConfig
    is_trainable = True  # Adapters are.
    is_compileable = True

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        """transformers calls this again once it has turned "auto" into a map."""
        if hasattr(self, "_reading"):
            self._reading.device_map = device_map

    def _process_model_before_weight_loading(self, model: PreTrainedModel, **options: Any) -> None:
        config = None if self.pre_quantized else self.quantization_config
        files = options["checkpoint_files"] or []
        self._reading: Reading = Reading(model, config, files, options["device_map"])

    def update_weight_conversions(self, weight_conversions: list[Any], *_: Any) -> list[Any]:
        self._own_conversions = self._reading.applicable(weight_conversions)
        self._conversions = intercepted(self._own_conversions, self._reading)
        return self._conversions

    def param_element_size(self, model: PreTrainedModel, param_name: str, param: torch.Tensor) -> float:
        """What `device_map="auto"` goes by."""
        nbytes = self._reading.quantized_bytes(param_name) if hasattr(self, "_reading") else None
        return nbytes / param.numel() if nbytes and param.numel() else param.element_size()

    def param_needs_quantization(self, model: PreTrainedModel, param_name: str, **_: Any) -> bool:
        reading = getattr(self, "_reading", None)
        return reading is not None and param_name in reading.loading.plan and reading.device_of(param_name) != "disk"

    def get_quantize_ops(self) -> QuantizeOperation:
        return QuantizeOperation(self._reading)

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **_: Any) -> None:
        reading, conversions, own = (vars(self).pop(name) for name in ("_reading", "_conversions", "_own_conversions"))
        # transformers goes on to load an adapter with that list, and neither may keep the checkpoint open.
        conversions[:] = own
        vars(model)["_weight_conversions"] = []
        reading.finish()
        if self.pre_quantized and self.quantization_config.within_context:
            for rotary in (module for path, module in model.named_modules() if path.endswith("rotary_emb")):
                rotary.register_forward_pre_hook(refuse_positions_past_context, with_kwargs=True)

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: PreTrainedModel) -> tuple[dict[str, Any] | None, dict[str, str]]:
        """transformers calls this before it writes any file."""
        if getattr(model, "_hf_peft_config_loaded", False):  # Only the adapter is saved.
            return None, {}
        require_rebuildable(model)
        state = full_state(model)
        records = with_records(state)
        for tied, source in getattr(model, "all_tied_weights_keys", {}).items():
            # accelerate unties the weights that it puts on disk, and they are to be saved once all the same.
            if isinstance(state.get(tied), QuantizedWeight) and torch.equal(records[tied], records[source]):
                records[tied] = records[source]
        if any(isinstance(weight, QuantizedWeight) for weight in state.values()):
            # The keys stay the model's own, since a record cannot be cut up into the original's tensors.
            vars(model)["_weight_conversions"] = []
        self._name_in_config(model)
        return records, {}

    def _name_in_config(self, model: PreTrainedModel) -> None:
        shared = model.config
        if getattr(shared, "quantization_config", None) is not self.quantization_config:
            own = copy.copy(shared)  # A float model may have the same config.
            for module in (module for module in model.modules() if vars(module).get("config") is shared):
                vars(module)["config"] = own
        self.quantization_config = model.config.quantization_config = copy.copy(self.quantization_config)
        hooks = (hook for module in model.modules() for hook in module._forward_pre_hooks.values())
        self.quantization_config.within_context = refuse_positions_past_context in hooks
