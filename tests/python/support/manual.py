"""Reads README.md and docs/, and runs their snippets. Each is run here, or is named in ELSEWHERE with the reason."""

import re
import shlex
from dataclasses import dataclass
from functools import cache

from markdown_it import MarkdownIt

from nybble import _cli
from nybble._cli.arguments import _parser
from paths import ROOT

PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]
ON_A_DEVICE = ("docs/devices.md", "docs/opencl.md", "docs/ascend.md")
"""test_docs.py runs these pages, and test_manual.py the others."""

# Where each snippet that is not run here is run. A key is a page, and languages or the programs of shell lines.
ELSEWHERE = {
    ("README.md", "pip"): "tests/install installs the package in a new environment",
    ("docs/install.md", "pip cmake"): "tests/install installs the package, and `make test-windows` uses that toolchain",
    ("README.md", "llama-server"): "test_llama_plugin.py runs it as part of docs/llama-cpp.md's recipe",
    ("docs/llama-cpp.md", "export llama-bench llama-server"): "test_llama_plugin.py runs the recipe",
    ("docs/families.md", "python3"): "test_any_architecture.py runs llama.cpp's converter, and quantizes its files",
    ("docs/python.md", "python3 torchrun"): "test_examples.py runs both, on the loopback interface",
    ("docs/embedding.md", "c cpp cmake cc export"): "tests/install/test_c_library.py builds them",
    ("docs/cuda.md", "python"): "torch needs a real GPU; test_cuda.py makes these calls where there is one",
    ("docs/cuda.md", "cpp"): "test_docs.py compiles these fragments of an engine, and tests/cuda runs whole ones",
    ("docs/opencl.md", "cpp"): "test_docs.py compiles this fragment of an engine, and tests/opencl runs a whole one",
}
_LANGUAGES = {"py": "python", "python3": "python", "bash": "sh", "shell": "sh", "console": "sh", "text": ""}


@dataclass(frozen=True)
class Step:
    """A snippet, or one line of a shell snippet."""

    page: str
    line: int
    kind: str
    """Its language, which is "" for plain text, or the line's program."""
    text: str

    @property
    def words(self):
        return shlex.split(self.text, comments=True)

    @property
    def excuse(self):
        return next((key for key in ELSEWHERE if key[0] == self.page and self.kind in key[1].split()), None)


@cache
def tokens(page):
    return MarkdownIt().enable("table").parse((ROOT / page).read_text())


def inline(page, kind):
    return [child for token in tokens(page) for child in token.children or () if child.type == kind]


def steps(page):
    for token in tokens(page):
        if token.type not in ("fence", "code_block"):
            continue
        language = _LANGUAGES.get(token.info, token.info)
        if language != "sh":
            yield Step(page, token.map[0] + 2, language, token.content)
            continue
        for number, line in enumerate(token.content.replace("\\\n", "").splitlines(), token.map[0] + 2):
            command = " ".join(shlex.split(line, comments=True)).replace("python -m nybble", "nybble")
            if program := re.match(r"(?:\w+=\S* )*(\S+)", command):  # `python` is a language's name.
                yield Step(page, number, "python3" if program[1] == "python" else program[1], line)


def _run_command(step):
    """A synopsis runs without its options, and must parse with them all."""

    def arguments(text):
        words = shlex.split(text, comments=True)
        return words[words.index("nybble") + 1 :]

    _parser().parse_args(arguments(re.sub(r"[][|]", "", re.sub(r" N\b", " 1", step.text))))
    assert _cli.main(arguments(re.sub(r"\[--.*?\]", "", step.text))) == 0, f"{step.page}:{step.line}: {step.text}"


def runnable(page):
    return [step for step in steps(page) if step.kind in ("python", "nybble") and not step.excuse]


def run(page, **given):
    """Runs a page's snippets in order, in the current folder. Gives the names that its Python has set."""
    for step in runnable(page):
        if step.kind == "nybble":
            _run_command(step)
        else:
            exec(compile("\n" * (step.line - 1) + step.text, ROOT / page, "exec"), given)
    return given
