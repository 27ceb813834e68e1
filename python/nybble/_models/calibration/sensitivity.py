"""Measures how much each format of each matrix would change the model's predictions.

To second order, a change d in one output of a product adds (g . d)^2 / 2 to a window's KL divergence, where g is the
gradient that `gradients` finds there. d comes from really quantizing a sample of the matrix's rows, and multiplying as
engines do, with int8 activations.
"""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

import nybble as nb
from nybble._dtypes import FLOAT_FORMATS
from nybble._models.calibration.gradients import Gradients
from nybble._models.calibration.inputs import start_of
from nybble._models.calibration.network import Matrix, Network, Part
from nybble._models.conversion.architectures.base import EMBEDDING
from nybble._models.conversion.importance import Importance
from nybble._models.conversion.low_bits import bits_of
from nybble.torch import QuantizedWeight
from nybble.torch._calibration.across_rows import row_feedback
from nybble.torch._calibration.moments import Moments
from nybble.torch._calibration.outer_products import chunks
from nybble.torch._calibration.spool import Spool

TOKENS = 4096
ROWS = 64
EXPERTS = 8
_TABLE_ROWS = 256
# The harm given to a format that cannot hold the values. If it is chosen even so, the error comes on writing.
_UNFIT = 1e9

Harm = dict[str, float]
"""The KL divergence that each format of one matrix would add."""
_Quantize = Callable[[torch.Tensor, str], nb.Tensor]


@dataclass(frozen=True)
class Trial:
    formats: Mapping[str, Sequence[str]]
    """The formats to try, by the matrix's name."""
    calibrated: bool
    importance: Mapping[str, Importance]
    method: str
    feedbacks: Spool
    """If the model is to be calibrated, it gets the fields of each `RowFeedback` that is worthwhile, by name."""

    def quantizer(self, matrix: Matrix, x: torch.Tensor, windows: torch.Tensor | None = None) -> _Quantize:
        """A function that quantizes rows of a matrix with these inputs as the conversion will.

        A block's matrix gives the `windows` that the inputs come from.
        """
        if not self.calibrated:
            return partial(self.search, matrix)
        moments = Moments(matrix.name, x.shape[1], x.device)
        moments.share_factor(self.formats[matrix.name])
        for chunk in chunks([x]):
            moments.add(chunk)
        if windows is not None:
            moments.stress(start_of(x, windows))
        return moments.quantize

    def search(self, matrix: Matrix, rows: torch.Tensor, format: str) -> nb.Tensor:
        importance = None if format in FLOAT_FORMATS else self.importance.get(matrix.name)
        own = importance if importance is None or matrix.member is None else importance[matrix.member]
        return nb.quantize(rows.cpu(), format, self.method, own)


def measure(gradients: Gradients, trial: Trial) -> Iterator[float | tuple[str, Harm]]:
    """Yields the harm of every tensor that has formats to try, and between them the share of the work in each step."""
    harms: dict[str, Harm] = {}
    for step in _measure(gradients, trial):
        if isinstance(step, tuple):
            harms[step[0]] = step[1]
        yield step
    # A matrix that the model never used is taken to matter as much as the average one. Each bit quarters the harm.
    scaled = [value * 4 ** bits_of(format) for harm in harms.values() for format, value in harm.items() if value < 1]
    strength = statistics.fmean(scaled or [1])
    for name, formats in trial.formats.items():
        if formats and name not in harms:
            yield name, {format: strength / 4 ** bits_of(format) for format in formats}


def _measure(gradients: Gradients, trial: Trial) -> Iterator[float | tuple[str, Harm]]:
    network, blocks = gradients.network, len(gradients.network.block_names())
    yield from (share * 0.15 for share in gradients.forward())
    yield from (share * 0.05 for share in gradients.start())
    quantize: _Quantize = partial(trial.search, Matrix(EMBEDDING))
    output_harm: Harm = {}
    if network.output and trial.formats.get(network.output):
        output_harm, quantize_output = _output(gradients, Matrix(network.output), trial)
        if network.output == EMBEDDING:
            quantize = quantize_output
        else:
            yield network.output, output_harm
            output_harm = {}
    for index in reversed(range(blocks)):
        yield from (share * 0.4 / blocks for share in gradients.back_through(index))
        by_name = defaultdict(list)
        for part in gradients.energies:
            if trial.formats.get(part.matrix.name):
                by_name[part.matrix.name].append(part)
        for name, parts in by_name.items():
            yield name, _tensor(gradients, parts, trial)
            yield 0.4 / blocks / len(by_name)
    if trial.formats.get(EMBEDDING) and gradients.embedded:
        ids, gradient = map(torch.cat, zip(*gradients.embedded, strict=True))
        harm = _table(network, ids, gradient, quantize, trial)
        yield EMBEDDING, {format: value + output_harm.get(format, 0) for format, value in harm.items()}


def _output(gradients: Gradients, matrix: Matrix, trial: Trial) -> tuple[Harm, _Quantize]:
    rows, counts = _sample(gradients.output_energy, _TABLE_ROWS)
    x, slopes = gradients.at_output(rows)
    quantize = trial.quantizer(matrix, x)
    weights = _rows(gradients.network.values(matrix), rows)
    return _harm(weights, x, slopes * (counts / len(x)).sqrt(), len(x), quantize, trial.formats[matrix.name]), quantize


