"""With any one field of its files changed, a converted tokenizer acts as the original does, or is refused by name."""

import inspect
import re
import shutil

import gguf
import pytest

import nybble as nb
from tiny_models import CHAT_TEMPLATE, TEXTS, VOCABULARY, edit_json, nybble_torch, save_small_model, transformers
from tokenizer_changes import IDLE_SETTINGS, SETTINGS, SETTINGS_VALUES, changes_of

FAMILIES = {
    "gpt2": "GPT2Tokenizer",
    "qwen2": "Qwen2Tokenizer",
    "llama": "LlamaTokenizer",
    "llama-linear": "PreTrainedTokenizerFast",  # Llama 2's tokenizer.json, taken as it is.
    "llama-3": "PreTrainedTokenizerFast",
    "llama-biases": "PreTrainedTokenizerFast",  # This one has SmolLM's tokenizer.
    "mistral": "PreTrainedTokenizerFast",
}
ORDINARY = "".join(TEXTS) + " so , it 's here ."
MARKED = "<|im_start|>the <|im_end|> tide<|im_end|>x <think> a<think>b <new> c<new>d<s><0x41><unk></s> qZ"
UNUSUAL = " cafe\u0301 \ufb01 "  # llama.cpp does not normalize, and always adds its space. The report says so.


def behaviour(tokenizer):
    encoded = [tokenizer.encode(text, verbose=False) for text in (ORDINARY, MARKED, UNUSUAL, "")]
    chat = [{"role": "user", "content": MARKED}]
    return {
        "ids": encoded,
        "bare ids": tokenizer.encode(MARKED, add_special_tokens=False, verbose=False),
        "pair": dict(tokenizer("the tide", "the wind", verbose=False)),
        "truncated": tokenizer.encode(ORDINARY, truncation=True, max_length=6),
        "truncated to its own limit": tokenizer.encode("a." * 150, truncation=True),  # It exceeds the context.
        "padded": tokenizer.pad_token and dict(tokenizer(["the", "the tide turns"], padding=True)),
        "text": [tokenizer.decode(ids, skip_special_tokens=skip) for ids in encoded[:-1] for skip in (False, True)],
        "each token": tokenizer.decode(list(range(VOCABULARY))),
        "names": tokenizer.special_tokens_map,
        "special": sorted(tokenizer.all_special_ids),
        "chat": tokenizer.apply_chat_template(chat, tokenizer_kwargs={"verbose": False})["input_ids"],
        "response": getattr(tokenizer, "response_template", None),
    }


def original_of(folder, as_defined=False):
    """None if transformers cannot use it. `as_defined` keeps a class from replacing parts of tokenizer.json."""
    try:
        tokenizer = (
            transformers.PreTrainedTokenizerFast if as_defined else transformers.AutoTokenizer
        ).from_pretrained(folder)
        return tokenizer, behaviour(tokenizer)
    except Exception:  # tokenizers raises the base class.
        return None, None


def converters_types(tokenizer):
    """The rule of llama.cpp's converter."""
    types = [gguf.TokenType.UNUSED] * VOCABULARY
    for text, index in tokenizer.get_vocab().items():
        types[index] = gguf.TokenType.BYTE if re.fullmatch("<0x..>", text) else gguf.TokenType.NORMAL
    for index, token in tokenizer.added_tokens_decoder.items():
        is_control = token.special or token.content.startswith("<|")
        types[index] = gguf.TokenType.CONTROL if is_control else gguf.TokenType.USER_DEFINED
    return types


class Trial:
    def __init__(self, base, llama_cpp):
        self.base, self.folder, self._llama_cpp = base, base.with_name("changed"), llama_cpp
        self._before = [original_of(base, as_defined)[1] for as_defined in (False, True)]
        self._readings = {}

    def run(self, change):
        """Says what became of the change."""
        shutil.rmtree(self.folder, ignore_errors=True)
        change.apply(shutil.copytree(self.base, self.folder))
        original, expected = original_of(self.folder)
        try:
            report = nb.convert(self.folder, self.folder / "out.gguf", "f32")
        except ValueError as error:
            self._check_refusal(change, expected, str(error).replace(str(self.folder), ""))
            return "refused"
        if original is None:
            return "invalid"
        if original.backend_tokenizer.decoder is None:  # It would join the tokens by spaces, and lose the text.
            original, expected = original_of(self.base)
        loaded = nybble_torch.load_tokenizer(report.path)
        actual = behaviour(loaded)
        if actual != expected and any("tokenizer_class" in note for note in report.notes):
            # The class contradicts tokenizer.json, which is what a model is trained with.
            original, expected = original_of(self.folder, as_defined=True)
            assert actual["ids"][0] == expected["ids"][0]
            return "noted"
        assert [key for key in expected if actual[key] != expected[key]] == []
        self._check_llama_cpp(report, original)
        return "kept"

    def _check_refusal(self, change, expected, message):
        assert any(name in message for name in change.names), message
        assert [expected, original_of(self.folder, as_defined=True)[1]] != self._before, f"needless: {message}"

    def _check_llama_cpp(self, report, original):
        metadata = nb.load(report.path).metadata
        types = [
            gguf.TokenType.CONTROL if kind == gguf.TokenType.UNKNOWN else kind
            for kind in metadata["tokenizer.ggml.token_type"]
        ]
        assert types == converters_types(original)
        text = ORDINARY + MARKED * all("puts a space" not in note and "keeps them" not in note for note in report.notes)
        keys = repr(
            [
                text,
                *(
                    (key, list(value) if hasattr(value, "__len__") else value)
                    for key, value in metadata.items()
                    if key.startswith("tokenizer.ggml")
                ),
            ]
        )
        if keys not in self._readings:  # Most changes leave llama.cpp's keys as they were.
            self._readings[keys] = self._llama_cpp.read(report.path, text)
        reading = self._readings[keys]
        wraps = metadata["tokenizer.ggml.add_bos_token"]  # Without that, llama-tokenize asks for no token at the end.
        expected = original.encode(text, add_special_tokens=wraps, split_special_tokens=False, verbose=False)
        if any("only the first" in note for note in report.notes):
            del expected[1]
        assert reading.ids == expected
        decoded = original.decode(reading.ids, clean_up_tokenization_spaces=False)
        assert reading.text.removeprefix(" ") == decoded.removeprefix(" ")


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_each_field_is_kept_or_refused(llama_cpp, tmp_path, name):
    base = save_small_model(tmp_path / "base", name, 256, num_hidden_layers=1)
    edit_json(base / SETTINGS, {"tokenizer_class": FAMILIES[name], "chat_template": CHAT_TEMPLATE})
    trial, outcomes, faults = Trial(base, llama_cpp), {}, []
    for change in changes_of(base):
        try:
            outcomes.setdefault(trial.run(change), []).append(change)
        except AssertionError as fault:
            faults.append(f"{str(change)[:200]}: {str(fault).splitlines()[0]}")
    assert not faults, "\n".join(faults)
    assert len(outcomes["kept"]) > 2 * len(outcomes["refused"])


def test_every_setting_that_transformers_reads_is_tried():
    bases = (transformers.PreTrainedTokenizerBase, transformers.PreTrainedTokenizerFast)
    read = {
        name
        for base in bases
        for name in re.findall(r'kwargs\.(?:pop|get)\(\s*"(\w+)"', inspect.getsource(base.__init__))
    }
    for name in FAMILIES.values():
        read |= inspect.signature(getattr(transformers, name)).parameters.keys() - {"args", "kwargs"}
    assert read - {*SETTINGS_VALUES, *IDLE_SETTINGS, "added_tokens_decoder"} == set()
