"""The C library in other people's projects, which follow docs/embedding.md to the letter."""

import json
import re
import shlex
import shutil
import sys

import numpy as np
import pytest
from building import HERE, ROOT, build, exports, need, run

import nybble as nb
from distributions import DISTRIBUTIONS
from reference import FORMATS, INSTRUCTION_SETS, decoded, normal, product

# Clang compiles the vector kernels for the sanitizers and for Windows, and they take minutes.
CLANG = ["-DCMAKE_C_COMPILER=clang", "-DCMAKE_CXX_COMPILER=clang++", "-DNYBBLE_CUDA=OFF", "-DNYBBLE_KERNELS=scalar"]
BINDINGS = ["-DNYBBLE_BUILD_PYTHON=ON", f"-DPython_EXECUTABLE={sys.executable}"]
BUILDS = {"static": [], "shared": ["-DBUILD_SHARED_LIBS=ON"], "clang": ["-DBUILD_SHARED_LIBS=ON", *CLANG, *BINDINGS]}
STRICT = ["-Wall", "-Wextra", "-pedantic-errors", "-Wshadow", "-Wconversion", "-Wsign-conversion", "-Wundef", "-Werror"]


def snippets(language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / "docs/embedding.md").read_text(), re.DOTALL | re.MULTILINE)


FIND_PACKAGE, ADD_SUBDIRECTORY = snippets("cmake")
_, PKG_CONFIG = snippets("sh")
FIRST_PROGRAM, RUN_MY_SHARE = snippets("c")
(CPP_PROGRAM,) = snippets("cpp")


@pytest.fixture(scope="module", params=BUILDS)
def prefix(request, source, tmp_path_factory):
    """The library, built without a warning, installed, and then moved to a path with a space."""
    need("clang++" if request.param == "clang" else "g++")
    folder = build(source, source / "build" / request.param, "-DNYBBLE_WERROR=ON", *BUILDS[request.param])
    parent = tmp_path_factory.mktemp(request.param)
    run("cmake", "--install", folder, "--prefix", parent / "first", cwd=parent)
    shutil.rmtree(folder)
    return (parent / "first").rename(parent / "my prefix")


@pytest.fixture(scope="module")
def instruction_sets(prefix):
    """Clang's build has only one."""
    return ["scalar"] if prefix.parent.name.startswith("clang") else INSTRUCTION_SETS


def libraries(prefix):
    return next(prefix.rglob("libnybble.*")).parent


def compiled(prefix, *command, cwd, options=()):
    """Gives the program, linked as pkg-config says."""
    need("pkg-config")
    lib = libraries(prefix)
    flags = run("pkg-config", "--cflags", "--libs", *options, "nybble", cwd=cwd, PKG_CONFIG_PATH=lib / "pkgconfig")
    run(*command, *shlex.split(flags), f"-Wl,-rpath,{lib}", "-o", "program", cwd=cwd)
    return cwd / "program"


def project_for_the_job(folder, lines):
    shutil.copy(HERE / "job.c", folder / "engine.c")
    (folder / "CMakeLists.txt").write_text(lines)
    return folder


def test_find_package_does_the_job_in_plain_c(prefix, tmp_path):
    folder = build(project_for_the_job(tmp_path, FIND_PACKAGE), tmp_path / "build", f"-DCMAKE_PREFIX_PATH={prefix}")
    assert run(folder / "engine", cwd=tmp_path).strip() == nb.__version__


@pytest.mark.parametrize("options", [(), ("--static",)], ids=["plain", "for-static-links"])
def test_pkg_config_does_the_job_in_plain_c(prefix, tmp_path, options):
    program = compiled(prefix, "gcc", "-std=c99", HERE / "job.c", cwd=tmp_path, options=options)
    assert run(program, cwd=tmp_path).strip() == nb.__version__


