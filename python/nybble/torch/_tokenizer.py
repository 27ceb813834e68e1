"""A transformers tokenizer and generation config built from a GGUF file's keys."""

import os
import re
from typing import Any

from gguf import Keys
from tokenizers import processors
from transformers import GenerationConfig, PreTrainedTokenizerFast

import nybble as nb
from nybble._models.conversion import generation
from nybble._models.conversion.fields import Fields
from nybble._models.conversion.tokenizer import classes, ends, settings, stored, wordpiece
from nybble._models.conversion.tokenizer.description import CLEAN_SPACES_KEY, EXTRAS_KEY
from nybble._models.conversion.tokenizer.special import Template, bert_pair_template, pair_template
from nybble._models.conversion.tokenizer.templates import stored_templates
from nybble._text import blaming
from nybble.torch._vocabulary import Vocabulary


def load_tokenizer(path: str | os.PathLike[str], *, revision: str | None = None) -> PreTrainedTokenizerFast:
    """Loads the tokenizer and chat template of a GGUF file, which is named as for `from_pretrained`.

    Raises:
        OSError: The file cannot be read.
        ValueError: It has no tokenizer, or one of a kind that is not supported.
    """
    return tokenizer_of(Vocabulary(Fields(nb.load(path, revision=revision).metadata, os.fspath(path))))


def tokenizer_of(vocabulary: Vocabulary) -> PreTrainedTokenizerFast:
    metadata, extras, tokens = vocabulary.metadata, vocabulary.extras, vocabulary.tokens
    options = settings.read_options(extras)
    context_key = f"{metadata.get('general.architecture')}.context_length"
    if EXTRAS_KEY not in metadata and context_key in metadata:  # Such a file does not record the original's limit.
        options["model_max_length"] = metadata.count(context_key)
    if _is_foreign_wordpiece(vocabulary):
        options["model_input_names"] = classes.BERT.defaults["model_input_names"]
    cleans = metadata.flag(CLEAN_SPACES_KEY, False)
    options |= {"clean_up_tokenization_spaces": cleans} | ({settings.FORCED_CLEAN_UP: True} if cleans else {})

    named = _named_tokens(vocabulary)
    unnamed = stored.id_list(extras, "extra_special_tokens", len(tokens))
    # The constructor would have an ordinary token cut out of every text, so one that has a role gets it afterwards.
    options |= {name: tokens[index] for name, index in named.items() if index in vocabulary.added}
    options["extra_special_tokens"] = [tokens[index] for index in unnamed if index in vocabulary.added]
    for name, added in (("bos_token", vocabulary.before), ("eos_token", vocabulary.after)):
        # These two only inform the user. transformers parses the token as a part of a template, so it must be plain.
        options[f"add_{name}"] = added == [named.get(name)] and bool(re.fullmatch(r"[^\s:$]+", options.get(name, "")))
    tokenizer = PreTrainedTokenizerFast(  # type: ignore[no-untyped-call]
        tokenizer_object=vocabulary.pipeline(), chat_template=stored_templates(metadata), **options
    )
    for name in named.keys() - options.keys():
        setattr(tokenizer, name, tokens[named[name]])
    tokenizer.backend_tokenizer.post_processor = _post_processor(vocabulary)
    return tokenizer


def generation_config_of(metadata: Fields, size: int) -> GenerationConfig:
    """Builds the generation config of a file whose model has `size` outputs."""
    roles, end_ids = stored.role_ids(metadata, size), ends.end_token_ids(metadata, size)
    options: dict[str, Any] = {f"{role}_token_id": roles.get(role) for role in ("bos", "pad")}
    options |= generation.stored_settings(metadata, size) | {"eos_token_id": end_ids or None}
    given = {name: value for name, value in options.items() if value is not None}
    with blaming(f"{metadata.origin}: transformers does not accept its generation config"):
        return GenerationConfig(**given)  # type: ignore[no-untyped-call]


def _is_foreign_wordpiece(vocabulary: Vocabulary) -> bool:
    """Such a file does not record its original's settings, so BERT's are assumed."""
    return bool(vocabulary.family == wordpiece.MODEL and EXTRAS_KEY not in vocabulary.metadata)


def _named_tokens(vocabulary: Vocabulary) -> dict[str, int]:
    named: dict[str, int | None] = {f"{role}_token": index for role, index in vocabulary.roles.items()}
    if _is_foreign_wordpiece(vocabulary):
        named |= {"cls_token": named["bos_token"], "bos_token": None, "eos_token": None}
    others = vocabulary.extras.section("named_tokens")
    for name in others.values:
        settings.check_token_name(name, others.origin)
        named[name] = stored.token_id(others, name, len(vocabulary.tokens))
    return {name: index for name, index in named.items() if index is not None}


def _post_processor(vocabulary: Vocabulary) -> processors.PostProcessor:
    """Builds the post-processor. Its template names each token by its id, since a text could be taken for syntax."""
    pieces: list[str | int] = [*vocabulary.before, "A", *vocabulary.after]
    single: Template = [(piece, 0) for piece in pieces]
    pair = _pair_template(vocabulary, single)
    ids = {piece for piece, _ in single + pair if isinstance(piece, int)}
    single_text, pair_text = (
        [f"{piece if piece in ids else f'${piece}'}:{type_id}" for piece, type_id in template]
        for template in (single, pair)
    )
    special = [{"id": str(index), "ids": [index], "tokens": [vocabulary.tokens[index]]} for index in ids]
    return processors.TemplateProcessing(single=single_text, pair=pair_text, special_tokens=special)


def _pair_template(vocabulary: Vocabulary, single: Template) -> Template:
    if _is_foreign_wordpiece(vocabulary):
        return bert_pair_template(vocabulary.before[0], vocabulary.after[0])
    if vocabulary.metadata.flag(Keys.Tokenizer.ADD_SEP, False) and "sep" in vocabulary.roles:
        # This is how llama-server joins a query and a document.
        return [*single, (vocabulary.roles["sep"], 0), ("B", 1), *((index, 1) for index in vocabulary.after)]
    if (pair := vocabulary.extras.get("pair")) is None:
        return pair_template(single)
    template: Template = []
    for item in pair if isinstance(pair, list) else ():
        match item:
            case ["A" | "B" as piece, 0 | 1 as type_id]:
                template.append((piece, int(type_id)))
            case [int(index), 0 | 1 as type_id] if 0 <= index < len(vocabulary.tokens):
                template.append((int(index), int(type_id)))
    if not {"A", "B"} <= dict(template).keys() or len(template) != len(pair):
        raise vocabulary.extras.invalid("pair", "the texts A and B and token ids, each with a type id")
    return template
