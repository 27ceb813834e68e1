"""Quantized weights under accelerate's offloading.

An offloaded module holds weights on the meta device. Its hook fetches the real ones from a *store* for each call. On
disk a quantized weight is a record, and the kernels run on the mapped file.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

from nybble.torch._layers import Use
from nybble.torch._record import record_of, weight_in
from nybble.torch._weight import QuantizedWeight, frozen

_STANDS_FOR = "nybble_dtype"
"""The key that marks a record in accelerate's index, and gives the dtype that its weight reports."""


def store_of(model: nn.Module, name: str) -> tuple[Any, str] | None:
    """The store of an offloaded parameter or buffer, and its key there."""
    parts = name.split(".")
    for depth in reversed(range(len(parts))):
        hook = getattr(model.get_submodule(".".join(parts[:depth])), "_hf_hook", None)
        for each in getattr(hook, "hooks", [hook]):
            if getattr(each, "offload", False):
                store, key = each.weights_map, ".".join(parts[depth:])
                while hasattr(store, "prefix"):
                    store, key = store.dataset, store.prefix + key
                return store, key
    return None


def full_state(model: nn.Module) -> dict[str, Any]:
    """The state dict, with the values of what is offloaded."""
    state = model.state_dict()
    for name, tensor in state.items():
        if getattr(tensor, "is_meta", False) and (found := store_of(model, name)):
            state[name] = found[0][found[1]]
    return state


def stand_in(use: Use, weight: QuantizedWeight) -> None:
    """Gives an offloaded module what it holds between its calls."""
    setattr(use.module, use.attribute, frozen(weight.to("meta")))  # type: ignore[arg-type]


def put_on_disk(store: Any, key: str, use: Use, weight: QuantizedWeight) -> None:
    """Replaces what a store has in its folder."""
    from accelerate.utils import offload

    entries = offload.offload_weight(weight, key, store.save_folder, {})
    offload.save_offload_index(entries, store.save_folder)
    store.index.update(entries)
    stand_in(use, weight)


def teach(offload: ModuleType) -> None:
    """Extends accelerate.utils.offload to quantized weights. It has no hook, and knows only NumPy's arrays."""
    for name, extended in (("offload_weight", _write), ("load_offloaded_weight", _read)):
        original = getattr(offload, name)
        setattr(offload, name, functools.wraps(original)(functools.partial(extended, original)))


def _write(original: Callable[..., Any], weight: Any, weight_name: str, offload_folder: Any, index: Any = None) -> Any:
    if not isinstance(weight, QuantizedWeight):
        return original(weight, weight_name, offload_folder, index)
    if (index := original(record_of(weight), weight_name, offload_folder, index)) is not None:
        index[weight_name][_STANDS_FOR] = str(weight.dtype).removeprefix("torch.")
    return index


def _read(original: Callable[..., Any], weight_file: str, weight_info: dict[str, Any]) -> Any:
    """This runs for each call of the layer, so it does not read the record in order to verify it."""
    if _STANDS_FOR not in weight_info:
        return original(weight_file, weight_info)
    record = torch.from_numpy(np.memmap(weight_file, np.uint8, "c"))
    return weight_in(record, getattr(torch, weight_info[_STANDS_FOR]), verify=False)
