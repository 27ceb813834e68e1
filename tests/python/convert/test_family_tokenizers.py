"""The tokenizers of the main families survive conversion: for `load_tokenizer` and for llama.cpp."""

import functools
import shutil

import pytest

import nybble as nb
from family_tokenizers import AWKWARD, COMBINING, FAMILIES
from nybble._models.conversion.fields import Fields
from nybble._models.conversion.tokenizer import read_tokenizer
from tiny_models import TEXTS, VOCABULARY, nybble_torch, save_tokenizer, transformers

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
    assert llama_cpp.tokenize(path, text) == expected[2 if "puts [gMASK]<sop> before" in noted else 0 :]
