"""Measures how much each format of each matrix would change the model's predictions.

To second order, a change d in one output of a product adds (g . d)^2 / 2 to a window's KL divergence, where g is the
gradient there of the log-probability of tokens that are drawn from the model's own predictions. One backward pass gives
g for every matrix. d comes from really quantizing a sample of its rows, and multiplying as engines do, with int8
activations.
"""

import statistics
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch

import nybble as nb
from nybble._dtypes import FLOAT_FORMATS
from nybble._models.calibration.layers import Branch, Layers, product_with
from nybble._models.calibration.moments import BranchMoments, Moments
from nybble._models.calibration.text import thinned
from nybble._models.conversion.architectures.base import EMBEDDING
from nybble._models.conversion.importance import Importance
from nybble._models.conversion.outputs import writing
from nybble.torch import QuantizedWeight

TOKENS = 4096
_ROWS = 64
_EXPERTS = 8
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

    def quantizer(self, name: str, expert: int | None, moments: Moments, x: torch.Tensor) -> _Quantize:
        """A function that quantizes as the conversion will. Moments that are still empty get the input x."""
        if self.calibrated:
            if not moments.tokens:
                moments.add(x)
            return moments.quantize
        importance = self.importance.get(name)
        own = importance if importance is None or expert is None else importance[expert]
        return lambda rows, format: nb.quantize(rows, format, self.method, None if format in FLOAT_FORMATS else own)


@torch.no_grad()
def measure(layers: Layers, windows: torch.Tensor, trial: Trial) -> Iterator[tuple[str, Harm]]:
    windows = thinned(windows, TOKENS)
    with tempfile.TemporaryFile() as spool:
        for states in layers.run(windows):
            with writing(tempfile.gettempdir()):
                spool.write(states.numpy().data)

        def before(branch: int) -> torch.Tensor:
            spool.seek(branch * states.nbytes)
            spool.readinto((own := torch.empty_like(states)).numpy().data)
            return own.requires_grad_()

        gradient, output_harm, quantize_output = _output(layers, before(len(layers.branches)), trial)
        for index in reversed(range(len(layers.branches))):
            yield from _branch(Branch(layers, layers.branches[index]), before(index), gradient, trial)

    quantize = quantize_output if layers.sizes.tied else lambda rows, format: nb.quantize(rows, format, trial.method)
    harm = _table(layers.read(EMBEDDING), windows.flatten(), gradient.flatten(0, 1), quantize, trial)
    if layers.sizes.tied:
        harm = {format: value + output_harm[format] for format, value in harm.items()}
    else:
        yield layers.output, output_harm
    yield EMBEDDING, harm


def _output(layers: Layers, states: torch.Tensor, trial: Trial) -> tuple[torch.Tensor, Harm, _Quantize]:
    """Gives the gradient at the stream's end, and the output layer's harm and quantizer. A logit's g^2 is p(1 - p)."""
    weights = layers.read(layers.output)
    with torch.enable_grad():
        normalized = layers.final_norm()(states)
    x = normalized.detach().flatten(0, 1)
    generator = torch.Generator().manual_seed(0)
    gradients, totals, energy = [], [], torch.zeros(len(weights))
    for part in x.split(128):
        logits = part @ weights.T
        totals.append(logits.logsumexp(1, keepdim=True))
        chances = logits.sub_(totals[-1]).exp_()
        drawn = torch.searchsorted(chances.cumsum(1), torch.rand(len(part), 1, generator=generator))
        gradients.append(chances @ weights - weights[drawn.flatten().clamp_(max=len(weights) - 1)])
        energy += (chances * (1 - chances)).sum(0)
    (gradient,) = torch.autograd.grad(normalized, states, torch.cat(gradients).view_as(normalized))

    rows, counts = _sample(energy, _TABLE_ROWS)
    chances = (x @ weights[rows].T - torch.cat(totals)).exp().clamp_(max=1)
    quantize = trial.quantizer(layers.output, None, Moments(layers.output, x.shape[1]), x)
    slopes = (chances * (1 - chances) * counts / len(x)).sqrt()
    return gradient, _harm(weights[rows], x, slopes, len(x), quantize, trial.formats[layers.output]), quantize


