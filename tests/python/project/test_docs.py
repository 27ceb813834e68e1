"""The manual says what is so. test_manual.py runs the pages that need no device."""

import ast
import fnmatch
import inspect
import re
import shutil
import subprocess
from urllib.parse import unquote, urlsplit

import numpy as np
import pytest

import manual
import nybble as nb
from manual import PAGES
from nybble._formats import LAYOUTS, formats
from paths import ROOT
from reference import ERROR_LIMITS, decoded, nmse, normal, product


def is_python(text):
    try:
        return any(isinstance(node, ast.Call | ast.Import | ast.ImportFrom) for node in ast.walk(ast.parse(text)))
    except SyntaxError:
        return False


def assert_signatures(text):
    """Each line is a function's first parameters, with their defaults."""
    for line in ast.parse(text).body:
        match = re.fullmatch(r"nb\.(\w+)\((.*)\)", ast.unparse(line))
        assert match, f"tag the fence as python, so that this runs: {ast.unparse(line)}"
        actual = inspect.signature(getattr(nb, match[1])).parameters.values()
        written = [each.name + ("" if each.default is each.empty else f"={each.default!r}") for each in actual]
        assert f"{', '.join(written)}, ".startswith(f"{match[2]}, ")


@pytest.mark.parametrize("page", PAGES)
def test_no_snippet_escapes(page):
    for step in manual.steps(page):
        where = f"{page}:{step.line}"
        if step.kind:
            assert step.kind in ("python", "nybble", "make") or step.excuse, f"{where}: nothing runs this {step.kind}"
        elif is_python(step.text):
            assert_signatures(step.text)
        else:
            assert not re.search(r"^\W*(nybble|make|pip|cmake|import) |\bnb\.\w+\(", step.text, re.MULTILINE), where


def test_every_excuse_is_needed():
    assert {step.excuse for page in PAGES for step in manual.steps(page)} >= set(manual.ELSEWHERE)


@pytest.mark.parametrize("page", PAGES)
def test_make_targets_exist(page):
    targets = " ".join(re.findall(r"^(\w[\w. -]*):(?!=)", (ROOT / "Makefile").read_text(), re.MULTILINE)).split()
    commands = [step.words for step in manual.steps(page) if step.kind == "make"]
    commands += [
        code.content.split() for code in manual.inline(page, "code_inline") if code.content.startswith("make ")
    ]
    named = [word for words in commands for word in words[words.index("make") + 1 :] if not re.match(r"-|\w+=", word)]
    assert [name for name in named if not fnmatch.filter(targets, name)] == []


def anchors(page):
    """The anchors that GitHub gives to a page's headings."""
    tokens = manual.tokens(page)
    headings = [tokens[index + 1].content for index, token in enumerate(tokens) if token.type == "heading_open"]
    return [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md"])
def test_links_resolve(page):
    def resolves(link):
        target = ((ROOT / page).parent / unquote(link.path)).resolve() if link.path else ROOT / page
        return target.exists() and (not link.fragment or link.fragment in anchors(target))

    links = [token.attrs["href"] for token in manual.inline(page, "link_open")]
    links += [token.attrs["src"] for token in manual.inline(page, "image")]
    assert [link for link in links if not urlsplit(link).scheme and not resolves(urlsplit(link))] == []


@pytest.mark.usefixtures("opencl")
def test_the_devices_page_on_opencl():
    np.testing.assert_array_equal(manual.run("docs/devices.md")["y"], np.full(256, 512))


@pytest.mark.usefixtures("opencl")
def test_the_opencl_page():
    w, x = normal(40, 64), normal(3, 64)
    q = nb.quantize(w, "int4", group_size=32)
    given = dict(zip(("tiles", "table", "coef"), q.to_mnn(), strict=True))
    names = manual.run("docs/opencl.md", nb=nb, n=40, k=64, ids=[7, 40], w=w, x=x, **given)
    assert nmse(names["y"], product(x, decoded(nb.quantize(w, "q4_0")))) < ERROR_LIMITS["float"]
    np.testing.assert_array_equal(names["rows"], [decoded(q)[7], np.zeros(64)])
    assert nmse(names["logits"], product(x, decoded(q))) < ERROR_LIMITS["float"]


@pytest.mark.usefixtures("ascend")
def test_the_ascend_page():
    w, x, bias = normal(3, 16, 128), normal(4, 128), normal(3, 16)
    names = manual.run("docs/ascend.md", nb=nb, w=w, x=x, bias=bias)
    groups = [1, 1, 1, 2]
    expected = np.einsum("mk,mnk->mn", x.astype(np.float64), decoded(names["q"].to("cpu"))[groups]) + bias[groups]
    assert nmse(names["y"], expected) < ERROR_LIMITS["float"]
    assert names["planar"].layout == "planar"


def works(call, *arguments, **options):
    try:
        call(*arguments, **options)
    except ValueError:
        return False
    return True


def row_of(format, path):
    q = nb.quantize(normal(8, 256), format)
    stored = {"GGUF": works(nb.save, path, {"w": q}), "affine": works(q.to_affine), "MNN": works(q.to_mnn)}
    modes = [mode for mode in ("int8", "int16", "float") if works(nb.matmul, normal(256), q, activations=mode)]
    assert modes == (["int8", "int16", "float"] if works(q.to_layout, "packed") else ["float"]), format
    return [
        f"`{format}`",
        str(next(k for k in range(1, 257) if works(nb.quantize, normal(k), format))),
        f"{8 * q.nbytes / (8 * 256):g}",
        ", ".join(layout for layout in LAYOUTS.names if works(q.to_layout, layout)),
        "yes" if works(nb.matmul, q, q) else "",
        ", ".join(name for name, held in stored.items() if held),
    ]


def test_the_table_of_formats(tmp_path):
    text = (ROOT / "docs/formats.md").read_text()
    lines = text[text.index("| Format |") :].split("\n\n")[0].splitlines()[2:]
    documented = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]
    assert sorted(documented) == sorted(row_of(info.name, tmp_path / "w.gguf") for info in formats() if info.computable)


CPP_AROUND = """
#include <nybble/nybble.hpp>
std::span<std::byte> my_device_memory(size_t bytes);
extern nybble::Tensor on_cpu;
extern nyb_tensor_desc desc;
extern int64_t m, n, k, count, bytes, weights_offset, x_offset, y_offset;
extern void *x_data, *y_data, *my_stream, *context, *device_id, *command_queue, *memory;
#ifdef __CUDACC__
#include <nybble/cuda.cuh>
extern float* values;
extern int8_t* codes;
extern cudaStream_t stream;
#endif
"""


@pytest.mark.slow
@pytest.mark.parametrize(("page", "compiler"), [("docs/cuda.md", "nvcc"), ("docs/opencl.md", "c++")])
def test_the_fragments_of_engines_compile(require, tmp_path, page, compiler):
    require(shutil.which(compiler), f"{compiler} is not installed")
    source = CPP_AROUND
    for step in (step for step in manual.steps(page) if step.kind == "cpp"):
        kernel, _, rest = step.text.rpartition("\n}\n")
        source += f"{kernel and kernel + '}'}\nvoid line_{step.line}() {{\n{rest}}}\n"
    assert "line_" in source
    (path := tmp_path / ("page.cu" if compiler == "nvcc" else "page.cpp")).write_text(source)
    subprocess.run([compiler, "-std=c++20", f"-I{ROOT}/include", "-c", path], cwd=tmp_path, check=True)
