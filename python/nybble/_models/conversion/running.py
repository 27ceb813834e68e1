"""nybble quantizes any model and runs only some. Work that needs to run one tells that fault from the others."""

from collections.abc import Iterator
from contextlib import contextmanager

WITHOUT_RUNNING = (
    "Calibrating and fitting a size run the model; a type, overrides and an importance file (--imatrix) work for any"
)


class CannotRunError(ValueError):
    """The model's architecture, one of its keys or its tokenizer is not supported."""


@contextmanager
def preparing_to_run() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise CannotRunError(str(error)) from error
