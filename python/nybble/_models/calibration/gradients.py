"""One backward pass through a network, a block at a time, which records each product's inputs and gradients.

The gradient is that of the log-probability of tokens that are drawn from the model's own predictions, so its square is
on average the curvature of the KL divergence. For an encoder it is a random direction in each token's vector, which
does the same for the vector's relative squared error.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from nybble._models.calibration.network import Matrix, Part
from nybble._models.calibration.output import output_inputs
from nybble._models.calibration.passes import Passes, State, batches, positions_of
from nybble.torch._calibration.spool import Spool

_Cotangents = list[torch.Tensor | None]
"""The gradient at each float tensor of a state."""


def _is_quick(name: str) -> bool:
    return True


class Gradients:
    """Call `forward`, `start`, and `back_through` from the last block on. Each yields the share of it in each step."""

    def __init__(self, passes: Passes, windows: torch.Tensor, states: Spool, records: Spool) -> None:
        self.network, self.windows = passes.network, windows
        self.energies: dict[Part, torch.Tensor] = {}
        """The sum of squared gradients of each part that the latest block used."""
        self.output_energy = torch.zeros((), dtype=torch.float32)
        """The same for each row of the output layer."""
        self.embedded: list[tuple[torch.Tensor, torch.Tensor]] = []
        """After the first block, each batch's tokens and the gradients at their rows of the embedding."""
        self._passes, self._states, self._records = passes, states, records
        self._batches, self._blocks = batches(passes.network, windows), len(passes.matrices)
        self._counts: Counter[Part] = Counter()
        self._slope = 1.0
        """How much a logit changes with its product. Some models scale or cap their logits."""

    def forward(self) -> Iterator[float]:
        for index in range(self._blocks):
            with self._passes.block(index, _is_quick) as run:
                for number, ids in enumerate(self._batches):
                    self._states[index + 1, number] = run(ids, self._before(index, number))
                    yield 1 / self._blocks / len(self._batches)

    def start(self) -> Iterator[float]:
        """Finds the gradient after the last block."""
        weights, generator = self._passes.weights, torch.Generator().manual_seed(0)
        weights.load([Matrix(self.network.output)] if self.network.output else [], _is_quick)
        at_products: list[torch.Tensor] = []
        at_results = []
        weights.gradient_watcher = lambda _, gradient: at_products.append(gradient.square().sum())
        for number, ids in enumerate(self._batches):
            state, leaves = _tracked(self._before(self._blocks, number))
            for positions in positions_of(ids):
                with torch.enable_grad():
                    result = self._passes.end(ids, _cloned(state), positions)
                gradient = (self._drawn if self.network.output else _random)(result.detach(), generator)
                result.backward(gradient, inputs=leaves)  # type: ignore[no-untyped-call]
                at_results.append(gradient.square().sum())
                yield len(ids) * len(positions) / self.windows.numel()
            self._states["gradient", number] = [leaf.grad for leaf in leaves]
        if at_products and sum(at_results):
            self._slope = float(sum(at_products) / sum(at_results)) ** 0.5

    def at_output(self, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The output layer's inputs, and the root of the expected squared gradient at those rows, which is p(1 - p)."""
        inputs, slopes = [], []
        for number, ids in enumerate(self._batches):
            inputs.append(output_inputs(self._passes, ids, self._before(self._blocks, number)))
            state = self._before(self._blocks, number)
            each = (self._passes.end(ids, _cloned(state), own).softmax(-1)[..., rows] for own in positions_of(ids))
            chances = torch.cat(list(each), 1).flatten(0, 1)
            slopes.append((chances * (1 - chances)).sqrt() * self._slope)
        return torch.cat(inputs), torch.cat(slopes)

    def back_through(self, index: int) -> Iterator[float]:
        weights = self._passes.weights
        weights.held.clear()
        self._records.clear()
        self.energies, self._counts = {}, Counter()
        given: dict[Part, list[torch.Tensor]] = defaultdict(list)
        looked_up: list[torch.Tensor] = []

        def record(part: Part, gradient: torch.Tensor) -> None:
            if not len(x := given[part].pop()):  # An expert that was called with no tokens was not used.
                return
            self._records[part, self._counts[part]] = x, gradient
            self._counts[part] += 1
            self.energies[part] = gradient.square().sum() + self.energies.get(part, 0)

        def track(rows: torch.Tensor) -> torch.Tensor:
            looked_up.append(rows.requires_grad_())
            return rows.clone()

        weights.gradient_watcher, weights.lookup_watcher = record, track
        with self._passes.block(index, _is_quick) as run:
            for number, ids in enumerate(self._batches):
                state, leaves = _tracked(self._before(index, number))
                with torch.enable_grad(), weights.watched(lambda part, x: given[part].append(x.detach())):
                    results = _floats(run(ids, _cloned(state)))
                after: _Cotangents = self._states["gradient", number]
                pairs = [
                    pair for pair in zip(results, after, strict=True) if pair[0].requires_grad and pair[1] is not None
                ]
                torch.autograd.backward(*zip(*pairs, strict=True))  # type: ignore[arg-type]
                self._states["gradient", number] = [leaf.grad for leaf in leaves]
                if index == 0 and looked_up and (rows := looked_up[0].grad) is not None:
                    self.embedded.append((ids.flatten().to(rows.device), rows.flatten(0, -2)))
                given.clear()
                looked_up.clear()
                del results, pairs
                yield 1 / len(self._batches)
        weights.stop_watching_gradients()

    def of(self, part: Part) -> tuple[torch.Tensor, ...]:
        """The inputs of one of the latest block's parts, and the gradients at its outputs."""
        records = [self._records[part, number] for number in range(self._counts[part])]
        return tuple(map(torch.cat, zip(*records, strict=True)))

    def _before(self, index: int, number: int) -> State:
        return self._states[index, number] if index else []

    def _drawn(self, logits: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
        chances = logits.flatten(0, 1).softmax(1)
        self.output_energy = (chances * (1 - chances)).sum(0) + self.output_energy
        draws = torch.rand(len(chances), 1, generator=generator, dtype=chances.dtype).to(chances.device)
        drawn = torch.searchsorted(chances.cumsum(1), draws).clamp_(max=chances.shape[1] - 1)
        return chances.scatter_add_(1, drawn, -torch.ones_like(draws)).view_as(logits)


def _random(vectors: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    directions = torch.randn(vectors.shape, generator=generator, dtype=vectors.dtype).to(vectors.device)
    return directions.div_(vectors.norm(dim=-1, keepdim=True).clamp(min=torch.finfo(vectors.dtype).eps))


def _floats(state: State) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(state) if isinstance(leaf, torch.Tensor) and leaf.is_floating_point()]


def _tracked(state: State) -> tuple[State, list[torch.Tensor]]:
    return state, [leaf.requires_grad_() for leaf in _floats(state)]


def _cloned(state: State) -> State:
    """A model may change a state in place, which autograd does not allow of the tensors that it tracks."""
    return tree_map_only(torch.Tensor, torch.clone, state)  # type: ignore[no-any-return]
