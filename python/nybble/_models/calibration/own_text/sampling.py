"""Draws many texts at once from a model's own distribution.

All rows advance by one token a step, and a row that is still within its opening is given that token instead of the
drawn one. So no row needs padding or a mask, which recurrent layers would not honour.
"""

from collections import deque
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedModel
from transformers.cache_utils import Cache, DynamicLayer


def sample(
    model: PreTrainedModel,
    rows: torch.Tensor,
    seed: int,
    openings: Sequence[Iterator[list[int]]],
    ends: Collection[int],
    end_of_text: list[int],
    tokens: int,
) -> Iterator[float]:
    """Fills `rows[count, tokens]`, and yields the share that is done. Row i has the random numbers of `seed + i`.

    Only ids below `tokens` are drawn. At one of `ends`, the text ends and the row's next opening follows.
    """
    count, length = rows.shape
    draws = torch.from_numpy(np.stack([np.random.default_rng(seed + row).random(length) for row in range(count)]))
    waiting = [deque(next(each)) for each in openings]
    drawn = [0] * count
    cache: dict[str, Cache] = {}
    for position in range(length):
        if position:
            logits, cache = _step(model, rows[:, position - 1], cache)
            for layers in (each.layers for each in cache.values() if position == 1):
                layers[:] = [_RoomyLayer(layer, length) if _grows(layer) else layer for layer in layers]
            drawn = _draw(logits[:, :tokens], draws[:, position].float())
        for row, given in enumerate(waiting):
            if not given and drawn[row] in ends:
                given.extend(_next_text(drawn[row], end_of_text, next(openings[row])))
            if given:
                drawn[row] = given.popleft()
        rows[:, position] = torch.tensor(drawn)
        yield (position + 1) / length


def cache_bytes_of_row(model: PreTrainedModel, length: int) -> int:
    """Goes by what one token leaves in the cache, since the kinds of layers differ so much."""
    _, cache = _step(model, torch.zeros(1, dtype=torch.long), {})
    layers = (layer for each in cache.values() for layer in each.layers)
    held = ((name, tree_leaves(value)) for layer in layers for name, value in vars(layer).items())
    return sum(
        leaf.nbytes * (length if name in ("keys", "values") else 1)
        for name, leaves in held
        for leaf in leaves
        if isinstance(leaf, torch.Tensor)
    )


@torch.inference_mode()
def _step(model: PreTrainedModel, ids: torch.Tensor, cache: dict[str, Cache]) -> tuple[torch.Tensor, dict[str, Cache]]:
    """A model takes its cache under the name by which it gave it, which differs among releases of transformers."""
    output = model(input_ids=ids[:, None], use_cache=True, return_dict=True, **cache)
    if not (cache := {name: value for name, value in output.items() if isinstance(value, Cache)}):
        raise ValueError(
            f"{type(model).__name__} has no cache of the usual kind to write with; give calibration a text"
        )
    return output.logits[:, 0], cache


def _draw(logits: torch.Tensor, draws: torch.Tensor) -> list[int]:
    """Takes one random number a row, where `torch.multinomial` takes one for each token of the vocabulary."""
    sums = logits.softmax(1).cumsum(1)
    if not sums[:, -1].isfinite().all():
        raise ValueError("the model's predictions are not finite, so it cannot write a text to calibrate on")
    return torch.searchsorted(sums, draws[:, None] * sums[:, -1:]).flatten().tolist()


def _next_text(end: int, end_of_text: list[int], opening: list[int]) -> list[int]:
    """The end that the model drew, the end of a text if that was only a turn's, and the opening. No end comes twice."""
    return [*({end} - {*end_of_text}), *(() if opening[: len(end_of_text)] == end_of_text else end_of_text), *opening]


def _grows(layer: Any) -> bool:
    """The subclasses drop tokens or change them, and a layer that uses another's keys holds none."""
    return type(layer) is DynamicLayer and layer.keys is not None and layer.keys.ndim == 4


class _RoomyLayer(DynamicLayer):  # type: ignore[no-untyped-call]
    """A layer of the cache that has room for all its tokens. transformers' own copies them all to add one."""

    def __init__(self, first: Any, length: int) -> None:
        vars(self).update(vars(first))
        self._room = [each.new_empty(*each.shape[:2], length, each.shape[3]) for each in (first.keys, first.values)]
        self._count = 0
        self.update(first.keys, first.values)

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        for room, new in zip(self._room, (key_states, value_states), strict=True):
            room[:, :, self._count] = new[:, :, 0]
        self._count += 1
        self.keys, self.values = (room[:, :, : self._count] for room in self._room)
        return self.keys, self.values
