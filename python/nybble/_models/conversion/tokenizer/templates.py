"""Translates chat templates from a folder to GGUF keys, and back."""

import io
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from gguf import Keys

from nybble._models.conversion import limits
from nybble._models.conversion.fields import Fields
from nybble._models.conversion.inputs import read_model_file
from nybble._text import blaming

NAMED_TEMPLATE_FILES = "additional_chat_templates/[!.]*.jinja"
"""This leaves out ._NAME, in which macOS keeps a file's attributes on another system's disk."""


def chat_template_keys(folder: Path, settings: Fields) -> dict[str, Any]:
    """The keys of a folder's templates. As in transformers, template files win over tokenizer_config.json.

    A model with a vision tower may have only its processor's template, in chat_template.json.
    """
    if "chat_template" not in settings:
        settings = Fields.read(folder / "chat_template.json", optional=True)
    files = {path.stem: path for path in sorted(folder.glob(NAMED_TEMPLATE_FILES))}
    if (folder / "chat_template.jinja").exists():
        files["default"] = folder / "chat_template.jinja"
    _check_names(files, folder)
    if files:
        templates = {name: _read_template(path) for name, path in files.items()}
    elif isinstance(settings.get("chat_template"), str):
        templates = {"default": settings.text("chat_template")}
    elif isinstance(settings.get("chat_template"), dict):
        named = settings.section("chat_template")
        templates = {name: named.text(name) for name in named.values}
    else:
        templates = {entry.text("name"): entry.text("template") for entry in settings.objects("chat_template")}
    _check_names(templates, settings.origin)

    metadata: dict[str, Any] = {}
    if "default" in templates:
        metadata[Keys.Tokenizer.CHAT_TEMPLATE] = templates.pop("default")
    if templates:
        metadata[Keys.Tokenizer.CHAT_TEMPLATES] = list(templates)
    return metadata | {Keys.Tokenizer.CHAT_TEMPLATE_N.format(name=name): text for name, text in templates.items()}


def stored_templates(metadata: Fields) -> str | dict[str, str] | None:
    """A GGUF file's templates, as a transformers tokenizer holds them."""
    default = metadata.text(Keys.Tokenizer.CHAT_TEMPLATE) if Keys.Tokenizer.CHAT_TEMPLATE in metadata else None
    if Keys.Tokenizer.CHAT_TEMPLATES not in metadata:
        return default
    names = metadata.strings(Keys.Tokenizer.CHAT_TEMPLATES)
    _check_names(names, metadata.origin)
    named = {name: metadata.text(Keys.Tokenizer.CHAT_TEMPLATE_N.format(name=name)) for name in names}
    return named if default is None else {"default": default, **named}


def _check_names(names: Collection[str], origin: str | Path) -> None:
    """Checks templates' names, which become parts of GGUF keys, and of paths when transformers saves them."""
    if len(names) > limits.CHAT_TEMPLATES:
        raise ValueError(f"{origin} has {len(names)} chat templates; expected at most {limits.CHAT_TEMPLATES}")
    for name in names:
        if not re.fullmatch(r"[\w-]{1,64}", name, re.ASCII):
            raise ValueError(f"{origin}: a chat template is named {name!r}; expected up to 64 letters, digits, _ and -")


def _read_template(path: Path) -> str:
    with blaming(f"{path} is not UTF-8 text", UnicodeDecodeError):
        return io.TextIOWrapper(io.BytesIO(read_model_file(path)), "utf-8-sig").read()
