"""Output in shards: llama.cpp reads them, and a set is replaced whole or not at all."""

import contextlib
import itertools
import os
import signal
import subprocess
import sys

import gguf
import numpy as np
import pytest

import nybble as nb
from marks import needs_posix, only_on_linux, only_on_windows
from nybble._models.conversion.overwriting import Fingerprint
from nybble._models.convert import Conversion
from tiny_models import save_small_model


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Six matrices of 32 kB. In q4_0 and iq4_nl, which have one size, 10kB takes two of them and 15kB three."""
    values = np.random.default_rng(0).normal(size=(6, 32, 256)).astype("f4")
    tensors = {f"blk.{index}.ffn_up.weight": matrix for index, matrix in enumerate(values)}
    nb.save(path := tmp_path_factory.mktemp("source") / "source.gguf", tensors, {"general.architecture": "ferry"})
    return path


def convert(source, folder, split_size="10kB", type="q4_0", **options):
    return nb.convert(source, folder / "out.gguf", type, "fast", split_size=split_size, **options)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def names(count):
    return {f"out-0000{number}-of-0000{count}.gguf" for number in range(1, count + 1)} if count > 1 else {"out.gguf"}


@pytest.mark.parametrize("split_size", [400_000, 1000])
def test_llama_cpp_runs_the_shards(checkpoint, llama_cpp, tmp_path, split_size):
    """With the smaller size, the first shard has only the metadata, and every other a single tensor."""
    whole = nb.convert(checkpoint("llama"), tmp_path / "whole.gguf", "q8_0", "fast").path
    report = convert(checkpoint("llama"), tmp_path, split_size, "q8_0")
    sizes = [path.stat().st_size for path in report.shards]
    assert (report.path, sum(sizes)) == (report.shards[0], report.output_bytes)
    assert any("the split size is passed" in note for note in report.notes) == (max(sizes) > split_size)
    assert (max(sizes) > split_size) == (split_size == 1000)
    np.testing.assert_array_equal(*(llama_cpp.last_logits(path, "the ferry")[1] for path in (whole, report.path)))
    subprocess.run(["llama-gguf-split", "--merge", report.path, tmp_path / "merged.gguf"], check=True)
    merged, file = nb.load(tmp_path / "merged.gguf"), nb.load(whole)
    assert {name: merged[name].tobytes() for name in merged} == {name: file[name].tobytes() for name in file}
    assert merged.metadata["nybble.source_fingerprint"] == file.metadata["nybble.source_fingerprint"]


@pytest.mark.parametrize("alignment", [32, 512])
def test_each_shard_is_as_full_as_its_size_allows_to_the_byte(source, tmp_path, alignment):
    options = {"metadata": {"general.alignment": alignment}}
    first = convert(source, tmp_path, 15_000, **options).path
    size = first.stat().st_size
    for limit, tensors in ((size, 3), (size - 1, 2)):
        report = convert(source, tmp_path, limit, **options)
        readers = [gguf.GGUFReader(path) for path in report.shards]
        assert len(readers[0].tensors) == tensors
        assert max(path.stat().st_size for path in report.shards) <= limit
        for tensor in (tensor for reader in readers for tensor in reader.tensors):
            assert tensor.data.tobytes() == nb.quantize(nb.load(source)[tensor.name], "q4_0").tobytes()
        del readers, tensor  # On Windows they would keep the shards in place.


def test_a_size_counts_the_headers_of_all_shards(tmp_path):
    model = save_small_model(tmp_path / "model", "llama", 64)
    report = nb.convert(model, tmp_path / "out.gguf", size="90kB", calibration_tokens=256, split_size="4kB")
    assert 75_000 < sum(path.stat().st_size for path in report.shards) <= 90_000


def test_an_earlier_conversion_goes_whatever_its_number_of_files(source, tmp_path):
    (other := tmp_path / "out-big-00001-of-00002.gguf").write_text("another name")
    for split_size, count in (("10kB", 3), ("15kB", 2), ("1MB", 1), ("10kB", 3)):
        convert(source, tmp_path, split_size)
        assert set(contents(tmp_path)) == {*names(count), other.name}
    report = convert(source, tmp_path, None)
    assert set(contents(tmp_path)) == {*names(3), *names(1), other.name}
    assert "left as they are" in report.notes[-1]


def test_a_note_names_the_files_that_go(source, tmp_path):
    first = convert(source, tmp_path).path
    assert convert(source, tmp_path).notes == ()
    ending = f"{first} and 2 more files, since the new output has other names"
    assert convert(source, tmp_path, "1MB", dry_run=True).notes == (f"a real run would remove {ending}",)
    assert convert(source, tmp_path, "1MB").notes == (f"removed {ending}",)


@pytest.mark.parametrize("split_size", ["10kB", "1MB"])
@needs_posix
def test_a_link_to_the_first_shard_cannot_lose_both_outputs(source, tmp_path, split_size):
    """A single file would be written through the link, and then removed as an outdated shard."""
    (tmp_path / "out.gguf").symlink_to(convert(source, tmp_path).path.name)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match="lead to one file; remove the link"):
        convert(source, tmp_path, split_size, overwrite=True)
    assert contents(tmp_path) == before


def test_the_first_shards_name_as_the_output_does_not_break_its_set(source, tmp_path):
    first, before = convert(source, tmp_path).path, contents(tmp_path)
    with pytest.raises(ValueError, match=r"named as a shard.*such as .*[/\\]out\.gguf$"):
        nb.convert(source, first, split_size="10kB", overwrite=True)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["out.gguf", "out-00002-of-00003.gguf"])
@pytest.mark.parametrize("blob", [f"models--a--b/blobs/{'5e' * 32}", f"blobs/5e/{'5e' * 32}", f"blobs/{'5e' * 20}"])
@needs_posix
def test_a_download_in_the_hubs_cache_is_never_changed(source, tmp_path, name, blob):
    (snapshot := tmp_path / "models--a--b/snapshots/main").mkdir(parents=True)
    (tmp_path / blob).parent.mkdir(parents=True)
    (tmp_path / blob).write_text("a download")
    (snapshot / name).symlink_to(f"../../../{blob}")
    with pytest.raises(ValueError, match="a download in a cache"):
        convert(source, snapshot, "1MB" if name == "out.gguf" else "10kB", overwrite=True)
    assert contents(snapshot) == {name: b"a download"}


def test_a_source_that_is_moved_during_the_work(source, tmp_path, monkeypatch):
    (moving := tmp_path / "moving.gguf").write_bytes(source.read_bytes())
    conversion = Conversion(moving, tmp_path / "out.gguf", "q4_0", "fast")
    monkeypatch.setattr(Fingerprint, "is_ready", lambda self: bool(self.wait()))
    report = conversion.run(lambda done, _: done > 0.99 and moving.rename(tmp_path / "moved.gguf"))
    assert report.source_bytes == source.stat().st_size


@pytest.mark.parametrize("split_size", ["10kB", "15kB", "1MB"])
@pytest.mark.parametrize("name", sorted({*names(3), *names(1)}))
def test_one_strange_file_among_them_stops_it(source, tmp_path, name, split_size):
    (other := tmp_path / "other").mkdir()
    (folder := tmp_path / "out").mkdir()
    nb.save(other / "source.gguf", dict(nb.load(source)), {"general.architecture": "barge"})
    convert(other / "source.gguf", other)
    convert(other / "source.gguf", other, None)
    convert(source, folder)
    for strange in (b"my notes", (other / name).read_bytes()):
        (folder / name).write_bytes(strange)
        before = contents(folder)
        with pytest.raises(FileExistsError, match=f"{name} exists"):
            convert(source, folder, split_size)
        assert contents(folder) == before
    report = convert(source, folder, split_size, overwrite=True)
    assert set(folder.iterdir()) == {report.path, *report.shards}


def test_force_does_not_reach_the_shards_of_the_source(source, tmp_path):
    first, before = convert(source, tmp_path, "70kB", "f32").path, contents(tmp_path)
    with pytest.raises(ValueError, match="same file as the input"):
        convert(first, tmp_path, "15kB", overwrite=True)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["out-00002-of-00003.gguf", "out-00001-of-00009.gguf"])
def test_a_file_that_comes_during_the_work_is_kept(source, tmp_path, name):
    conversion = Conversion(source, tmp_path / "out.gguf", "q4_0", "fast", split_size="10kB")
    with pytest.raises(FileExistsError):
        conversion.run(lambda done, _: done > 0.99 and (tmp_path / name).write_text("mine"))
    assert contents(tmp_path) == {name: b"mine"}


@needs_posix
def test_links_are_followed_and_permissions_kept(source, tmp_path):
    first, second, _ = convert(source, tmp_path).shards
    (tmp_path / "elsewhere").mkdir()
    second.symlink_to(second.rename(tmp_path / "elsewhere" / "second"))
    first.chmod(0o600)
    convert(source, tmp_path, type="iq4_nl")
    assert (second.is_symlink(), first.stat().st_mode & 0o777) == (True, 0o600)
    assert os.listdir(tmp_path / "elsewhere") == ["second"]
    assert {info.format for info in nb.load(first).infos.values()} == {"iq4_nl"}


@pytest.mark.parametrize("split_size", ["10kB", "15kB", "1MB"])
def test_an_interruption_at_any_tensor_leaves_the_old_set(source, tmp_path, split_size):
    convert(source, tmp_path)
    before = contents(tmp_path)
    for last in range(7):

        def interrupt(done, _, last=last):
            assert contents(tmp_path) == before  # This is what a kill would leave.
            if round(6 * done) == last:
                raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            Conversion(source, tmp_path / "out.gguf", "iq4_nl", "fast", split_size=split_size).run(interrupt)
        assert contents(tmp_path) == before


def formats_of(first):
    return {info.format for info in nb.load(first).infos.values()}


@pytest.mark.parametrize("split_size", ["10kB", "15kB"])
@needs_posix
def test_at_every_step_of_the_replacement_one_set_is_whole(source, tmp_path, monkeypatch, split_size):
    """A kill would leave what the folder has before one of these calls."""
    old, seen = convert(source, tmp_path).path, []
    new = convert(source, tmp_path, split_size, "iq4_nl", dry_run=True).path

    def look(call):
        def looking(*arguments, **options):
            seen.append(formats_of(old if all((tmp_path / name).exists() for name in names(3)) else new))
            return call(*arguments, **options)

        return looking

    with monkeypatch.context() as patch:
        for name in ("replace", "unlink", "link"):
            patch.setattr(os, name, look(getattr(os, name)))
        convert(source, tmp_path, split_size, "iq4_nl")
    assert [formats for formats, _ in itertools.groupby(seen)] == [{"q4_0"}, {"iq4_nl"}]


@pytest.mark.parametrize("split_size", ["10kB", "15kB"])
@pytest.mark.parametrize("failing", [1, 2, 3])
def test_a_rename_that_fails_before_the_switch_is_undone(source, tmp_path, monkeypatch, split_size, failing):
    convert(source, tmp_path)
    before, replace, calls = contents(tmp_path), os.replace, itertools.count(1)

    def unreliable(*paths):
        if next(calls) == failing:
            raise OSError("the disk failed")
        replace(*paths)

    monkeypatch.setattr(os, "replace", unreliable)
    with pytest.raises(OSError, match="the disk failed"):
        convert(source, tmp_path, split_size, "iq4_nl")
    assert contents(tmp_path) == before


def test_a_file_system_without_links(source, tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError

    first = convert(source, tmp_path).path
    monkeypatch.setattr(os, "symlink", refuse)
    convert(source, tmp_path, type="iq4_nl")
    assert (set(contents(tmp_path)), formats_of(first)) == (names(3), {"iq4_nl"})


@pytest.mark.parametrize("failing", range(1, 7))
def test_without_links_a_rename_that_fails_is_undone(source, tmp_path, monkeypatch, failing):
    convert(source, tmp_path)
    before, replace, calls = contents(tmp_path), os.replace, itertools.count(1)

    def unreliable(*paths):
        present = [nb.load(path) for path in tmp_path.glob("out-00001-*.gguf")]
        assert [{info.format for info in file.infos.values()} for file in present] in ([], [{"q4_0"}])
        if next(calls) == failing:
            raise PermissionError("another program has it open")
        replace(*paths)

    monkeypatch.setattr("nybble._models.conversion.switching.HAS_CHEAP_LINKS", False)
    monkeypatch.setattr(os, "replace", unreliable)
    with pytest.raises(PermissionError, match="has it open"):
        convert(source, tmp_path, type="iq4_nl")
    assert contents(tmp_path) == before


@pytest.mark.parametrize(("refusals", "format"), [(3, "iq4_nl"), (1000, "q4_0")])
def test_a_shard_that_a_virus_scanner_holds_is_waited_for_a_while(source, tmp_path, monkeypatch, refusals, format):
    first, replace, calls = convert(source, tmp_path).path, os.replace, itertools.count()
    held = PermissionError("another program has it open")
    held.winerror = 32

    def scanned(path, new_path):
        if path.suffix == ".new" and next(calls) < refusals:
            raise held
        replace(path, new_path)

    monkeypatch.setattr("nybble._models.conversion.switching.HAS_CHEAP_LINKS", False)
    monkeypatch.setattr("nybble._system.files._PAUSE_SECONDS", 0)
    monkeypatch.setattr(os, "replace", scanned)
    with pytest.raises(PermissionError) if format == "q4_0" else contextlib.nullcontext():
        convert(source, tmp_path, type="iq4_nl")
    assert (set(contents(tmp_path)), formats_of(first)) == (names(3), {format})


@pytest.mark.parametrize("old_size", ["10kB", "1MB"])
@pytest.mark.parametrize("new_size", ["10kB", "15kB", "1MB"])
def test_an_earlier_conversion_can_be_read_while_it_is_replaced(source, tmp_path, old_size, new_size):
    (folder := tmp_path / "modèles 模型").mkdir()
    old = nb.load(convert(source, folder, old_size).path)
    before = [nb.dequantize(tensor) for tensor in old.values()]
    report = convert(source, folder, new_size, "iq4_nl")
    np.testing.assert_array_equal([nb.dequantize(tensor) for tensor in old.values()], before)
    del old
    assert (set(folder.iterdir()), formats_of(report.path)) == ({report.path, *report.shards}, {"iq4_nl"})


@only_on_windows
@pytest.mark.parametrize("split_size", ["10kB", "1MB"])
def test_a_shard_that_another_program_holds_is_named_before_the_work(source, tmp_path, split_size):
    held, before = convert(source, tmp_path).shards[1], contents(tmp_path)
    with held.open("rb"), pytest.raises(PermissionError, match=f"{held.name}: another program has it open"):
        Conversion(source, tmp_path / "out.gguf", "iq4_nl", "fast", split_size=split_size)
    assert contents(tmp_path) == before


def test_force_does_not_reach_the_source_under_another_spelling(source, tmp_path):
    first, before = convert(source, tmp_path, "70kB", "f32").path, contents(tmp_path)
    if not first.with_name(first.name.upper()).exists():
        pytest.skip("this file system tells capitals from small letters")
    with pytest.raises(ValueError, match="same file as the input"):
        nb.convert(first, tmp_path / "OUT.gguf", "q4_0", split_size="10kB", overwrite=True)
    assert contents(tmp_path) == before


@only_on_linux
def test_a_disk_that_fills_and_a_kill(source, tmp_path):
    convert(source, tmp_path)
    before = contents(tmp_path)
    arguments = ["quantize", source, tmp_path / "out.gguf", "--type", "iq4_nl", "--split-size", "15kB"]
    full = subprocess.run(
        ["prlimit", "--fsize=12000", sys.executable, "-B", "-m", "nybble", *arguments],
        capture_output=True,
        check=False,
    )
    assert (full.returncode, contents(tmp_path)) == (1, before)
    assert b"out-00001-of-00002.gguf" in full.stderr
    script = (
        "import os, nybble._cli; from nybble._models.conversion.destination import Destination;"
        "Destination.commit = lambda *_: os.kill(os.getpid(), 9); nybble._cli.main()"
    )
    assert subprocess.run([sys.executable, "-c", script, *arguments], check=False).returncode == -signal.SIGKILL
    assert contents(tmp_path) == before
