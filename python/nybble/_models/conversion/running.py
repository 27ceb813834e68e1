"""nybble quantizes any model and runs only some. Work that needs to run one tells that fault from the others."""

from collections.abc import Iterator
from contextlib import contextmanager

from gguf import Keys, PoolingType

from nybble._models.conversion.fields import Fields


class CannotRunError(ValueError):
    """The model's architecture, one of its keys or its tokenizer is not supported."""


@contextmanager
def preparing_to_run() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise CannotRunError(str(error)) from error


def check_generates(metadata: Fields, advice: str) -> None:
    """Refuses an encoder or another model for embeddings, with advice on what to do instead."""
    architecture = metadata.get(Keys.General.ARCHITECTURE)
    causal, pooling = (key.format(arch=architecture) for key in (Keys.Attention.CAUSAL, Keys.LLM.POOLING_TYPE))
    if not metadata.flag(causal, True):
        cause = f"cannot generate text: its tokens attend to later ones ({causal} is false)"
    elif metadata.choice(pooling, *map(int, PoolingType)) != PoolingType.NONE:
        cause = f"is a model for embeddings, not for generating text ({pooling} is set)"
    else:
        return
    raise ValueError(f"{metadata.origin} {cause}; {advice}")
