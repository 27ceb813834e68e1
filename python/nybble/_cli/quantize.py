"""`nybble quantize`: converts a model, and prints the report."""

import math
import time
from collections import Counter
from dataclasses import asdict
from typing import Any

from rich import filesize

import nybble as nb
from nybble._cli.as_json import print_json
from nybble._cli.notes import print_note
from nybble._cli.progress import progress_bar
from nybble._cli.tables import error_text, print_format_totals, print_table, print_tensor_errors
from nybble._conversion.report import ConversionReport
from nybble._models.conversion.effects import MAY_BE_IDLE
from nybble._models.conversion.user_keys import Spelled
from nybble._models.convert import Conversion
from nybble._text import counted, printable

_FLAGS = {name: f"--{name}" for name in MAY_BE_IDLE} | {"calibration_tokens": "--tokens"}


def main(model: str, out: str, force: bool, dry_run: bool, verbose: bool, as_json: bool, **options: Any) -> None:
    options["calibration_tokens"] = options.pop("tokens")
    options["overrides"] = _by_name(options["overrides"], "--override")
    options["metadata"] = {key: Spelled(value) for key, value in _by_name(options["metadata"], "--set").items()}
    chosen = {name: value for name, value in options.items() if value is not None}
    given = {name: flag for name, flag in _FLAGS.items() if name in chosen}
    conversion = Conversion(model, out, **chosen, overwrite=force, dry_run=dry_run, given=given)
    start = time.perf_counter()
    with progress_bar() as show:
        report = conversion.run(show, print_note)
    seconds = time.perf_counter() - start

    sizes = {str(file.path): file.nbytes for file in conversion.files}
    if as_json:
        print_json(_document(report, sizes) | {"dry_run": dry_run, "seconds": round(seconds, 3)})
    else:
        if verbose:
            _print_lists(report, sizes, dry_run)
        _print_summary(report, dry_run, seconds)
    for note in report.notes:
        print_note(note)


def _by_name(pairs: list[tuple[str, str]] | None, flag: str) -> dict[str, str]:
    values: dict[str, str] = {}
    for name, value in pairs or ():
        if values.setdefault(name, value) != value:
            raise ValueError(f"{flag} gives {name!r} both {values[name]!r} and {value!r}; expected one value")
    return values


def _document(report: ConversionReport, sizes: dict[str, int]) -> dict[str, Any]:
    document: dict[str, Any] = asdict(report) | {"path": str(report.path), "shards": list(map(str, report.shards))}
    for tensor in document["tensors"]:
        tensor["error"] = None if math.isnan(tensor["error"]) else tensor["error"]
    return document | {"files": [{"path": path, "nbytes": nbytes} for path, nbytes in sizes.items()]}


def _print_lists(report: ConversionReport, sizes: dict[str, int], dry_run: bool) -> None:
    print_tensor_errors(report.tensors, is_measured=not dry_run)
    print()
    if report.shards:
        print_table(("file", "bytes"), ([path, str(nbytes)] for path, nbytes in sizes.items()), right=("bytes",))
        print()


def _print_summary(report: ConversionReport, dry_run: bool, seconds: float) -> None:
    print_format_totals(report.tensors)
    print()
    for (wanted, used), count in Counter((tensor.fallback_from, tensor.format) for tensor in report.fallbacks).items():
        print(f"{counted(count, 'tensor')} fell back from {wanted} to {used}: the rows are not whole {wanted} blocks.")
    if not dry_run and (worst := max(report.tensors, key=lambda tensor: tensor.error)).error:
        print(f"The largest RMS error is {error_text(worst.error)}, in {printable(worst.name)} ({worst.format}).")
    others = f" and {counted(len(report.shards) - 1, 'more shard')}" if report.shards else ""
    what = f"{printable(str(report.path))}{others} ({printable(report.architecture)}, {report.type})"
    sizes = (
        f"{filesize.decimal(report.source_bytes)} -> {filesize.decimal(report.output_bytes)} "
        f"({report.output_bytes / report.source_bytes:.0%} of the original)"
    )
    if dry_run:
        print(f"Would write {what}: {sizes}, exactly {report.output_bytes} bytes.")
    else:
        print(f"Wrote {what} in {seconds:.1f} s on {nb.instruction_set()}: {sizes}.")
