"""Runs a user's model on its batches, and samples what some of its weights are multiplied by."""

import sys
from collections.abc import Sequence

import torch
from torch import nn

from nybble._text import printable
from nybble.torch._calibration.batches import Batches
from nybble.torch._calibration.borrowing import borrowed, swap
from nybble.torch._calibration.hooked import hooked
from nybble.torch._calibration.padding import Padding
from nybble.torch._calibration.samples import Sample, Samples
from nybble.torch._layers import Use
from nybble.torch._placing import adjustments


class Watched:
    """The hook of one weight. It computes with the floats, so no layer's inputs depend on another's rounding."""

    def __init__(self, uses: list[Use], samples: Samples, padding: Padding) -> None:
        self.uses = uses
        self.samples: dict[range, Sample] = {}
        """For each run of rows that was multiplied by itself. A stack's rows are counted through all its matrices."""
        self.nbytes = 0
        """What its samples added to the spool."""
        self.has_other_uses = False
        weight = uses[0].weight.detach()
        self.values = weight.mT if uses[0].transposed else weight
        self._store, self._padding = samples, padding

    def multiply(self, index: int | None, x: torch.Tensor) -> torch.Tensor:
        return self.multiply_rows(index, range(self.values.shape[-2]), x)

    def multiply_rows(self, index: int | None, rows: range, x: torch.Tensor) -> torch.Tensor:
        first = (index or 0) * self.values.shape[-2]
        self._note(range(first + rows.start, first + rows.stop), x)
        return x @ self._matrix(index)[rows.start : rows.stop].to(x.dtype).T

    def multiply_back(self, index: int | None, gradient: torch.Tensor) -> torch.Tensor:
        self.has_other_uses = True
        return gradient @ self._matrix(index).to(gradient.dtype)

    def look_up(self, ids: torch.Tensor) -> torch.Tensor:
        return nn.functional.embedding(ids, self.values)

    def floats(self) -> torch.Tensor:
        self.has_other_uses = True
        return self.values

    def _matrix(self, index: int | None) -> torch.Tensor:
        return self.values if index is None else self.values[index]

    def _note(self, rows: range, x: torch.Tensor) -> None:
        x = self._padding.without(x.detach())
        largest = x.abs().amax(1)
        if not largest.isfinite().all():
            raise ValueError(
                f"the inputs of {printable(self.uses[0].name)} are not finite in calibration; "
                "the batch or an earlier weight has a NaN or an infinity, or the model overflows"
            )
        if not largest.all():  # Llama 4 gives an expert zeros for the tokens that are not routed to it.
            x = x[largest > 0]
        if len(x):
            before = self._store.nbytes
            self.samples[rows] = self._store.extended(self.samples.get(rows, Sample()), x)
            self.nbytes += self._store.nbytes - before


def watch(model: nn.Module, weights: Sequence[list[Use]], batches: Batches, samples: Samples) -> list[Watched]:
    """Makes one pass over the batches, and leaves the model as it was."""
    layers = {use.module for uses in weights for use in uses}
    with borrowed(model) as undo, torch.no_grad():
        calls, padding = iter(batches), Padding(model, layers, undo)
        hooks = [Watched(uses, samples, padding) for uses in weights]
        # The other implementations of experts hand a whole stack to one operator.
        for module, attribute, value in list(adjustments(model, layers, experts="eager")):
            swap(vars(module), attribute, value, undo)
        for hook in hooks:
            weight = hook.uses[0].weight
            stand_in = hooked(hook, weight.shape, hook.uses[0].transposed, weight.device, weight.dtype)
            for use in hook.uses:
                swap(use.module._parameters, use.attribute, stand_in, undo)
        for number, (args, kwargs) in enumerate(calls):
            try:
                model(*args, **kwargs)
            except Exception as error:
                if sys.version_info >= (3, 11):
                    error.add_note(f"quantize_ was running the model on batch {number} of calibration")
                raise
    return hooks