def _tensor(gradients: Gradients, parts: list[Part], trial: Trial) -> Harm:
    formats = trial.formats[parts[0].matrix.name]
    picks, repeats = _sample(torch.stack([gradients.energies[part] for part in parts]), EXPERTS)
    harm = dict.fromkeys(formats, 0.0)
    for pick, repeat in zip(picks.tolist(), repeats, strict=True):
        part = parts[pick]
        x, gradient = gradients.of(part)[:: -1 if part.swapped else 1]  # The harm is symmetric in the two.
        values = gradients.network.values(part.matrix)[part.own_rows or slice(None)]
        sizes = torch.from_numpy(np.einsum("nk,nk->n", values, values, dtype=np.float32, casting="unsafe"))
        rows, counts = _sample(gradient.square().sum(0) * sizes.to(x.device), ROWS)
        slopes = gradient[:, rows] * (counts * repeat / gradients.windows.numel()).sqrt()
        if trial.calibrated and len(parts) == 1 and part.matrix.member is None and not (part.swapped or part.own_rows):
            feedback, share = row_feedback(gradient)
            if feedback:
                trial.feedbacks[part.matrix.name] = tuple(feedback)
                slopes *= share**0.5
        del gradient
        quantize = trial.quantizer(part.matrix, x, gradients.windows)
        own = _harm(_rows(values, rows), x, slopes, len(gradients.windows), quantize, formats)
        del quantize
        harm = {format: value + own[format] for format, value in harm.items()}
    return harm


def _table(network: Network, ids: torch.Tensor, gradient: torch.Tensor, quantize: _Quantize, trial: Trial) -> Harm:
    """The harm of each format of the embedding, in its use as the model's input."""
    tokens, places = torch.unique(ids, return_inverse=True)
    squares = gradient.new_zeros(len(tokens), gradient.shape[1]).index_add_(0, places, gradient).square() / len(ids)
    table = _rows(network.values(Matrix(EMBEDDING)), tokens)
    picks, counts = _sample((squares * table.square()).sum(1), _TABLE_ROWS)
    rows, squares = table[picks], squares[picks] * counts[:, None]
    harm = dict.fromkeys(trial.formats[EMBEDDING], _UNFIT)
    for format, stored in _in_each(rows, quantize, list(harm)):
        errors = torch.from_numpy(nb.dequantize(stored)).to(rows.device) - rows
        harm[format] = float((errors.square() * squares).sum()) / 2
    return harm


def _rows(values: np.typing.NDArray[np.generic], rows: torch.Tensor) -> torch.Tensor:
    """Some rows in f32, on the device of their indices."""
    return torch.from_numpy(values[rows.cpu().numpy()].astype(np.float32)).to(rows.device)


def _in_each(rows: torch.Tensor, quantize: _Quantize, formats: Sequence[str]) -> Iterator[tuple[str, nb.Tensor]]:
    """Yields the rows quantized to each of the formats that can hold their values."""
    for format in formats:
        with suppress(ValueError):
            yield format, quantize(rows, format)


def _harm(
    rows: torch.Tensor, x: torch.Tensor, slopes: torch.Tensor, runs: int, quantize: _Quantize, formats: Sequence[str]
) -> Harm:
    """The harm of each format of `rows`. The tokens fall into `runs` that do not affect one another, or hardly.

    Within a run their effects add up before they are squared, as attention averages them. That gives few squares, and
    so a noisy sum. It therefore only sets one factor for all formats, on the steady sum of each token's own square.
    """
    exact, run_of = (x @ rows.T).cpu(), torch.arange(len(x)) * runs // len(x)
    x, slopes = x.cpu(), slopes.cpu()  # Only the CPU's kernels round their inputs.
    harm, factors = {}, []
    for format, stored in _in_each(rows, quantize, formats):
        effects = (torch.nn.functional.linear(x, QuantizedWeight(nb.pack(stored))) - exact) * slopes
        harm[format] = float(effects.square().sum()) / 2
        if harm[format]:
            together = effects.new_zeros(runs, len(rows)).index_add_(0, run_of, effects)
            factors.append(float(together.square().sum()) / 2 / harm[format])
    return {format: harm.get(format, _UNFIT) * statistics.mean(factors or [1]) for format in formats}


def _sample(scores: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """At most `count` indices, spread evenly over the sum of the scores, and how many like it each stands for."""
    if not scores.isfinite().all():
        raise ValueError("the model's activations overflow on this text; its weights are not sound")
    if len(scores) <= count or not scores.any():
        return torch.arange(min(count, len(scores)), device=scores.device), scores.new_ones(min(count, len(scores)))
    shares = scores.double() / scores.double().sum()
    steps = torch.arange(count, dtype=torch.float32, device=scores.device) + 0.5
    drawn = torch.searchsorted(shares.cumsum(0), steps / count)
    indices, hits = torch.unique(drawn, return_counts=True)
    return indices, (hits / (count * shares[indices])).float()
