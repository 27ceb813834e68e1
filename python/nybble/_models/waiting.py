"""Lets Ctrl-C end the wait for work that cannot itself be interrupted, such as a long call into torch."""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

_Item = TypeVar("_Item")

THREAD_POOL = threading.Lock()
"""Threads that compute take turns by this lock, since one that finds the library's pool busy would compute alone."""


def interruptible(items: Iterator[_Item]) -> Iterator[_Item]:
    """Makes each item on another thread when it is asked for. After Ctrl-C, that thread ends with the item in hand."""
    worker = ThreadPoolExecutor(1)
    try:
        while (item := worker.submit(lambda: next(items, None)).result()) is not None:
            yield item
    finally:
        worker.shutdown(wait=False)
