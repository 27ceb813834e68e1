"""Fits a module's weights to their samples. A *piece* is the rows that have one sample: a matrix, or an expert."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

import nybble as nb
from nybble._models.conversion.scales import Scaled
from nybble._text import blaming, counted, printable
from nybble.torch._calibration import columns
from nybble.torch._calibration.moments import FEWEST_TOKENS, Moments
from nybble.torch._calibration.outer_products import chunks
from nybble.torch._calibration.rounding import distance, judged_rows, rounded
from nybble.torch._calibration.samples import Sample, Samples, pooled
from nybble.torch._calibration.watching import Watched
from nybble.torch._plan import Rounded, is_multiplied

_LEAST_INT16_GAIN = 4
"""A layer with "auto" activations gets "int16" if that divides its squared error by this."""


class Calibrated(NamedTuple):
    weight: Rounded
    activations: str
    tokens: int


class _Fit(NamedTuple):
    rounded: Rounded
    is_kept: bool
    """Whether it is the fitted rounding, and not the plain search's."""
    errors: dict[str, float]
    """The squared error of the product on the judged rows, for each kind of activations that the layer may get."""


@dataclass(eq=False)
class _Piece:
    index: int
    hook: Watched
    format: str
    rows: range

    def values(self) -> torch.Tensor:
        values = self.hook.values
        own = (
            values[self.rows.start // len(self.rows)] if values.ndim == 3 else values[self.rows.start : self.rows.stop]
        )
        return own.cpu()

    def may_scale_columns(self) -> bool:
        """A weight with such scales cannot be split, and a table's rows are used apart from any input."""
        hook = self.hook
        is_whole = hook.values.ndim == 2 and list(hook.samples) == [range(len(hook.values))] and not hook.has_other_uses
        return is_whole and not any(use.is_table or isinstance(use.module, nn.MultiheadAttention) for use in hook.uses)


def calibrated(
    hooks: Mapping[int, Watched], formats: Mapping[int, str], samples: Samples, activations: str
) -> Iterator[tuple[int, Calibrated | str]]:
    """Yields each weight as soon as it is finished, or the reason why it gets no calibration."""
    sharing: dict[Sample, list[_Piece]] = defaultdict(list)
    fits: dict[int, dict[range, _Fit | None]] = defaultdict(dict)
    for index, hook in hooks.items():
        if reason := _reason_to_skip(hook):
            yield index, reason
            continue
        for rows, sample in _pieces_of(hook):
            sharing[sample].append(_Piece(index, hook, formats[index], rows))
            fits[index][rows] = None
    modes = ("auto", "int16") if activations == "auto" else (activations,)
    for sample, pieces in sharing.items():
        for piece, fit in _fitted(pieces, samples, sample, modes).items():
            fits[piece.index][piece.rows] = fit
            if all(fits[piece.index].values()):
                yield piece.index, _joined(piece.hook, [each for each in fits.pop(piece.index).values() if each])


def _reason_to_skip(hook: Watched) -> str | None:
    if (tokens := pooled(hook.samples.values()).tokens) >= FEWEST_TOKENS:
        return None
    if tokens:
        return f"it was given {counted(tokens, 'token')}, and needs {FEWEST_TOKENS}"
    if not is_multiplied(hook.uses):
        return "it is only looked up"
    return "the model does not multiply it along its rows" if hook.has_other_uses else "the batches gave it no input"


def _pieces_of(hook: Watched) -> Iterator[tuple[range, Sample]]:
    """A piece that was given too few rows, such as a rare expert, takes those of the whole weight."""
    *stack, height, _ = hook.values.shape
    if stack:
        cuts = set(range(0, (stack[0] + 1) * height, height))
    else:
        cuts = {0, height, *(end for rows in hook.samples for end in (rows.start, rows.stop))}
    whole = pooled(hook.samples.values())
    for first, end in pairwise(sorted(cuts)):
        own = pooled(sample for rows, sample in hook.samples.items() if rows.start < end and first < rows.stop)
        yield range(first, end), own if own.tokens >= FEWEST_TOKENS else whole


class _Inputs:
    """A sample's moments, after its columns are multiplied by `scales`."""

    def __init__(self, samples: Samples, sample: Sample, hook: Watched, scales: torch.Tensor | None = None) -> None:
        self._name, self._scales = printable(hook.uses[0].name), scales
        depth, device = hook.values.shape[-1], hook.values.device
        self._moments, judged = Moments(self._name, depth, device), []

        def fitted() -> Iterator[torch.Tensor]:
            for parts in samples.read(sample, device):
                x, held_out = (part if scales is None else part * scales for part in parts)
                judged.append(held_out)
                yield x

        for chunk in chunks(fitted()):
            if len(chunk):
                self._moments.add(chunk)
        self.rms = self._moments.rms()
        self._judged = torch.cat(judged)

    def fit(self, piece: _Piece, modes: tuple[str, ...]) -> _Fit:
        values = piece.values() if self._scales is None else piece.values() / self._scales.cpu()
        with blaming(printable(piece.hook.uses[0].name)):
            q, is_kept = rounded(values, piece.format, self._scales is None, self._moments, self._judged)
        rows = judged_rows(len(values))
        x, stored = self._judged.cpu(), q.stored.take(rows)
        scale = 1 if q.scale is None else torch.from_numpy(q.scale)
        exact = x @ values[rows].float().T
        errors = {mode: distance(nb.matmul(x, stored, activations=mode) * scale - exact, exact) for mode in modes}
        return _Fit(Rounded(q, None if self._scales is None else self._scales.cpu()), is_kept, errors)


def _fitted(pieces: list[_Piece], samples: Samples, sample: Sample, modes: tuple[str, ...]) -> dict[_Piece, _Fit]:
    with torch._C._DisableAutocast():  # The caller may have it on for the model's sake.
        inputs = _Inputs(samples, sample, pieces[0].hook)
        fits = {piece: inputs.fit(piece, modes) for piece in sorted(pieces, key=lambda piece: piece.format)}
        rms = inputs.rms
        del inputs
        for piece in filter(_Piece.may_scale_columns, pieces):
            if (scales := columns.promising_scales(piece.hook.values, rms)) is not None:
                scaled = _Inputs(samples, sample, piece.hook, scales).fit(piece, modes)
                if columns.LEAST_GAIN * min(scaled.errors.values()) < min(fits[piece].errors.values()):
                    fits[piece] = scaled._replace(is_kept=True)
    return fits


def _joined(hook: Watched, fits: list[_Fit]) -> Calibrated | str:
    errors = {mode: sum(fit.errors[mode] for fit in fits) for mode in fits[0].errors}
    mode = next(iter(errors))
    if mode == "auto" and _LEAST_INT16_GAIN * errors["int16"] < errors["auto"]:
        mode = "int16"
    elif not any(fit.is_kept for fit in fits):
        return "the plain search did better on inputs that were held out"
    tokens, parts = pooled(hook.samples.values()).tokens, [fit.rounded.q for fit in fits]
    if hook.values.ndim == 2 and len(fits) == 1:
        return Calibrated(fits[0].rounded, mode, tokens)
    join, join_scales = (nb.stack, np.stack) if hook.values.ndim == 3 else (nb.concatenate, np.concatenate)
    scales = [part.scale.repeat(part.stored.shape[0]) for part in parts if part.scale is not None]
    whole = Scaled(join(part.stored for part in parts), join_scales(scales) if scales else None)
    return Calibrated(Rounded(whole), mode, tokens)
