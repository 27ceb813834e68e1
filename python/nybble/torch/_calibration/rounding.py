"""Rounds a matrix by its inputs' moments, and keeps that only if it holds on inputs that it was not fitted to."""

from functools import partial

import numpy as np
import torch

import nybble as nb
from nybble._arrays.operands import Array
from nybble._models.conversion.low_bits import holds_exactly
from nybble._models.conversion.scales import Scaled, quantize_scaled
from nybble.torch._calibration.across_rows import RowFeedback
from nybble.torch._calibration.moments import Moments, on_device

TOLERANCE = 1.1
"""A fitted rounding may err this many times as much as the plain search does. One that suits a narrow kind of text,
such as code, gains much there for a loss elsewhere that is too small to notice."""
_JUDGED_ROWS = 64


def rounded(
    weights: Array,
    format: str,
    may_scale: bool,
    moments: Moments,
    judged: torch.Tensor,
    feedback: RowFeedback | None = None,
) -> tuple[Scaled, bool]:
    """Gives the quantized `weights[N, K]`, and whether that is the fitted rounding. `judged` is `x[tokens, K]`."""
    if holds_exactly(format, weights):
        return Scaled(nb.quantize(weights, format).to("cpu")), True
    by_columns = partial(moments.quantize, format=format)
    fitted = quantize_scaled(
        weights, format, partial(feedback.quantize, quantize=by_columns) if feedback else by_columns, may_scale
    )
    rows = judged_rows(len(weights))
    sample = _floats(weights[rows])
    plain = plainly_rounded(sample, format, may_scale, judged.device)
    # Feedback across rows raises each row's own error on purpose, and has been checked by other means.
    tried = (
        quantize_scaled(sample, format, by_columns, may_scale)
        if feedback
        else Scaled(fitted.stored.take(rows), fitted.scale)
    )
    by_fitted, by_plain = (
        distance(judged @ (torch.from_numpy(each.floats()) - sample).to(judged.device).T, judged)
        for each in (tried, plain)
    )
    if by_fitted <= TOLERANCE * by_plain:
        return fitted, True
    return plainly_rounded(weights, format, may_scale, judged.device), False


def judged_rows(count: int) -> np.typing.NDArray[np.intp]:
    """An even sample of a matrix's rows, on which a rounding is judged."""
    return np.unique(np.arange(_JUDGED_ROWS) * count // _JUDGED_ROWS)


def plainly_rounded(
    weights: Array, format: str, may_scale: bool, device: torch.device, importance: Array | None = None
) -> Scaled:
    def search(values: Array) -> nb.Tensor:
        own = None if importance is None else on_device(importance, device)
        return nb.quantize(on_device(values, device), format, "best", own).to("cpu")

    return quantize_scaled(weights, format, search, may_scale)


def distance(errors: torch.Tensor, like: torch.Tensor) -> float:
    """The sum of squared errors, less for those tokens whose row of `like` is larger than the typical one.

    A window's first token can be hundreds of times larger than the others, and would otherwise decide alone.
    """
    sizes = like.square().sum(-1)
    if not sizes.any():
        return 0.0
    return float((errors.square().sum(-1) / sizes.clamp(min=sizes[sizes > 0].median())).double().sum())


def _floats(values: Array) -> torch.Tensor:
    if isinstance(values, torch.Tensor):
        return values.to("cpu", torch.float32)
    return torch.from_numpy(np.array(values, np.float32))
