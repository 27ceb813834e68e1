"""The tokenizers of the main families survive conversion: for `load_tokenizer` and for llama.cpp."""

import base64
import functools
import json
import re
import shutil
import unicodedata

import gguf
import huggingface_hub
import numpy as np
import pytest

import nybble as nb
from family_tokenizers import AWKWARD, COMBINING, FAMILIES, TEKKEN
from nybble._models.conversion.fields import Fields
from nybble._models.conversion.tokenizer import ends, read_tokenizer, stored
from their_converter import convert_all
from tiny_models import TEXTS, VOCABULARY, edit_json, nybble_torch, original_tokenizer, save_tokenizer, transformers

PREFIX = "tokenizer.ggml."
MODEL_TYPES = {
    **{"bert": "bert", "bert-cased": "bert", "gemma": "gemma3_text", "tekken": "mistral", "gpt-oss": "gpt_oss"},
    **{"phi-3": "phi3", "phi-4": "phi3", "phi-4-mini": "phi3"},
    **{"qwen35": "qwen3_5", "deepseek-v3": "deepseek_v3", "glm4": "glm4_moe"},
}


def marked(name):
    """Each added token, with spaces beside it and without."""
    tokens = [*FAMILIES[name].special.split(), *FAMILIES[name].added]
    return "".join(f"the{token}tide  {token} \n {token}\n" for token in tokens)


def vocabulary_file(folder, size=VOCABULARY, name="tiny"):
    """A GGUF file with only the tokenizer of a folder, and the notes on it."""
    keys, notes = read_tokenizer(folder, folder, Fields.read(folder / "config.json"), size)
    nb.save(folder / "vocabulary.gguf", {}, {"general.architecture": "llama", "general.name": name} | keys)
    return folder / "vocabulary.gguf", notes


@pytest.fixture(scope="module")
def family(tiny_models, tmp_path_factory):
    @functools.cache
    def make(name):
        save_tokenizer(folder := tmp_path_factory.mktemp(name), name)
        (folder / "config.json").write_text(f'{{"model_type": "{MODEL_TYPES[name]}"}}')
        return folder

    return make


@pytest.fixture
def copy_of(family, tmp_path):
    return lambda name: shutil.copytree(family(name), tmp_path / name)


def behaviour(tokenizer, texts):
    encoded = [tokenizer.encode(text) for text in texts]
    return {
        "ids": encoded,
        "text": [tokenizer.decode(ids, skip_special_tokens=skip) for ids in encoded for skip in (False, True)],
        "pair": dict(tokenizer("the tide", "the wind")),
        "names": tokenizer.special_tokens_map,
        "sides": (tokenizer.padding_side, tokenizer.truncation_side),
        "vocabulary": tokenizer.get_vocab(),
    }


@pytest.mark.parametrize("name", FAMILIES)
def test_load_tokenizer_equals_the_original(family, name):
    path, notes = vocabulary_file(family(name))
    texts = [*TEXTS, AWKWARD, COMBINING, marked(name), "", "Cafe\u0301 한국어 " + "e" * 101]
    original = transformers.AutoTokenizer.from_pretrained(family(name))
    assert behaviour(nybble_torch.load_tokenizer(path), texts) == behaviour(original, texts)
    assert not any("tokenizer_class" in note for note in notes)


@pytest.mark.parametrize("name", FAMILIES)
def test_llama_cpp_tokenizes_as_the_original_unless_a_note_says_otherwise(family, llama_cpp, name):
    path, notes = vocabulary_file(family(name), name=name)
    noted = " ".join(notes)
    text = "".join([*TEXTS, AWKWARD, COMBINING * ("combining marks" not in noted)])
    if "keeps capitals" in noted:
        text = "hello world, the ferry left at 6:45"
    # The mark for a space is itself read as a space.
    text += marked(name).replace("▁▁", "") if "keeps them" not in noted else "".join(marked(name).split())
    expected = transformers.AutoTokenizer.from_pretrained(family(name)).encode(text)
    if "start a prompt with <sop>" in noted:
        text = "<sop>" + text
    assert llama_cpp.tokenize(path, text) == expected


