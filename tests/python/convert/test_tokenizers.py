"""A tokenizer survives conversion: for `load_tokenizer` and for llama.cpp."""

import functools
import shutil

import gguf
import numpy as np
import pytest

import nybble as nb
from tiny_models import (
    BYTE_LEVEL_STYLES,
    CHAT_TEMPLATE,
    TEXTS,
    TOKENIZER_STYLES,
    VOCABULARY,
    content_of,
    edit_json,
    nybble_torch,
    original_tokenizer,
    save_small_model,
    save_tokenizer,
    tokenizers,
    transformers,
)

WITH_SPECIAL_TOKENS = "<|im_start|>user\nthe tide<|im_end|> <think>the wind</s>"
DECOMPOSED = "cafe\u0301"


@pytest.fixture(scope="module")
def with_tokenizer(checkpoint, tmp_path_factory):
    """A model folder with a tokenizer of the given style, and the report of its conversion."""

    @functools.cache
    def make(style):
        folder = shutil.copytree(checkpoint("llama"), tmp_path_factory.mktemp(style) / "model")
        save_tokenizer(folder, style)
        return folder, nb.convert(folder, folder.parent / "model.gguf", type="q8_0")

    return make


def field(path, key):
    return gguf.GGUFReader(path).fields[key].contents()


@pytest.mark.parametrize("style", TOKENIZER_STYLES)
def test_load_tokenizer_equals_the_original(with_tokenizer, style):
    folder, report = with_tokenizer(style)
    original, loaded = original_tokenizer(folder), nybble_torch.load_tokenizer(report.path)
    for text in [*TEXTS, WITH_SPECIAL_TOKENS, DECOMPOSED, ""]:
        ids = original.encode(text).ids
        assert loaded.encode(text) == ids, text
        for skip in (False, True):
            assert loaded.decode(ids, skip_special_tokens=skip) == original.decode(ids, skip_special_tokens=skip)
    assert (loaded.bos_token, loaded.eos_token, loaded.chat_template) == ("<s>", "</s>", None)
    assert len(loaded) == original.get_vocab_size()


@pytest.mark.parametrize("style", TOKENIZER_STYLES)
def test_llama_cpp_tokenizes_as_the_original(with_tokenizer, llama_cpp, style):
    folder, report = with_tokenizer(style)
    # The styles that llama.cpp follows only in part say so, and the texts on which they part ways are left out.
    assert bool(report.notes) == (style in ("qwen2", "mistral"))
    text = "".join([*TEXTS, DECOMPOSED * (style != "qwen2"), WITH_SPECIAL_TOKENS * (style != "mistral")])
    assert llama_cpp.tokenize(report.path, text) == original_tokenizer(folder).encode(text).ids


@pytest.mark.parametrize("style", BYTE_LEVEL_STYLES)
def test_the_pre_tokenizer_is_named_from_its_definition(with_tokenizer, style):
    assert field(with_tokenizer(style)[1].path, "tokenizer.ggml.pre") == style.replace(
        "smaug-bpe", "dbrx"
    )  # They are alike.


def test_a_split_written_as_keeping_its_matches_is_recognized(editable, converted, tmp_path):
    folder = editable("qwen2")
    edit_json(
        folder / "tokenizer.json",
        lambda t: t["pre_tokenizer"]["pretokenizers"][0].update(behavior="Removed", invert=True),
    )
    assert content_of(nb.convert(folder, tmp_path / "out.gguf", "q8_0").path) == content_of(converted("qwen2", "q8_0"))


@pytest.mark.parametrize(
    ("text", "roles", "is_padding"),
    [
        ("<pad>", [], True),
        ("<fill>", ["pad_token"], True),
        ("<fill>", [], False),
        ("<pad>", ["pad_token", "eos_token"], False),
    ],
)
def test_only_padding_may_lack_a_row_of_the_embedding(checkpoint, tmp_path, text, roles, is_padding):
    tokenizer = original_tokenizer(checkpoint("llama"))
    folder = save_small_model(tmp_path / "model", "llama", 64, vocab_size=tokenizer.get_vocab_size())
    tokenizer.add_tokens([text])
    tokenizer.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", dict.fromkeys(roles, text))
    if not is_padding:
        with pytest.raises(ValueError, match=f"token '{text}' has id .*vocab_size"):
            nb.convert(folder, tmp_path / "out.gguf", "f32")
        return
    report = nb.convert(folder, tmp_path / "out.gguf", "f32")
    assert report.notes == (f"the padding token '{text}' was left out: the embedding has no row for it",)
    assert nybble_torch.load_tokenizer(report.path).encode(TEXTS[0]) == tokenizer.encode(TEXTS[0]).ids


