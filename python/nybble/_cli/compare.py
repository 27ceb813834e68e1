"""`nybble compare`: prints what a quantized file has lost, in its weights and in its predictions."""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from nybble._cli.as_json import print_json
from nybble._cli.progress import progress_bar
from nybble._cli.tables import print_table, print_tensor_errors
from nybble._models.comparison import Comparison, Estimate, Predictions, Vectors
from nybble._models.conversion.running import CannotRunError
from nybble._models.defaults import COMPARISON_TOKENS
from nybble._models.waiting import interruptible


def main(
    original: str,
    quantized: str,
    text: str | None,
    tokens: int | None,
    activations: str | None,
    plot: str | None,
    as_json: bool,
    revision: str | None,
) -> None:
    comparison = Comparison(original, quantized, revision)
    if plot is not None:
        from nybble._cli.plot import Plot

        inputs = (*comparison.original.weight_files, *comparison.file.paths, *([] if text is None else [Path(text)]))
        drawing = Plot(plot, inputs)
    updates: Iterator[float | Predictions | Vectors] = iter(())
    if text is not None:
        # This import takes seconds, which would spoil the estimate of the time if the progress bar were showing.
        from nybble._models.calibration.divergence import compare_predictions

        updates = compare_predictions(
            comparison.original, quantized, text, tokens or COMPARISON_TOKENS, activations or "auto", comparison.rows
        )
    predictions, tensors, obstacle = None, [], None
    with progress_bar() as show:
        try:
            for update in interruptible(updates):
                if isinstance(update, Predictions | Vectors):
                    predictions = update
                else:
                    show(0.95 * update, "reading the text")
        except CannotRunError as error:
            obstacle = error
        start = 0 if predictions is None else 0.95
        for tensor in comparison.tensors():
            tensors.append(tensor)
            show(start + (1 - start) * len(tensors) / len(comparison), tensor.name)

    if as_json:
        keys = ("name", "shape", "format", "nbytes", "error")
        rows = [{key: getattr(tensor, key) for key in keys} for tensor in tensors]
        print_json({"tensors": rows, "text": predictions and asdict(predictions)})
    else:
        print_tensor_errors(tensors)
        if predictions:
            _print_predictions(predictions)
    if plot is not None:
        drawing.save(tensors)
    if obstacle:
        raise ValueError(
            f"only the weights were compared, since --text runs the model: {obstacle}. For a language model that "
            "llama.cpp runs, llama-perplexity --kl-divergence compares the predictions"
        ) from obstacle


def _print_predictions(predictions: Predictions | Vectors) -> None:
    def row(label: str, estimate: Estimate, style: str) -> list[str]:
        return [label, f"{estimate.value:{style}}", f"+- {estimate.uncertainty:{style}}"]

    print(f"\nOver {predictions.tokens} tokens, each figure with its standard error:")
    if isinstance(predictions, Vectors):
        rows = [
            row("Cosine similarity of a token's vectors", predictions.cosine_similarity, ".5f"),
            row("Their relative error", predictions.relative_error, ".2%"),
        ]
    else:
        rows = [
            row("KL divergence", predictions.kl_divergence, ".5f"),
            row("Perplexity", predictions.perplexity, ".3f"),
            row("Original's perplexity", predictions.original_perplexity, ".3f"),
            row("Ratio of the two", predictions.perplexity_ratio, ".4f"),
            row("Same top token", predictions.top_token_agreement, ".1%"),
        ]
    print_table(("", "", ""), rows)
