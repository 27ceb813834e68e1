"""The parts of a tokenizer.json."""

import reprlib
from collections.abc import Collection, Container, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from nybble._conversion import limits
from nybble._conversion.fields import Fields, is_unicode


@dataclass(frozen=True)
class AddedToken:
    text: str
    id: int
    special: bool
    normalized: bool


@dataclass(frozen=True)
class Definition:
    path: Path
    model: Fields
    vocabulary: Mapping[str, int]
    merges: list[tuple[str, str]]
    added: list[AddedToken]
    normalizers: list[Fields]
    pre_tokenizers: list[Fields]
    post_processors: list[Fields]

    @classmethod
    def read(cls, path: Path, settings: Fields) -> "Definition":
        """`settings` is tokenizer_config.json, which may add tokens of its own."""
        file = Fields.read(path, limits.TOKENIZER_BYTES)
        model = file.section("model")
        model.choice("type", "BPE")
        model.choice("dropout", 0)
        model.choice("continuing_subword_prefix", "")
        model.choice("end_of_word_suffix", "")
        added = {
            token.id: token
            for token in (_added_token(entry, entry.get("id")) for entry in objects(file, "added_tokens"))
        }
        decoder = settings.section("added_tokens_decoder")
        for key in decoder.values:
            token = _added_token(decoder.section(key), int(key) if key.isdecimal() and len(key) < 20 else key)
            added[token.id] = token
        return cls(
            path=path,
            model=model,
            vocabulary=model.section("vocab").values,
            merges=_merges(model),
            added=list(added.values()),
            normalizers=_steps(file.section("normalizer"), "normalizers"),
            pre_tokenizers=_steps(file.section("pre_tokenizer"), "pretokenizers"),
            post_processors=_steps(file.section("post_processor"), "processors"),
        )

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
            raise ValueError(f"{origin}: the merge {f'{left} {right}'!r} does not join two tokens into a third")


def objects(fields: Fields, key: str) -> list[Fields]:
    """A list of JSON objects, which is empty if it is absent."""
    items = fields.get(key, [])
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise fields.invalid(key, "a list of objects")
    return [Fields(item, f"{fields.origin}: {key}[{index}]") for index, item in enumerate(items)]


def _steps(stage: Fields, children: str) -> list[Fields]:
    """A stage of the pipeline as a flat list."""
    if stage.get("type") == "Sequence":
        return [step for child in objects(stage, children) for step in _steps(child, children)]
    return [stage] if stage.values else []


def _added_token(entry: Fields, index: object) -> AddedToken:
    text = entry.text("content")
    if not isinstance(index, int):
        raise ValueError(f"{entry.origin}: token {text!r} has id {index!r}; expected an integer")
    for option in ("lstrip", "rstrip", "single_word"):
        if entry.flag(option, False):
            raise entry.invalid(option, f"false, since llama.cpp matches the token {text!r} exactly as it is written")
    return AddedToken(text, index, entry.flag("special", False), entry.flag("normalized", False))


def _merges(model: Fields) -> list[tuple[str, str]]:
    """Older files write a merge as "left right", newer ones as a pair."""
    entries = model.get("merges")
    if not isinstance(entries, list):
        raise model.invalid("merges", "a list, as a BPE tokenizer has")
    merges = []
    for entry in entries:
        match entry.split(" ") if isinstance(entry, str) else entry:
            case [str(left), str(right)]:
                merges.append((left, right))
            case _:
                raise ValueError(f"{model.origin}: the merge {entry!r} is not a pair of tokens")
    return merges