def test_token_types(with_tokenizer):
    folder, report = with_tokenizer("llama2")
    tokens, types = field(report.path, "tokenizer.ggml.tokens"), field(report.path, "tokenizer.ggml.token_type")
    kinds = {text: gguf.TokenType(kind).name for text, kind in zip(tokens, types, strict=True)}
    expected = {"<unk>": "UNKNOWN", "<s>": "CONTROL", "<0x0A>": "BYTE", "▁the": "NORMAL", "<think>": "USER_DEFINED"}
    assert {text: kinds[text] for text in expected} == expected
    assert types.count(gguf.TokenType.UNUSED) == VOCABULARY - original_tokenizer(folder).get_vocab_size()


@pytest.mark.parametrize("style", ["gpt-2", "qwen2", "llama-bpe", "mistral", "no-prefix"])
def test_every_kind_of_token_decodes_to_its_text(editable, llama_cpp, tmp_path, style):
    """The tokenizers library by itself takes the "é" of an added token for a byte, and its "▁" for a space."""
    save_tokenizer(folder := editable("llama"), style)
    tokenizer = original_tokenizer(folder)
    special, words = ["<|end▁of▁turn|>", "<größe>"], ["señor", "再见", "\t\t", "two words", "<|call|>", "🦜é", "aĠb"]
    tokenizer.add_special_tokens(special)
    tokenizer.add_tokens([tokenizers.AddedToken(word, normalized=False) for word in words])
    tokenizer.save(str(folder / "tokenizer.json"))
    path = nb.convert(folder, tmp_path / "out.gguf", "q8_0").path
    loaded, text = nybble_torch.load_tokenizer(path), "ж\0 the " + " tide".join(special + words)
    ids = loaded.encode(text, add_special_tokens=False)
    assert ids == tokenizer.encode(text, add_special_tokens=False).ids
    assert loaded.decode([*ids, VOCABULARY - 1]) == text  # The last row has no token.
    assert loaded.decode(ids, skip_special_tokens=True) == text.replace(special[0], "").replace(special[1], "")
    if style != "mistral":  # There llama.cpp adds spaces.
        assert llama_cpp.read(path, text[2:]).text.removeprefix("<s>") == text[2:]
    types = field(path, "tokenizer.ggml.token_type")
    controls = {text for text in special + words if types[tokenizer.token_to_id(text)] == gguf.TokenType.CONTROL}
    assert controls == {*special, "<|call|>"}


def test_an_appended_token_that_is_not_the_eos_token_is_kept(editable, llama_cpp, tmp_path):
    """Qwen3's embedding models have such a token."""
    tokenizer = original_tokenizer(folder := editable("qwen3"))
    eos = tokenizer.token_to_id("</s>")
    # llama-tokenize appends nothing unless the file also has a token to put first.
    wrapping = [(text, tokenizer.token_to_id(text)) for text in ("<s>", "<unk>")]
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A <unk>", special_tokens=wrapping)
    tokenizer.save(str(folder / "tokenizer.json"))
    edit_json(folder / "generation_config.json", {"eos_token_id": eos})
    path = nb.convert(folder, tmp_path / "out.gguf", "q8_0").path
    loaded = nybble_torch.load_tokenizer(path)
    assert (loaded.encode("the tide"), loaded.eos_token_id) == (tokenizer.encode("the tide").ids, eos)
    assert nybble_torch.from_pretrained(path).generation_config.eos_token_id == [eos]
    assert llama_cpp.tokenize(path, "the tide") == tokenizer.encode("the tide").ids


def test_settings_beside_tokenizer_json_are_read(editable, tmp_path):
    folder = editable("qwen2")
    size = original_tokenizer(folder).get_vocab_size()
    added = {str(size): {"content": "<extra>", "special": True}}
    edit_json(folder / "tokenizer_config.json", {"added_tokens_decoder": added, "eos_token": {"content": "<extra>"}})
    edit_json(folder / "tokenizer_config.json", {"pad_token": "<unk>"})
    edit_json(folder / "generation_config.json", {"eos_token_id": [7, size]})
    path = nb.convert(folder, tmp_path / "out.gguf", "q8_0").path
    loaded = nybble_torch.load_tokenizer(path)
    assert (loaded.encode("<extra>"), loaded.eos_token_id, loaded.pad_token) == ([size], size, "<unk>")
    assert nybble_torch.from_pretrained(path).generation_config.eos_token_id == [7, size]