def _set(*place):
    """A change to a JSON file: the keys that lead to a value, then the value."""

    def change(content):
        functools.reduce(lambda parent, key: parent[key], place[:-2], content)[place[-2]] = place[-1]

    return change


def _as_in_early_files(definition):
    del definition["model"]["type"]
    definition["post_processor"] = {"type": "BertProcessing", "cls": ["[CLS]", 2], "sep": ["[SEP]", 3]}


GENERIC = {"tokenizer_class": "PreTrainedTokenizerFast"}


@pytest.mark.parametrize(
    ("settings", "change"),
    [
        ({"do_lower_case": False}, {}),
        ({"strip_accents": False}, {}),
        ({"do_lower_case": False, "strip_accents": True}, {}),
        ({"cls_token": "[MASK]", "sep_token": "[PAD]", "unk_token": "[SEP]"}, {}),
        ({"clean_up_tokenization_spaces": True, "tokenizer_class": None}, _as_in_early_files),
        ({}, _set("normalizer", {"type": "NFKC"})),  # BertTokenizer does not read it.
        (GENERIC, _as_in_early_files),
        (GENERIC, _set("normalizer", "lowercase", False)),
        (GENERIC, _set("normalizer", "strip_accents", False)),
        (GENERIC, _set("model", "max_input_chars_per_word", 5)),
        (GENERIC, _set("model", "unk_token", "[MASK]")),
    ],
)
def test_wordpieces_settings_are_kept(copy_of, settings, change):
    edit_json((folder := copy_of("bert")) / "tokenizer_config.json", settings)
    edit_json(folder / "tokenizer.json", change)
    original = transformers.AutoTokenizer.from_pretrained(folder)
    original.add_tokens(["Lighthouse"])
    edit_json(
        folder / "tokenizer_config.json", _set("added_tokens_decoder", len(original) - 1, {"content": "Lighthouse"})
    )
    texts = [*TEXTS, AWKWARD, marked("bert"), "it ' s"]
    assert behaviour(nybble_torch.load_tokenizer(vocabulary_file(folder)[0]), texts) == behaviour(original, texts)


@pytest.mark.parametrize(
    ("settings", "change", "cause"),
    [
        ({"tokenize_chinese_chars": False}, {}, "tokenize_chinese_chars is False"),
        ({"sep_token": None}, {}, "sep_token is missing"),
        ({"unk_token": "[?]"}, {}, r"lacks the unk_token '\[\?\]'"),
        ({}, _set("model", "vocab", "##▁a", 600), "'##▁a', which GGUF cannot spell"),
        ({}, _set("model", "vocab", "##[CLS]", 600), r"'\[CLS\]' and '##\[CLS\]'"),
        (GENERIC, _set("normalizer", {"type": "NFKC"}), "normalizer is .*NFKC"),
        (GENERIC, _set("normalizer", "clean_text", False), "clean_text is False"),
        (GENERIC, _set("normalizer", "handle_chinese_chars", False), "handle_chinese_chars is False"),
        (GENERIC, _set("pre_tokenizer", {"type": "Whitespace"}), "pre_tokenizer is .*Whitespace"),
        (GENERIC, _set("model", "continuing_subword_prefix", "@@"), "continuing_subword_prefix is '@@'"),
        (GENERIC, _set("decoder", "cleanup", False), "cleanup is False"),
        (GENERIC, _set("post_processor", None), "one token on each side"),
    ],
)
def test_a_wordpiece_that_llama_cpp_would_get_wrong_is_refused(copy_of, settings, change, cause):
    edit_json((folder := copy_of("bert")) / "tokenizer_config.json", settings)
    edit_json(folder / "tokenizer.json", change)
    with pytest.raises(ValueError, match=cause):
        vocabulary_file(folder)


def test_an_added_word_in_the_converters_spelling_is_found(family, tmp_path):
    keys = {
        key: value for key, value in nb.load(vocabulary_file(family("bert"))[0]).metadata.items() if "nybble" not in key
    }
    types = [*keys[PREFIX + "token_type"][:-1], gguf.TokenType.USER_DEFINED]
    keys |= {PREFIX + "tokens": [*keys[PREFIX + "tokens"][:-1], "▁zebra"], PREFIX + "token_type": np.int32(types)}
    nb.save(tmp_path / "theirs.gguf", {}, keys)
    assert nybble_torch.load_tokenizer(tmp_path / "theirs.gguf").encode("zebra") == [2, VOCABULARY - 1, 3]


