"""Applies a model's chat template, which is a stranger's program.

Jinja's sandbox keeps it from files and from Python's internals, but not from looping or from filling the memory. So it
runs in another process, with limits.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerFast
from transformers.utils.versions import require_version

from nybble._system.limited_process import LimitedProcess

Chat = dict[str, Any]
"""The `conversation`, and perhaps `tools` and `add_generation_prompt`, as `apply_chat_template` takes them."""

_SECONDS = 2
"""The processor time that a template may use. Real templates take hundredths of a second, mostly to compile."""
_SECONDS_PER_MESSAGE = 0.002
"""What each message adds to that time, so that a set of many chats is not refused."""
_MEMORY_BYTES = 128 << 20


class TemplateError(ValueError):
    """The template refused a chat, failed, or went past a limit."""


def prompting(prompt: str) -> Chat:
    """A chat in which the user has said `prompt`, and the model is to answer."""
    return {"conversation": [{"role": "user", "content": prompt}], "add_generation_prompt": True}


@contextmanager
def rendering(tokenizer: PreTrainedTokenizerFast, now: datetime | None = None) -> Iterator[Callable[[Chat], str]]:
    """Gives a function from a chat to its text. A template that asks for the time is told `now`, if that is given."""
    require_version("jinja2>=3.1.6", "A chat template can escape from an older one's sandbox: pip install -U jinja2")
    settings = {"tokens": tokenizer.special_tokens_map, "now": now and now.isoformat()}

    def render(chat: Chat) -> str:
        process.seconds += _SECONDS_PER_MESSAGE * len(chat["conversation"])
        try:
            template = tokenizer.get_chat_template(tools=chat.get("tools"))
            match process.ask({"template": template, "chat": chat, **settings}):
                case {"text": str(text)}:
                    return text
                case {"error": str(cause)}:
                    raise ValueError(cause)
                case _:
                    raise MemoryError
        except MemoryError:
            cause = f"it needs more than {_MEMORY_BYTES >> 20} MiB"
        except TimeoutError:
            cause = f"it did not finish within {_SECONDS} seconds"
        except ValueError as error:
            cause = str(error)
        raise TemplateError(f"the chat template failed ({cause})")

    with LimitedProcess(Path(__file__).with_name("sandbox.py"), _SECONDS, _MEMORY_BYTES) as process:
        yield render
