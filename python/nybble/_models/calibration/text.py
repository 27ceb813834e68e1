"""Reads a user's text file, and cuts it into windows of tokens."""

import io
import os
from pathlib import Path

import torch
import webencodings

from nybble._models.conversion import limits
from nybble._models.conversion.fields import Fields
from nybble._models.conversion.inputs import read_bounded
from nybble._models.conversion.running import preparing_to_run
from nybble.torch._markers import PlainText
from nybble.torch._vocabulary import Vocabulary

WINDOW = 512
"""How many tokens the model sees at once, as in llama.cpp's tools."""
_SHORTEST_WINDOW = 16
# Tokenizing is slow and takes memory, so a long text is first cut down to this many characters for each token wanted.
_CHARACTERS_PER_TOKEN = 12


def read_text(path: str | os.PathLike[str]) -> str:
    """Reads UTF-8, or UTF-16 with its byte-order mark, with any kind of line ends."""
    data = read_bounded(Path(path), limits.TEXT_BYTES)
    try:
        text, _ = webencodings.decode(data, "utf-8", errors="strict")
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{path} is not {error.encoding.upper()} text near byte {error.start}: {error.reason}; save it as UTF-8"
        ) from None
    if "\0" in text:
        raise ValueError(f"{path} has null bytes, as binary files and UTF-16 without its mark do; save it as UTF-8")
    if not text.strip():
        raise ValueError(f"{path} is empty; expected text for the model to read")
    return io.StringIO(text, newline=None).read().rstrip("\n")


def thinned(windows: torch.Tensor, tokens: int) -> torch.Tensor:
    """Picks evenly spread windows that together hold about that many tokens."""
    count = min(len(windows), max(tokens // windows.shape[1], 1))
    return windows[torch.arange(count) * len(windows) // count]


def read_windows(
    path: str | os.PathLike[str], metadata: Fields, context: int, least: int, most: int, spread: bool
) -> torch.Tensor:
    """Gives [windows, tokens], with at most `most` tokens in all, from the text's start or spread over all of it."""
    if isinstance(most, bool) or not isinstance(most, int) or most < least:
        raise ValueError(f"the number of tokens to use is {most!r}; expected an integer of at least {least}")
    if context < _SHORTEST_WINDOW:
        raise ValueError(f"{metadata.origin}: the context is {context} tokens; reading text needs {_SHORTEST_WINDOW}")
    text, length = read_text(path), min(WINDOW, context, most)
    count, piece = most // length, length * _CHARACTERS_PER_TOKEN
    if len(text) > count * piece:
        gap = len(text) // count if spread else piece
        text = "".join(text[index * gap : index * gap + piece] for index in range(count))

    with preparing_to_run():
        vocabulary = Vocabulary(metadata)
    start = vocabulary.before
    ids = start + PlainText(vocabulary).encode(text)
    if len(ids) < least:
        raise ValueError(f"{path} is too short: it has {len(ids)} tokens, and at least {least} are needed")
    length = min(length, len(ids))
    windows = torch.tensor(ids[: len(ids) // length * length]).view(-1, length)
    windows = thinned(windows, count * length) if spread else windows[:count]
    if start:
        windows[:, : len(start)] = torch.tensor(start)
    return windows
