"""Turns a row's messages, in OpenAI's, ShareGPT's or transformers' form, into what chat templates expect."""

from typing import Any

from nybble._models.conversion import limits
from nybble._models.conversion.inputs import parse_json
from nybble._text import blaming
from nybble.torch._chat import Chat

# Templates write a role next to their markers, so it is never the user's own text.
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot"), "assistant"),
    **dict.fromkeys(("tool", "function", "ipython", "observation"), "tool"),
}
_REASONING = ("reasoning_content", "reasoning", "thinking")
_OTHER_TEXTS = ("name", "tool_call_id", *_REASONING)
_CHARACTERS = 1 << 16
"""A chat is cut off after this many, since only the whole of it can be rendered and tokenized."""
_CHARACTERS_PER_MESSAGE = 64
"""About what a template adds to a message."""


def chat_of(messages: object, row: dict[str, Any]) -> Chat | None:
    """The row may add a `system` message and `tools`. Gives None if nothing is said."""
    listed = _objects(messages, "the chat")
    with blaming("'system'"):
        system = _text(_without_nulls(row.get("system")))
    if system.strip() and listed and _role(listed[0]) != "system":
        listed.insert(0, {"role": "system", "content": system})
    conversation, room = [], _CHARACTERS
    for number, given in enumerate(listed, 1):
        with blaming(f"message {number}"):
            conversation.append(message := _message(given))
        message |= {key: message[key][:room] for key in ("content", *_REASONING) if key in message}
        if (room := room - _size(message)) <= 0:
            break
    if not any(message["content"].strip() or "tool_calls" in message for message in conversation):
        return None
    tools = [_as_function(tool) for tool in _objects(row.get("tools") or row.get("functions"), "'tools'")]
    chat = {"conversation": conversation, **({"tools": tools} if tools else {})}
    if size_of(chat) > limits.CHAT_CHARACTERS:
        raise ValueError(f"with its tools and calls, the chat is over {limits.CHAT_CHARACTERS} characters, the limit")
    return chat


def size_of(chat: Chat) -> int:
    return sum(map(_size, chat["conversation"])) + len(str(chat.get("tools", "")))


def _size(message: dict[str, Any]) -> int:
    return _CHARACTERS_PER_MESSAGE + sum(len(str(value)) for value in message.values())


def _message(given: dict[str, Any]) -> dict[str, Any]:
    if not (role := _role(given)):
        found = given.get("role", given.get("from"))
        raise ValueError(f"its 'role' or 'from' is {found!r:.40}; expected system, user, assistant or tool")
    said = next((given[key] for key in ("content", "value", "text") if key in given), None)
    message: dict[str, Any] = {"role": role, "content": _text(said)}
    message |= {key: given[key] for key in _OTHER_TEXTS if isinstance(given.get(key), str)}
    if calls := _objects(given.get("tool_calls") or given.get("function_call"), "'tool_calls'"):
        message["tool_calls"] = [_call(call) for call in calls]
    if said is None and (unread := [key for key in given if key not in (*message, "from", "weight", "function_call")]):
        raise ValueError(f"it has {unread[0]!r:.40} and no 'content'")
    return message


def _role(message: dict[str, Any]) -> str | None:
    return _ROLES.get(str(message.get("role", message.get("from"))).lower())


def _text(content: object) -> str:
    """Joins a list of parts, which most templates of text models do not take."""
    match content:
        case None | str():
            return content or ""
        case list():
            return "".join(map(_text, content))
        case {"text": str(text)} | {"refusal": str(text)}:
            return text
        case {"type": "text", **others} if not others:
            return ""
        case {"type": str(kind)}:
            raise ValueError(f"it has a part of type {kind!r:.40}; only text can be read")
    raise ValueError(f"its content is {content!r:.40}; expected a string or a list of parts")


def _call(given: dict[str, Any]) -> dict[str, Any]:
    """OpenAI has a call's arguments as JSON in a string, and templates expect an object."""
    call = _as_function(given)
    arguments = _decoded(call["function"].get("arguments") or {}, "the string of a call's arguments")
    return call | {"function": call["function"] | {"arguments": arguments}}


def _as_function(given: dict[str, Any]) -> dict[str, Any]:
    """A tool or a call, with the outer object that older sets leave out."""
    wrapped = given if "function" in given else {"type": "function", "function": given}
    if not isinstance(wrapped["function"], dict):
        raise ValueError(f"a 'function' is {wrapped['function']!r:.40}; expected an object")
    return wrapped


def _objects(value: object, what: str) -> list[dict[str, Any]]:
    decoded = _decoded(value or [], what)
    listed = [decoded] if isinstance(decoded, dict) else decoded
    if not isinstance(listed, list) or not all(isinstance(each, dict | None) for each in listed):
        raise ValueError(f"{what} is {value!r:.40}; expected a list of objects")
    return [each for each in listed if each]


def _decoded(value: object, what: str) -> Any:
    """Parquet has no type for objects of many shapes, so sets often hold them as JSON in a string."""
    return _without_nulls(parse_json(value, what) if isinstance(value, str) else value)


def _without_nulls(value: Any, depth: int = 0) -> Any:
    """Parquet, and JSON that was exported from it, give each object the keys of all others, as nulls."""
    if depth > limits.NESTING:
        raise ValueError(f"it nests deeper than {limits.NESTING} levels, the limit")
    if isinstance(value, dict):
        return {key: _without_nulls(each, depth + 1) for key, each in value.items() if each is not None}
    return [_without_nulls(each, depth + 1) for each in value] if isinstance(value, list) else value
