"""Quantizes a model's matrices in the order in which text passes through them.

Inputs are those of the float model. Taking them from the layers as quantized so far needs more passes, and measures no
better: see docs/quality.md.
"""

from collections.abc import Iterator, Mapping

import torch

import nybble as nb
from nybble.calibration.layers import Branch, Layers, batches, matrices_of, product_with
from nybble.calibration.moments import FEWEST_TOKENS, BranchMoments, Moments


def order_of(layers: Layers) -> list[str]:
    return [*(name for specs in layers.branches for name in matrices_of(specs)), layers.output]


@torch.no_grad()
def calibrate(
    layers: Layers, windows: torch.Tensor, formats: Mapping[str, str], notes: list[str]
) -> Iterator[nb.Tensor]:
    states = layers.embed(windows)
    expert_tokens: list[int] = []
    for specs in layers.branches:
        yield from _quantize_branch(layers, layers.branch(specs), states, formats, expert_tokens)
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


def _quantize_branch(
    layers: Layers, branch: Branch, states: torch.Tensor, formats: Mapping[str, str], expert_tokens: list[int]
) -> Iterator[nb.Tensor]:
    """Takes `states` through it, in place, and adds to the list how many tokens each of its experts saw."""
    moments, multiply = BranchMoments(branch), product_with(branch.weights)

    def product(name: str, expert: int | None, x: torch.Tensor) -> torch.Tensor:
        if name in (branch.entries[0], branch.exit):
            moments.of(name, expert).add(x)
        return multiply(name, expert, x)

    for batch in batches(states):
        batch += branch.run(batch, product)
    for name, weights in branch.weights.items():
        with layers.tensors[name].blamed():
            if weights.ndim == 2:
                result = moments.of(name, None).quantize(weights, formats[name])
            else:
                own = [moments.of(name, expert) for expert in range(len(weights))]
                result = nb.stack([own[expert].quantize(each, formats[name]) for expert, each in enumerate(weights)])
                if name == branch.exit:
                    expert_tokens += [each.tokens for each in own]
        yield result
