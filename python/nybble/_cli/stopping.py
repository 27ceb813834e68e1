"""Ending a command on a signal, at once and with nothing half written."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from nybble._system.command import STOP_SIGNALS, die_of


class Stopped(KeyboardInterrupt):
    """Raised on SIGTERM, SIGHUP or Windows' Ctrl-Break, with the signal as its argument."""


def _stop(number: int, _: object) -> None:
    raise Stopped(signal.Signals(number))


@contextmanager
def signals_as_exceptions() -> Iterator[None]:
    """Makes signals exceptions, whose unwinding removes partial files. An ignored one, as under nohup, stays so."""
    stops = [stop for stop in STOP_SIGNALS if signal.getsignal(stop) is signal.SIG_DFL]
    for stop in stops:
        signal.signal(stop, _stop)
    try:
        yield
    finally:
        for stop in stops:
            signal.signal(stop, signal.SIG_DFL)


def end(interruption: KeyboardInterrupt, whole_process: bool) -> int:
    """Reports the signal, and dies of it or gives a status. Dying stops a shell's loop too, and waits for no thread."""
    stop: signal.Signals = interruption.args[0] if isinstance(interruption, Stopped) else signal.SIGINT
    print("nybble: interrupted" if stop == signal.SIGINT else f"nybble: stopped by {stop.name}", file=sys.stderr)
    if whole_process:
        die_of(stop)
    return 128 + stop
