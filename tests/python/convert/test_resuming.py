"""An interrupted calibration goes on from its last finished block, and gives the file that a whole run gives."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest

import nybble as nb
from marks import needs_posix
from nybble._models.conversion.scales import Scaled
from nybble._models.conversion.work_folder import Folder, folder_for
from nybble._models.convert import Conversion
from nybble._models.waiting import interruptible
from tiny_models import edit_weights, save_small_model, save_text, torch

BLOCKS = 3


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_small_model(tmp_path_factory.mktemp("model"), "llama", 128, num_hidden_layers=BLOCKS)


@pytest.fixture(scope="module")
def options(text):
    return {"type": "q4_0", "calibrate": text, "calibration_tokens": 256}


@pytest.fixture(scope="module")
def whole(model, options, tmp_path_factory):
    return nb.convert(model, tmp_path_factory.mktemp("whole") / "out.gguf", **options).path.read_bytes()


@pytest.fixture(scope="module")
def two_blocks(model, options, tmp_path_factory):
    out = tmp_path_factory.mktemp("stopped") / "out.gguf"
    run_until("calibrating block 2", model, out, **options)
    return folder_for(out)


@pytest.fixture
def saved(two_blocks, tmp_path):
    """The work of a run for tmp_path / "out.gguf" that was stopped in its third block."""
    return shutil.copytree(two_blocks, tmp_path / "out.gguf.resume")


def run_until(stop, model, out, **options):
    """Gives what the run did and what it told, with any Ctrl-C at the step `stop`."""
    steps, told = [], []

    def watch(_, what):
        steps.append(what)
        if what == stop:
            raise KeyboardInterrupt

    with nullcontext() if stop is None else pytest.raises(KeyboardInterrupt):
        Conversion(model, out, **options).run(watch, told.append)
    return steps, "\n".join(told)


def blocks_in(steps):
    return sorted({int(step.split()[-1]) for step in steps if step.startswith("calibrating block")})


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def test_each_run_goes_on_where_the_last_one_stopped(model, options, whole, tmp_path):
    out = tmp_path / "out.gguf"
    steps, told = run_until("calibrating block 0", model, out, **options)
    assert (list(tmp_path.iterdir()), "same command" in told) == ([], False)
    steps, told = run_until("calibrating block 1", model, out, **options)
    assert f"saved in {out}.resume; run the same command again to resume" in told
    steps, told = run_until("calibrating the output layer", model, out, **options)
    assert (blocks_in(steps), f"resuming after 1 of 3 blocks, from {out}.resume" in told) == ([1, 2], True)
    steps, told = run_until("output.weight", model, out, **options)
    assert (blocks_in(steps), "calibrating the output layer" in steps) == ([], True)
    report = nb.convert(model, out, **options)
    assert f"resuming after the output layer, from {out}.resume" in report.notes
    assert (list(tmp_path.iterdir()), out.read_bytes()) == ([out], whole)


def test_with_experts_a_size_shards_and_an_importance_file(text, tmp_path):
    model = save_small_model(tmp_path / "model", "qwen3moe", 128)
    size = nb.convert(model, tmp_path / "plain.gguf", "q5_0", dry_run=True).output_bytes

    def run(name, stop):
        (folder := tmp_path / name).mkdir(exist_ok=True)
        options = {"size": size, "split_size": size // 2, "save_imatrix": folder / "imatrix.gguf"}
        return run_until(stop, model, folder / "out.gguf", calibrate=text, calibration_tokens=256, **options)

    assert "measuring each format's effect" in run("resumed", "calibrating block 0")[0]
    steps, told = run("resumed", "calibrating block 1")
    assert ("measuring each format's effect" in steps, "resuming after the measuring" in told) == (False, True)
    assert blocks_in(run("resumed", None)[0]) == [1]
    run("whole", None)
    assert contents(tmp_path / "resumed") == contents(tmp_path / "whole")
    assert len(list((tmp_path / "resumed").iterdir())) == len(contents(tmp_path / "whole")) >= 3


def test_the_models_own_text_is_kept(model, tmp_path):
    options = {"type": "q4_0", "calibrate": "auto", "calibration_tokens": 256}
    writing = "writing a text to calibrate on"
    steps, told = run_until("calibrating block 0", model, out := tmp_path / "out.gguf", **options)
    assert writing in steps
    steps, told = run_until(None, model, out, **options)
    assert (writing in steps, "resuming after the writing of the text" in told) == (False, True)
    assert out.read_bytes() == nb.convert(model, tmp_path / "whole.gguf", **options).path.read_bytes()


def test_a_mistyped_key_costs_no_work(model, options, saved, tmp_path):
    before = contents(saved)
    with pytest.raises(ValueError, match="alignment"):
        nb.convert(model, tmp_path / "out.gguf", **options, metadata={"general.alignment": 3})
    assert contents(saved) == before


@pytest.mark.parametrize("cause", ["other weights", "another text", "other options", "another version", "code"])
def test_work_for_anything_else_is_not_used(model, options, saved, tmp_path, monkeypatch, cause):
    if cause == "other weights":
        model = shutil.copytree(model, tmp_path / "model")
        edit_weights(model, lambda weights: weights["model.layers.0.mlp.up_proj.weight"].put(7, 0.5))
    elif cause == "another text":
        options = options | {"calibrate": save_text(tmp_path / "other.txt", seed=1)}
    elif cause == "other options":
        options = options | {"overrides": {"blk.0.attn_v.weight": "q5_0"}}
    elif cause == "another version":
        monkeypatch.setattr(nb, "__version__", "99.0")
    else:
        monkeypatch.setattr("nybble._models.calibration.study.code_digest", lambda: "another")
        cause = "another version"
    before = contents(saved)
    _, told = run_until("calibrating block 0", model, tmp_path / "out.gguf", **options)
    assert f"{saved} is for {cause}" in told
    assert contents(saved) == before  # A mistyped command can be stopped in time.


@pytest.mark.parametrize("changed", ["_models/calibration/varied.txt", "torch/_calibration/moments.py", "_core"])
def test_the_recipes_code_and_texts_count_as_the_version(monkeypatch, changed):
    from nybble._models.calibration.resuming import code_digest

    before, read = code_digest(), Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: read(path) + b" " * (f"nybble/{changed}" in str(path)))
    assert code_digest.__wrapped__() != before


def test_blocks_go_with_the_measuring_that_chose_their_formats(model, options, whole, tmp_path):
    options, out = options | {"size": len(whole) + 5000}, tmp_path / "out.gguf"
    run_until("calibrating block 2", model, out, **options)
    (folder_for(out) / "harms.nybble").unlink()
    steps, told = run_until("calibrating block 1", model, out, **options)
    assert (blocks_in(steps), "resuming" in told) == ([0, 1], False)
    assert set(contents(folder_for(out))) == {"about.nybble", "harms.nybble", "block-0.nybble", "streams-0.nybble"}


def test_other_work_is_replaced(model, options, whole, tmp_path):
    run_until("calibrating block 2", model, out := tmp_path / "out.gguf", **options | {"type": "q5_0"})
    run_until("calibrating block 1", model, out, **options)
    assert set(contents(folder_for(out))) == {"about.nybble", "block-0.nybble", "streams-0.nybble"}
    assert nb.convert(model, out, **options).path.read_bytes() == whole


@pytest.mark.parametrize(
    ("name", "damage", "redone"),
    [
        ("streams-1", lambda data: data[:-1], [1, 2]),
        ("block-1", lambda data: data[:-99] + bytes([data[-99] ^ 1]) + data[-98:], [1, 2]),
        ("block-0", lambda data: b"", [0, 1, 2]),
        ("about", lambda data: b"\0" + data[1:], [0, 1, 2]),
    ],
)
def test_what_is_damaged_is_done_again(model, options, whole, saved, tmp_path, name, damage, redone):
    (path := saved / f"{name}.nybble").write_bytes(damage(path.read_bytes()))
    steps, told = run_until(None, model, out := tmp_path / "out.gguf", **options)
    assert (blocks_in(steps), "is damaged" in told) == (redone, True)
    assert (list(tmp_path.iterdir()), out.read_bytes()) == ([out], whole)


@needs_posix
def test_what_is_not_its_own_is_left_alone(model, options, whole, saved, tmp_path):
    (precious := tmp_path / "precious").write_text("mine")
    (saved / "notes.txt").write_text("mine")
    (saved / "harms.nybble").symlink_to(precious)
    (saved / "unfinished.nybble").write_text("as a kill leaves it")
    assert nb.convert(model, tmp_path / "out.gguf", **options).path.read_bytes() == whole
    assert contents(saved) == {"notes.txt": b"mine", "harms.nybble": b"mine"}

    (tmp_path / "linked.gguf.resume").symlink_to(saved)
    (tmp_path / "taken.gguf.resume").write_text("mine")
    for name in ("linked.gguf", "taken.gguf"):
        with pytest.raises(FileExistsError, match=rf"{name}\.resume, which is not a folder"):
            Conversion(model, tmp_path / name, **options, overwrite=True)


def test_a_second_run_on_the_same_output_is_refused(model, options, whole, saved, tmp_path):
    def start_another(_, what):
        if what == "starting":
            with pytest.raises(BlockingIOError, match="another run is saving its work"):
                nb.convert(model, tmp_path / "out.gguf", **options)

    assert Conversion(model, tmp_path / "out.gguf", **options).run(start_another).path.read_bytes() == whole


def test_a_full_disk_keeps_the_work(nybble, model, text, whole, saved, tmp_path, monkeypatch):
    def fill_the_disk(sequential):
        yield True
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    command = ("quantize", model, tmp_path / "out.gguf", "--type", "q4_0", "--calibrate", text, "--tokens", 256)
    with monkeypatch.context() as patch:
        patch.setattr("nybble._models.calibration.sequential.Sequential.carried", fill_the_disk)
        status, _, errors = nybble(*command)
    assert (status, errors.endswith(f"again to resume\nnybble: error: {saved}: No space left on device\n")) == (1, True)
    assert "unfinished.nybble" not in contents(saved)
    assert "resuming after 2 of 3 blocks" in nybble(*command)[2]
    assert (tmp_path / "out.gguf").read_bytes() == whole


def test_bad_input_leaves_nothing(model, options, tmp_path):
    model = shutil.copytree(model, tmp_path / "model")
    edit_weights(model, lambda weights: weights["model.layers.2.mlp.up_proj.weight"].put(7, np.nan))
    with pytest.raises(ValueError, match="is nan"):
        nb.convert(model, tmp_path / "out.gguf", **options, save_imatrix=tmp_path / "imatrix.gguf")
    assert list(tmp_path.iterdir()) == [model]


@pytest.mark.slow
@needs_posix
@pytest.mark.parametrize("name", ["SIGKILL", "SIGTERM"])
def test_a_signal_in_the_midst_of_saving(model, text, options, whole, tmp_path, name):
    stop = signal.Signals[name]
    script = f"""
