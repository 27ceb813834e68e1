"""`nybble quantize`: converts a model, and prints the report."""

import time
from collections import Counter
from typing import Any

from rich import filesize

import nybble as nb
from nybble._cli.notes import print_note
from nybble._cli.progress import progress_bar
from nybble._cli.tables import print_format_totals, print_tensor_errors
from nybble._models.convert import Conversion
from nybble._text import counted, printable

# These are the arguments of `convert` that may turn out to have no effect, each with its name on the command line.
_FLAGS = {name: f"--{name}" for name in ("type", "method", "imatrix", "calibrate", "requantize")} | {
    "calibration_tokens": "--tokens"
}


def main(model: str, out: str, force: bool, **options: Any) -> None:
    options["calibration_tokens"] = options.pop("tokens")
    chosen = {name: value for name, value in options.items() if value is not None}
    given = {name: flag for name, flag in _FLAGS.items() if name in chosen}
    conversion = Conversion(model, out, **chosen, overwrite=force, given=given)
    start = time.perf_counter()
    with progress_bar() as show:
        report = conversion.run(show)
    seconds = time.perf_counter() - start

    print_tensor_errors(report.tensors)
    print()
    print_format_totals(report.tensors)
    print()
    for (wanted, used), count in Counter((tensor.fallback_from, tensor.format) for tensor in report.fallbacks).items():
        print(f"{counted(count, 'tensor')} fell back from {wanted} to {used}: the rows are not whole {wanted} blocks.")
    print(
        f"Wrote {printable(out)} ({report.architecture}, {report.type}) in {seconds:.1f} s on {nb.instruction_set()}: "
        f"{filesize.decimal(report.source_bytes)} -> {filesize.decimal(report.output_bytes)} "
        f"({report.output_bytes / report.source_bytes:.0%} of the original)."
    )
    for note in report.notes:
        print_note(note)
