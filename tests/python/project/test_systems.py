"""What lets the package run on macOS and Windows as it does on Linux."""

import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

import nybble as nb
from marks import only_on_linux, only_on_windows
from nybble._models.conversion.inputs import is_file_name
from nybble._models.conversion.outputs import check_output
from nybble._models.conversion.work_folder import Folder
from nybble._system import command, files, memory
from nybble._system.limited_process import LimitedProcess
from nybble._system.locked_folder import LockedFolder
from paths import ROOT


def test_the_package_reads_no_proc_and_never_forks():
    sources = {path: path.read_text("utf-8") for path in (ROOT / "python/nybble").rglob("*.py")}
    pattern = re.compile(
        r"\bproc/|/proc\b|[\"']proc[\"']|\bfork(pty)?\(|import fork|multiprocessing|ProcessPool|preexec"
    )
    assert len(sources) > 100
    assert [(path.name, found[0]) for path, text in sources.items() if (found := pattern.search(text))] == []


@pytest.mark.parametrize(
    ("contents", "expected"),
    [
        ({}, 50_000),
        (
            {
                "cgroup.controllers": "cpu memory\n",
                "a/b/cgroup.procs": "{pid}0\n{pid}\n",
                "a/b/memory.max": "max\n",
                "a/b/memory.high": "9000\n",
                "a/memory.max": "8000\n",
                "a/memory.stat": "anon 3000\nfile 4000\n",
                "a/other/cgroup.procs": "{pid}0\n",
                "a/other/memory.max": "1\n",
            },
            5000,
        ),
        ({"cgroup.controllers": "memory\n", "memory.max": "7000\n", "memory.high": "4000\n"}, 4000),
        (
            {
                "cpu/other/cgroup.procs": "{pid}\n",
                "memory/cgroup.procs": "{pid}\n",
                "memory/other/memory.limit_in_bytes": "1\n",
                "memory/memory.limit_in_bytes": "7000\n",
                "memory/memory.stat": "rss 5\ntotal_cache 99\ntotal_rss 1000\n",
            },
            6000,
        ),
    ],
    ids=["machine", "version 2", "a container", "version 1"],
)
def test_the_spare_memory_is_the_least_that_any_limit_leaves(tmp_path, monkeypatch, contents, expected):
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=50_000))
    for name, text in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text.format(pid=os.getpid()))
    assert memory.spare_bytes() == expected


@only_on_linux
def test_the_kernel_names_the_same_cgroup():
    groups = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    top = Path("/sys/fs/cgroup", "memory" if "memory" in groups else "")
    named = top / groups.get("memory", groups.get("", "")).lstrip("/")
    assert top / memory._own_group(top) == (named if named.exists() else top)


@only_on_linux
def test_a_folder_in_memory_is_told_from_others():
    for folder in ("/dev/shm", "/sys", ROOT):
        kind = subprocess.check_output(["stat", "--file-system", "--format=%T", folder], text=True).strip()
        assert memory.is_in_memory(folder) == (kind == "tmpfs")


@only_on_linux
def test_the_processor_has_the_name_that_the_kernel_gives():
    if not (named := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)):
        pytest.skip("the kernel gives no name")
    assert command.processor() == named[1].strip()


@pytest.mark.parametrize("name", ["../x", r"..\x", "C:x", r"C:\x", r"\\host\share", "x:stream", "..", ""])
def test_a_name_from_a_model_cannot_leave_its_folder_on_any_system(name):
    assert not is_file_name(name)


@only_on_windows
def test_nor_can_it_name_a_device_or_another_machine():
    assert [name for name in ("CON", "nul.safetensors", ".. ", "x.", "console") if is_file_name(name)] == ["console"]
    paths = (r"\\a\b\c", "//a/b", r"\??\UNC\a\b", r"\\own\share\base", r"D:\base", "owner/base")
    assert [files.is_on_another_machine(path, Path(r"\\own\share\x")) for path in paths] == [True] * 3 + [False] * 3


