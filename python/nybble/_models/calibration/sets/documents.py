"""Finds the text or the chat in a data set's row."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from nybble._models.calibration.sets.chats import chat_of, size_of
from nybble._text import blaming
from nybble.torch._chat import Chat

# A row's content is in the first of these columns that is not empty.
_CHATS = ("messages", "conversations", "conversation")
_TEXTS = ("text", "content", "document", "article", "sentence")
# Otherwise it is in such a pair.
_COMPLETION = ("prompt", "completion")
_INSTRUCTION = ("instruction", "output")
COLUMNS = frozenset((*_CHATS, *_TEXTS, *_COMPLETION, *_INSTRUCTION, "input", "system", "tools", "functions"))
"""All the columns that are read."""
_NAMES_SHOWN = 8


@dataclass(frozen=True)
class Document:
    content: str | Chat
    size: int
    """Its length in characters, roughly for a chat."""
    place: str
    """The file and the line or row, for messages."""


def check_columns(names: Collection[str]) -> None:
    is_message = "role" in names and "text" not in names  # Its `content` is one turn of a chat, and not a document.
    if any(name in names for name in (*_CHATS, *(() if is_message else _TEXTS))):
        return
    if not any(all(name in names for name in pair) for pair in (_COMPLETION, _INSTRUCTION)):
        shown = ", ".join(repr(name[:40]) for name in list(names)[:_NAMES_SHOWN])
        shown += " and more" * (len(names) > _NAMES_SHOWN)
        raise ValueError(f"the columns are {shown}; expected one named 'text', or 'messages' with a list of messages")


def document_of(row: object, place: str) -> Document | None:
    """Gives None for an empty row."""
    with blaming(place):
        content = _content_of(row)
    if isinstance(content, str):
        return Document(content, len(content), place) if content.strip() else None
    return Document(content, size_of(content), place) if content else None


def _content_of(row: object) -> str | Chat | None:
    if row is None or isinstance(row, str):
        return row
    if not isinstance(row, dict):
        raise ValueError(f"the row is {row!r:.40}; expected an object with 'text' or 'messages'")
    if row:
        check_columns(row)
    for name in _CHATS:
        if row.get(name) and (chat := chat_of(row[name], row)):
            return chat
    for name in _TEXTS:
        if text := _text(row, name):
            return text
    if isinstance(row.get("prompt"), list) and isinstance(row.get("completion"), list):
        return chat_of(row["prompt"] + row["completion"], row)
    if all(name in row for name in _COMPLETION):
        return _text(row, "prompt") + _text(row, "completion")
    if all(name in row for name in _INSTRUCTION):
        request = "\n\n".join(filter(None, (_text(row, "instruction"), _text(row, "input"))))
        answer = _text(row, "output")
        return chat_of([{"role": "user", "content": request}, {"role": "assistant", "content": answer}], row)
    return None


def _text(row: dict[str, Any], name: str) -> str:
    if not isinstance(text := row.get(name), str | None):
        raise ValueError(f"'{name}' is {text!r:.40}; expected a string")
    return text or ""