def test_add_subdirectory_does_the_job_and_leaves_its_parent_alone(source, tmp_path):
    lines = FIND_PACKAGE.replace("find_package(nybble REQUIRED)", ADD_SUBDIRECTORY)
    lines = lines.replace("add_subdirectory(nybble)", f'enable_testing()\nadd_subdirectory("{source}" nybble)')
    options = ["-DCMAKE_BUILD_TYPE=Release", "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON", "-DNYBBLE_WERROR=ON"]
    folder = build(project_for_the_job(tmp_path, lines), source / "build/parent", *options)
    assert run(folder / "engine", cwd=tmp_path).strip() == nb.__version__

    commands = json.loads((folder / "compile_commands.json").read_text())
    (own,) = (shlex.split(entry["command"]) for entry in commands if entry["file"].endswith("engine.c"))
    assert own[1 : own.index("-o")] == [f"-I{source}/include", "-O3", "-DNDEBUG"]
    assert json.loads(run("ctest", "--show-only=json-v1", cwd=folder))["tests"] == []
    assert "CMAKE_INSTALL_LIBDIR" not in (folder / "CMakeCache.txt").read_text()
    run("cmake", "--install", folder, "--prefix", tmp_path / "prefix", cwd=tmp_path)
    assert not (tmp_path / "prefix").exists()


def test_the_library_offers_the_headers_functions_and_no_more(prefix):
    declared = set(re.findall(r"NYB_API [^;(]*\b(nyb_\w+)\(", (prefix / "include/nybble/nybble.h").read_text()))
    if (shared := libraries(prefix) / "libnybble.so.0").exists():
        assert exports(shared) == declared
    else:
        assert set(re.findall(r" T (nyb_\w+)", run("nm", "libnybble.a", cwd=libraries(prefix)))) == declared


@pytest.mark.parametrize(
    ("compiler", "header"),
    [("gcc", "nybble.h"), ("clang", "nybble.h"), ("g++", "nybble.hpp"), ("clang++", "nybble.hpp")],
)
def test_a_header_compiles_alone_under_strict_warnings(source, tmp_path, compiler, header):
    need(compiler)
    is_c = header.endswith(".h")
    options = ["-xc", "-std=c99", "-Wstrict-prototypes"] if is_c else ["-xc++", "-std=c++20", "-Wold-style-cast"]
    (tmp_path / "user").write_text(f"#include <nybble/{header}>\n")
    assert run(compiler, *options, *STRICT, f"-I{source}/include", "-fsyntax-only", "user", cwd=tmp_path) == ""


def test_the_header_is_plain_c_for_msvc(source, tmp_path):
    """Clang stands in for MSVC, with its options and layouts, and without the macros that would give Clang away."""
    need("clang")
    (tmp_path / "user.c").write_text("#include <nybble/nybble.h>\n")
    common = ["-Xclang", "-ffreestanding", f"-I{source}/include", "user.c"]
    cl = ["clang", "--driver-mode=cl", "--target=x86_64-pc-windows-msvc", "/U__GNUC__", "/U__clang__", *common]
    dump = ["-Xclang", "-fdump-record-layouts-complete"]
    theirs = run(*cl, "/Zs", "/W4", "/WX", "/clang:-std=c99", "/clang:-pedantic-errors", *dump, cwd=tmp_path)
    ours = run("clang", "--target=x86_64-w64-windows-gnu", "-fsyntax-only", *common, *dump, cwd=tmp_path)

    def layouts(printed):
        """Each struct's fields with their offsets, and its size and alignment."""
        return dict(re.findall(r"Layout\n +0 \| struct (nyb_\w+)\n(.*?\[sizeof.*?\])", printed, re.DOTALL))

    header = (source / "include/nybble/nybble.h").read_text()
    assert layouts(theirs) == layouts(ours)
    assert set(layouts(ours)) == set(re.findall(r"struct (\w+) \{", header))

    # Clang takes its own extensions in any mode. All of them are spelled with two underscores.
    parts = re.split(r"^#(?:line)? \d+ (.*)", run(*cl, "/E", cwd=tmp_path), flags=re.MULTILINE)
    own = "".join(text for file, text in zip(parts[1::2], parts[2::2], strict=True) if "nybble.h" in file)
    assert "nyb_matmul(" in own
    assert re.findall(r"\b__\w+", own) == []


