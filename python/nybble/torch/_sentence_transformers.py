"""Stores the quantized weights of sentence-transformers' `Dense` module as records.

Its `Transformer` module needs none of this, since transformers saves and loads that one.
"""

import functools
import os
from types import ModuleType
from typing import Any

from safetensors.torch import save_file
from torch import nn

from nybble.torch._loading import Loading
from nybble.torch._record import is_record, with_records
from nybble.torch._weight import frozen, has_quantized_weights


def teach(dense: ModuleType) -> None:
    """Wraps the two methods by which `Dense` keeps its weights. Floats pass through."""
    base = dense.Dense
    save, load = base.save_torch_weights, base.load_torch_weights.__func__

    @functools.wraps(save)
    def save_torch_weights(self: nn.Module, output_path: str, *args: Any, **options: Any) -> None:
        if has_quantized_weights(self):
            save_file(with_records(self.state_dict()), os.path.join(output_path, "model.safetensors"))
        else:
            save(self, output_path, *args, **options)

    @functools.wraps(load)
    def load_torch_weights(cls: type, *args: Any, **options: Any) -> Any:
        if (model := options.get("model")) is None:
            return load(cls, *args, **options)
        with model.register_load_state_dict_pre_hook(_take_records):
            return load(cls, *args, **options)

    base.save_torch_weights, base.load_torch_weights = save_torch_weights, classmethod(load_torch_weights)


def _take_records(model: nn.Module, state: dict[str, Any], *_: Any) -> None:
    """Gives the module each record's weight, and has torch load that in the record's place."""
    loading = Loading(model, None, {}, state.get)
    for name, uses in loading.uses.items():
        if name in state and is_record(state[name]):
            state[name] = frozen(loading.restored(name, state[name], uses[0].weight.dtype, "cpu"))
            for use in uses:
                setattr(use.module, use.attribute, state[name])
