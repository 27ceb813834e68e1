"""A conversion replaces only an earlier conversion of the same source, and a plot only an earlier plot."""

import os
import shutil
from pathlib import Path

import pytest

import nybble as nb
from nybble._models.conversion import overwriting
from nybble._models.convert import Conversion
from paths import RELEASES
from tiny_models import edit_json, edit_weights

RELEASED = RELEASES / "0.1.0/model.gguf"


def assert_kept(model, out):
    before, beside = out.read_bytes(), set(out.parent.iterdir())
    with pytest.raises(FileExistsError, match=rf"{out.name} exists.*--force.*overwrite=True"):
        nb.convert(model, out, "q8_0")
    assert (out.read_bytes(), set(out.parent.iterdir())) == (before, beside)


@pytest.mark.parametrize("content", [b"", b"my notes\n", b"GGUF cut off", RELEASED.read_bytes()], ids=len)
def test_another_file_is_kept_unless_forced(nybble, checkpoint, converted, tmp_path, content):
    (out := tmp_path / "notes.txt").write_bytes(content)
    assert_kept(checkpoint("llama"), out)
    (link := tmp_path / "link.gguf").symlink_to(out)
    assert_kept(checkpoint("llama"), link)
    assert nybble("quantize", checkpoint("llama"), out)[:2] == (1, "")
    assert nybble("quantize", checkpoint("llama"), out, "--force")[0] == 0
    assert out.read_bytes() == converted("llama", "q4_k_m").read_bytes()


def test_two_originals_that_a_pattern_gives(converted, tmp_path):
    """Both come from one checkpoint, and neither from the other."""
    first, second = (Path(shutil.copy(converted("llama", type), tmp_path / f"{type}.gguf")) for type in ("bf16", "f32"))
    assert_kept(first, second)
    assert nb.convert(first, second, "q8_0", overwrite=True).output_bytes < first.stat().st_size
    assert nb.convert(first.rename(tmp_path / "renamed.gguf"), second, "q4_0").type == "q4_0"


def test_the_same_source_wherever_it_lies(editable, tmp_path):
    folder = editable()
    out = nb.convert(folder, folder / "out.gguf", "q8_0").path
    copy = shutil.copytree(folder, tmp_path / "copy", copy_function=shutil.copy)
    (copy / "README.md").write_text("---\nlicense: mit\n---\n")
    assert nb.load(nb.convert(copy, out, "q4_0", "fast").path).infos["token_embd.weight"].format == "q4_0"


@pytest.mark.parametrize("part", ["one weight", "config", "template"])
def test_a_source_that_changed_is_another(editable, tmp_path, monkeypatch, part):
    monkeypatch.setattr(overwriting, "_SPAN_BYTES", 1 << 20)  # The weights are then hashed in several parts.
    folder = editable()
    out = nb.convert(folder, tmp_path / "out.gguf", "q8_0").path
    if part == "one weight":
        edit_weights(folder, lambda weights: weights["model.layers.1.mlp.up_proj.weight"].put(54321, 0))
    elif part == "config":
        edit_json(folder / "config.json", {"rms_norm_eps": 0.1})
    else:
        (folder / "chat_template.jinja").write_text("text")
    assert_kept(folder, out)


def test_a_shard_of_an_earlier_conversion_is_kept(checkpoint, converted, llama_cpp):
    for shard in llama_cpp.split(converted("llama", "q8_0"), 16):
        assert_kept(checkpoint("llama"), shard)


@pytest.mark.parametrize("is_there_at_first", [False, True])
def test_a_file_that_comes_during_the_work_is_kept(checkpoint, converted, tmp_path, is_there_at_first):
    out = tmp_path / "out.gguf"
    if is_there_at_first:
        shutil.copy(converted("llama", "q4_k_m"), out)
    with pytest.raises(FileExistsError):
        Conversion(checkpoint("llama"), out, "q8_0", "fast").run(lambda done, _: done > 0.5 and out.write_text("mine"))
    assert (list(tmp_path.iterdir()), out.read_text()) == ([out], "mine")


def test_of_two_that_finish_together_one_gets_the_name(checkpoint, tmp_path):
    out = tmp_path / "out.gguf"

    def first():
        with overwriting.claimed(out, pytest.fail):
            assert_kept(checkpoint("llama"), out)
            raise OSError("the disk is full")

    with pytest.raises(OSError, match="disk is full"):
        first()
    assert list(tmp_path.iterdir()) == []


def test_a_file_in_the_way_does_not_wait_for_a_download(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: pytest.fail("it downloads"))
    (out := tmp_path / "notes.txt").write_text("notes")
    assert_kept("someone/model", out)


@pytest.mark.parametrize("name", ["model.safetensors", "README.md"])
def test_force_does_not_reach_an_input(editable, name):
    ((folder := editable()) / "README.md").write_text("A model.")
    with pytest.raises(ValueError, match="same file as the input"):
        nb.convert(folder, folder / name, overwrite=True)
    with pytest.raises(TypeError, match="overwrite is 'no'"):
        nb.convert(folder, folder / name, overwrite="no")


@pytest.mark.parametrize("kind", ["png", "svg", "pdf"])
def test_a_plot_replaces_only_a_plot(nybble, checkpoint, converted, tmp_path, kind):
    from matplotlib.figure import Figure

    command = ("compare", checkpoint("llama"), converted("llama", "q8_0"), "--plot", path := tmp_path / f"a.{kind}")
    Figure(figsize=(1, 1)).savefig(path)
    before = path.read_bytes()
    status, output, errors = nybble(*command)
    assert (status, output, path.read_bytes()) == (1, "", before)
    assert "is not a plot that nybble drew" in errors
    os.remove(path)
    assert [nybble(*command)[0] for _ in range(2)] == [0, 0]
