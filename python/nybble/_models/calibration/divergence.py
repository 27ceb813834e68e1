"""How far a quantized model's predictions are from the original's, on the tokens that llama-perplexity would score."""

from collections.abc import Iterator

import torch

from nybble._gguf import PathLike
from nybble._models.calibration.layers import Layers, batches
from nybble._models.calibration.text import read_windows
from nybble._models.comparison import Estimate, Predictions
from nybble._models.conversion.source import Source
from nybble._models.running import preparing_to_run
from nybble.torch import from_pretrained

_FEWEST_TOKENS = 64
# Neighbouring tokens err alike, so uncertainties come from the spread among runs of up to this many.
_RUN = 32


@torch.no_grad()
def compare_predictions(
    original: Source, path: PathLike, text: PathLike, most_tokens: int, activations: str
) -> Iterator[float | Predictions]:
    """Yields the share of the work that is done, now and then, and at last the result."""
    with preparing_to_run():
        layers = Layers(original)
    windows = read_windows(text, original.metadata, layers.sizes.context, _FEWEST_TOKENS, most_tokens, spread=False)
    model = from_pretrained(path, activations=activations, map_experts="auto")
    for done, states in enumerate(layers.run(windows)):  # noqa: B007  (Only the last stream is wanted.)
        yield 0.4 * done / len(layers.branches)

    # Only the second half of a window is scored, so that each token has some context.
    scored = slice(windows.shape[1] // 2, -1)
    norm, output = layers.final_norm(), layers.read(layers.output)
    parts: list[torch.Tensor] = []
    for ids, batch in zip(batches(windows), batches(states), strict=True):
        hidden = model.base_model(input_ids=ids, use_cache=False).last_hidden_state
        for window, expected, actual in zip(ids, norm(batch), hidden, strict=True):
            logits = expected[scored] @ output.T, model.get_submodule("lm_head")(actual[scored])
            parts.append(_scores(*logits, window[1:][scored.start :]))
            yield 0.4 + 0.6 * len(parts) / len(windows)
    divergence, original_loss, loss, agreement = torch.cat(parts, 1).double()
    if not (divergence + original_loss + loss).isfinite().all():
        raise ValueError(f"the predictions of {path}, or of its original, are not finite on this text")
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


def _mean(values: torch.Tensor) -> Estimate:
    runs = values.tensor_split(min(max(len(values) // _RUN, 16), len(values)))
    return Estimate(float(values.mean()), float(torch.stack([run.mean() for run in runs]).std()) / len(runs) ** 0.5)


def _exponential(logarithms: torch.Tensor) -> Estimate:
    mean = _mean(logarithms)
    value = float(torch.tensor(mean.value, dtype=torch.float64).exp())
    return Estimate(value, value * mean.uncertainty)