def test_gemmas_image_token_may_lack_a_row(copy_of):
    size = original_tokenizer(folder := copy_of("gemma")).get_vocab_size()
    image = {"content": "<image_soft_token>", "special": True}
    edit_json(folder / "tokenizer_config.json", _set("added_tokens_decoder", size, image))
    with pytest.raises(ValueError, match="vocab_size"):
        vocabulary_file(folder, size)
    edit_json(folder / "tokenizer_config.json", {"extra_special_tokens": {"image_token": image["content"]}})
    path, notes = vocabulary_file(folder, size)
    assert notes == ["the image token '<image_soft_token>' was left out: the embedding has no row for it"]
    assert len(nybble_torch.load_tokenizer(path)) == size


def test_a_processors_chat_template_counts_where_the_tokenizer_has_none(copy_of):
    ((folder := copy_of("gemma")) / "chat_template.json").write_text('{"chat_template": "theirs"}')
    assert nybble_torch.load_tokenizer(vocabulary_file(folder)[0]).chat_template == "theirs"
    edit_json(folder / "tokenizer_config.json", {"chat_template": "its own"})
    assert nybble_torch.load_tokenizer(vocabulary_file(folder)[0]).chat_template == "its own"


def save_tekken(folder):
    """Writes the folder's vocabulary as tekken.json, with room for ten special tokens and its last tokens unused."""
    byte_of = {character: byte for byte, character in gguf.vocab.bytes_to_unicode().items()}
    texts = json.loads((folder / "tokenizer.json").read_bytes())["model"]["vocab"]
    tokens = [base64.b64encode(bytes(map(byte_of.get, text))).decode() for text in texts]
    content = {
        "config": {"pattern": TEKKEN, "default_vocab_size": 600, "default_num_special_tokens": 10},
        "vocab": [{"rank": rank, "token_bytes": token} for rank, token in enumerate(tokens)],
        "special_tokens": [
            {"rank": rank, "token_str": text} for rank, text in enumerate(FAMILIES["tekken"].special.split())
        ],
    }
    (folder / "tekken.json").write_text(json.dumps(content))


@pytest.fixture
def only_tekken(copy_of):
    save_tekken(folder := copy_of("tekken"))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).unlink()
    return folder


def test_tekken_json_is_enough(only_tekken, llama_cpp):
    from transformers.integrations.mistral.tokenizer import MistralConverter

    original = MistralConverter(str(only_tekken / "tekken.json")).converted()
    path, notes = vocabulary_file(only_tekken)
    loaded, text = nybble_torch.load_tokenizer(path), "".join([*TEXTS, AWKWARD, marked("tekken"), "<SPECIAL_9>"])
    assert loaded.encode(text) == llama_cpp.tokenize(path, text) == [1, *original.encode(text).ids]
    assert (loaded.get_vocab(), loaded.eos_token) == (original.get_vocab(), "</s>")
    assert "tekken.json has no chat template" in notes[-1]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (_set("vocab", 300, "token_bytes", "A"), "not Base64"),
        (_set("vocab", 300, "token_bytes", "eHl6é-eHl6"), "not Base64"),
        (_set("vocab", 300, "token_bytes", "QQ=="), "lists a token twice"),
        (_set("special_tokens", 3, "rank", 10), "special_tokens is .*ranks below 10"),
        (_set("config", "default_vocab_size", 2**31), "default_vocab_size"),
        (_set("config", "pattern", "."), r"splits text by \.;.*convert_hf_to_gguf\.py"),
    ],
)
def test_a_bad_tekken_json_is_refused(only_tekken, change, cause):
    edit_json(only_tekken / "tekken.json", change)
    with pytest.raises(ValueError, match=f"tekken.json.*{cause}"):
        vocabulary_file(only_tekken)


