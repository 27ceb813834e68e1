"""Runs a float model with its weights as they are stored, to have something to compare a file with."""

from collections.abc import Iterator
from contextlib import closing

import torch

from nybble._models.calibration.network import Matrix, Network
from nybble._models.calibration.passes import Passes
from nybble.torch._calibration.spool import Spool


def _is_quick(name: str) -> bool:
    return False


@torch.no_grad()
def run_original(
    network: Network, windows: torch.Tensor, positions: torch.Tensor | None = None
) -> Iterator[float | torch.Tensor]:
    """Yields the share of the blocks that is done, and then each window's logits or vectors at those positions."""
    passes = Passes(network, torch.device("cpu"), [windows])
    with closing(Spool(None)) as states:
        for index in range(len(passes.matrices)):
            with passes.block(index, _is_quick) as run:
                for number, window in enumerate(windows):
                    states[number] = run(window[None], states[number] if index else [])
            yield (index + 1) / len(passes.matrices)
        passes.weights.load([Matrix(network.output)] if network.output else [], _is_quick)
        for number, window in enumerate(windows):
            yield passes.end(window[None], states[number], positions)[0]
    passes.weights.held.clear()  # The model and its hooks refer to each other, and so wait for a garbage collection.
