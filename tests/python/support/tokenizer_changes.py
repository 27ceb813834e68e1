"""Changes to each field that transformers reads from a tokenizer's files."""

import json
from dataclasses import dataclass, field

from tiny_models import CHAT_TEMPLATE

DEFINITION, SETTINGS = "tokenizer.json", "tokenizer_config.json"


@dataclass(frozen=True)
class Change:
    file: str
    place: tuple
    """The keys and indices that lead to the value. With none, the value is the whole file."""
    value: object
    beside: dict = field(default_factory=dict)
    """Settings without which it could have no effect."""

    def __str__(self):
        return f"{self.file} {'.'.join(map(str, self.place))} = {self.value!r}"

    @property
    def names(self):
        """A refusal has to name the field, or the part of the pipeline that has it."""
        return [key for key in self.place if isinstance(key, str) and key != "model"] or [self.file]

    def apply(self, folder):
        for key, value in self.beside.items():
            Change(SETTINGS, (key,), value).apply(folder)
        path = folder / self.file
        path.parent.mkdir(exist_ok=True)
        if not self.place:
            path.write_text(self.value)
            return
        parent = whole = json.loads(path.read_bytes()) if path.exists() else {}
        for key in self.place[:-1]:
            parent = parent[key]
        parent[self.place[-1]] = self.value
        path.write_text(json.dumps(whole))


def added_token(text, **options):
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
    return {"content": text, **plain, **options}


def post_processor(ids, single, pair="A B"):
    def pieces(template):
        names = template.split()
        return [
            {"SpecialToken" if name in ids else "Sequence": {"id": name, "type_id": int(name == "B")}} for name in names
        ]

    special = {text: {"id": text, "ids": [index], "tokens": [text]} for text, index in ids.items()}
    return {"type": "TemplateProcessing", "single": pieces(single), "pair": pieces(pair), "special_tokens": special}


