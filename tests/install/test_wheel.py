"""What `make wheel` builds, in a new environment that has no compiler."""

import os
import platform
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from building import HERE, exports, files_in, install, lack, need, run
from packaging.utils import parse_wheel_filename

import nybble as nb

# The Makefile provides a Python for the stable ABI where this one is too old.
STABLE_ABI_PYTHON = sys.executable if sys.version_info >= (3, 12) else shutil.which(os.getenv("STABLE_ABI_PYTHON", ""))
BUILDER = STABLE_ABI_PYTHON or sys.executable
INFO = f"nybble-{nb.__version__}.dist-info/"


@pytest.fixture(scope="module")
def wheel(source):
    """CI makes warnings errors, and with that flag ccache knows the objects."""
    need("nvcc")
    if not Path("/usr/include/CL/cl.h").exists():
        lack("OpenCL's headers are not installed")
    run("make", "wheel", f"PYTHON={BUILDER}", "CI=true", cwd=source, CCACHE_BASEDIR=source)
    (built,) = source.glob("dist/nybble-*.whl")
    return built


@pytest.fixture(scope="module")
def python(wheel, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    return install(folder, "--only-binary=:all:", wheel, python=BUILDER, PATH=folder / "venv/bin")


@pytest.fixture(scope="module")
def extension(python):
    (found,) = python.parents[1].glob("lib/python3.??/site-packages/nybble/_core.*.so")
    return found


def job(python, folder, *options, under=(), **environment):
    """Gives the lines that it printed."""
    command = [*under, python, "-I", HERE / "job.py", *options]
    return run(*command, cwd=folder, PATH=python.parent, **environment).splitlines()


def test_it_is_for_the_stable_abi(wheel, extension):
    if not STABLE_ABI_PYTHON:
        lack("the stable ABI needs Python 3.12 or later, which `make test-install` fetches with micromamba")
    assert {(tag.interpreter, tag.abi) for tag in parse_wheel_filename(wheel.name)[3]} == {("cp312", "abi3")}
    assert extension.name == "_core.abi3.so"


def test_it_needs_only_what_its_manylinux_tag_promises(wheel, extension):
    """auditwheel has chosen the tag. This reads the same from the extension with binutils."""
    platforms = " ".join(tag.platform for tag in parse_wheel_filename(wheel.name)[3])
    promised = min(map(int, re.findall(rf"manylinux_2_(\d+)_{platform.machine()}", platforms)))
    headers = run("objdump", "--private-headers", extension, cwd=extension.parent)
    assert max(map(int, re.findall(r"GLIBC_2\.(\d+)", headers))) <= promised
    needed = set(re.findall(r"NEEDED +lib([^.]+)", headers))
    assert {"c"} <= needed <= {"c", "dl", "gcc_s", "m", "pthread", "rt", "stdc++"}


def test_it_is_under_40_mb(wheel):
    assert wheel.stat().st_size < 40e6


def test_it_holds_the_package_and_no_more(wheel, extension, source):
    with zipfile.ZipFile(wheel) as archive:
        held = {name for name in archive.namelist() if not name.startswith(INFO) and not name.endswith("/")}
    package = {name.removeprefix("python/") for name in files_in(source) if name.startswith("python/nybble/")}
    assert held == {*package, f"nybble/{extension.name}"}


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("LICENSE", "Apache License"),
        ("THIRD_PARTY.txt", "CUDA runtime"),
        ("nanobind/LICENSE", "Redistributions in binary form"),
        ("robin-map/LICENSE", "Permission is hereby granted"),
    ],
)
def test_it_holds_a_licence(wheel, name, words):
    assert words in zipfile.Path(wheel, f"{INFO}licenses/{name}").read_text()


def test_the_extension_exports_only_its_entry(extension):
    assert exports(extension) == {"PyInit__core"}


def test_it_quantizes_gpt2(python, tmp_path):
    assert job(python, tmp_path, "--gpt2")[-1] == nb.instruction_set()


def test_both_back_ends_say_that_they_find_no_driver(python, tmp_path):
    """The variables hide whatever GPUs and OpenCL drivers this machine has."""
    (tmp_path / "none").mkdir()
    hidden = {"CUDA_VISIBLE_DEVICES": "", "OCL_ICD_VENDORS": tmp_path / "none"}
    *_, cuda, opencl, _ = job(python, tmp_path, "--back-ends", "cuda", "opencl", **hidden)
    assert re.search(r"the NVIDIA driver (\(libcuda.so.1\) is not installed|finds no GPU)", cuda)
    assert re.search(r"the OpenCL loader (\(libOpenCL.so.1\) is not installed|finds no device)", opencl)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="AVX is x86's")
def test_it_does_the_job_without_avx(python, tmp_path):
    """NumPy needs Nehalem's instructions, and its OpenBLAS must be told that it has no more.

    The C++ tests run on older processors still.
    """
    need("qemu-x86_64")
    emulator = [shutil.which("qemu-x86_64"), "-cpu", "Nehalem"]
    assert job(python, tmp_path, under=emulator, OPENBLAS_CORETYPE="Nehalem")[-1] == "scalar"


def test_running_a_model_names_the_missing_extra(python, tmp_path):
    done = subprocess.run([python, "-I", "-m", "nybble", "run", "m.gguf", "a"], cwd=tmp_path, capture_output=True)
    assert done.returncode == 1
    assert done.stderr.endswith(b"needs torch: pip install 'nybble[models]'\n")
