"""Tables on standard output."""

import io
import math
import sys
from collections.abc import Iterable, Sequence

from rich import filesize
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from nybble._conversion.report import TensorReport
from nybble._gguf import TensorInfo
from nybble._text import printable, shape_text

_UNLIMITED_WIDTH = 10_000


def print_table(headers: Sequence[str], rows: Iterable[Sequence[str]], right: Sequence[str] = ()) -> None:
    """Prints cells as plain text, never as markup. `right` names the columns that hold numbers."""
    columns = [Column(name, justify="right" if name in right else "left", overflow="fold") for name in headers]
    table = Table(*columns, box=None, pad_edge=False, show_header=any(headers))
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    is_terminal = sys.stdout.isatty()
    width = None if is_terminal else _UNLIMITED_WIDTH  # A row stays on one line, for grep.
    has_styles = is_terminal and not Console().legacy_windows  # Such a console would show their codes.
    Console(file=(text := io.StringIO()), force_terminal=has_styles, width=width).print(table)
    for line in text.getvalue().splitlines():
        print(line.rstrip())


def error_text(error: float) -> str:
    return "0" if error == 0 else f"{100 * error:#.3g}%"


def print_tensor_errors(tensors: Iterable[TensorReport], *, is_measured: bool = True) -> None:
    def row(tensor: TensorReport) -> list[str]:
        format = f"{tensor.format} (for {tensor.fallback_from})" if tensor.fallback_from else tensor.format
        return [
            tensor.name,
            shape_text(tensor.shape),
            format,
            filesize.decimal(tensor.nbytes),
            error_text(tensor.error),
        ]

    headers = ("tensor", "shape", "format", "size", "RMS error")
    shown = slice(None if is_measured else -1)
    print_table(headers[shown], (row(tensor)[shown] for tensor in tensors), right=("shape", "size", "RMS error"))


def print_format_totals(infos: Sequence[TensorInfo | TensorReport]) -> None:
    """Prints a row for each format, starting from the one with the most bytes, and a row for the whole file."""

    def row(label: str, members: Sequence[TensorInfo | TensorReport]) -> list[str]:
        nbytes, weights = sum(info.nbytes for info in members), sum(math.prod(info.shape) for info in members)
        bits = f"{8 * nbytes / weights:.2f}" if weights else "-"
        return [label, str(len(members)), f"{weights:,}", filesize.decimal(nbytes), bits]

    by_format = {name: [info for info in infos if info.format == name] for name in {info.format for info in infos}}
    ordered = sorted(by_format.items(), key=lambda item: (-sum(info.nbytes for info in item[1]), item[0]))
    headers = ("format", "tensors", "weights", "size", "bits/weight")
    print_table(headers, [*(row(name, members) for name, members in ordered), row("all", infos)], right=headers[1:])
