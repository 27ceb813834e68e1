"""`nybble run`: generates text from a model with transformers."""

import os
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

from nybble.torch import from_pretrained  # This comes first, since its error says which extra is missing.

# isort: split
import torch
from gguf import TokenType
from transformers import GenerationConfig, PreTrainedTokenizerFast
from transformers.generation.streamers import BaseStreamer

import nybble as nb
from nybble._cli.notes import print_note
from nybble._cli.progress import progress_bar
from nybble._cli.sampling import start_sampling
from nybble._gguf.hub import local_path
from nybble._models.conversion.fields import Fields
from nybble._models.conversion.locate import is_hub_id
from nybble._models.conversion.plan import AlreadyQuantizedError
from nybble._models.conversion.running import check_generates
from nybble._models.conversion.tokenizer import ends
from nybble._models.convert import Conversion
from nybble._system.files import remove
from nybble._text import counted, printable
from nybble.torch._chat import TemplateError, prompting, rendering
from nybble.torch._generating import generating
from nybble.torch._markers import PlainText, unprinted_tokens
from nybble.torch._memory import is_mapped
from nybble.torch._tokenizer import tokenizer_of
from nybble.torch._vocabulary import Vocabulary
from nybble.torch._weight import QuantizedWeight

# What `run` keeps of the model's generation config: where to stop, and what changes the likeliest token.
_GREEDY_SETTINGS = (
    *("eos_token_id", "stop_strings", "min_length", "min_new_tokens", "exponential_decay_length_penalty"),
    *("repetition_penalty", "encoder_repetition_penalty", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"),
    *("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias", "forced_bos_token_id"),
    *("guidance_scale", "remove_invalid_values"),
)
_CONVERTED_TYPE = "q8_0"


def main(path: str, revision: str | None, **options: Any) -> None:
    if not (os.path.isdir(path) or is_hub_id(path)):
        _generate(local_path(path, revision), path, **options)
        return
    with tempfile.TemporaryDirectory(prefix="nybble-") as folder:
        planned = partial(Conversion, path, Path(folder, "model.gguf"), _CONVERTED_TYPE, "fast", revision=revision)
        try:
            conversion = planned()
        except AlreadyQuantizedError:  # No GGUF type holds the codes. Eight bits add little to their error.
            conversion = planned(requantize=True)
        print_note(f"converting {path} to {_CONVERTED_TYPE} for this run; 'nybble quantize' makes a file to keep")
        with progress_bar() as show:
            file = conversion.run(show).path
        try:
            _generate(str(file), path, **options)
        finally:
            remove(file, waiting_folder=Path(folder).parent)  # It may still be mapped.


def _generate(file: str, path: str, prompt: str, max_tokens: int, raw: bool, seed: int | None, **sampling: Any) -> None:
    """`file` is the GGUF file on this machine, and `path` the name by which the user knows the model."""
    metadata = Fields(nb.load(file).metadata, path)
    check_generates(metadata, "llama-server --embedding serves it")
    vocabulary = Vocabulary(metadata)
    tokenizer = tokenizer_of(vocabulary)
    ids = _encode(vocabulary, tokenizer, prompt, raw)
    model: Any = from_pretrained(file, map_experts="auto")
    context = model.config.max_position_embeddings
    if len(ids) >= context:
        raise ValueError(f"the prompt has {len(ids)} tokens; expected fewer than {path}'s context of {context}")

    if any(isinstance(weight, QuantizedWeight) and is_mapped(weight._memory) for weight in model.parameters()):
        print_note("the model does not fit in the spare memory, so its experts stay in the file and are read as needed")

    torch.set_num_threads(nb.get_num_threads())  # The kernels run on torch's threads; our count respects CPU quotas.
    settings = {name: getattr(model.generation_config, name) for name in _GREEDY_SETTINGS}
    end_ids = settings["eos_token_id"] or []
    if tokenizer.chat_template and not raw:
        # An answer is one turn, even if the generation config forgets the token that ends one. Some templates put that
        # token after the user's turn too. The others end only the model's turn, with the tokenizer's eos_token.
        known = ends.llama_cpp_ends(metadata, model.config.vocab_size)
        turn_ends = [*(index for index in known if index in ids), tokenizer.eos_token_id]
        end_ids += [index for index in turn_ends if index in vocabulary.added]
    settings["eos_token_id"] = end_ids or None
    drawing, drawn_with = start_sampling(sampling, seed, model.generation_config)
    model.generation_config = GenerationConfig(**settings, **drawing)  # type: ignore[no-untyped-call]
    prompt_ids = torch.tensor([ids])
    streamer = _Streamer(vocabulary, tokenizer)
    with generating(model):
        output = model.generate(
            prompt_ids,
            attention_mask=torch.ones_like(prompt_ids),
            max_new_tokens=min(max_tokens, context - len(ids)),
            pad_token_id=0,  # One sequence needs no padding, but transformers warns without this.
            streamer=streamer,
            tokenizer=tokenizer,  # transformers needs it to find the stop_strings.
        )[0].tolist()

    cut = ""
    if output[-1] not in end_ids:
        if len(output) == context:
            cut = f"; the context of {context} is full"
        elif len(output) - len(ids) == max_tokens:
            cut = f"; --max-tokens {max_tokens} cut the answer"
    print(_statistics(len(ids), streamer.times) + drawn_with + cut, file=sys.stderr)


def _encode(vocabulary: Vocabulary, tokenizer: PreTrainedTokenizerFast, prompt: str, raw: bool) -> list[int]:
    path = vocabulary.metadata.origin
    try:
        prompt.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"the prompt is not valid text at character {error.start}; expected UTF-8") from error
    plain = PlainText(vocabulary)
    if raw:
        ids: list[int] = tokenizer.encode(prompt, split_special_tokens=False, verbose=False)
    elif tokenizer.chat_template:
        try:
            with rendering(tokenizer) as render:
                ids = plain.encode_chat(prompting(prompt), render)
        except TemplateError as error:
            raise ValueError(f"{path}: {error}; --raw runs without it") from error
    else:
        ids = [*vocabulary.before, *plain.encode(prompt), *vocabulary.after]
    if not ids:
        raise ValueError(f"the prompt is empty, and {path} has no token to start from; expected some text")

    markers = plain.markers_in(prompt)
    if markers and not raw:
        print_note(f"the prompt's {markers[0]} is read as plain text; only --raw reads special tokens")
    if raw and not markers and not tokenizer.chat_template:
        print_note("--raw had no effect: the model has no chat template, and the prompt has no special token")
    return ids