import os, time
from nybble._cli import main
from nybble._models.calibration.sequential import Sequential
carried, calls = Sequential.carried, []
def interrupted(sequential):
    calls.append(None)
    yield from carried(sequential)
    while len(calls) == 2:
        os.kill(os.getpid(), {int(stop)}) if calls[-1] is None else None
        calls[-1] = time.sleep(0.01) or True
        yield 0
Sequential.carried = interrupted
main()
"""
    out = tmp_path / "out.gguf"
    command = [sys.executable, "-c", script, "quantize", model, out, "--type=q4_0", "--calibrate", text, "--tokens=256"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (result.returncode, "again to resume" in result.stderr) == (-stop, stop == signal.SIGTERM)
    assert blocks_in(run_until(None, model, out, **options)[0]) == [1, 2]
    assert (list(tmp_path.iterdir()), out.read_bytes()) == ([out], whole)


def test_values_come_back_as_they_were(tmp_path):
    from nybble._models.calibration.resuming.encoding import NotPlainError, decoded, encoded

    scaled = Scaled(nb.quantize(np.ones((2, 3, 64), np.float32), "nvfp4"), np.float32([[2], [4]]))
    plain = [None, True, 0.1, float("inf"), "a\n", ("list", 1), {("exact", 0): []}]
    tensors = [torch.arange(6).view(2, 3).T, torch.ones(0, 2), torch.tensor(1.5, dtype=torch.bfloat16)]
    tensors += [torch.arange(3.0).view(1, 3)[:, 2], torch.tensor(4).expand(1), torch.from_numpy(np.ones(0))]
    (path := tmp_path / "values").write_bytes(b"".join(encoded((plain, scaled, tensors))))
    with path.open("rb") as file:
        same_plain, same_scaled, same_tensors = decoded(file, torch.device("cpu"))
    assert same_plain == plain
    assert np.array_equal(same_scaled.floats(), scaled.floats())
    torch.testing.assert_close(same_tensors, tensors, rtol=0, atol=0)
    with pytest.raises(NotPlainError, match="slice"):
        list(encoded([slice(1)]))


def test_the_longest_name_has_a_folder_too(tmp_path):
    first, second = (folder_for(tmp_path / f"{'é' * 124}{end}.gguf") for end in "ab")
    Folder(first).close()
    assert first != second


def test_a_generator_is_closed_when_the_wait_for_it_ends():
    is_closed = threading.Event()

    def steps():
        try:
            yield from range(9)
        finally:
            is_closed.set()

    made = interruptible(held := steps())
    next(made)
    made.close()
    assert is_closed.wait(60)
    assert list(held) == []
