"""The importance file that calibration writes, against llama-imatrix's own."""

from functools import partial

import pytest

import nybble as nb
from marks import slow_except
from nybble._models.convert import Conversion
from tiny_models import relative_rms, save_model


def from_the_start(read_windows, *arguments, spread):
    """nybble spreads its windows over the text, and llama-imatrix takes the first ones."""
    return read_windows(*arguments, spread=False)


@pytest.mark.parametrize("name", slow_except("deepseek2", ["llama", "gpt2", "qwen3moe", "deepseek2", "phi3"]))
def test_it_has_what_llama_imatrix_measures(llama_cpp, text, tmp_path, monkeypatch, name):
    from nybble._models.calibration import study

    source = nb.convert(save_model(tmp_path / "model", name), tmp_path / "f32.gguf", "f32").path
    theirs = nb.load(llama_cpp.importance(source, text, "gguf"))
    monkeypatch.setattr("nybble._models.calibration.text.WINDOW", 256)
    monkeypatch.setattr(study, "read_windows", partial(from_the_start, study.read_windows))
    path, out = tmp_path / "imatrix.gguf", tmp_path / "out.gguf"
    report = nb.convert(source, out, "f32", calibrate=text, calibration_tokens=1024, save_imatrix=path)
    assert [note for note in report.notes if "no effect" in note] == []

    ours = nb.load(path)
    own_name = {"token_embd.weight.in_sum2", "token_embd.weight.counts"}  # b9222 leaves out a tied output layer.
    assert set(ours) - own_name == set(theirs) - own_name
    for key in theirs:
        assert ours[key].size == theirs[key].size
        assert ours[key].shape[-1] == theirs[key].shape[-1]
        assert relative_rms(ours[key].ravel(), theirs[key].ravel()) < 0.01, key
    assert dict(ours.metadata).items() >= {"general.type": "imatrix", "imatrix.chunk_count": 4}.items()
    assert (ours.metadata["imatrix.chunk_size"], ours.metadata["imatrix.datasets"]) == (256, ["text.txt"])

    by_them = nb.load(llama_cpp.quantize(source, "q4_0", "--imatrix", path))
    assert by_them.metadata["quantize.imatrix.entries_count"] == len(ours) // 2
    by_us = nb.convert(source, tmp_path / "by_us.gguf", "q4_0", imatrix=path)
    assert [note for note in by_us.notes if "importance" in note] == []


def test_it_is_the_same_beside_any_type_and_changes_no_byte(checkpoint, text, tmp_path):
    def convert(name, type, **options):
        folder, out = checkpoint("llama"), tmp_path / f"{name}.gguf"
        return nb.convert(folder, out, type, calibrate=text, calibration_tokens=256, **options).path.read_bytes()

    path = tmp_path / "imatrix.gguf"
    assert convert("with", "q4_0", save_imatrix=path) == convert("without", "q4_0")
    assert str(text.parent).encode() not in path.read_bytes()
    rounded = nb.load(path)
    convert("float", "f16", save_imatrix=path)  # It replaces its own earlier file.
    assert 0 < max(relative_rms(rounded[key], exact) for key, exact in nb.load(path).items()) < 0.03


def test_the_path_is_checked_before_the_work(nybble, checkpoint, converted, text, tmp_path):
    model, out = checkpoint("llama"), tmp_path / "out.gguf"
    (tmp_path / "link").symlink_to(out)
    for path, cause in (
        (out, "has a name that the output"),
        (tmp_path / "link", "has a name that the output"),
        (tmp_path / "out-00001-of-00002.gguf", "has a name that the output"),
        (tmp_path / "out.gguf.resume", "has a name that the output"),
        (text, "same file as the input"),
        (model / "config.json", "same file as the input"),
        (tmp_path / "absent" / "imatrix.gguf", "does not exist"),
        (tmp_path, "is a folder"),
    ):
        with pytest.raises((ValueError, OSError), match=cause):
            Conversion(model, out, calibrate=text, save_imatrix=path, overwrite=True)
    with pytest.raises(FileExistsError, match="is not an importance file that nybble made for this model"):
        Conversion(model, out, calibrate=text, save_imatrix=converted("llama", "q4_0"))

    command = ("quantize", model, out, "--save-imatrix", tmp_path / "imatrix.gguf")
    status, _, errors = nybble(*command, "--size", "1MB")
    assert (status, "give one with --calibrate" in errors) == (1, True)
    assert nybble(*command, "--calibrate", text, "--dry-run")[0] == 0
    assert list(tmp_path.iterdir()) == [tmp_path / "link"]
