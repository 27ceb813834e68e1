"""`nybble run`."""

import sys
import time
from typing import Any

from nybble.torch import from_pretrained, load_tokenizer  # First, since it says which extra is missing.

# isort: split
import torch
from transformers import PreTrainedTokenizerFast, TextStreamer

import nybble as nb
from nybble._cli.chat import as_chat
from nybble._text import counted, printable


def main(path: str, prompt: str, max_tokens: int, raw: bool) -> None:
    tokenizer = load_tokenizer(path)
    ids = _encode(tokenizer, prompt, raw, path)
    model: Any = from_pretrained(path)
    context = model.config.max_position_embeddings
    if len(ids) >= context:
        raise ValueError(f"the prompt has {len(ids)} tokens; expected fewer than {path}'s context of {context}")

    torch.set_num_threads(nb.get_num_threads())  # The kernels run on torch's threads; our count respects CPU quotas.
    prompt_ids = torch.tensor([ids])
    streamer = _Streamer(tokenizer)
    with torch.inference_mode():
        model.generate(
            prompt_ids,
            attention_mask=torch.ones_like(prompt_ids),
            max_new_tokens=min(max_tokens, context - len(ids)),
            do_sample=False,
            pad_token_id=0,  # Never used for one sequence, but transformers warns without it.
            streamer=streamer,
        )
    print(_statistics(len(ids), streamer.times, context), file=sys.stderr)


def _encode(tokenizer: PreTrainedTokenizerFast, prompt: str, raw: bool, path: str) -> list[int]:
    try:
        prompt.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"the prompt is not valid text at character {error.start}; expected UTF-8") from error
    templated = bool(tokenizer.chat_template) and not raw
    if templated:
        prompt = as_chat(tokenizer, prompt, path)
    ids: list[int] = tokenizer.encode(prompt, add_special_tokens=not templated, verbose=False)
    if not ids:
        raise ValueError(f"the prompt is empty, and {path} has no token to start from; expected some text")
    return ids


class _Streamer(TextStreamer):
    """Prints text as it is generated, and notes when the prompt went in and when each token came out."""

    def __init__(self, tokenizer: PreTrainedTokenizerFast) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.times: list[float] = []

    def put(self, value: torch.Tensor) -> None:
        self.times.append(time.perf_counter())
        super().put(value)  # type: ignore[no-untyped-call]

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        print(printable(text, keep="\n\t"), end="\n" if stream_end else "", flush=True)


def _statistics(prompt_tokens: int, times: list[float], context: int) -> str:
    """The first token comes from the prompt's pass, so the speed of generation is that of the others."""
    start, first, *others = times
    generated = 1 + len(others)
    speed = f" at {len(others) / (others[-1] - first):.1f} tokens/s" if others else ""
    full = f"; the context of {context} is full" if prompt_tokens + generated == context else ""
    return (
        f"{nb.instruction_set()}, {counted(torch.get_num_threads(), 'thread')}: "
        f"read {counted(prompt_tokens, 'token')} at {prompt_tokens / (first - start):.1f} tokens/s, "
        f"generated {counted(generated, 'token')}{speed}{full}"
    )