_FORCED_CLEAN_UP = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"
_CLASSES = ("PreTrainedTokenizerFast", "GPT2TokenizerFast", "LlamaTokenizer", "Qwen2Tokenizer", "NoSuchTokenizer", None)
_CLASSES += ("Qwen3_5Tokenizer", "GemmaTokenizer")
_TRUNCATION = {"direction": "Left", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
_PADDING = {"strategy": {"Fixed": 64}, "direction": "Left", "pad_id": 1, "pad_type_id": 0, "pad_token": "<unk>"}
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": True, "trim_offsets": True, "use_regex": True}
SETTINGS_VALUES = {
    "tokenizer_class": _CLASSES,
    "bos_token": ("<|im_start|>", None),
    "eos_token": ("<|im_end|>", "<think>", "<new>", "Z", None, {"__type": "AddedToken", **added_token("<new>")}),
    "unk_token": ("<unk>", None),
    "pad_token": ("</s>", "<new>", {"__type": "AddedToken", **added_token("<new>", lstrip=True)}),
    **dict.fromkeys(("sep_token", "cls_token", "mask_token", "image_token"), ("<new>",)),
    "additional_special_tokens": (["<new>", "<think>"],),
    "extra_special_tokens": (["<new>", "<|im_end|>"], {"audio_token": "<new>"}),
    "model_specific_special_tokens": ({"audio_token": "<new>"},),
    **dict.fromkeys(("add_bos_token", "add_eos_token", "add_prefix_space", "legacy"), (True, False)),
    **dict.fromkeys(("clean_up_tokenization_spaces", _FORCED_CLEAN_UP, "split_special_tokens"), (True,)),
    **dict.fromkeys(("padding_side", "truncation_side"), ("left", "right")),
    **dict.fromkeys(("model_max_length", "max_len"), (9,)),
    "model_input_names": (["input_ids", "token_type_ids"],),
    "chat_template": ("{{ bos_token }}{{ messages[0].content }}", [{"name": "default", "template": CHAT_TEMPLATE * 2}]),
    "sanitize_control_tokens": (True,),
    "chat_control_tokens": (["<think>"],),
    "response_template": ({"fields": {"content": {}}},),
    **dict.fromkeys(
        ("tokenizer_truncation", "_json_truncation"),
        ({"max_length": 4, "stride": 0, "strategy": "longest_first", "direction": "left"},),
    ),
    **dict.fromkeys(
        ("tokenizer_padding", "_json_padding"),
        ({"length": None, "pad_to_multiple_of": None, "pad_token": "<unk>", "pad_type_id": 0, "direction": "left"},),
    ),
    "fast_tokenizer_files": (["tokenizer.4.0.0.json"],),
}
"""Each is tried in turn."""
IDLE_SETTINGS = {
    **dict.fromkeys(("name_or_path", "processor_class", "backend", "vocab_file", "tokenizer_file"), "other"),
    **dict.fromkeys(("verbose", "use_default_system_prompt", "fix_mistral_regex", "do_lower_case"), True),
    **dict.fromkeys(("tokenizer_object", "gguf_file", "post_processor", "_spm_precompiled_charsmap"), None),
    **{"errors": "strict", "files_loaded": [], "response_schema": {}, "init_inputs": [], "unk_id": 1},
    **dict.fromkeys(("vocab", "merges", "tokenizer"), None),
    **{"max_length": 4, "stride": 2, "pad_to_multiple_of": 8, "sp_model_kwargs": {}, "unheard_of": 1},
}
"""They change nothing, and are tried together."""
_BESIDE = {
    _FORCED_CLEAN_UP: {"clean_up_tokenization_spaces": True},
    "chat_control_tokens": {"sanitize_control_tokens": True},
    "padding_side": {"pad_token": "<unk>"},
}

# The values to try for each key of tokenizer.json that holds neither a flag nor a number.
_OTHER_VALUES = {
    "version": (),
    "truncation": (_TRUNCATION,),
    "padding": (_PADDING,),
    "normalizer": (
        None,
        {"type": "NFC"},
        {"type": "NFKC"},
        {"type": "Lowercase"},
        {"type": "Sequence", "normalizers": []},
    ),
    "pre_tokenizer": (None, {"type": "Whitespace"}),
    "post_processor": (None, _BYTE_LEVEL),
    "decoder": (None, {"type": "Fuse"}),
    "dropout": (0.0, 1.0),
    "unk_token": (None, "e"),
    "continuing_subword_prefix": ("",),
    "end_of_word_suffix": ("", "</w>"),
    **dict.fromkeys(("content", "String", "prepend", "replacement"), ("q",)),
    "Regex": (r"\w+",),
    "behavior": ("Removed", "MergedWithNext", "Contiguous"),
    "prepend_scheme": ("always", "never"),
    **dict.fromkeys(("type", "id", "tokens"), ()),  # They select the other fields, or are labels.
}


def _definition_changes(value, place=()):
    key = next((key for key in reversed(place) if isinstance(key, str)), None)
    if isinstance(value, bool):
        yield Change(DEFINITION, place, not value)
    elif isinstance(value, int):
        yield Change(DEFINITION, place, value - 1 if value else 1)
    elif key in _OTHER_VALUES or not isinstance(value, dict | list):
        yield from (Change(DEFINITION, place, other) for other in _OTHER_VALUES[key] if other != value)
    if key == "merges":
        yield from (Change(DEFINITION, place, other) for other in (value[::-1], value[1:], [*value, value[0]]))
        yield Change(DEFINITION, place, [" ".join(pair) for pair in value])
    elif key == "vocab":
        yield Change(DEFINITION, place, value | {"a": value["e"], "e": value["a"]})
    elif isinstance(value, dict | list):
        parts = list(value.items() if isinstance(value, dict) else enumerate(value))
        for part, child in parts[-2:] if place == ("added_tokens",) else parts:  # One is special and one is not.
            yield from _definition_changes(child, (*place, part))


def changes_of(folder):
    definition = json.loads((folder / DEFINITION).read_bytes())
    yield from _definition_changes(definition)
    added = {token.pop("id"): token for token in definition["added_tokens"]}
    ids, free = {token["content"]: index for index, token in added.items()}, max(added) + 1
    for templates in (["<|im_start|> A"], ["A <unk>", "A <unk> B"], ["<s> A </s>"], ["<s> <s> A"], ["A </s> <unk>"]):
        yield Change(DEFINITION, ("post_processor",), post_processor(ids, *templates))

    for key, values in SETTINGS_VALUES.items():
        yield from (Change(SETTINGS, (key,), value, _BESIDE.get(key, {})) for value in values)
    yield Change(SETTINGS, ("unheard_of",), 2, IDLE_SETTINGS)
    for options in ({}, *({name: True} for name in added_token("") if name != "content")):
        yield Change(SETTINGS, ("added_tokens_decoder",), added | {free: added_token("<new>", **options)})
    yield Change(SETTINGS, ("added_tokens_decoder",), added | {ids["<think>"]: added_token("<think>", special=True)})
    yield Change(SETTINGS, ("added_tokens_decoder",), added | {free + 3: added_token("<new>")})

    for beside in ({}, {"added_tokens_decoder": added}):  # transformers reads the older files only without that.
        yield Change("special_tokens_map.json", ("eos_token",), "<|im_end|>", beside)
        yield Change("added_tokens.json", ("<new>",), free, beside)
    yield Change("special_tokens_map.json", ("pad_token",), added_token("<new>"))
    yield Change("special_tokens_map.json", ("additional_special_tokens",), ["<new>"])
    yield Change("config.json", ("tokenizer_class",), "LlamaTokenizer", {"tokenizer_class": None})
    yield Change("chat_template.jinja", (), "{{ messages[0].content }}{{ eos_token }}")
    yield Change("additional_chat_templates/default.jinja", (), "{{ messages[0].content }}<s>")
