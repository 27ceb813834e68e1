"""A folder's tokenizer files of each kind, and the GGUF keys that they become.

Each is refused by name. What is accepted, saved and loaded again gives the tokens that transformers gives from the
folder, or for tekken.json those of a plain reference.
"""

import base64
import tempfile
from pathlib import Path

import tokenizers
import transformers

import nybble as nb
from family_tokenizers import TEKKEN
from nybble._models.conversion.fields import Fields
from nybble._models.conversion.tokenizer import pre_tokenizers, read_tokenizer
from nybble.torch._markers import PlainText
from nybble.torch._tokenizer import generation_config_of, tokenizer_of
from nybble.torch._vocabulary import Vocabulary
from readers import cases
from readers.harness import Skipped, as_json, as_metadata, building, refusals_name, write_json

_ROWS = 300
_PLAIN = "ab abc  Cab b1 12,a\n\ncé aab"
_TEXTS = (_PLAIN, " a", "", "<s>ab </s> <t>c<t> b[SEP]")
_BYTES = "<bytes>"
"""In a case, this token stands for SentencePiece's 256, which would take most of the mutations."""


def _numbered(tokens):
    return {text: index for index, text in enumerate(tokens)}


def _file(model, special, **stages):
    options = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    ids = _numbered(dict.fromkeys([*model["vocab"], *special, "<t>"]))
    added = [{"id": ids[text], "content": text, "special": text != "<t>", **options} for text in (*special, "<t>")]
    return {"version": "1.0", "added_tokens": added, "model": model, **stages}


def _starting_with(text, index):
    start, first, second = (
        {"SpecialToken": {"id": text, "type_id": 0}},
        *({"Sequence": {"id": name, "type_id": type_id}} for type_id, name in enumerate("AB")),
    )
    special = {text: {"id": text, "ids": [index], "tokens": [text]}}
    return {
        "type": "TemplateProcessing",
        "single": [start, first],
        "pair": [start, first, second],
        "special_tokens": special,
    }


def _byte_level_files():
    merges = ["a b", "Ġ ab", "ab c", "1 2", "Ċ Ċ", "Ã ©"]
    vocabulary = _numbered(["<s>", "</s>", *"abcC12,ĠĊÃ©", *(merge.replace(" ", "") for merge in merges)])
    model = {"type": "BPE", "vocab": vocabulary, "merges": merges}
    step = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    yield "GPT2Tokenizer", _file(model, ("<s>", "</s>"), pre_tokenizer=step, decoder=step)
    for name, pre_tokenizer, stages in (
        ("PreTrainedTokenizerFast", "llama-bpe", {"post_processor": _starting_with("<s>", 0)}),
        ("Qwen2Tokenizer", "qwen2", {"normalizer": {"type": "NFC"}, "post_processor": step}),
    ):
        known = pre_tokenizers.BY_NAME[pre_tokenizer]
        split = {"type": "Split", "pattern": {"Regex": known.patterns[0]}, "behavior": "Isolated", "invert": False}
        stages["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [split, step | {"use_regex": False}]}
        own = model | {"merges": [merge.split() for merge in merges], "ignore_merges": known.ignore_merges}
        yield name, _file(own, ("<s>", "</s>"), decoder=step, **stages)


def _sentencepiece_files():
    merges = ["a b", "▁ ab", "▁a b", "▁ a", "ab c", "▁ ▁"]
    tokens = dict.fromkeys(["<unk>", "<s>", "</s>", *"▁abcé", *(merge.replace(" ", "") for merge in merges), _BYTES])
    model = {"type": "BPE", "vocab": _numbered(tokens), "merges": merges, "byte_fallback": True, "unk_token": "<unk>"}
    mark, unmark = ({"type": "Replace", "pattern": {"String": old}, "content": new} for old, new in (" ▁", "▁ "))
    decoders = [
        unmark,
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]
    stages = {"decoder": {"type": "Sequence", "decoders": decoders}, "post_processor": _starting_with("<s>", 1)}
    prepend = {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, mark]}
    metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
    for name, own in (
        ("PreTrainedTokenizerFast", {"normalizer": prepend}),
        ("PreTrainedTokenizerFast", {"pre_tokenizer": metaspace}),
        ("LlamaTokenizer", {"normalizer": prepend}),
        ("GemmaTokenizer", {"normalizer": mark}),
    ):
        yield name, _file(model, ("<unk>", "<s>", "</s>"), **stages, **own)


def _wordpiece_files():
    special = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
    model = {"type": "WordPiece", "vocab": _numbered([*special, *"abc1,", "ab", "##b", "##c", "##ab", "##e", "##2"])}
    model |= {"unk_token": "[UNK]", "continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
    stages = {
        "normalizer": {"type": "BertNormalizer", "clean_text": True, "handle_chinese_chars": True, "lowercase": True},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 2], "sep": ["[SEP]", 3]},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
    }
    return [(name, _file(model, special, **stages)) for name in ("BertTokenizer", "PreTrainedTokenizerFast")]


