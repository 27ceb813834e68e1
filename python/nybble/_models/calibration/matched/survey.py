"""Finds out how a model uses its modules and parameters, by running it on a few tokens with stand-ins for its matrices.

That reads none of the large weights. It refuses a model that would give another result a block at a time.
"""

from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby

import torch

from nybble._models.calibration.matched.modules import Modules
from nybble._models.calibration.matched.original import failing_as
from nybble._models.calibration.network import block_of
from nybble._models.calibration.passes import Passes, State
from nybble.torch._calibration.hooked import hooked
from nybble.torch._model import assign

_CPU = torch.device("cpu")
_TOKENS = 8
_SAME_WITHIN = 1e-4


@dataclass
class Survey:
    blocks: list[list[str]] = field(default_factory=list)
    users: dict[str, set[str | None]] = field(default_factory=lambda: defaultdict(set))
    """For each parameter that was used, the blocks that were running. None stands for the rest of the model."""
    multiplied: dict[str, bool] = field(default_factory=dict)
    """Those that were multiplied by, each with whether it is kept as [K, N]."""
    tables: set[str] = field(default_factory=set)
    """Those in which rows were looked up."""
    running: str | None = None


class _StandIn:
    """A hook whose results are cheap, bounded, and depend on the input and on the parameter."""

    def __init__(self, modules: Modules, survey: Survey, name: str, shape: torch.Size, seed: int) -> None:
        self._modules, self._survey, self._name, self._shape, self._seed = modules, survey, name, shape, seed

    def multiply(self, index: int | None, x: torch.Tensor) -> torch.Tensor:
        self._survey.multiplied[self._name] = False
        return self._mixed(x, self._shape[-2])

    def multiply_back(self, index: int | None, gradient: torch.Tensor) -> torch.Tensor:
        self._survey.multiplied[self._name] = True
        return self._mixed(gradient, self._shape[-1])

    def look_up(self, ids: torch.Tensor) -> torch.Tensor:
        self._survey.tables.add(self._name)
        return self._mixed(ids[..., None].float(), self._shape[-1])

    def floats(self) -> torch.Tensor:
        self._survey.users[self._name].add(self._survey.running)
        return self._modules.floats(self._name)

    def _mixed(self, x: torch.Tensor, width: int) -> torch.Tensor:
        self._survey.users[self._name].add(self._survey.running)
        places = torch.arange(width) + self._seed
        return torch.sin(x[..., places % x.shape[-1]] + places)


@torch.no_grad()
def surveyed(modules: Modules, origin: str) -> Survey:
    """Uses up `modules`."""
    model, survey = modules.model, Survey()
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for seed, (name, parameter) in enumerate(parameters.items()):
        stand_in = _StandIn(modules, survey, name, parameter.shape, seed)
        assign(model, name, hooked(stand_in, parameter.shape, False, _CPU))
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        if buffer.is_meta and name in modules.parameters:
            assign(model, name, modules.floats(name))
    versions = {name: model.get_parameter(name)._version for name in parameters}
    ids, other_ids = torch.arange(2 * _TOKENS).view(2, 1, _TOKENS) + _TOKENS

    with failing_as(f"{origin} cannot be run on text"):
        expected, calls = _plain_call(modules, survey, ids)
    survey.blocks = [list(names) for _, names in groupby(calls, lambda name: name.rpartition(".")[0])]
    changed = [name for name in parameters if model.get_parameter(name)._version != versions[name]]
    refusal = f"{origin} cannot be run a block at a time"
    if fault := f"it changes {changed[0]} as it runs" if changed else _fault(survey, calls):
        raise ValueError(f"{refusal}: {fault}")
    modules.set_blocks(survey.blocks)
    with failing_as(refusal):
        error = (_by_blocks(modules, [ids, other_ids]) - expected).norm()
    if not error <= _SAME_WITHIN * expected.norm():
        raise ValueError(f"{refusal}: its blocks pass on more than their results")
    return survey


def _plain_call(modules: Modules, survey: Survey, ids: torch.Tensor) -> tuple[torch.Tensor, list[str]]:
    """Gives the model's result, and the blocks that it called. A block is a member of an outermost list of modules."""
    calls: list[str] = []

    def enter(name: str, *_: object) -> None:
        calls.append(name)
        survey.running = name

    def leave(*_: object) -> None:
        survey.running = None

    with ExitStack() as hooks:
        for name, block in _members_of_lists(modules.model, ""):
            hooks.enter_context(block.register_forward_pre_hook(partial(enter, name)))
            hooks.enter_context(block.register_forward_hook(leave))
        result = modules.call(ids)
    return result, calls


def _members_of_lists(module: torch.nn.Module, prefix: str) -> list[tuple[str, torch.nn.Module]]:
    """A list of bare layers, such as the projections among Gemma 3n's streams, has no blocks."""
    if isinstance(module, torch.nn.ModuleList):
        return [
            (prefix + name, child) for name, child in module.named_children() if any(True for _ in child.children())
        ]
    return [found for name, child in module.named_children() for found in _members_of_lists(child, f"{prefix}{name}.")]


def _fault(survey: Survey, calls: list[str]) -> str | None:
    if not calls:
        return "it has no list of blocks"
    if twice := [name for name in calls if calls.count(name) > 1]:
        return f"it runs {twice[0]} more than once"
    if len({names[0].rpartition(".")[0] for names in survey.blocks}) < len(survey.blocks):
        return f"it alternates between {survey.blocks[0][0]} and {survey.blocks[1][0]}"
    places = {name: index for index, name in enumerate(calls)}
    for parameter, users in survey.users.items():
        if (block := block_of(parameter, places)) is not None and users != {calls[block]}:
            return f"it uses {parameter} outside that one's block"
    return None


def _by_blocks(modules: Modules, windows: list[torch.Tensor]) -> torch.Tensor:
    """The result for the first window. The others pass each block after it, and overwrite what a module remembers."""
    passes, states = Passes(modules, _CPU, windows), [State() for _ in windows]
    for index in range(len(modules.block_names())):
        with passes.block(index, lambda _: False) as run:
            states = [run(ids, state) for ids, state in zip(windows, states, strict=True)]
    return passes.end(windows[0], states[0])
