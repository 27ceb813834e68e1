"""Runs a network one block at a time, so that memory holds the weights of that block alone.

The model's own code does all the computing. To run one block, the whole model is called: each earlier block answers at
once with the latest result, and the call is broken off when the block has given its own. So a block gets the masks,
positions and whatever else the model makes for it.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from nybble._models.calibration.network import Network, block_of
from nybble._models.calibration.weights import Weights
from nybble._models.conversion.outline import EMBEDDINGS
from nybble.torch._model import assign

State = list[Any]
"""What the latest block of each of the network's lists gave. It is empty before the first block."""
Run = Callable[[torch.Tensor, State], State]
"""Takes `ids[windows, tokens]` and their state through one block. It may change the state that it is given."""

_TOKENS_WITH_LOGITS = 128
_MOST_BATCH_TOKENS = 2048
_BATCH_VALUES = 1 << 23
"""A product's input or output has about this many values at most, unless one window needs more."""


class BrokenOff(Exception):
    """Ends a call of the model early, with a value."""


class Passes:
    def __init__(self, network: Network, device: torch.device, windows: list[torch.Tensor]) -> None:
        """`windows` has the tokens that will be run, so that the embedding is read once."""
        self.network, self.weights = network, Weights(network, device)
        self.matrices = network.matrices_by_block()
        self._lists = [number for number, blocks in enumerate(network.blocks) for _ in blocks]
        self._running, self._state = 0, State()
        places = {name: index for index, name in enumerate(network.block_names())}
        for name, index in places.items():
            block = network.model.get_submodule(name)
            block.forward = partial(self._forward, index, block.forward)
        self._unhooked: dict[int | None, list[str]] = defaultdict(list)
        for name in network.unhooked:
            self._unhooked[block_of(name, places)].append(name)
        for name, buffer in list(network.model.named_buffers(remove_duplicate=False)):
            if not buffer.is_meta:
                assign(network.model, name, buffer.to(device))
        self._fill(None)
        for table in {part.matrix for part in network.parts if part.matrix.name in EMBEDDINGS}:
            ids = torch.cat([each.flatten() for each in windows])
            self.weights.keep_rows(table, ids[ids < network.tensors[table.name].shape[0]].to(device))

    @contextmanager
    def block(self, index: int, is_quick: Callable[[str], bool]) -> Iterator[Run]:
        """Has a block's weights in memory. `is_quick` is as for `Weights.load`."""
        self._fill(index)
        self.weights.load(self.matrices[index], is_quick)
        yield partial(self._run, index)
        for matrix in self.matrices[index]:
            self.weights.held.pop(matrix, None)
        for name in self._unhooked[index]:
            module, _, attribute = name.rpartition(".")
            assign(self.network.model, name, getattr(self.network.model.get_submodule(module), attribute).to("meta"))

    def end(self, ids: torch.Tensor, state: State, positions: torch.Tensor | None = None) -> torch.Tensor:
        """The logits from the state after the last block, or an encoder's vectors, at those positions or at all.

        The output layer must be held.
        """
        self._running, self._state = len(self._lists), state
        if positions is None:
            return self.network.call(ids.to(self.weights.device))
        positions = positions.to(self.weights.device)
        options = {"logits_to_keep": positions} if self.network.output else {}
        result = self.network.call(ids.to(self.weights.device), **options)
        return result if result.shape[1] == len(positions) else result[:, positions]

    def _fill(self, block: int | None) -> None:
        for name in self._unhooked[block]:
            assign(self.network.model, name, self.network.floats(name).to(self.weights.device))

    def _run(self, index: int, ids: torch.Tensor, state: State) -> State:
        self._running, self._state = index, state
        try:
            self.network.call(ids.to(self.weights.device))
        except BrokenOff as end:
            return [*state[: self._lists[index]], end.args[0]]
        finally:
            self._state = []
        raise ValueError(f"the model does not run its block {self.network.block_names()[index]} on text")

    def _forward(self, index: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if index < self._running:
            return self._state[self._lists[index]]
        raise BrokenOff(forward(*args, **kwargs))


def stream_of(state: State) -> torch.Tensor:
    """The residual stream, which a block gives first."""
    return tree_leaves(state[-1])[0]  # type: ignore[no-any-return]


def positions_of(ids: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Cuts the positions of some windows into runs whose logits fit in memory."""
    return torch.split(torch.arange(ids.shape[1]), max(_TOKENS_WITH_LOGITS // len(ids), 1))


def batches(network: Network, windows: torch.Tensor) -> tuple[torch.Tensor, ...]:
    inner = (network.tensors[matrix.name].shape[-2:] for each in network.matrices_by_block() for matrix in each)
    tokens = min(_BATCH_VALUES // max(map(max, inner), default=1), _MOST_BATCH_TOKENS)
    return torch.split(windows, max(tokens // windows.shape[1], 1)) if len(windows) else ()
