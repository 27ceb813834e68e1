"""Runs a user's model so that it, and the random state, are afterwards as they were."""

import random
from collections.abc import Iterator, MutableMapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

from nybble._text import printable


@contextmanager
def borrowed(model: nn.Module) -> Iterator[ExitStack]:
    """Has the model in eval mode, on copies of its buffers. The stack that this gives undoes any further changes."""
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise ValueError(f"{printable(name)} is lazy, and has no values yet; run the model once before calibrating")
    with ExitStack() as undo:
        gpus = {tensor.device for tensor in model.parameters() if tensor.is_cuda}
        undo.enter_context(torch.random.fork_rng(gpus, device_type="cuda"))
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        undo.enter_context(torch.compiler.set_stance("force_eager"))
        copies = {id(buffer): buffer.clone() for buffer in model.buffers()}
        for module in model.modules():
            _lend_buffers(module, copies, undo)
            undo.callback(setattr, module, "training", module.training)
            # A class's own `train` may do more, such as merge an adapter into the weights. RWKV's trunk divides weights
            # in place on its first call in eval mode, and a file of those would be divided again once it is loaded.
            module.training = not getattr(module, "layers_are_rescaled", True)
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
                swap(module._parameters, "weight", module.weight.detach().clone(), undo)  # A lookup rewrites its rows.
        yield undo


def swap(entries: MutableMapping[str, Any], key: str, value: object, undo: ExitStack) -> None:
    if key in entries:
        undo.callback(entries.__setitem__, key, entries[key])
    else:
        undo.callback(entries.pop, key, None)
    entries[key] = value


def _lend_buffers(module: nn.Module, copies: dict[int, torch.Tensor], undo: ExitStack) -> None:
    """A module that replaces a buffer gets its attributes back too, since they may describe it, as in dynamic rope."""
    buffers, attributes = dict(module._buffers.items()), dict(vars(module))
    lent = {name: copies.get(id(buffer)) for name, buffer in buffers.items()}

    def restore() -> None:
        now = dict(module._buffers.items())
        for name, buffer in buffers.items():
            module._buffers[name] = buffer
        if now.keys() != lent.keys() or any(now[name] is not lent[name] for name in lent):
            for name in now.keys() - buffers.keys():
                del module._buffers[name]
            vars(module).update(attributes)
            for name in vars(module).keys() - attributes.keys():
                del vars(module)[name]

    undo.callback(restore)
    for name, buffer in lent.items():
        module._buffers[name] = buffer
