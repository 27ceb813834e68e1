"""The script in which chat templates run. It gives them what transformers' `apply_chat_template` does.

It imports neither nybble nor transformers, which would take many times as long as all its work.
"""

import faulthandler
import json
import os
import signal
import sys
from datetime import datetime
from functools import cache
from typing import Any, NoReturn

from jinja2 import Template, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

_ADDED_CHARACTERS = 1 << 16
_UNWATCHED_SECONDS = 20
"""No chat gets longer than this, so an endless template ends even if the process that watches it was killed."""
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


class _Generation(Extension):
    """`{% generation %}` marks the model's own words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _Namespace(Namespace):
    """Python and Jinja call special methods such as `__html__` unchecked, so a template cannot give it any."""

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("_") and name not in ("__class__", "_Namespace__attrs"):
            raise AttributeError(name)
        return super().__getattribute__(name)


class _Dict:
    """Stands in for the class `dict`, through whose methods a template could change what the sandbox keeps fixed."""

    fromkeys = staticmethod(dict.fromkeys)

    def __call__(self, /, *pairs: Any, **items: Any) -> dict[Any, Any]:
        return dict(*pairs, **items)


def _refuse(message: object) -> NoReturn:
    raise ValueError(message)


def _to_json(
    value: object, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter would escape the characters of HTML, and sort the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


@cache
def _compiled(template: str, now: str | None) -> Template:
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
    )
    sandbox.filters["tojson"] = _to_json
    functions = {
        "dict": _Dict(),
        "namespace": lambda *pairs, **items: _Namespace(*pairs, **items),
        "raise_exception": _refuse,
        "strftime_now": lambda format: (datetime.fromisoformat(now) if now else datetime.now()).strftime(format),
    }
    return sandbox.from_string(template, functions)


def _with_reasoning(message: dict[str, Any]) -> dict[str, Any]:
    """Templates look for a message's reasoning under one of two names, and data sets use three."""
    found = [message[key] for key in _REASONING_KEYS if key in message]
    return {"thinking": found[0]} | message | {"reasoning_content": found[0]} if found else message


def _rendered(template: str, chat: dict[str, Any], tokens: dict[str, str], now: str | None) -> str:
    text = _compiled(template, now).render(
        tokens,
        messages=[_with_reasoning(message) for message in chat["conversation"]],
        tools=chat.get("tools"),
        documents=None,
        add_generation_prompt=chat.get("add_generation_prompt", False),
    )
    if len(text) > 2 * len(str(chat)) + _ADDED_CHARACTERS:  # It may indent a tool's JSON, or mark each message.
        raise ValueError(f"it adds more than {_ADDED_CHARACTERS} characters to the chat")
    return text.encode().decode()  # A template can spell surrogates, which tokenizers refuse.


def _answer(question: dict[str, Any]) -> dict[str, str]:
    """Has the text or the error, and neither if the memory ran out."""
    try:
        return {"text": _rendered(**question)}
    except MemoryError:
        return {}
    except Exception as error:  # A template's expressions can raise any of Python's errors.
        return {"error": str(error)[:_ADDED_CHARACTERS]}


def _end_after(seconds: float) -> None:
    """Works even inside one long operation, when no Python code runs. 0 calls it off."""
    if sys.platform != "win32":
        signal.signal(signal.SIGPROF, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_PROF, seconds)
    elif seconds:
        faulthandler.dump_traceback_later(seconds, exit=True, file=sys.stdin)  # So its report goes nowhere.
    else:
        faulthandler.cancel_dump_traceback_later()


if __name__ == "__main__":
    print(os.getpid(), flush=True)
    for line in sys.stdin.buffer:
        _end_after(_UNWATCHED_SECONDS)
        answer = _answer(json.loads(line))
        _end_after(0)
        print(json.dumps(answer), flush=True)
