"""A conversion that is stopped, or cannot write, says so and leaves the old file alone in its folder."""

import os
import signal
import subprocess
import sys
import threading

import pytest

_STOPPED = """
import signal, sys, nybble, nybble._cli

stop = int(sys.argv.pop())
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job or nohup starts with one ignored.
signal.signal(signal.SIGHUP, signal.SIG_DFL)
nybble.quantize = lambda *_, **__: signal.raise_signal(stop)
nybble._cli.main()
"""


@pytest.fixture
def out(tmp_path, converted):
    """An earlier conversion, which one that is completed would replace."""
    (path := tmp_path / "output" / "out.gguf").parent.mkdir()
    path.write_bytes(old := converted("llama", "q8_0").read_bytes())
    yield path
    assert (list(path.parent.iterdir()), path.read_bytes()) == ([path], old)


def outcome(*command):
    done = subprocess.run([str(part) for part in command], capture_output=True, text=True, timeout=300, check=False)
    return done.returncode, done.stderr


@pytest.mark.parametrize(
    ("stop", "message"),
    [
        (signal.SIGINT, "nybble: interrupted\n"),
        (signal.SIGTERM, "nybble: stopped by SIGTERM\n"),
        (signal.SIGHUP, "nybble: stopped by SIGHUP\n"),
        (signal.SIGKILL, ""),
    ],
)
def test_a_signal_while_writing(checkpoint, out, stop, message):
    assert outcome(sys.executable, "-c", _STOPPED, "quantize", checkpoint("llama"), out, int(stop)) == (-stop, message)


@pytest.mark.parametrize("work", ["--calibrate", "--size", "--text"])
def test_ctrl_c_does_not_wait_for_torch(nybble, checkpoint, converted, text, out, monkeypatch, request, work):
    arguments = {
        "--calibrate": ("quantize", checkpoint("llama"), out, work, text),
        "--size": ("quantize", checkpoint("llama"), out, work, "1MB"),
        "--text": ("compare", checkpoint("llama"), converted("llama", "q8_0"), work, text),
    }[work]
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    answered, ended = threading.Event(), threading.Event()

    def long_call(*_):
        """It holds back signals until it ends, as native code does."""
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        os.kill(os.getpid(), signal.SIGINT)
        answered.wait(60)
        ended.set()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        raise RuntimeError("abandoned")

    monkeypatch.setattr("torch.nn.functional.linear", long_call)
    status, output, errors = nybble(*arguments)
    assert (status, output) == (128 + signal.SIGINT, "")
    assert [line for line in errors.splitlines() if "this takes about" not in line] == ["nybble: interrupted"]
    assert not ended.is_set()
    answered.set()


@pytest.mark.parametrize("room_bytes", [100, 300_000])
def test_a_disk_that_fills(checkpoint, out, room_bytes):
    command = (sys.executable, "-B", "-m", "nybble", "quantize", checkpoint("llama"), out)
    result = outcome("prlimit", f"--fsize={room_bytes}", *command)
    assert result == (1, f"nybble: error: cannot write '{out}': File too large\n")


def test_a_read_only_folder(checkpoint, out):
    as_a_user = ("setpriv", "--bounding-set=-dac_override") if os.geteuid() == 0 else ()
    out.parent.chmod(0o555)
    result = outcome(*as_a_user, sys.executable, "-m", "nybble", "quantize", checkpoint("llama"), out)
    out.parent.chmod(0o755)
    assert result == (1, f"nybble: error: cannot write {out}: the folder {out.parent} is read-only\n")
