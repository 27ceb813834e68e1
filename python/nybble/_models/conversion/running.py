"""nybble quantizes any model and runs only some. Work that needs to run one tells that fault from the others."""

from collections.abc import Iterator
from contextlib import contextmanager

from nybble._models.conversion.fields import Fields

WITHOUT_RUNNING = (
    "Calibrating and fitting a size run the model; a type, overrides and an importance file (--imatrix) work for any"
)
_CALIBRATED = ("llama", "qwen2", "qwen3", "qwen3moe", "gpt2")


class CannotRunError(ValueError):
    """The model's architecture, one of its keys or its tokenizer is not supported."""


@contextmanager
def preparing_to_run() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise CannotRunError(str(error)) from error


def check_calibration(metadata: Fields) -> None:
    """Other families have norms, factors or windows between their branches, which calibration would leave out."""
    reason = f"calibration knows no other family. {WITHOUT_RUNNING}"
    if metadata.choice("general.architecture", *_CALIBRATED, required=True, because=reason) == "llama":
        metadata.choice("llama.expert_count", 0, because=reason)  # Mixtral's files have that name too.