def test_mistrals_wrong_pattern_is_corrected_where_the_folder_shows_the_right_one(copy_of, monkeypatch):
    monkeypatch.setattr("nybble._models.conversion.tokenizer.tekken._FEWEST_TOKENS", 500)
    right = original_tokenizer(folder := copy_of("tekken")).encode(AWKWARD).ids
    pattern = ("pre_tokenizer", "pretokenizers", 0, "pattern", "Regex")
    edit_json(folder / "tokenizer.json", _set(*pattern, FAMILIES["glm4"].patterns[0]))

    def converted():
        path, notes = vocabulary_file(folder)
        return nybble_torch.load_tokenizer(path).encode(AWKWARD), " ".join(notes)

    ids, notes = converted()
    assert ids == original_tokenizer(folder).encode(AWKWARD).ids != right
    assert "set fix_mistral_regex" in notes
    edit_json(folder / "tokenizer_config.json", {"fix_mistral_regex": True})
    assert converted()[0] == right
    edit_json(folder / "tokenizer_config.json", {"fix_mistral_regex": False})
    save_tekken(folder)
    assert converted()[0] == right


def test_for_tokenizer_model_alone_the_message_says_what_to_do(copy_of):
    ((folder := copy_of("phi-3")) / "tokenizer.json").rename(folder / "tokenizer.model")
    with pytest.raises(FileNotFoundError, match=r"From tokenizer\.model, llama\.cpp's `convert_hf_to_gguf\.py"):
        vocabulary_file(folder)


@pytest.mark.parametrize("model", ["sentence-transformers/all-MiniLM-L6-v2", "google-bert/bert-base-uncased"])
def test_published_berts(from_hub, llama_cpp, tmp_path, model):
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        shutil.copy(huggingface_hub.hf_hub_download(from_hub(model), name), tmp_path)
    path, _ = vocabulary_file(tmp_path, 30522)
    original, texts = transformers.AutoTokenizer.from_pretrained(tmp_path), [*TEXTS, AWKWARD, marked("bert")]
    assert behaviour(nybble_torch.load_tokenizer(path), texts) == behaviour(original, texts)
    assert llama_cpp.tokenize(path, " ".join(texts)) == original.encode(" ".join(texts), verbose=False)


@pytest.mark.parametrize("name", ["bert-bge", "phi-3", "qwen35"])
def test_llama_cpps_own_vocabularies_give_the_tokens_recorded_with_them(llama_source, name):
    path = llama_source / f"models/ggml-vocab-{name}.gguf"
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    expected = [list(map(int, line.split())) for line in path.with_suffix(".gguf.out").read_text().splitlines()]
    actual = nybble_torch.load_tokenizer(path)(texts, add_special_tokens=False).input_ids
    different = [text for text, ids, recorded in zip(texts, actual, expected, strict=True) if ids != recorded]
    # Qwen's tokenizer composes accents, and the records are of a llama.cpp that did not.
    assert [text for text in different if name != "qwen35" or unicodedata.is_normalized("NFC", text)] == []


# name: (transformers' class, the converter's name for the pre-tokenizer, the generation config's end tokens)
CONVERTED = {
    "bert": ("BertModel", "bert-bge", ""),
    "bert-cased": ("BertModel", "bert-bge", ""),
    "gemma": ("Gemma3ForCausalLM", "default", "<eos> <end_of_turn>"),
    "phi-3": ("Phi3ForCausalLM", "default", "<|endoftext|> <|end|>"),
    "phi-4": ("Phi3ForCausalLM", "dbrx", "<|im_end|>"),
    "phi-4-mini": ("Phi3ForCausalLM", "gpt-4o", "<|end|> <|endoftext|>"),
    "tekken": ("MistralForCausalLM", "tekken", "</s>"),
    "gpt-oss": ("GptOssForCausalLM", "gpt-4o", "<|return|> <|endoftext|> <|call|>"),
    "qwen35": ("Qwen3ForCausalLM", "qwen35", "<|im_end|> <|endoftext|>"),
    "deepseek-v3": ("DeepseekV3ForCausalLM", "deepseek-v3", FAMILIES["deepseek-v3"].settings["eos_token"]),
    "glm4": ("Glm4MoeForCausalLM", "glm4", "<|endoftext|> <|user|> <|observation|>"),
}
OTHER_ROWS = re.compile(r"\[PAD\d+\]|▁▁+|\t")
"""The rows that have no token, and those that Gemma's tokenizer.json spells otherwise than its tokenizer.model."""
OTHER_KEYS = {
    # WordPiece makes no use of the first, and the second comes from config.json.
    **{name: {"pre", "token_type_count"} for name in ("bert", "bert-cased")},
    "glm4": {"pre", "unknown_token_id"},  # Ours is the same in every llama.cpp, and the original has no unk_token.
}