@pytest.mark.parametrize("place", ["settings", "list", "file", "files"])
def test_chat_templates_render_as_the_original(editable, tmp_path, place):
    folder = editable("qwen2")
    named = [{"name": "default", "template": CHAT_TEMPLATE}, {"name": "brief", "template": "{{ messages[0].content }}"}]
    in_settings = {"settings": CHAT_TEMPLATE, "list": named}.get(place, "superseded by the file")
    edit_json(folder / "tokenizer_config.json", {"chat_template": in_settings})
    if place in ("file", "files"):
        (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    if place == "files":
        (folder / "additional_chat_templates").mkdir()
        (folder / "additional_chat_templates" / "brief.jinja").write_text(named[1]["template"])
    original = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    if place == "files":  # macOS adds such a file on exFAT.
        (folder / "additional_chat_templates" / "._brief.jinja").write_bytes(b"\x00\x05\x16\x07\xb0")
    loaded = nybble_torch.load_tokenizer(nb.convert(folder, tmp_path / "out.gguf", "q8_0").path)
    assert loaded.chat_template == original.chat_template
    messages = [{"role": "user", "content": "When does the ferry leave?"}]
    assert loaded.apply_chat_template(messages)["input_ids"] == original.apply_chat_template(messages)["input_ids"]


def _pre_tokenizers(tokenizer):
    return tokenizer["pre_tokenizer"]["pretokenizers"]


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("qwen2", lambda t: t["model"].update(type="Unigram"), "'Unigram'; expected one of 'BPE', 'WordPiece'"),
        ("qwen2", lambda t: t["model"].update(end_of_word_suffix="</w>"), "end_of_word_suffix"),
        ("qwen2", lambda t: t["model"].update(ignore_merges=True, merges=[]), "ignore_merges true"),
        ("qwen2", lambda t: t["model"]["merges"].append("a b c"), "'a b c' is not a pair"),
        ("qwen2", lambda t: t.update(normalizer={"type": "Lowercase"}), "normalizer is Lowercase"),
        ("qwen2", lambda t: t.update(pre_tokenizer={"type": "Whitespace"}), "ByteLevel"),
        ("qwen2", lambda t: t["model"]["merges"].append(["a", " b"]), "'a  b', which does not join"),
        ("qwen2", lambda t: t.update(post_processor={"type": "RobertaProcessing"}), "RobertaProcessing"),
        ("qwen2", lambda t: _pre_tokenizers(t)[0].update(pattern={"Regex": "[a-z]+"}), r"splits text by \[a-z\]\+"),
        ("qwen2", lambda t: _pre_tokenizers(t)[0].update(behavior="Contiguous"), "Contiguous"),
        ("qwen2", lambda t: _pre_tokenizers(t)[1].update(add_prefix_space=True), "add_prefix_space"),
        ("qwen2", lambda t: t["added_tokens"][-1].update(single_word=True), "single_word is True.*<think>"),
        ("qwen2", lambda t: t["model"]["vocab"].update(a=VOCABULARY), "'a' has id 640.*vocab_size is 640"),
        ("qwen2", lambda t: t["model"]["vocab"].update(a="7"), "'a' has id '7'; expected an integer"),
        ("qwen2", lambda t: t["model"]["vocab"].update(a=0), "share id 0"),
        ("qwen2", lambda t: t["added_tokens"][-1].update(content="[PAD639]"), "has two ids"),
        ("llama", lambda t: t["model"]["vocab"].update(FF=t["model"]["vocab"].pop("<0xFF>")), "no token <0xFF>"),
        ("llama", lambda t: t["model"]["merges"].pop(0), "no merge of"),
        ("llama", lambda t: t["post_processor"]["single"].extend([{"SpecialToken": {"id": "<s>"}}] * 2), "adds"),
        ("llama", lambda t: t["post_processor"].update(type="ByteLevel"), "goes by its member single"),
        ("llama", lambda t: t["post_processor"]["pair"].pop(), "expected both A and B"),
        ("llama", lambda t: t["post_processor"]["special_tokens"].clear(), "special_tokens: <s> is missing"),
        ("mistral", lambda t: t["pre_tokenizer"].update(split=True), "without splitting"),
    ],
)
def test_a_tokenizer_that_llama_cpp_would_get_wrong_is_refused(editable, tmp_path, name, change, cause):
    folder = editable(name)
    edit_json(folder / "tokenizer.json", change)
    with pytest.raises(ValueError, match=f"tokenizer.json.*{cause}"):
        nb.convert(folder, tmp_path / "out.gguf")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"tokenizer.ggml.model": "t5"}, "'t5'; expected one of 'gpt2', 'llama'"),
        ({"tokenizer.ggml.pre": "falcon"}, "'falcon'; expected one of 'gpt-2'"),
        ({"nybble.tokenizer": f'{{"after_bos": {[1] * 8}}}'}, "after_bos is .*fewer than 8 ids"),
        ({"tokenizer.ggml.merges": ["ab absent"]}, "'ab absent'"),
        ({"tokenizer.ggml.token_type": np.ones(3, np.int32)}, "each of the 640 tokens"),
    ],
)
def test_load_tokenizer_refuses_what_it_cannot_reproduce(converted, tmp_path, changes, cause):
    nb.save(tmp_path / "other.gguf", {}, nb.load(converted("qwen2", "q8_0")).metadata | changes)
    with pytest.raises(ValueError, match=f"other.gguf.*{cause}"):
        nybble_torch.load_tokenizer(tmp_path / "other.gguf")
