"""Reads and checks the parts of a tokenizer.json."""

import reprlib
from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from functools import cached_property
from itertools import pairwise
from pathlib import Path

from nybble._models.conversion import limits
from nybble._models.conversion.fields import Fields, is_unicode

BY_WAY_OF_LLAMA_CPP = "`convert_hf_to_gguf.py FOLDER --outtype bf16` writes a file that `nybble quantize` takes"


class Definition:
    def __init__(self, file: Fields) -> None:
        self.path = file.origin
        self.file = file
        self.model = model = file.section("model")
        # Early files have no type, and tokenizers tells the models apart by their members.
        kinds = ("WordPiece", "BPE") if "max_input_chars_per_word" in model else ("BPE", "WordPiece")
        self.is_wordpiece = model.choice("type", *kinds) == "WordPiece"
        if not self.is_wordpiece:
            model.choice("dropout", 0)
            model.choice("continuing_subword_prefix", "")
            model.choice("end_of_word_suffix", "")
        self.vocabulary: Mapping[str, int] = model.section("vocab").values
        check_tokens(self.vocabulary, self.path)
        self.merges = [] if self.is_wordpiece else _merges(model)
        self.normalizers = _steps(file.section("normalizer"), "normalizers")
        self.pre_tokenizers = _steps(file.section("pre_tokenizer"), "pretokenizers")
        self.post_processors = _steps(file.section("post_processor"), "processors")
        self.decoders = _steps(file.section("decoder"), "decoders")

    @property
    def is_byte_level(self) -> bool:
        """Whether BPE is byte-level. Otherwise it is in SentencePiece's style."""
        to_bytes = any(step.get("type") == "ByteLevel" for step in self.pre_tokenizers)
        return to_bytes or not self.model.flag("byte_fallback", False)

    @cached_property
    def merged(self) -> set[str]:
        """The tokens that a merge makes."""
        return {left + right for left, right in self.merges}

    def merges_spell(self, tokens: Collection[str]) -> bool:
        """Whether the merges make each token of its own text, so that looking a piece up first would change nothing."""
        if sum(len(token) ** 2 for token in tokens) > limits.SPELLING_CHARACTERS:
            return False  # It would take too long to find out.
        ranks = {pair: rank for rank, pair in enumerate(self.merges)}
        for token in tokens:
            parts = list(token)
            while found := [(ranks[pair], at) for at, pair in enumerate(pairwise(parts)) if pair in ranks]:
                _, at = min(found)
                parts[at : at + 2] = [parts[at] + parts[at + 1]]
            if len(parts) > 1:
                return False
        return True

    def refuse(self, cause: str) -> ValueError:
        return ValueError(f"{self.path}: llama.cpp could not reproduce this tokenizer: {cause}")


def check_tokens(tokens: Collection[str], origin: str | Path) -> None:
    if len(tokens) > limits.VOCABULARY:
        raise ValueError(f"{origin} has {len(tokens)} tokens; expected at most {limits.VOCABULARY}")
    if len(longest := max(tokens, key=len, default="")) > limits.TOKEN_CHARACTERS:
        raise ValueError(
            f"{origin}: the token {reprlib.repr(longest)} has {len(longest)} characters; "
            f"expected at most {limits.TOKEN_CHARACTERS}"
        )
    if not is_unicode(tokens):
        raise ValueError(f"{origin} has a token that is not valid UTF-8")


def check_merges(merges: Iterable[tuple[str, str]], tokens: Container[str], origin: str | Path) -> None:
    for left, right in merges:
        if not (left in tokens and right in tokens and left + right in tokens):
            raise ValueError(f"{origin}: merges has {f'{left} {right}'!r}, which does not join two tokens into a third")


def spellings(tokens: Collection[str], origin: str | Path) -> Iterator[tuple[str, str]]:
    """Every way to spell each token from two others."""
    characters = 0
    for token in tokens:
        for cut in range(1, len(token)):
            if token[:cut] in tokens and token[cut:] in tokens:
                if (characters := characters + len(token)) > limits.SPELLING_CHARACTERS:
                    raise ValueError(
                        f"{origin}: the merges that its tokens imply have more than "
                        f"{limits.SPELLING_CHARACTERS} characters in all, the limit"
                    )
                yield token[:cut], token[cut:]


def _steps(stage: Fields, children: str) -> list[Fields]:
    """A stage of the pipeline as a flat list."""
    if stage.get("type") == "Sequence":
        return [step for child in stage.objects(children) for step in _steps(child, children)]
    return [stage] if stage.values else []


def _merges(model: Fields) -> list[tuple[str, str]]:
    """Older files write a merge as "left right", newer ones as a pair."""
    merges = []
    for entry in model.typed("merges", list, "a list, as a BPE tokenizer has"):
        match entry.split(" ") if isinstance(entry, str) else entry:
            case [str(left), str(right)]:
                merges.append((left, right))
            case _:
                raise ValueError(f"{model.origin}: in merges, {entry!r} is not a pair of tokens")
    # A merge with a space never applies, since both families rewrite spaces first, and GGUF could not spell it.
    spaced = dict.fromkeys(pair for pair in merges if " " in pair[0] or " " in pair[1])
    check_merges(spaced, model.section("vocab").values, model.origin)
    # One that is listed twice has its last rank in tokenizers, and would have its first in llama.cpp.
    return [pair for pair in dict.fromkeys(reversed(merges)) if pair not in spaced][::-1]
