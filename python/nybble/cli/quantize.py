"""`nybble quantize`."""

import math
import signal
import sys
import time
from collections import Counter

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

import nybble as nb
from nybble.cli.tables import print_format_totals, print_table
from nybble.cli.text import counted, printable, shape_text, size_text
from nybble.conversion import Report, TensorReport
from nybble.conversion.pipeline import Conversion


def main(model: str, out: str, type: str, method: str) -> None:
    for stop in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(stop) is signal.SIG_DFL:  # Leaving by an exception removes the partial file.
            signal.signal(stop, lambda number, _: sys.exit(128 + number))
    conversion = Conversion(model, out, type, method)
    start = time.perf_counter()
    report = _run_with_progress(conversion)
    seconds = time.perf_counter() - start

    headers = ("tensor", "shape", "format", "size", "RMS error")
    print_table(headers, map(_row, report.tensors), right=("shape", "size", "RMS error"))
    print()
    print_format_totals(conversion.infos)
    print()
    for (wanted, used), count in Counter((tensor.fallback_from, tensor.format) for tensor in report.fallbacks).items():
        print(f"{counted(count, 'tensor')} fell back from {wanted} to {used}: the rows are not whole {wanted} blocks.")
    print(
        f"Wrote {printable(out)} ({report.architecture}, {report.type}) in {seconds:.1f} s on {nb.instruction_set()}: "
        f"{size_text(report.source_bytes)} -> {size_text(report.output_bytes)} "
        f"({report.output_bytes / report.source_bytes:.0%} of the original)."
    )
    for note in report.notes:
        print(f"nybble: note: {note}", file=sys.stderr)


def _run_with_progress(conversion: Conversion) -> Report:
    console = Console(stderr=True)
    name = TextColumn("{task.description}", markup=False)
    columns = (BarColumn(), TaskProgressColumn(), TimeRemainingColumn(), name)
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("", total=sum(math.prod(info.shape) for info in conversion.infos))

        def advance(tensor: TensorReport) -> None:
            progress.update(task, advance=math.prod(tensor.shape), description=printable(tensor.name))

        return conversion.run(advance)


def _row(tensor: TensorReport) -> list[str]:
    format = f"{tensor.format} (for {tensor.fallback_from})" if tensor.fallback_from else tensor.format
    error = "0" if tensor.error == 0 else f"{100 * tensor.error:#.3g}%"
    return [tensor.name, shape_text(tensor.shape), format, size_text(tensor.nbytes), error]