def save_sentencepiece_model(folder):
    """The converter reads SentencePiece's own file, which is made here from tokenizer.json."""
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    definition = json.loads((folder / "tokenizer.json").read_bytes())
    made = list(dict.fromkeys("".join(pair) for pair in definition["model"]["merges"]))
    proto, kinds = ModelProto(), ModelProto.SentencePiece
    proto.trainer_spec.model_type, proto.trainer_spec.byte_fallback = proto.trainer_spec.BPE, True
    for text in definition["model"]["vocab"]:
        text = "<0x09>" if text == "\t" else text
        kind = kinds.UNKNOWN if text == "<unk>" else kinds.BYTE if text.startswith("<0x") else kinds.NORMAL
        proto.pieces.add(piece=text, type=kind, score=-made.index(text) if text in made else -1e6)
    (folder / "tokenizer.model").write_bytes(proto.SerializeToString())


@pytest.fixture(scope="module")
def theirs(family, llama_source, needs, tmp_path_factory):
    """Each family's folder, with the file that llama.cpp's converter writes for it."""
    needs("sentencepiece")
    folders = {name: shutil.copytree(family(name), tmp_path_factory.mktemp("theirs") / name) for name in CONVERTED}
    for name, (architecture, pre, end_tokens) in CONVERTED.items():
        end_ids = [original_tokenizer(folders[name]).token_to_id(text) for text in end_tokens.split()]
        (folders[name] / "generation_config.json").write_text(json.dumps({"eos_token_id": end_ids}))
        config = transformers.AutoConfig.for_model(MODEL_TYPES[name].replace("3_5", "3"), vocab_size=VOCABULARY)
        config.bos_token_id = config.eos_token_id = config.pad_token_id = None
        config.architectures, config.pre = [architecture], pre
        config.save_pretrained(folders[name])
        if pre == "default":
            save_sentencepiece_model(folders[name])
    convert_all(llama_source, [[each, "--vocab-only", "--outfile", each / "theirs.gguf"] for each in folders.values()])
    return folders


@pytest.mark.parametrize("name", CONVERTED)
def test_our_keys_are_those_of_llama_cpps_converter(theirs, name):
    ours, other = nb.load(vocabulary_file(theirs[name])[0]).metadata, nb.load(theirs[name] / "theirs.gguf").metadata
    assert stored.same_vocabulary(Fields(ours, name), Fields(other, name))
    rows = [index for index, text in enumerate(ours[PREFIX + "tokens"]) if not OTHER_ROWS.fullmatch(text)]
    for key in (PREFIX + "tokens", PREFIX + "token_type"):
        assert [ours[key][index] for index in rows] == [other[key][index] for index in rows]
    # Only the order of the scores counts, which the tests of llama.cpp's tokens check.
    keys = {key.removeprefix(PREFIX) for key in other if key.startswith(PREFIX)} - {"tokens", "token_type", "scores"}
    assert {key for key in keys if ours.get(PREFIX + key) != other[PREFIX + key]} == OTHER_KEYS.get(name, set())


@pytest.mark.parametrize("name", CONVERTED)
def test_the_converters_file_loads(theirs, llama_cpp, name):
    path, original = theirs[name] / "theirs.gguf", transformers.AutoTokenizer.from_pretrained(theirs[name])
    loaded, text = nybble_torch.load_tokenizer(path), "".join([*TEXTS, AWKWARD, COMBINING, *marked(name).split()])
    text = text.replace("▁▁", "")
    assert loaded.encode(text, add_special_tokens=False) == original.encode(text, add_special_tokens=False)
    if FAMILIES[name].kind == "wordpiece":
        assert dict(loaded("the", "tide")) == dict(original("the", "tide"))
        assert loaded.special_tokens_map == original.special_tokens_map
    end_ids = ends.end_token_ids(Fields(nb.load(path).metadata, path), VOCABULARY)
    assert set(CONVERTED[name][2].split()) <= set(loaded.convert_ids_to_tokens(end_ids))