def test_the_guides_first_program(prefix, tmp_path):
    """The shell splits pkg-config's answer at every space, so this one is given a path with none."""
    need("pkg-config")
    (tmp_path / ".local").symlink_to(prefix)
    (tmp_path / "engine.c").write_text(FIRST_PROGRAM)
    script = PKG_CONFIG.replace("/lib/", f"/{libraries(prefix).relative_to(prefix)}/")
    printed = run("sh", "-ec", script, cwd=tmp_path, HOME=tmp_path, LD_LIBRARY_PATH=libraries(prefix))
    assert printed.split() == ["32", "-64"]


def test_the_guides_threads(prefix, tmp_path):
    (tmp_path / "shares.c").write_text((HERE / "shares.c").read_text() + RUN_MY_SHARE)
    program = compiled(prefix, "gcc", *STRICT, "-pthread", "shares.c", cwd=tmp_path)
    assert run(program, cwd=tmp_path).split() == [str(n) for n in range(48)]


def test_the_guides_cpp_program(prefix, tmp_path):
    q = nb.quantize(normal(20, 256), "q4_k")
    nb.save(tmp_path / "model.gguf", {"blk.0.ffn_up.weight": q})
    (tmp_path / "engine.cpp").write_text(CPP_PROGRAM)
    printed = run(compiled(prefix, "g++", "-std=c++20", "engine.cpp", cwd=tmp_path), cwd=tmp_path)
    assert list(map(float, printed.split())) == pytest.approx(product(np.ones(256), decoded(q)), abs=1e-3)


@pytest.fixture(scope="module")
def examples(source, prefix):
    flags = "-DCMAKE_C_FLAGS=-Wall -Wpedantic -Werror"
    return build(source / "examples", prefix.parent / "examples", f"-DCMAKE_PREFIX_PATH={prefix}", flags)


def test_the_c_example_multiplies(examples):
    assert run("./layer", cwd=examples).split() == [f"{64 * 0.5 * n:.3f}" for n in range(4)]


def test_every_build_and_instruction_set_quantizes_to_the_same_bytes(examples, instruction_sets, tmp_path):
    w = np.concatenate([values[:4] for values in DISTRIBUTIONS.values()])
    nb.save(tmp_path / "in.gguf", {"w": w}, {"note": "kept"})
    for format in FORMATS:
        for isa in instruction_sets:
            run(examples / "quantize_file", "in.gguf", "out.gguf", format, cwd=tmp_path, NYBBLE_ISA=isa)
            out = nb.load(tmp_path / "out.gguf")
            assert (out["w"].tobytes(), out.metadata) == (nb.quantize(w, format).tobytes(), {"note": "kept"}), isa


@pytest.fixture(scope="module")
def digest(source, tmp_path_factory):
    """The object file of a program that hashes every format, layout and operation, and the hashes it has printed."""
    folder = tmp_path_factory.mktemp("digest")
    run("g++", "-std=c++20", "-O1", f"-I{source}/include", "-c", source / "tests/cpp/digest.cpp", cwd=folder)
    return folder / "digest.o", set()


def test_every_build_and_instruction_set_computes_the_same_bits(prefix, instruction_sets, digest, tmp_path):
    objects, printed = digest
    program = compiled(prefix, "g++", objects, cwd=tmp_path)
    for isa in instruction_sets:
        used, hashes = run(program, cwd=tmp_path, NYBBLE_ISA=isa).split("\n", 1)
        printed.add(hashes)
        assert (used, len(printed)) == (isa, 1)
