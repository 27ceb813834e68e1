"""Writes the keys of the tokens that have a role, such as starting a text."""

import re

import numpy as np
from gguf import Keys

from nybble._models.conversion import generation, limits
from nybble._models.conversion.fields import Fields
from nybble._models.conversion.tokenizer import classes, ends, stored
from nybble._models.conversion.tokenizer.definition import Definition
from nybble._models.conversion.tokenizer.description import Description
from nybble._models.conversion.tokenizer.settings import Settings
from nybble._models.conversion.tokenizer.table import Table

Template = list[tuple[str | int, int]]
"""What a post-processor makes of the texts "A" and "B": each piece is one of them or a token's id, with its type id."""

_MEMBERS = {"single": ("TemplateProcessing",), "sep": ("BertProcessing", "RobertaProcessing")}
"""The members that only these kinds of post-processor have."""


def pair_template(single: Template) -> Template:
    """How transformers joins two texts by default: it treats the second as the first, with type id 1."""
    return single + [("B" if piece == "A" else piece, 1) for piece, _ in single]


def bert_pair_template(first: int, separator: int) -> Template:
    return [(first, 0), ("A", 0), (separator, 0), ("B", 1), (separator, 1)]


def describe(
    definition: Definition, settings: Settings, config: Fields, table: Table, end_ids: list[int], result: Description
) -> None:
    """Adds the keys of the tokens that have a role to `result`."""
    size = len(table.tokens)
    named = {name: table.ids[token.text] for name, token in settings.named.items() if token.text in table.ids}
    roles = {role: named[f"{role}_token"] for role in stored.ROLE_KEYS if f"{role}_token" in named}
    for role in stored.ROLE_KEYS:  # config.json fills gaps, as in llama.cpp's converter, but an eos must be an end.
        configured = end_ids if role == "eos" and end_ids else generation.token_ids(config, f"{role}_token_id", size)
        if configured:
            roles.setdefault(role, configured[0])

    # llama.cpp can add only its bos before a text and its eos after it, so whatever the tokenizer adds gets that role.
    single, pair = _templates(
        definition, settings, table, "token_type_ids" in result.extras.get("model_input_names", ())
    )
    if following := [int(piece) for piece, _ in single[1 : single.index(("A", 0))]]:
        result.extras["after_bos"] = following
        result.notes.append(
            "the tokenizer puts several tokens before every text, and llama.cpp only the first: outside a chat, "
            f"start a prompt with {''.join(table.tokens[index] for index in following)}"
        )
    first, last = single[0][0], single[-1][0]
    for role, key, piece in (("bos", Keys.Tokenizer.ADD_BOS, first), ("eos", Keys.Tokenizer.ADD_EOS, last)):
        result.keys[key] = isinstance(piece, int)
        if isinstance(piece, int):
            roles[role] = piece
    if definition.is_wordpiece:  # In this family, llama.cpp appends its sep.
        roles["sep"] = roles["eos"]
    result.keys |= {stored.ROLE_KEYS[role]: np.uint32(index) for role, index in (roles | result.roles).items()}
    ends.describe(end_ids, named.get("eos_token"), table.tokens, result)

    implied = {f"{role}_token": index for role, index in stored.role_ids(Fields(result.keys, ""), size).items()}
    if different := {name: named.get(name) for name in implied | named if named.get(name) != implied.get(name)}:
        result.extras["named_tokens"] = different
    for name in ("bos_token", "eos_token"):
        if name in different and name in result.keys.get(Keys.Tokenizer.CHAT_TEMPLATE, ""):
            result.notes.append(f"in llama.cpp, the chat template's {name} will be {table.tokens[implied[name]]!r}")
    if unnamed := [table.ids[token.text] for token in settings.unnamed if token.text in table.ids]:
        result.extras["extra_special_tokens"] = unnamed
    if pair != pair_template(single):
        result.extras["pair"] = pair


def _templates(
    definition: Definition, settings: Settings, table: Table, gives_type_ids: bool
) -> tuple[Template, Template]:
    """What the tokenizer makes of one text, and of two."""
    single, pair = _post_processed(definition, settings, table)
    if not {"A", "B"} <= dict(pair).keys():
        raise definition.refuse(f"its post_processor joins a pair of texts as {pair}; expected both A and B in that")
    if not gives_type_ids:
        single = [(piece, 0) for piece, _ in single]
    # Each token becomes a "t", and each piece whose type id is not 0 a "?".
    shape = "".join("?" if type_id else piece if isinstance(piece, str) else "t" for piece, type_id in single)
    most = limits.LEADING_TOKENS
    if re.fullmatch("tAt" if definition.is_wordpiece else f"t{{0,{most}}}At?", shape):
        return single, pair
    expected = "one token on each side" if definition.is_wordpiece else f"at most {most} tokens before it and one after"
    raise definition.refuse(
        f"its post_processor adds tokens so that a single text A becomes {single}, as (id, type_id); "
        f"expected {expected}, and type_id 0"
    )


def _post_processed(definition: Definition, settings: Settings, table: Table) -> tuple[Template, Template]:
    if settings.tokenizer_class is classes.BERT and definition.is_wordpiece:  # That class ignores the post-processor.
        texts = {name: settings.required(name) for name in ("cls_token", "sep_token")}
        for name, text in texts.items():
            if text not in table.ids:
                raise settings.fields.invalid(name, "a token for which the embedding has a row")
        pair = bert_pair_template(*(table.ids[text] for text in texts.values()))
        return pair[:3], pair
    for step in definition.post_processors:
        for member, kinds in _MEMBERS.items():
            if member in step:
                step.choice("type", *kinds, because=f"tokenizers goes by its member {member}")
    steps = [step for step in definition.post_processors if step.get("type") != "ByteLevel"]  # That only trims offsets.
    size = len(table.tokens)
    match [step.values for step in steps]:
        case []:
            return [("A", 0)], pair_template([("A", 0)])
        case [{"type": "TemplateProcessing"}]:
            return _template(steps[0], "single", size), _template(steps[0], "pair", size)
        case [{"type": "BertProcessing", "cls": [_, int(first)], "sep": [_, int(last)]}]:
            if not 0 <= min(first, last) <= max(first, last) < size:
                raise definition.refuse(
                    f"its post_processor adds the ids {first} and {last}; expected ids below {size}"
                )
            pair = bert_pair_template(first, last)
            return pair[:3], pair
    raise definition.refuse(
        f"its post_processor is {[step.get('type') for step in steps]}; "
        "expected ByteLevel, or one TemplateProcessing or BertProcessing"
    )


def _template(step: Fields, key: str, size: int) -> Template:
    template: Template = []
    for piece in step.objects(key):
        part = piece.section("Sequence" if "Sequence" in piece else "SpecialToken")
        type_id = part.choice("type_id", 0, 1)
        if "Sequence" in piece:
            template.append((part.choice("id", "A", "B"), type_id))
        else:
            tokens, name = step.section("special_tokens"), part.text("id")
            if name not in tokens:
                raise tokens.invalid(name, f"its ids, since the template {key} has it")
            template += [(index, type_id) for index in stored.id_list(tokens.section(name), "ids", size)]
    return template