class _Streamer(BaseStreamer):
    """Prints text as it is generated, and notes when the prompt went in and when each token came out."""

    def __init__(self, vocabulary: Vocabulary, tokenizer: PreTrainedTokenizerFast) -> None:
        self.times: list[float] = []
        self._types = vocabulary.types
        self._backend, self._unprinted = tokenizer.backend_tokenizer, unprinted_tokens(vocabulary)
        self._printed: list[int] = []
        """The tokens printed last. Without them, the next would lose a leading space, as a text's start does."""
        self._waiting: list[int] = []

    def put(self, value: torch.Tensor) -> None:
        self.times.append(time.perf_counter())
        if len(self.times) == 1:
            return  # That was the prompt.
        self._waiting.append(index := int(value))
        # A character's bytes can be spread over several tokens, and a run of byte tokens is decoded as a whole.
        is_byte = index < len(self._types) and self._types[index] == TokenType.BYTE
        has_text = bool(self._decode([index, index]))  # A lone space decodes to nothing, so it goes in twice.
        if has_text and not is_byte and not self._decode(self._waiting).endswith("\ufffd"):
            self._print(end="")

    def end(self) -> None:
        self._print(end="\n")

    def _decode(self, ids: list[int]) -> str:
        shown = [index for index in ids if index not in self._unprinted]
        return str(self._backend.decode(shown, skip_special_tokens=False))

    def _print(self, end: str) -> None:
        text = self._decode(self._printed + self._waiting).removeprefix(self._decode(self._printed))
        print(printable(text, keep="\n\t"), end=end, flush=True)
        self._printed, self._waiting = self._waiting, []


def _statistics(prompt_tokens: int, times: list[float]) -> str:
    """The first token comes from the prompt's pass, so the speed of generation is that of the others."""
    start, first, *others = times
    generated = 1 + len(others)
    speed = f" at {len(others) / (others[-1] - first):.1f} tokens/s" if others else ""
    return (
        f"{nb.instruction_set()}, {counted(torch.get_num_threads(), 'thread')}: "
        f"read {counted(prompt_tokens, 'token')} at {prompt_tokens / (first - start):.1f} tokens/s, "
        f"generated {counted(generated, 'token')}{speed}"
    )
