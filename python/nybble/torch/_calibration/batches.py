"""What the user gives as `calibration`, as the arguments of calls of the model."""

import inspect
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from nybble._text import counted

Call = tuple[tuple[Any, ...], dict[str, Any]]
_FORMS = "a tensor, a tuple or a dict of the model's arguments"
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


class Batches:
    """Can be gone through again and again. Each call has tensors of its own, since a model may write to its input."""

    def __init__(self, model: nn.Module, calibration: Any) -> None:
        if isinstance(calibration, torch.Tensor | Mapping):
            calibration = [calibration]
        if isinstance(calibration, str | bytes) or not (
            isinstance(calibration, Iterable) or hasattr(calibration, "__getitem__")
        ):
            raise TypeError(f"calibration is a {type(calibration).__name__}; expected batches, each {_FORMS}")
        self._source, self._signature = calibration, _signature_of(model)
        self._kept: list[Call] | None = None
        """Copies of what an iterator gave, since it gives that only once."""
        devices = {parameter.device for parameter in model.parameters()}
        self._device = devices.pop() if len(devices) == 1 else None

    def __iter__(self) -> Iterator[Call]:
        """A generator is run to its end at once, since it may itself call the model."""
        calls = (self._call(number, batch) for number, batch in enumerate(self._source))
        if self._kept is None and isinstance(self._source, Iterator):
            self._kept = [_copy(call, None) for call in calls]
        return self._placed(calls if self._kept is None else self._kept)

    def _placed(self, calls: Iterable[Call]) -> Iterator[Call]:
        call = None
        for call in calls:
            # A batch that is partly on the model's device is as its maker wants it: lengths may have to stay behind.
            is_placed = any(getattr(leaf, "device", None) == self._device for leaf in tree_leaves(call))
            yield _copy(call, None if is_placed else self._device)
        if call is None:
            raise ValueError("calibration has no batches; a generator gives its own only once")

    def _call(self, number: int, batch: object) -> Call:
        if isinstance(batch, torch.Tensor):
            call: Call = (batch,), {}
        elif isinstance(batch, Mapping):
            call = (), dict(batch)
        elif isinstance(batch, tuple):
            call = tuple(batch), {}
        elif isinstance(batch, list) and any(isinstance(item, torch.Tensor | Mapping) for item in batch):
            return self._call(number, self._meaning_of(number, batch))
        else:
            raise TypeError(f"batch {number} of calibration is a {type(batch).__name__}; expected {_FORMS}")
        try:
            self._signature.bind(*call[0], **call[1])
        except TypeError as error:
            raise TypeError(
                f"batch {number} of calibration does not suit the model's forward: {error}; "
                f"expected {_FORMS}, with no labels that it does not take"
            ) from None
        return call

    def _meaning_of(self, number: int, items: list[Any]) -> object:
        """A DataLoader gives lists, which often end in labels. Those must not pass for an optional argument."""
        parameters = self._signature.parameters.values()
        needed = sum(each.kind in _POSITIONAL and each.default is each.empty for each in parameters)
        if len(items) == 1 or (len(items) == 2 and needed == len(parameters) == 1):
            return items[0]
        if len(items) == needed:
            return tuple(items)
        raise TypeError(
            f"batch {number} of calibration is a list of {counted(len(items), 'item')}, and it is unclear which are "
            f"the model's arguments; expected {_FORMS}, as from (inputs for inputs, labels in loader)"
        )


def _signature_of(model: nn.Module) -> inspect.Signature:
    """That of the module within, for one that `torch.compile` has wrapped."""
    return inspect.signature(getattr(model, "_orig_mod", model).forward)


def _copy(call: Call, device: torch.device | None) -> Call:
    """Attention asks whether its queries are its keys, so a tensor that is given twice is copied once."""
    tensors = {id(leaf): leaf for leaf in tree_leaves(call) if isinstance(leaf, torch.Tensor)}
    copies = {key: tensor.detach().to(device or tensor.device, copy=True) for key, tensor in tensors.items()}
    return tree_map_only(torch.Tensor, lambda tensor: copies[id(tensor)], call)  # type: ignore[no-any-return]
