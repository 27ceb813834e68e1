"""The installed library as others use it: static as `make test` built it, and shared from Clang without CUDA."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import nybble as nb
from reference import FORMATS, INSTRUCTION_SETS
from test_formats import DISTRIBUTIONS

ROOT = Path(__file__).parents[2]
CLANG = ["-DCMAKE_C_COMPILER=clang", "-DCMAKE_CXX_COMPILER=clang++"]


def run(*command, **environment):
    done = subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def build(source, folder, *options):
    run("cmake", "-S", source, "-B", folder, *options)
    run("cmake", "--build", folder, "--parallel", str(nb.get_num_threads()))


@pytest.fixture(scope="module", params=["static", "shared"])
def prefix(request, require, tmp_path_factory):
    require(shutil.which("cmake"), "cmake is not installed")
    folder = ROOT / "build" / ("dev" if request.param == "static" else "clang")
    if request.param == "static":
        require((folder / "libnybble.a").exists(), "`make test` has not built the library")
    else:
        require(shutil.which("clang++"), "clang is not installed")
        build(ROOT, folder, "-DBUILD_SHARED_LIBS=ON", "-DNYBBLE_WERROR=ON", "-DNYBBLE_CUDA=OFF", *CLANG)
    prefix = tmp_path_factory.mktemp(request.param)
    run("cmake", "--install", folder, "--prefix", prefix)
    build("examples", prefix / "examples", f"-DCMAKE_PREFIX_PATH={prefix}", "-DCMAKE_C_FLAGS=-Wall -Wpedantic -Werror")
    return prefix


def test_the_c_example_multiplies(prefix):
    assert run(prefix / "examples/layer").split() == [f"{64 * 0.5 * n:.3f}" for n in range(4)]


def test_a_project_without_cpp_links(prefix, tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.21)\nproject(plain C)\nfind_package(nybble REQUIRED)\n"
        f'add_executable(layer "{ROOT}/examples/layer.c")\ntarget_link_libraries(layer nybble::nybble)\n'
    )
    build(tmp_path, tmp_path / "build", f"-DCMAKE_PREFIX_PATH={prefix}")
    assert run(tmp_path / "build/layer").split()[-1] == "96.000"


@pytest.mark.parametrize("format", FORMATS)
def test_every_build_and_instruction_set_quantizes_to_the_same_bytes(prefix, tmp_path, format):
    w = np.concatenate([values[:4] for values in DISTRIBUTIONS.values()])
    nb.save(tmp_path / "in.gguf", {"w": w}, {"note": "kept"})
    for isa in INSTRUCTION_SETS:
        run(prefix / "examples/quantize_file", tmp_path / "in.gguf", tmp_path / "out.gguf", format, NYBBLE_ISA=isa)
        out = nb.load(tmp_path / "out.gguf")
        assert (out["w"].tobytes(), out.metadata) == (nb.quantize(w, format).tobytes(), {"note": "kept"})


def test_every_build_and_instruction_set_computes_the_same_bits(prefix, require):
    """The digest covers every format, layout and operation."""
    reference = ROOT / "build/dev/tests/cpp/nybble_digest"
    require(reference.exists(), "`make test` has not built the C++ tests")
    objects = next(reference.parent.rglob("digest.cpp.o"))
    (prefix / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.21)\nproject(digest CXX)\nfind_package(nybble REQUIRED)\n"
        f'add_executable(digest "{objects}")\nset_target_properties(digest PROPERTIES LINKER_LANGUAGE CXX)\n'
        "target_link_libraries(digest nybble::nybble)\n"
    )
    build(prefix, prefix / "build", f"-DCMAKE_PREFIX_PATH={prefix}")
    want = run(reference, NYBBLE_ISA="scalar").splitlines()[1:]
    for isa in INSTRUCTION_SETS:
        assert run(prefix / "build/digest", NYBBLE_ISA=isa).splitlines() == [isa, *want]


def test_the_library_defines_the_headers_functions(prefix):
    declared = set(re.findall(r"NYB_API [^;(]*\b(nyb_\w+)\(", (ROOT / "include/nybble/nybble.h").read_text()))
    library = next(prefix.glob("lib*/libnybble.*"))
    assert set(re.findall(r" T (nyb_\w+)", run("nm", library))) == declared
