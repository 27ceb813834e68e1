"""The care that each weight takes of outlier channels, which magnify the error of weights and activations alike."""

from functools import cache
from itertools import takewhile

import torch
from torch import nn

from nybble.torch._layers import Use, is_plain
from nybble.torch._roles import Roles

_FINE = ("q5_k", "q6_k", "q8_0", "int8")


class Outliers:
    def __init__(self, model: nn.Module, roles: Roles) -> None:
        self._model, self._roles = model, roles
        self._is_decoder = cache(_is_decoder)
        self._is_llama_like = _is_decoder(model) and not any(isinstance(part, nn.LayerNorm) for part in model.modules())

    def activations(self, uses: list[Use], format: str) -> str:
        """What "auto" means. int16 takes twice the arithmetic, so it is kept for where int8 would do the most harm.

        The error of int8 activations is the larger only beside fine weights. Decoders' blocks suffer little, and so
        does their output layer unless a LayerNorm feeds it.
        """
        if self._roles.is_output(uses):
            return "int8" if self._is_llama_like else "int16"
        return "int16" if format in _FINE and not self._is_decoder(self._roles.place(uses[0].path)[1]) else "int8"

    def importance(self, uses: list[Use], depth: int) -> torch.Tensor | None:
        """For an output layer, a guess at the mean square of each input, from the gains of the norm before it.

        It removes most of the harm that outlier channels do to GPT-2's and T5's. Other layers gain next to nothing. The
        order of the modules is all there is to go by, so the guess only ever raises a column above the median.
        """
        layer = next((use.module for use in uses if not use.is_table), None)
        if layer is None or self._is_llama_like or not self._roles.is_output(uses):
            return None
        before = takewhile(lambda module: module is not layer, self._model.modules())
        norms = [module for module in before if type(module).__name__.endswith(("LayerNorm", "RMSNorm"))]
        parts = [part.detach() for norm in norms[-1:] for part in norm.parameters(recurse=False)]
        if not parts or not all(is_plain(part) and part.shape == (depth,) and not part.is_meta for part in parts):
            return None
        squares = torch.stack(parts).cpu().float().square().sum(0)
        relative = (squares / squares.median()).clamp(min=1)
        return relative if relative.isfinite().all() else None


def _is_decoder(blocks: nn.Module) -> bool:
    """Whether there is attention, and all of it is causal."""
    return {part.is_causal for part in blocks.modules() if hasattr(part, "is_causal")} == {True}
