"""The error for what a quantized weight cannot do. It names the layer, and says what to do instead."""

import traceback
from collections.abc import Iterator
from typing import NoReturn

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from nybble._text import printable

_WAY_OUT = "call its dequantize() for a float copy, or leave its layer out with quantize_'s filter"


def refuse(operation: object, *operands: object, way_out: str = _WAY_OUT) -> NoReturn:
    """`operands` are the operation's arguments, among which is the weight."""
    subject = "a quantized weight" if torch.compiler.is_compiling() else _described(operands)
    raise TypeError(f"{operation} is not supported on {subject}; {way_out}")


def _described(operands: tuple[object, ...]) -> str:
    """A tensor does not know its name, and every view, cast or load makes a new one. So the callers' modules tell."""
    weights = [leaf for leaf in tree_leaves(operands) if isinstance(leaf, torch.Tensor) and hasattr(leaf, "_memory")]
    memories = {id(weight._memory) for weight in weights}
    modules = list(_modules_of_callers())
    # Of the names that the modules have for the weight, the outermost one's is the longest.
    if names := [name for module in modules if (name := _name_in(module, memories))]:
        return f"the quantized weight {printable(max(names, key=len))}"
    subject = repr(weights[0]) if weights else "a quantized weight"
    # The weight is a part or a cast of a parameter, so the innermost module that is running has to do.
    paths = [path for module in modules for path, part in module.named_modules() if path and part is modules[0]]
    return f"{subject} in {printable(max(paths, key=len))}" if paths else subject


def _modules_of_callers() -> Iterator[nn.Module]:
    """The modules whose methods are on the stack, from the innermost outwards."""
    for frame, _ in traceback.walk_stack(None):
        module = frame.f_locals.get("self") if "self" in frame.f_code.co_varnames else None
        if isinstance(module, nn.Module) and "_modules" in vars(module):
            yield module


def _name_in(module: nn.Module, memories: set[int]) -> str | None:
    return next(
        (name for name, own in module.named_parameters() if id(getattr(own, "_memory", None)) in memories), None
    )
