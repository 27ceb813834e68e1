"""How far a quantized model's predictions are from the original's, on the tokens that llama-perplexity would score."""

from collections.abc import Iterator

import torch

from nybble._gguf import PathLike
from nybble._models.calibration.family import FamilyNetwork
from nybble._models.calibration.original import run_original
from nybble._models.calibration.text import read_windows
from nybble._models.comparison import Estimate, Predictions, Vectors
from nybble._models.conversion.running import preparing_to_run
from nybble._models.conversion.source import Source
from nybble.torch import from_pretrained

_FEWEST_TOKENS = 64
# Neighbouring tokens err alike, so uncertainties come from the spread among runs of up to this many.
_RUN = 32


@torch.no_grad()
def compare_predictions(
    original: Source, path: PathLike, text: PathLike, most_tokens: int, activations: str, rows: int | None
) -> Iterator[float | Predictions | Vectors]:
    """Yields the share of the work that is done, now and then, and at last the result.

    With `rows`, both models choose among only so many tokens.
    """
    with preparing_to_run():
        network = FamilyNetwork(original)
    windows = read_windows(text, network.vocabulary, network.context, _FEWEST_TOKENS, most_tokens, spread=False)
    if rows and (last := int(windows.max())) >= rows:
        raise ValueError(f"{text} has the token of id {last}, which only one of the two models has")
    model = from_pretrained(path, activations=activations, map_experts="auto")
    yield 0.0
    # Only the second half of a window is scored, so that each token has some context. An encoder sees all of it.
    scored = torch.arange(windows.shape[1] // 2, windows.shape[1] - 1)
    options = {"logits_to_keep": scored} if network.output else {}
    parts: list[torch.Tensor] = []
    for expected in run_original(network, windows, scored if network.output else None):
        if isinstance(expected, float):
            yield 0.4 * expected
            continue
        window = windows[len(parts)]
        actual = model(input_ids=window[None], use_cache=False, **options)[0][0]
        if network.output:
            parts.append(_scores(expected[:, :rows], actual[:, :rows], window[scored + 1]))
        else:
            parts.append(_distances(expected, actual))
        yield 0.4 + 0.6 * len(parts) / len(windows)
    if not (scores := torch.cat(parts, 1).double()).isfinite().all():
        raise ValueError(f"the predictions of {path}, or of its original, are not finite on this text")
    if not network.output:
        yield Vectors(tokens=scores.shape[1], cosine_similarity=_mean(scores[0]), relative_error=_mean(scores[1]))
        return
    divergence, original_loss, loss, agreement = scores
    yield Predictions(
        tokens=len(divergence),
        kl_divergence=_mean(divergence),
        perplexity=_exponential(loss),
        original_perplexity=_exponential(original_loss),
        perplexity_ratio=_exponential(loss - original_loss),
        top_token_agreement=_mean(agreement),
    )


def _scores(expected: torch.Tensor, actual: torch.Tensor, following: torch.Tensor) -> torch.Tensor:
    expected, actual = expected.log_softmax(1), actual.log_softmax(1)
    losses = (-each.gather(1, following[:, None]).flatten() for each in (expected, actual))
    return torch.stack([(expected.exp() * (expected - actual)).sum(1), *losses, expected.argmax(1) == actual.argmax(1)])


def _distances(expected: torch.Tensor, actual: torch.Tensor) -> torch.Tensor:
    errors = (actual - expected).norm(dim=1) / expected.norm(dim=1)
    return torch.stack([torch.cosine_similarity(expected, actual), errors])


def _mean(values: torch.Tensor) -> Estimate:
    runs = values.tensor_split(min(max(len(values) // _RUN, 16), len(values)))
    return Estimate(float(values.mean()), float(torch.stack([run.mean() for run in runs]).std()) / len(runs) ** 0.5)


def _exponential(logarithms: torch.Tensor) -> Estimate:
    mean = _mean(logarithms)
    value = float(torch.tensor(mean.value, dtype=torch.float64).exp())
    return Estimate(value, value * mean.uncertainty)
