"""Shows how far a long job has come, and how long the rest will take."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from nybble._text import printable

_SECONDS_BETWEEN_LINES = 30


@contextmanager
def progress_bar() -> Iterator[Callable[[float, str], None]]:
    """Gives a function of the share done and of what was done last. A log gets a line now and then, and no bar."""
    console = Console(stderr=True)
    columns = (BarColumn(), TaskProgressColumn(), TimeRemainingColumn(), TextColumn("{task.description}", markup=False))
    start = last_line = time.monotonic()
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal, speed_estimate_period=600
    ) as bar:
        task = bar.add_task("", total=1)

        def show(done: float, what: str) -> None:
            nonlocal last_line
            bar.update(task, completed=done, description=printable(what))
            if not console.is_terminal and done > 0 and (now := time.monotonic()) > last_line + _SECONDS_BETWEEN_LINES:
                left, last_line = timedelta(seconds=round((now - start) * max(1 - done, 0) / done)), now
                print(f"nybble: {done:.0%} done, about {left} left", file=sys.stderr, flush=True)

        yield show
