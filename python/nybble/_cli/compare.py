"""`nybble compare`."""

import json
import math
from dataclasses import asdict
from pathlib import Path

from nybble._cli.progress import progress_bar
from nybble._cli.tables import print_table, print_tensor_errors
from nybble._comparison import Comparison, Estimate, Predictions


def main(
    original: str, quantized: str, text: str | None, tokens: int, activations: str, plot: str | None, as_json: bool
) -> None:
    comparison = Comparison(original, quantized)
    if plot is not None:
        from nybble._cli.plot import Plot

        inputs = (*comparison.original.weight_files, *comparison.file.paths, *([] if text is None else [Path(text)]))
        drawing = Plot(plot, inputs)
    predictions, tensors = None, []
    with progress_bar() as show:
        if text is not None:
            from nybble._calibration.divergence import compare_predictions

            predictions = compare_predictions(
                comparison.original,
                quantized,
                text,
                tokens,
                activations,
                lambda done: show(0.95 * done, "reading the text"),
            )
        start = 0 if text is None else 0.95
        for tensor in comparison.tensors():
            tensors.append(tensor)
            show(start + (1 - start) * len(tensors) / len(comparison.file), tensor.name)

    if as_json:
        rows = [
            {
                "name": row.name,
                "shape": row.shape,
                "format": row.format,
                "nbytes": row.nbytes,
                "error": _number(row.error),
            }
            for row in tensors
        ]
        print(json.dumps({"tensors": rows, "text": predictions and asdict(predictions)}, indent=2, allow_nan=False))
    else:
        print_tensor_errors(tensors)
        if predictions:
            _print_predictions(predictions)
    if plot is not None:
        drawing.save(tensors)


def _number(value: float) -> float | str:
    return value if math.isfinite(value) else str(value)


def _print_predictions(predictions: Predictions) -> None:
    def row(label: str, estimate: Estimate, style: str) -> list[str]:
        return [label, f"{estimate.value:{style}}", f"+- {estimate.uncertainty:{style}}"]

    print(f"\nOver {predictions.tokens} tokens, each figure with its standard error:")
    rows = [
        row("KL divergence", predictions.kl_divergence, ".5f"),
        row("Perplexity", predictions.perplexity, ".3f"),
        row("Original's perplexity", predictions.original_perplexity, ".3f"),
        row("Ratio of the two", predictions.perplexity_ratio, ".4f"),
        row("Same top token", predictions.top_token_agreement, ".1%"),
    ]
    print_table(("", "", ""), rows)
