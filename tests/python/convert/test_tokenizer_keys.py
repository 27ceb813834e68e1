"""Each tokenizer or sampling key that llama.cpp reads is honoured, or refused by name."""

import re

import gguf
import numpy as np
import pytest

import nybble as nb
from tiny_models import TEXTS, VOCABULARY, nybble_torch, save_small_model, with_metadata

PREFIX = "tokenizer.ggml."
TEXT = "".join(TEXTS) + "<|im_start|>the <|im_end|>  tide<think> \n a</s>"
ID = np.uint32(300)
# Keys are written without PREFIX, here and below. Each of these changes the tokens in one family at least.
HONOURED = {
    "add_bos_token": lambda old: not old,
    "add_space_prefix": lambda old: not old,
    "bos_token_id": lambda _: ID,
    "pre": lambda old: "llama3" if old == "gpt-2" else old,
    "merges": lambda old: old and old[::-1],
    "scores": lambda old: None if old is None else np.random.default_rng(0).permutation(VOCABULARY).astype(np.float32),
    "tokens": lambda old: [{"<think>": "<thin"}.get(text, text) for text in old],
    "token_type": lambda old: np.where(old == gguf.TokenType.USER_DEFINED, gguf.TokenType.UNUSED, old).astype(np.int32),
}
# These act only in other families of tokenizers, or only mark a token for a program that asks for it.
INERT = {
    **dict.fromkeys(("normalizer.lowercase", "normalizer.strip_accents", "remove_extra_whitespaces"), True),
    **{"dna_auto_tags": True, "token_type_count": np.uint32(2), "precompiled_charsmap": np.zeros(8, np.uint8)},
    **{f"{role}_token_id": ID for role in ("fim_pre", "fim_suf", "fim_mid", "prefix", "suffix", "middle")},
}
# The tests at the end of this file cover these keys.
OTHERS = (
    *("add_eos_token", "add_sep_token", "clean_spaces", "normalizer.nfc", "metaspace.prepend_scheme", "model"),
    *(f"{role}_token_id" for role in ("seperator", "unknown", "padding", "mask")),
)
# test_generation_config.py covers these keys.
ENDING = ("suppress_tokens", *(f"{role}_token_id" for role in ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")))
SAMPLING = (
    *("sequence", "top_k", "top_p", "min_p", "xtc_probability", "xtc_threshold", "temp"),
    *("penalty_last_n", "penalty_repeat", "mirostat", "mirostat_tau", "mirostat_eta"),
)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A file of each family as another converter writes it, without nybble's own keys."""
    paths = {}
    for name in ("gpt2", "llama"):
        folder = save_small_model(tmp_path_factory.mktemp(name), name, 1024, num_hidden_layers=1)
        file, paths[name] = nb.load(nb.convert(folder, folder / "own.gguf", "f32").path), folder / "foreign.gguf"
        standard = {key: value for key, value in file.metadata.items() if not key.startswith("nybble.")}
        nb.save(paths[name], dict(file), standard)
    return paths


@pytest.fixture
def changed(files, tmp_path):
    return lambda name, keys: with_metadata(files[name], tmp_path, {PREFIX + key: keys[key] for key in keys})


def test_every_key_of_the_loader_has_a_case(llama_source):
    names = dict(re.findall(r'\{ *(LLM_KV_\w+), *"([^"]+)"', (llama_source / "src/llama-arch.cpp").read_text()))
    read = set(re.findall(r"LLM_KV_TOKENIZER_\w+", (llama_source / "src/llama-vocab.cpp").read_text()))
    assert {names[name].removeprefix(PREFIX) for name in read} == {*HONOURED, *INERT, *OTHERS, *ENDING}
    assert {key for key in names.values() if ".sampling." in key} == {f"general.sampling.{name}" for name in SAMPLING}


@pytest.mark.parametrize("key", HONOURED)
def test_we_tokenize_as_llama_cpp_does(files, changed, llama_cpp, key):
    differs = []
    for name, file in files.items():
        if (value := HONOURED[key](nb.load(file).metadata.get(PREFIX + key))) is not None:
            ids = nybble_torch.load_tokenizer(path := changed(name, {key: value})).encode(TEXT)
            assert ids == llama_cpp.tokenize(path, TEXT), name
            differs.append(ids != nybble_torch.load_tokenizer(file).encode(TEXT))
    assert any(differs)


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_keys_that_change_nothing_are_not_refused(files, changed, llama_cpp, name):
    path = changed(name, INERT)
    ids = nybble_torch.load_tokenizer(path).encode(TEXT)
    assert ids == llama_cpp.tokenize(path, TEXT) == llama_cpp.tokenize(files[name], TEXT)


def test_a_name_of_phi_3_makes_added_tokens_swallow_spaces(files, llama_cpp, tmp_path):
    tokens = [
        "<|endoftext|>" if text == "<|im_start|>" else text
        for text in nb.load(files["llama"]).metadata[PREFIX + "tokens"]
    ]
    path = with_metadata(files["llama"], tmp_path, {"general.name": "Phi-3 mini", PREFIX + "tokens": tokens})
    tokenizer = nybble_torch.load_tokenizer(path)
    assert tokenizer.encode(TEXT) == llama_cpp.tokenize(path, TEXT)
    assert tokenizer.encode("<|im_end|>  the") == tokenizer.encode("<|im_end|>the")


def test_without_the_originals_limit_a_text_is_cut_to_the_context(files):
    assert len(nybble_torch.load_tokenizer(files["gpt2"]).encode("a." * 600, truncation=True)) == 1024


def test_added_ends_and_separators(files, changed):
    the, tide = nybble_torch.load_tokenizer(files["gpt2"])(["the", "tide"]).input_ids
    keys = {"add_eos_token": True, "eos_token_id": ID, "add_sep_token": True, "seperator_token_id": ID + 1}
    tokenizer = nybble_torch.load_tokenizer(changed("gpt2", keys))
    assert tokenizer.encode("the") == [*the, 300]
    assert tokenizer.encode("the", "tide") == [*the, 300, 301, *tide, 300]


def test_a_role_does_not_change_how_text_is_split(files, changed):
    keys = {"unknown_token_id": ID, "padding_token_id": ID + 1, "mask_token_id": ID + 2}
    tokenizer = nybble_torch.load_tokenizer(changed("gpt2", keys))
    assert (tokenizer.unk_token_id, tokenizer.pad_token_id, tokenizer.mask_token_id) == (300, 301, 302)
    assert tokenizer.encode(TEXT) == nybble_torch.load_tokenizer(files["gpt2"]).encode(TEXT)


@pytest.mark.parametrize(
    ("name", "key", "value", "text", "decoded"),
    [
        ("gpt2", "clean_spaces", True, "so , it 's here .", "so, it's here."),
        ("gpt2", "normalizer.nfc", True, "cafe\u0301", "caf\u00e9"),
        ("llama", "metaspace.prepend_scheme", "first", "a<think>b", "a<think>b"),
    ],
)
def test_keys_that_change_the_text(files, changed, name, key, value, text, decoded):
    before, after = map(nybble_torch.load_tokenizer, (files[name], changed(name, {key: value})))
    assert before.decode(before.encode(text, add_special_tokens=False)) != decoded
    assert after.decode(after.encode(text, add_special_tokens=False)) == decoded


@pytest.mark.parametrize(("key", "value"), [("model", "t5"), ("pre", "falcon"), ("metaspace.prepend_scheme", "first")])
def test_the_others_are_refused_by_name(changed, key, value):
    with pytest.raises(ValueError, match=f"{PREFIX}{key} is '{value}'"):
        nybble_torch.load_tokenizer(changed("gpt2", {key: value}))
