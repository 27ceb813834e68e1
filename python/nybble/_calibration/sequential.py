"""Quantizes a model's matrices in the order in which text passes through them.

Two residual streams go through side by side: the float model's, and that of the model as quantized so far. The last
matrix of each branch is fitted to the second, and moved so as to bring it back toward the first.
"""

from collections.abc import Iterator, Mapping

import torch

import nybble as nb
from nybble._calibration.layers import Branch, Layers, batches, matrices_of, product_with
from nybble._calibration.moments import FEWEST_TOKENS, BranchMoments, Moments
from nybble._dtypes import FLOAT_FORMATS
from nybble.torch import QuantizedWeight

# The whole of the least-squares move fits the calibration text better, and other kinds of text worse.
_CORRECTION = 0.5


def order_of(layers: Layers) -> list[str]:
    return [*(name for specs in layers.branches for name in matrices_of(specs)), layers.output]


@torch.no_grad()
def calibrate(
    layers: Layers, windows: torch.Tensor, formats: Mapping[str, str], notes: list[str]
) -> Iterator[nb.Tensor]:
    exact = layers.embed(windows)
    states = exact.clone()
    expert_tokens: list[int] = []
    for specs in layers.branches:
        quantizer = _BranchQuantizer(layers, layers.branch(specs), formats)
        yield from quantizer.entries(exact)
        yield quantizer.exit(exact, states)
        expert_tokens += quantizer.expert_tokens()
        del quantizer
    if unseen := sum(tokens < FEWEST_TOKENS for tokens in expert_tokens):
        notes.append(
            f"{unseen} of {len(expert_tokens)} experts saw fewer than {FEWEST_TOKENS} tokens, and got the plain search"
        )

    norm, moments = layers.final_norm(), Moments(layers.output, layers.sizes.width)
    for batch in batches(states):
        moments.add(norm(batch).flatten(0, 1))
    weights = layers.read(layers.output)
    with layers.tensors[layers.output].blamed():
        result = moments.quantize(weights, formats[layers.output])
    yield result


class _BranchQuantizer:
    def __init__(self, layers: Layers, branch: Branch, formats: Mapping[str, str]) -> None:
        self._layers, self._branch, self._formats = layers, branch, formats
        self._moments = BranchMoments(branch)
        self._packed: dict[tuple[str, int | None], QuantizedWeight] = {}

    def entries(self, exact: torch.Tensor) -> Iterator[nb.Tensor]:
        """Takes the float model's stream through the branch, in place."""

        def product(name: str, expert: int | None, x: torch.Tensor) -> torch.Tensor:
            if name == self._branch.entries[0]:
                self._moments.of(name, expert).add(x)
            return self._product(name, expert, x)

        for batch in batches(exact):
            batch += self._branch.run(batch, product)
        for name in self._branch.entries:
            yield self._quantize(name)

    def exit(self, exact: torch.Tensor, states: torch.Tensor) -> nb.Tensor:
        """Takes the quantized model's stream through the branch, in place. `exact` is already past it."""
        name = self._branch.exit
        inputs: list[torch.Tensor] = []
        weights = self._branch.weights[name]
        corrects = weights.ndim == 2 and self._formats[name] not in FLOAT_FORMATS

        def product(used: str, expert: int | None, x: torch.Tensor) -> torch.Tensor:
            if used == name:
                self._moments.of(name, expert).add(x)
                inputs[:] = [x]
            return self._product(used, expert, x)

        crossed = torch.zeros(weights.shape[-2:])
        for target, batch in zip(batches(exact), batches(states), strict=True):
            missed = target - batch - self._branch.run(batch, product)
            if corrects:
                crossed.addmm_(missed.flatten(0, 1).T, inputs[0])
        if corrects:
            self._branch.weights[name] = weights + _CORRECTION * self._moments.of(name, None).solve(crossed)
        result = self._quantize(name)
        for batch in batches(states):
            batch += self._branch.run(batch, self._product)
        return result

    def expert_tokens(self) -> list[int]:
        """How many each expert saw, if the branch has experts."""
        return [self._moments.of(self._branch.exit, expert).tokens for expert in self._experts(self._branch.exit)]

    def _experts(self, name: str) -> range:
        weights = self._branch.weights[name]
        return range(len(weights) if weights.ndim == 3 else 0)

    def _product(self, name: str, expert: int | None, x: torch.Tensor) -> torch.Tensor:
        """With the quantized matrix, once there is one."""
        if (name, expert) in self._packed:
            return torch.nn.functional.linear(x, self._packed[name, expert])
        return product_with(self._branch.weights)(name, expert, x)

    def _quantize(self, name: str) -> nb.Tensor:
        weights, results = self._branch.weights[name], []
        with self._layers.tensors[name].blamed():
            for expert in self._experts(name) or [None]:
                own = weights if expert is None else weights[expert]
                results.append(self._moments.of(name, expert).quantize(own, self._formats[name]))
                self._packed[name, expert] = QuantizedWeight(nb.pack(results[-1]))
        return nb.stack(results) if self._experts(name) else results[0]
