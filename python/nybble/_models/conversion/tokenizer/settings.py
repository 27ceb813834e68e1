"""The settings beside tokenizer.json, combined as transformers' AutoTokenizer combines them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nybble._models.conversion import limits
from nybble._models.conversion.fields import Fields
from nybble._models.conversion.tokenizer import classes
from nybble._models.conversion.tokenizer.definition import Definition

STANDARD_NAMES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
FORCED_CLEAN_UP = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"

_REPLACING_KEYS = (
    *("fast_tokenizer_files", "gguf_file", "init_inputs", "post_processor", "tokenizer_object"),
    *("tokenizer_padding", "tokenizer_truncation", "_json_padding", "_json_truncation"),
)


@dataclass(frozen=True)
class AddedToken:
    """A token that is cut out of a text before the rest is split and merged."""

    text: str
    special: bool
    normalized: bool
    """Whether it is looked for after the normalizer has run."""
    lstrip: bool = False
    rstrip: bool = False
    """This and `lstrip` say whether it swallows the spaces on that side."""
    single_word: bool = False
    origin: str = field(default="", compare=False)

    @classmethod
    def read(cls, entry: Fields, special: bool = False) -> "AddedToken":
        special = entry.flag("special", special)
        options = {option: entry.flag(option, False) for option in ("lstrip", "rstrip", "single_word")}
        return cls(
            entry.text("content"), special, entry.flag("normalized", not special), **options, origin=entry.origin
        )


class Settings:
    def __init__(self, folder: Path, config: Fields, definition: Definition, assumed: Mapping[str, str]) -> None:
        """`assumed` has the names of special tokens that count where the files give none."""
        fields = Fields.read(folder / "tokenizer_config.json", limits.TOKENIZER_BYTES, optional=True)
        self.tokenizer_class = classes.class_of(fields, config, definition)
        for key in _REPLACING_KEYS:
            fields.absent(key, "it would replace tokenizer.json or a part of it")
        values = dict(fields.values)
        self.listed: dict[int, AddedToken] | None = None
        """The tokens of `added_tokens_decoder`. If it exists, transformers does not read the older files of tokens."""
        if "additional_special_tokens" in fields and not fields.get("extra_special_tokens"):
            values["extra_special_tokens"] = values.pop("additional_special_tokens")
        if "added_tokens_decoder" in fields:
            self.listed = _listed_tokens(fields.section("added_tokens_decoder"))
        elif (token_map := Fields.read(folder / "special_tokens_map.json", optional=True)).values:
            mine, theirs = values.get("extra_special_tokens"), token_map.get("extra_special_tokens")
            values |= token_map.values
            if isinstance(mine, list) and isinstance(theirs, list):
                values["extra_special_tokens"] = mine + theirs
            fields = Fields(values, f"{fields.origin} with special_tokens_map.json")

        defaults = {**assumed, **self.tokenizer_class.defaults}
        if padding := definition.file.section("padding").values:
            defaults = {"pad_token": padding.get("pad_token", "")} | defaults
        for stage in ("padding", "truncation"):  # transformers sets both anew for each call, except for their sides.
            if stage in definition.file:
                defaults[f"{stage}_side"] = definition.file.section(stage).choice("direction", "Right", "Left").lower()
        defaults["model_max_length"] = values.get("max_len")
        self.fields = Fields(defaults | values, fields.origin)
        self.named, self.unnamed = _named_tokens(self.fields), _unnamed_tokens(self.fields)

    def required(self, name: str) -> str:
        """The text of a special token without which the class does not work."""
        if name not in self.named:
            raise self.fields.invalid(name, f"a token, which {self.tokenizer_class.name} needs")
        return self.named[name].text

    def mentions(self, text: str) -> bool:
        return any(token.text == text for token in (*self.named.values(), *self.unnamed, *(self.listed or {}).values()))

    def contradiction(self, what_it_does: str) -> str:
        """A note on a class that departs from tokenizer.json, which is what the model was trained with."""
        name = self.tokenizer_class.name
        return f"the file follows tokenizer.json, whereas transformers' tokenizer_class {name} {what_it_does}"

    def class_notes(self) -> list[str]:
        return [] if self.tokenizer_class.name in classes.KNOWN else [self.contradiction("may have rules of its own")]


def read_options(fields: Fields) -> dict[str, Any]:
    """The options that only transformers acts on, checked, and without those that have their default."""
    options: dict[str, Any] = {}
    for key in ("padding_side", "truncation_side"):
        if fields.choice(key, "right", "left") == "left":
            options[key] = "left"
    options |= {key: True for key in ("split_special_tokens", "sanitize_control_tokens") if fields.flag(key, False)}
    options |= {key: fields.strings(key) for key in ("model_input_names", "chat_control_tokens") if key in fields}
    if "response_template" in fields:
        options["response_template"] = fields.section("response_template").values
    length = fields.get("model_max_length", 0)
    if type(length) not in (int, float):
        raise fields.invalid("model_max_length", "a number")
    if 1 <= length <= limits.CONTEXT:  # transformers writes 1e30 for none.
        options["model_max_length"] = int(length)
    return options


def check_token_name(name: str, origin: str) -> None:
    """Checks a special token's name, which becomes an attribute of the tokenizer and a variable of its template."""
    if not re.fullmatch(r"(?!add_[be]os_token)[A-Za-z]\w{0,63}_token", name, re.ASCII):
        raise ValueError(f"{origin}: a special token is named {name!r}; expected a name such as image_token")


def _listed_tokens(decoder: Fields) -> dict[int, AddedToken]:
    for key in decoder.values:
        if not (key.isdecimal() and len(key) < 20):
            raise ValueError(f"{decoder.origin}: a token has id {key!r}; expected an integer")
    return {int(key): AddedToken.read(decoder.section(key)) for key in decoder.values}


def _special_token(fields: Fields, key: str) -> AddedToken:
    """Reads a special token, which is given as its text or as an object with options."""
    if isinstance(fields.get(key), dict):
        return AddedToken.read(fields.section(key), special=True)
    return AddedToken(fields.text(key), special=True, normalized=False, origin=f"{fields.origin}: {key}")


def _named_tokens(fields: Fields) -> dict[str, AddedToken]:
    """The special tokens that have names, such as `eos_token`, in the order in which transformers adds them."""
    own = [key for key, value in fields.values.items() if key.endswith("_token") and isinstance(value, str | dict)]
    named = {key: _special_token(fields, key) for key in (*STANDARD_NAMES, *own) if key in fields}
    for key in ("extra_special_tokens", "model_specific_special_tokens"):
        if isinstance(fields.get(key), dict):
            named |= {name: _special_token(fields.section(key), name) for name in fields.get(key)}
    for name, token in named.items():
        check_token_name(name, token.origin)
    return {name: token for name, token in named.items() if token.text}


def _unnamed_tokens(fields: Fields) -> list[AddedToken]:
    is_listed = isinstance(fields.get("extra_special_tokens"), list)
    key = "extra_special_tokens" if is_listed else "additional_special_tokens"
    entries = fields.typed(key, list, "a list of tokens", [])
    items = Fields({f"{key}[{index}]": entry for index, entry in enumerate(entries)}, fields.origin)
    return [token for name in items.values if (token := _special_token(items, name)).text]
