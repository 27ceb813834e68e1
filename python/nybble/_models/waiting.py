"""Work on other threads: to overlap it with this one's, or to let Ctrl-C end the wait for a long call into torch."""

import threading
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from typing import TypeVar

_Item = TypeVar("_Item")
_SECONDS_BETWEEN_LOOKS = 0.2

THREAD_POOL = threading.Lock()
"""Threads that compute take turns by this lock, since one that finds the library's pool busy would compute alone."""


def interruptible(items: Iterator[_Item]) -> Generator[_Item, None, None]:
    """Makes each item on another thread when it is asked for.

    After Ctrl-C, that thread finishes the item in hand. It then closes a generator, which frees what that holds.
    """
    worker = ThreadPoolExecutor(1)
    try:
        while (item := _awaited(worker.submit(lambda: next(items, None)))) is not None:
            yield item
    finally:
        with suppress(RuntimeError):  # No task starts once the interpreter is on its way out.
            worker.submit(getattr(items, "close", lambda: None))
        worker.shutdown(wait=False)


def _awaited(future: Future[_Item]) -> _Item:
    """Wakes now and then, since Python misses a signal that comes just before a wait, or to another thread."""
    while not wait([future], _SECONDS_BETWEEN_LOOKS).done:
        pass
    return future.result()


def one_ahead(items: Iterator[_Item]) -> Generator[_Item, None, None]:
    """As `interruptible`, but each item is made while the one before it is in use."""
    worker = ThreadPoolExecutor(1)
    try:
        coming = worker.submit(lambda: next(items, None))
        while (item := coming.result()) is not None:
            coming = worker.submit(lambda: next(items, None))
            yield item
    finally:
        worker.shutdown(wait=False)


@contextmanager
def in_background(use: Callable[[_Item], None]) -> Iterator[Callable[[_Item], None]]:
    """Gives a function that starts `use` on another thread, once the last call has ended without an error."""
    with ThreadPoolExecutor(1) as worker:
        last = worker.submit(lambda: None)

        def start(item: _Item) -> None:
            nonlocal last
            last.result()
            last = worker.submit(use, item)

        yield start
        last.result()
