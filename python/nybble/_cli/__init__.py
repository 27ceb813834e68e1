"""The `nybble` command."""

import os
import sys
from collections.abc import Sequence
from importlib import import_module

from nybble._cli import stopping
from nybble._cli.arguments import parse_arguments
from nybble._cli.notes import print_error
from nybble._system.command import is_closed_pipe, prepare_streams

_PIPE_CLOSED = 141  # This is the status that a shell reports for a process that SIGPIPE ended.
# The library raises these on purpose, so their messages are shown without their types.
_ERRORS = (ValueError, TypeError, IndexError, OSError, RuntimeError, ImportError)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status. Without `argv` this is the program, so a signal ends the process."""
    prepare_streams()
    arguments = parse_arguments(argv)
    try:
        # Each command is a module with a `main`, imported only now: `run` needs torch, which takes seconds.
        with stopping.signals_as_exceptions():
            import_module(f"nybble._cli.{arguments.pop('command')}").main(**arguments)
        sys.stdout.flush()
    except KeyboardInterrupt as interruption:
        return stopping.end(interruption, whole_process=argv is None)
    except Exception as error:
        if is_closed_pipe(error):
            _discard_output()
            return _PIPE_CLOSED
        print_error("nybble", _describe(error))
        try:
            sys.stdout.flush()
        except OSError:
            _discard_output()
        return 1
    return 0


def _discard_output() -> None:
    """Keeps the interpreter from failing again, with a traceback, when it flushes stdout on exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    if isinstance(error, MemoryError):
        return f"out of memory: {error}".removesuffix(": ")
    return str(error) if isinstance(error, _ERRORS) and str(error) else repr(error)