def _branch(branch: Branch, states: torch.Tensor, gradient: torch.Tensor, trial: Trial) -> Iterator[tuple[str, Harm]]:
    """Yields the harm of each of the branch's matrices, and takes `gradient` back through the branch in place."""
    uses: list[tuple[str, int | None, torch.Tensor]] = []
    outputs: list[torch.Tensor] = []
    multiply = product_with(branch.weights)

    def product(name: str, expert: int | None, x: torch.Tensor) -> torch.Tensor:
        uses.append((name, expert, x.detach()))
        outputs.append(multiply(name, expert, x))
        return outputs[-1]

    with torch.enable_grad():
        added = branch.run(states, product)
    back, *gradients = torch.autograd.grad(added, [states, *outputs], gradient)

    moments = BranchMoments(branch)
    for name, weights in branch.weights.items():
        own = [(expert, x, each) for (used, expert, x), each in zip(uses, gradients, strict=True) if used == name]
        picks, repeats = _sample(torch.stack([each.square().sum() for *_, each in own]), _EXPERTS)
        harm = dict.fromkeys(trial.formats[name], 0.0)
        for pick, repeat in zip(picks.tolist(), repeats, strict=True):
            expert, x, each = own[pick]
            matrix = weights if expert is None else weights[expert]
            rows, counts = _sample(each.square().sum(0) * matrix.square().sum(1), _ROWS)
            quantize = trial.quantizer(name, expert, moments.of(name, expert), x)
            slopes = each[:, rows] * (counts * repeat / states.shape[:2].numel()).sqrt()
            part = _harm(matrix[rows], x, slopes, len(states), quantize, trial.formats[name])
            harm = {format: value + part[format] for format, value in harm.items()}
        yield name, harm
    gradient += back  # This must come last, since the last product's gradient is a view of it.


def _table(table: torch.Tensor, ids: torch.Tensor, gradient: torch.Tensor, quantize: _Quantize, trial: Trial) -> Harm:
    """The harm of each format of the embedding, in its use as the model's input."""
    tokens, places = torch.unique(ids, return_inverse=True)
    squares = torch.zeros(len(tokens), table.shape[1]).index_add_(0, places, gradient).square() / len(ids)
    picks, counts = _sample((squares * table[tokens].square()).sum(1), _TABLE_ROWS)
    rows, squares = table[tokens[picks]], squares[picks] * counts[:, None]
    harm = dict.fromkeys(trial.formats[EMBEDDING], _UNFIT)
    for format, stored in _in_each(rows, quantize, list(harm)):
        harm[format] = float(((torch.from_numpy(nb.dequantize(stored)) - rows).square() * squares).sum()) / 2
    return harm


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
    exact, run_of = x @ rows.T, torch.arange(len(x)) * runs // len(x)
    harm, factors = {}, []
    for format, stored in _in_each(rows, quantize, formats):
        effects = (torch.nn.functional.linear(x, QuantizedWeight(nb.pack(stored))) - exact) * slopes
        harm[format] = float(effects.square().sum()) / 2
        if harm[format]:
            together = torch.zeros(runs, len(rows)).index_add_(0, run_of, effects)
            factors.append(float(together.square().sum()) / 2 / harm[format])
    return {format: harm.get(format, _UNFIT) * statistics.mean(factors or [1]) for format in formats}


def _sample(scores: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """At most `count` indices, spread evenly over the sum of the scores, and how many like it each stands for."""
    if not scores.isfinite().all():
        raise ValueError("the model's activations overflow on this text; its weights are not sound")
    if len(scores) <= count or not scores.any():
        return torch.arange(min(count, len(scores))), torch.ones(min(count, len(scores)))
    shares = scores.double() / scores.double().sum()
    drawn = torch.searchsorted(shares.cumsum(0), (torch.arange(count) + 0.5) / count)
    indices, hits = torch.unique(drawn, return_counts=True)
    return indices, (hits / (count * shares[indices])).float()
