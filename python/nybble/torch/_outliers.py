"""Makes the search careful of outlier channels, which magnify the error of the weights that they meet."""

from collections.abc import Callable
from itertools import takewhile

import torch
from torch import nn

from nybble.torch._layers import Use, is_plain


def output_importance(
    model: nn.Module, uses: list[Use], depth: int, values_of: Callable[[torch.Tensor], torch.Tensor]
) -> torch.Tensor | None:
    """A guess at the mean square of each input of an output layer, from the gains of the norm before it.

    It removes most of the harm that outlier channels do to GPT-2's and T5's. Other layers gain next to nothing. The
    order of the modules is all there is to go by, so the guess only ever raises a column above the median.
    """
    layer = next((use.module for use in uses if not use.is_table), None)
    if layer is None or _is_llama_like(model):
        return None
    before = takewhile(lambda module: module is not layer, model.modules())
    norms = [module for module in before if type(module).__name__.endswith(("LayerNorm", "RMSNorm"))]
    parts = [values_of(part) for norm in norms[-1:] for part in norm.parameters(recurse=False)]
    if not parts or not all(is_plain(part) and part.shape == (depth,) and not part.is_meta for part in parts):
        return None
    squares = torch.stack([part.cpu() for part in parts]).float().square().sum(0)
    relative = (squares / squares.median()).clamp(min=1)
    return relative if relative.isfinite().all() else None


def _is_llama_like(model: nn.Module) -> bool:
    """Whether there is attention, all of it causal, and no LayerNorm."""
    is_decoder = {part.is_causal for part in model.modules() if hasattr(part, "is_causal")} == {True}
    return is_decoder and not any(isinstance(part, nn.LayerNorm) for part in model.modules())
