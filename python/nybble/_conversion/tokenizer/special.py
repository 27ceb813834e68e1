"""The tokens that have a role, such as ending a text, and the chat templates."""

import io
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
from gguf import Keys, TokenType

from nybble._conversion import limits
from nybble._conversion.fields import Fields
from nybble._conversion.inputs import check_model_file, read_bounded
from nybble._conversion.tokenizer.definition import Definition, objects

ROLE_KEYS = {
    "bos": Keys.Tokenizer.BOS_ID,
    "eos": Keys.Tokenizer.EOS_ID,
    "unk": Keys.Tokenizer.UNK_ID,
    "pad": Keys.Tokenizer.PAD_ID,
}
FURTHER_END_KEYS = (Keys.Tokenizer.EOT_ID, Keys.Tokenizer.EOM_ID)
"""GGUF has no list of tokens that end generation, but llama.cpp also stops at these two."""


def special_token_keys(
    folder: Path, definition: Definition, settings: Fields, config: Fields, tokens: list[str], types: list[TokenType]
) -> dict[str, Any]:
    """Also marks, in `types`, the tokens that the settings name: transformers treats them as special."""
    ids = {text: index for index, text in enumerate(tokens)}
    token_map = Fields.read(folder / "special_tokens_map.json", optional=True)
    roles: dict[str, int] = {}
    for role in ROLE_KEYS:
        key = f"{role}_token"
        fields = settings if key in settings else token_map
        if key in fields:
            text = fields.section(key).text("content") if isinstance(fields.get(key), dict) else fields.text(key)
            if text in ids:
                roles[role] = ids[text]
                types[ids[text]] = TokenType.CONTROL

    metadata: dict[str, Any] = {}
    before, after = _wrapping(definition)
    for role, key, added in (("bos", Keys.Tokenizer.ADD_BOS, before), ("eos", Keys.Tokenizer.ADD_EOS, after)):
        metadata[key] = bool(added)
        if added and (len(added) > 1 or added[0] not in ids or roles.setdefault(role, ids[added[0]]) != ids[added[0]]):
            raise definition.refuse(f"its post-processor adds {added} to every text; expected only the {role}_token")

    for role in ROLE_KEYS:
        if configured := _token_ids(config, f"{role}_token_id", len(tokens)):
            roles.setdefault(role, configured[0])
    metadata |= {ROLE_KEYS[role]: np.uint32(index) for role, index in roles.items()}

    generation = Fields.read(folder / "generation_config.json", optional=True)
    ends = _token_ids(generation if "eos_token_id" in generation else config, "eos_token_id", len(tokens))
    further = [index for index in ends if index != roles.get("eos")]
    return metadata | {key: np.uint32(index) for key, index in zip(FURTHER_END_KEYS, further, strict=False)}


def chat_template_keys(folder: Path, settings: Fields) -> dict[str, Any]:
    """As in transformers, template files win over tokenizer_config.json."""
    files = {path.stem: path for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    if (folder / "chat_template.jinja").exists():
        files["default"] = folder / "chat_template.jinja"
    check_template_names(files, folder)
    if files:
        templates = {name: _read_template(path) for name, path in files.items()}
    elif isinstance(settings.get("chat_template"), str):
        templates = {"default": settings.text("chat_template")}
    else:
        templates = {entry.text("name"): entry.text("template") for entry in objects(settings, "chat_template")}
        check_template_names(templates, settings.origin)

    metadata: dict[str, Any] = {}
    if "default" in templates:
        metadata[Keys.Tokenizer.CHAT_TEMPLATE] = templates.pop("default")
    if templates:
        metadata[Keys.Tokenizer.CHAT_TEMPLATES] = list(templates)
    return metadata | {Keys.Tokenizer.CHAT_TEMPLATE_N.format(name=name): text for name, text in templates.items()}


def check_template_names(names: Collection[str], origin: str | Path) -> None:
    """A name becomes part of a GGUF key, and of a path when transformers saves the tokenizer."""
    if len(names) > limits.CHAT_TEMPLATES:
        raise ValueError(f"{origin} has {len(names)} chat templates; expected at most {limits.CHAT_TEMPLATES}")
    for name in names:
        if not re.fullmatch(r"[\w-]{1,64}", name, re.ASCII):
            raise ValueError(f"{origin}: a chat template is named {name!r}; expected up to 64 letters, digits, _ and -")


def _read_template(path: Path) -> str:
    check_model_file(path)
    try:
        return io.TextIOWrapper(io.BytesIO(read_bounded(path, limits.SETTINGS_BYTES)), "utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text: {error}") from error


def _token_ids(fields: Fields, key: str, size: int) -> list[int]:
    """A config gives one id or several. Some give -1, or a default beyond their vocabulary, to mean none."""
    value = fields.get(key, [])
    return [
        index for index in (value if isinstance(value, list) else [value]) if type(index) is int and 0 <= index < size
    ]


def _wrapping(definition: Definition) -> tuple[list[str], list[str]]:
    """The tokens that the post-processor puts before and after a text."""
    before: list[str] = []
    after: list[str] = []
    for step in definition.post_processors:
        if step.get("type") == "TemplateProcessing":
            side = before
            for piece in objects(step, "single"):
                if "Sequence" in piece:
                    side = after
                else:
                    side.append(piece.section("SpecialToken").text("id"))
        elif step.get("type") != "ByteLevel":  # That one only adjusts offsets.
            raise definition.refuse(
                f"its post-processor is {step.get('type')}; expected ByteLevel or TemplateProcessing"
            )
    return before, after
