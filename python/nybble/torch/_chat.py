"""Applies a model's chat template, which is a stranger's program.

transformers' sandbox keeps it from files and from Python's internals, but not from looping or from filling the memory.
So it runs in a child process with limits.
"""

import os
import resource
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from transformers import PreTrainedTokenizerFast
from transformers.utils import chat_template_utils

Chat = dict[str, Any]
"""The `conversation`, and perhaps `tools` and `add_generation_prompt`, as `apply_chat_template` takes them."""

_SECONDS = 2
"""The processor time that a template may use. Real templates take hundredths of a second, mostly to compile."""
_SECONDS_PER_MESSAGE = 0.002
"""What each message adds to that time, so that a set of many chats is not refused."""
_MEMORY_BYTES = 128 << 20
_ADDED_CHARACTERS = 1 << 16


class TemplateError(ValueError):
    """The template refused a chat, failed, or went past a limit."""


def prompting(prompt: str) -> Chat:
    """A chat in which the user has said `prompt`, and the model is to answer."""
    return {"conversation": [{"role": "user", "content": prompt}], "add_generation_prompt": True}


@contextmanager
def rendering(tokenizer: PreTrainedTokenizerFast, now: datetime | None = None) -> Iterator[Callable[[Chat], str]]:
    """Gives a function from a chat to its text. A template that asks for the time is told `now`, if that is given."""
    ours, theirs = Pipe()

    def render(chat: Chat) -> str:
        try:
            ours.send(chat)
            succeeded, text = ours.recv()
        except (EOFError, ConnectionError):
            succeeded, text = False, f"it did not finish within {_SECONDS} seconds"
        if not succeeded:
            raise TemplateError(f"the chat template failed ({text})")
        return str(text)

    with ours, theirs:
        # A new interpreter would take seconds to import transformers, and multiprocessing refuses a pool's worker a
        # child. The child never gets the signals that stop a program, since the parent answers them.
        mask = signal.pthread_sigmask(signal.SIG_SETMASK, (signal.SIGINT, signal.SIGTERM, signal.SIGHUP))
        try:
            if not (child := os.fork()):
                try:
                    ours.close()  # With this end open, the child of a parent that was killed would wait for ever.
                    _serve(tokenizer, now, theirs)
                finally:
                    os._exit(0)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        try:
            theirs.close()
            yield render
        finally:
            with suppress(ProcessLookupError, ChildProcessError):  # A program that ignores SIGCHLD keeps no child.
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)


def _serve(tokenizer: PreTrainedTokenizerFast, now: datetime | None, parent: Connection) -> None:
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # So the process ends when its time is used up.
    mapped_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    bounds = (mapped_bytes + _MEMORY_BYTES, *resource.getrlimit(resource.RLIMIT_AS))
    least = min(bound for bound in bounds if bound != resource.RLIM_INFINITY)
    resource.setrlimit(resource.RLIMIT_AS, (least, least))
    if now:
        vars(chat_template_utils)["datetime"] = SimpleNamespace(now=lambda: now)
    seconds: float = _SECONDS
    while chat := parent.recv():
        signal.setitimer(signal.ITIMER_PROF, seconds + _SECONDS_PER_MESSAGE * len(chat["conversation"]))
        parent.send(_apply(tokenizer, chat))
        seconds, _ = signal.setitimer(signal.ITIMER_PROF, 0)


def _apply(tokenizer: PreTrainedTokenizerFast, chat: Chat) -> tuple[bool, str]:
    try:
        text = str(tokenizer.apply_chat_template(**chat, tokenize=False))
        if len(text) > 2 * len(str(chat)) + _ADDED_CHARACTERS:  # It may indent a tool's JSON, or mark each message.
            raise ValueError(f"it adds more than {_ADDED_CHARACTERS} characters to the chat")
        return True, text.encode().decode()  # A template can spell surrogates, which tokenizers refuse.
    except MemoryError:
        return False, f"it needs more than {_MEMORY_BYTES >> 20} MiB"
    except Exception as error:  # A template's expressions can raise any of Python's errors.
        return False, str(error)[:_ADDED_CHARACTERS]