def _folders():
    for number, (name, file) in enumerate((*_byte_level_files(), *_sentencepiece_files(), *_wordpiece_files())):
        settings = {"tokenizer_class": name, "chat_template": [{"name": "default", "template": "{{ messages }}"}]}
        roles = {"eos_token": {"content": file["added_tokens"][-2]["content"]}, "additional_special_tokens": ["<u>"]}
        files = {"tokenizer.json": file, "tokenizer_config.json": settings}
        if number % 2:
            yield files | {"special_tokens_map.json": roles, "added_tokens.json": {"<u>": _ROWS - 1}}
        else:
            listed = {token["id"]: {key: token[key] for key in list(token)[1:]} for token in file["added_tokens"]}
            settings |= {"eos_token": roles["eos_token"]["content"], "added_tokens_decoder": listed}
            yield files
    pieces = [*(bytes([byte]) for byte in sorted(set(_PLAIN.encode()))), b"ab", b" ab", b"bc", b"abc", b"\n\n"]
    special = [{"rank": rank, "token_str": text} for rank, text in enumerate(("<unk>", "<s>", "</s>"))]
    config = {"pattern": TEKKEN, "default_vocab_size": 40, "default_num_special_tokens": 4}
    vocabulary = [{"token_bytes": base64.b64encode(piece).decode()} for piece in pieces]
    yield {"tekken.json": {"config": config, "vocab": vocabulary, "special_tokens": special}}


def seeds():
    found = []
    for files in _folders():
        with tempfile.TemporaryDirectory() as folder:
            keys = as_json(_converted(files, Path(folder))[0])
        found += [cases.encoded("files", files), cases.encoded("keys", {"keys": keys})]
    return found


mutate = cases.Mutator(seeds, "_models/conversion/tokenizer/*.py", "torch/_tokenizer.py", "torch/_vocabulary.py")


def check(data, folder):
    kind, parts = cases.decoded(data)
    if kind is None:
        raise Skipped
    _check_files(parts, folder) if kind == "files" else _check_keys(parts["keys"], folder)


def _with_bytes(value):
    if isinstance(value, dict) and type(first := value.get(_BYTES)) is int:
        others = {text: index for text, index in value.items() if text != _BYTES}
        return others | {f"<0x{byte:02X}>": first + byte for byte in range(256)}
    return {key: _with_bytes(each) for key, each in value.items()} if isinstance(value, dict) else value


def _converted(files, folder):
    write_json(folder, _with_bytes(files) | {"config.json": {"model_type": "llama"}})
    with refusals_name(folder):
        return read_tokenizer(folder, folder, Fields.read(folder / "config.json"), _ROWS)


def _saved(metadata, folder):
    nb.save(path := folder / "model.gguf", {}, metadata)
    return Fields(nb.load(path).metadata, path)


def _check_files(files, folder):
    keys, notes = _converted(files, folder)
    ours = tokenizer_of(Vocabulary(_saved(keys, folder)))
    if "tekken.json" in files:
        has_special = any(text in _PLAIN for text in ours.get_added_vocab())  # tiktoken would not look for those.
        assert has_special or ours.encode(_PLAIN, add_special_tokens=False) == _tekken_ids(files["tekken.json"], _PLAIN)
    elif not any("whereas transformers" in note for note in notes):
        for text, ids in _original_ids(folder).items():
            assert max(ids, default=0) >= _ROWS or ours.encode(text) == ids, text


def _original_ids(folder):
    """The ids of each text. There are none if transformers fails, as it does without many fields that nybble skips."""
    try:
        original = transformers.AutoTokenizer.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
        return {text: original.encode(text) for text in _TEXTS}
    except BaseException as error:  # A panic in tokenizers is no Exception.
        if isinstance(error, KeyboardInterrupt | SystemExit):
            raise
        return {}


def _tekken_ids(file, text):
    """Joins the neighbours that make the token of the lowest rank, as tiktoken does. Unknown bytes are lost."""
    first = file["config"].get("default_num_special_tokens") or len(file.get("special_tokens") or range(20))
    entries = file.get("vocab") or []
    pieces = [
        base64.b64decode(each["token_bytes"])
        for each in entries[: max(file["config"]["default_vocab_size"] - first, 0)]
    ]
    ranks, ids = {piece: rank for rank, piece in enumerate(pieces, first)}, []
    splitter = tokenizers.pre_tokenizers.Split(tokenizers.Regex(file["config"]["pattern"]), "isolated")
    for word in (word.encode() for word, _ in splitter.pre_tokenize_str(text)):
        parts = [word] if word in ranks else [bytes([byte]) for byte in word if bytes([byte]) in ranks]
        while joins := [
            (ranks[pair], at) for at in range(len(parts) - 1) if (pair := parts[at] + parts[at + 1]) in ranks
        ]:
            _, at = min(joins)
            parts[at : at + 2] = [parts[at] + parts[at + 1]]
        ids += [ranks[part] for part in parts]
    return ids


def _check_keys(keys, folder):
    with building():
        metadata = _saved(as_metadata(keys), folder)
    with refusals_name(folder):
        tokenizer = tokenizer_of(vocabulary := Vocabulary(metadata))
        generation_config_of(metadata, len(vocabulary.tokens))
    plain = PlainText(vocabulary)
    for text in _TEXTS:
        ids = tokenizer.encode(text, text_pair=text or None) + plain.encode(text)
        assert all(0 <= index < len(vocabulary.tokens) for index in ids), text
        tokenizer.decode(ids)
