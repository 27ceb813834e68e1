"""What a model's files say is data: it is not run, followed out of its folder, or obeyed by a terminal or a chart."""

import json
import pickle
import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import nybble as nb
from tiny_models import content_of, edit_json, nybble_torch, save_model

INDEX = "model.safetensors.index.json"


@pytest.mark.parametrize("name", ["../outside.safetensors", "up/outside.safetensors", "{}", "..", "", "a\0"])
def test_a_shard_outside_its_folder(editable, tmp_path, name):
    folder = editable()
    outside = (folder / "model.safetensors").rename(tmp_path / "outside.safetensors")
    (folder / "up").symlink_to(tmp_path)
    (folder / INDEX).write_text(json.dumps({"weight_map": {"lm_head.weight": name.format(outside)}}))
    with pytest.raises(ValueError, match=f"{INDEX}.*lm_head.weight.*a file in the same folder"):
        nb.convert(folder, tmp_path / "out.gguf")


def test_files_that_are_links_as_in_the_hubs_cache(converted, tmp_path):
    (snapshot := tmp_path / "snapshot").mkdir()
    for blob in save_model(tmp_path / "blobs", "llama", shard_size="1MB").iterdir():
        (snapshot / blob.name).symlink_to(f"../blobs/{blob.name}")
    assert content_of(nb.convert(snapshot, tmp_path / "out.gguf", "f32").path) == content_of(converted("llama", "f32"))


class _Marks:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_no_code_or_pickle_of_the_models_is_run(nybble, editable, converted, text, tmp_path):
    folder, mark, out = editable(), tmp_path / "mark", tmp_path / "out.gguf"
    (folder / "own.py").write_text(f"open({str(mark)!r}, 'w')")
    (folder / "pytorch_model.bin").write_bytes(pickle.dumps(_Marks(mark)))
    classes = dict.fromkeys(("AutoConfig", "AutoModelForCausalLM", "AutoTokenizer"), "own.Own")
    settings = {"auto_map": classes, "attn_implementation": "own", "_attn_implementation": "own"}
    edit_json(folder / "config.json", settings)
    edit_json(folder / "tokenizer_config.json", {"auto_map": classes, "tokenizer_class": "Own"})
    assert nybble("quantize", folder, out, "--calibrate", text, "--tokens", 256)[0] == 0
    assert nybble("compare", folder, out, "--text", text, "--tokens", 64)[0] == 0
    assert nb.load(out).metadata.keys() == nb.load(converted("llama", "q4_k_m")).metadata.keys()

    (folder / "model.safetensors").unlink()
    (folder / INDEX).write_text(json.dumps({"weight_map": {"lm_head.weight": "pytorch_model.bin"}}))
    assert "not a safetensors file" in nybble("quantize", folder, out)[2]
    assert not mark.exists()


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ cycler.__init__.__globals__.os.getpid() }}", "unsafe"),
        ("{% include 'config.json' %}", "no loader"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "within 2 seconds"),
        ("{{ 'a' * 10**10 }}", "more than 128 MiB"),
        ("{{ 'a' * 10**6 }}", "adds more than 65536 characters"),
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}", "recursion"),
        ("{{ 1 / 0 }}", "division by zero"),
        (r"{{ '\ud800' }}", "surrogates"),
        ("{% if", "end of template"),
        (r"{{ raise_exception('\x1b[2J') }}", r"\x1b[2J"),
    ],
)
def test_a_chat_template_is_confined(nybble, converted, tmp_path, template, cause):
    metadata = nb.load(converted("gpt2", "q8_0")).metadata | {"tokenizer.chat_template": template}
    nb.save(path := tmp_path / "chat.gguf", {}, metadata)
    status, _, errors = nybble("run", path, "hello")
    assert status == 1
    assert re.fullmatch(f"nybble: error: .*chat.gguf: the chat template failed .*{re.escape(cause)}.*\n", errors)


def test_a_chat_templates_name_is_not_a_path(converted, editable, tmp_path):
    named = {"tokenizer.chat_templates": ["../up"], "tokenizer.chat_template.../up": "text"}
    nb.save(path := tmp_path / "chat.gguf", {}, nb.load(converted("gpt2", "q8_0")).metadata | named)
    with pytest.raises(ValueError, match=r"chat\.gguf: a chat template is named '\.\./up'"):
        nybble_torch.load_tokenizer(path)
    folder = editable()
    edit_json(folder / "tokenizer_config.json", {"chat_template": [{"name": "../up", "template": "text"}]})
    with pytest.raises(ValueError, match=r"tokenizer_config\.json: a chat template is named"):
        nb.convert(folder, tmp_path / "out.gguf")


@pytest.mark.filterwarnings("error::UserWarning")
def test_names_stay_text_in_tables_json_and_plots(nybble, tmp_path, monkeypatch):
    names = ["\x1b[2J[/x]\x9b\u202e\n.weight", r"$\nosuch{$.weight", "<a>\udcff\uffff\u4f60.weight"]
    tensors = {name: np.ones((2, 32), np.float32) for name in (*(f"{n}.weight" for n in range(50)), *names)}
    nb.save(original := tmp_path / "original.gguf", tensors, {"general.architecture": "llama"})
    spoiled = {name: np.full((2, 32), value, np.float32) for name, value in zip(names, (2, 3, np.inf), strict=True)}
    nb.save(other := tmp_path / "other.gguf", tensors | spoiled)

    status, output, _ = nybble("compare", original, other, "--json", "--plot", plot := tmp_path / "plot.svg")
    assert status == 0
    rows = json.loads(output, parse_constant=pytest.fail)["tensors"][-3:]
    assert [(row["name"], row["error"]) for row in rows] == [
        (names[0], 1),
        (names[1], 2),
        ("<a>\\xff\uffff\u4f60.weight", "inf"),
    ]
    assert ElementTree.parse(plot).getroot().tag.endswith("svg")
    assert "nosuch" in plot.read_text()

    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("COLUMNS", "200")
    for command in (("compare", original, other), ("quantize", original, tmp_path / "out.gguf", "--verbose")):
        status, output, errors = nybble(*command)
        assert status == 0
        assert r"\x1b[2J[/x]\x9b\u202e\n.weight" in output
        assert not re.search("\x1b\\[2J|[\x9b\u202e]", output + errors)


def test_an_error_that_quotes_a_file_is_short(nybble, editable, tmp_path):
    edit_json((folder := editable()) / "tokenizer.json", lambda file: file["model"]["merges"].append("a" * 10**6))
    errors = nybble("quantize", folder, tmp_path / "out.gguf")[2]
    assert len(errors) < 1100
    assert re.fullmatch(r".*tokenizer\.json.* is not a pair of tokens\n", errors)