@pytest.mark.parametrize("name", ["llama3:8b.gguf", "what?.gguf", "aux.gguf", "out.gguf."])
def test_an_output_that_windows_cannot_name_is_refused_before_the_work(tmp_path, monkeypatch, name):
    monkeypatch.setattr(files, "sys", SimpleNamespace(platform="win32"))
    with pytest.raises(ValueError, match="Windows allows no file of that name"):
        check_output(tmp_path / name)
    assert check_output(tmp_path / "auxiliary 8b.gguf") == tmp_path / "auxiliary 8b.gguf"


def test_a_file_is_removed_while_it_is_mapped(tmp_path):
    (folder := tmp_path / "folder").mkdir()
    nb.save(path := folder / "a.gguf", {"zeros": nb.zeros(32, "q4_0")})
    mapped = nb.load(path)
    files.remove(path, waiting_folder=tmp_path)
    folder.rmdir()
    assert nb.dequantize(mapped["zeros"]).tolist() == [0] * 32
    del mapped
    assert list(tmp_path.iterdir()) == []


def test_a_folder_is_locked_until_its_holder_is_killed(tmp_path):
    (folder := tmp_path / "work").mkdir()
    script = (
        "import os, pathlib, sys; from nybble._system.locked_folder import LockedFolder;"
        "LockedFolder(pathlib.Path(sys.argv[1])); print(flush=True); sys.stdin.read(); os._exit(1)"
    )
    with subprocess.Popen([sys.executable, "-c", script, folder], stdin=-1, stdout=-1) as holder:
        holder.stdout.readline()
        with pytest.raises(BlockingIOError):
            LockedFolder(folder)
    LockedFolder(folder).close()
    assert not folder.exists()


def test_saved_work_is_removed_where_macos_keeps_attributes_beside_each_file(tmp_path, monkeypatch):
    folder = Folder(tmp_path / "work")
    for name in map(str, range(20)):  # With so many, some file's turn comes before that of its attributes.
        folder.write(name, "key", [b"record"])
        (folder.path / f"._{name}.nybble").touch()

    def remove_both(_, name):
        (folder.path / name).unlink()
        (folder.path / f"._{name}").unlink(missing_ok=True)

    monkeypatch.setattr(LockedFolder, "remove", remove_both)
    folder.remove(folder.names())
    folder.close()
    assert list(tmp_path.iterdir()) == []


_SERVING = """
import json, os, sys, time
print(os.getpid(), flush=True)
for line in sys.stdin:
    print(json.dumps(eval(json.loads(line))), flush=True)
"""


@pytest.mark.parametrize(
    ("work", "seconds", "error"),
    [("9 ** 9 ** 9", 0.1, TimeoutError), ("[b'a' * (64 << 20), time.sleep(60)][1]", 60, MemoryError)],
)
def test_a_process_is_ended_at_a_limit_that_the_system_does_not_keep(tmp_path, monkeypatch, work, seconds, error):
    monkeypatch.setattr(psutil.Process, "rlimit", lambda *_: (-1, -1), raising=False)
    (script := tmp_path / "script.py").write_text(_SERVING)
    with LimitedProcess(script, seconds, 32 << 20) as process:
        assert process.ask("time.sleep(0.2) or 'é'") == "é"  # Waiting takes no processor time.
        with pytest.raises(error):
            process.ask(work)


def test_a_script_that_cannot_start_is_not_taken_for_a_slow_one(tmp_path):
    with pytest.raises(RuntimeError, match=r"could not run .*missing\.py"):
        LimitedProcess(tmp_path / "missing.py", 1, 1 << 20)


def test_the_command_writes_utf_8_to_a_pipe_and_ends_quietly_when_that_closes(tmp_path):
    nb.save(path := tmp_path / "é模.gguf", {f"模型{index}": nb.zeros(32, "q4_0") for index in range(2000)})
    arguments = [sys.executable, "-m", "nybble", "inspect", path]
    with subprocess.Popen(arguments, stdin=subprocess.DEVNULL, stdout=-1, stderr=-1) as inspecting:
        assert "é模.gguf".encode() in inspecting.stdout.readline()
        inspecting.stdout.close()
        assert (inspecting.stderr.read(), inspecting.wait()) == (b"", 141)
