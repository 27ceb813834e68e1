"""Cuts a user's text or data set into windows of tokens."""

import json
import os
from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate, chain, islice
from pathlib import Path

import torch

from nybble._models.calibration import sets
from nybble._models.calibration.encoding import Encoder
from nybble._models.calibration.sets.choice import Choice
from nybble._models.calibration.sets.documents import Document
from nybble._models.conversion.fields import Fields
from nybble._text import blaming
from nybble.torch._vocabulary import Vocabulary

WINDOW = 512
"""How many tokens the model sees at once, as in llama.cpp's tools."""
_SHORTEST_WINDOW = 16
# Tokenizing is slow and takes memory, so a long text is first cut down to this many characters for each token wanted.
_CHARACTERS_PER_TOKEN = 12
_USUAL_CHARACTERS_PER_TOKEN = 4


def thinned(windows: torch.Tensor, tokens: int) -> torch.Tensor:
    """Picks evenly spread windows that together hold about that many tokens."""
    count = min(len(windows), max(tokens // windows.shape[1], 1))
    return windows[torch.arange(count) * len(windows) // count]


def window_length(metadata: Fields, context: int, least: int, most: int) -> int:
    """Checks the number of tokens to use, and gives the length of a window."""
    if isinstance(most, bool) or not isinstance(most, int) or most < least:
        raise ValueError(f"the number of tokens to use is {most!r}; expected an integer of at least {least}")
    if context < _SHORTEST_WINDOW:
        raise ValueError(f"{metadata.origin}: the context is {context} tokens; reading text needs {_SHORTEST_WINDOW}")
    return min(WINDOW, context, most)


def read_windows(
    path: str | os.PathLike[str], vocabulary: Vocabulary, context: int, least: int, most: int, spread: bool
) -> torch.Tensor:
    """Gives [windows, tokens], with at most `most` tokens in all, from the file's start or spread over all of it."""
    length = window_length(vocabulary.metadata, context, least, most)
    count, content = most // length, sets.read(Path(path), Choice(most, spread))
    with Encoder(vocabulary) as encoder:
        if isinstance(content, str):
            ids = encoder.start + encoder.text(_excerpts(content, count, length, spread))
        elif spread and sum(document.size for document in content) > count * length * _CHARACTERS_PER_TOKEN:
            ids = list(_spread_over(content, encoder, count, length))
        else:
            characters = count * length * _CHARACTERS_PER_TOKEN
            ids = list(islice(_joined(content, encoder, characters), None if spread else count * length))
    if len(ids) < least:
        raise ValueError(f"{path} is too short: it has {len(ids)} tokens, and at least {least} are needed")
    length = min(length, len(ids))
    windows = torch.tensor(ids[: len(ids) // length * length]).view(-1, length)
    windows = thinned(windows, count * length) if spread else windows[:count]
    if encoder.start:
        windows[:, : len(encoder.start)] = torch.tensor(encoder.start)
    return windows


def _excerpts(text: str, count: int, length: int, spread: bool) -> str:
    piece = length * _CHARACTERS_PER_TOKEN
    if len(text) <= count * piece:
        return text
    gap = len(text) // count if spread else piece
    return "".join(text[index * gap : index * gap + piece] for index in range(count))


def _spread_over(documents: list[Document], encoder: Encoder, count: int, length: int) -> Iterator[int]:
    """Windows from evenly spread places. Each starts with its place's document, or whole windows into a long one."""
    starts = list(accumulate((document.size for document in documents), initial=0))
    piece, usual = length * _CHARACTERS_PER_TOKEN, length * _USUAL_CHARACTERS_PER_TOKEN
    unread = 0
    for place in (number * starts[-1] // count for number in range(count)):
        index = bisect_right(starts, place) - 1
        skipped = (place - starts[index]) // usual * usual
        if index < unread - bool(skipped):  # The last window came this far, as where a template leaves out the tools.
            index, skipped = unread, 0
        window: list[int] = []
        while len(window) < length and index < len(documents):
            window += _tokens(documents[index], encoder, piece, skipped)
            unread, index, skipped = index + 1, index + 1, 0
        if len(window) >= length:
            yield from window[:length]


def _joined(documents: list[Document], encoder: Encoder, characters: int) -> Iterator[int]:
    return chain.from_iterable(_tokens(document, encoder, characters) for document in documents)


def _tokens(document: Document, encoder: Encoder, characters: int, skipped: int = 0) -> list[int]:
    """A document between the model's start and end, less its first `skipped` characters. A text gives `characters`."""
    content = document.content
    with blaming(document.place):
        _check_characters(content)
        if isinstance(content, str):
            ids = encoder.start + encoder.text(content[skipped : skipped + characters])
        else:
            ids = encoder.chat(content)
            del ids[len(encoder.start) : len(ids) * skipped // document.size]
    is_ended = encoder.end[0] in ids[-2:] and not isinstance(content, str)  # A template may add a line end after it.
    return ids if is_ended else ids + encoder.end


def _check_characters(content: object) -> None:
    """JSON can spell half of a surrogate pair, which is left where a program has cut an emoji in two."""
    try:
        json.dumps(content, ensure_ascii=False, default=str).encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"it has {error.object[error.start]!a}, which is only half of a character") from None
