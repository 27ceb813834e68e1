"""Runs tools as a user would, with paths and flags that let ccache reuse the objects of `make test`."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import nybble as nb

HERE = Path(__file__).parent
ROOT = HERE.parents[1]

ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | {
    "CC": "gcc",
    "CXX": "g++",
    "CMAKE_GENERATOR": "Ninja",
    "CMAKE_BUILD_PARALLEL_LEVEL": os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL", str(nb.get_num_threads())),
    "CCACHE_NOHASHDIR": "1",
}


def lack(reason):
    """Skips a test, except in CI, where nothing is optional."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def need(*programs):
    for program in programs:
        if not shutil.which(program):
            lack(f"{program} is not installed")


def run(*command, cwd, **environment):
    """Gives what it printed. The folder must be outside the checkout, so that nothing is found there by chance."""
    assert not cwd.is_relative_to(ROOT)
    environment = ENVIRONMENT | {name: str(value) for name, value in environment.items()}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def files_in(repository):
    """The files that git tracks or would add."""
    listed = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.check_output(listed, cwd=repository, text=True).split("\0")
    return {name for name in names if (repository / name).is_file()}


def build(project, folder, *options, **environment):
    """ccache knows nybble's objects if `folder` is two levels below its source, as build/dev is."""
    environment["CCACHE_BASEDIR"] = folder.parents[1]
    run("cmake", "-S", project, "-B", folder, *options, cwd=project, **environment)
    run("cmake", "--build", folder, cwd=project, **environment)
    return folder


def install(folder, *arguments, python=sys.executable, **environment):
    """Gives a new environment's Python. pip unpacks a source below TMPDIR, and fetches the tools that build it."""
    run(python, "-m", "venv", "--without-pip", "venv", cwd=folder)
    new_python = folder / "venv/bin/python"
    pip = [sys.executable, "-m", "pip", "--python", new_python, "install", "--no-compile"]
    run(*pip, *arguments, cwd=folder, TMPDIR=folder, CCACHE_BASEDIR=folder, **environment)
    return new_python


def exports(library):
    return set(run("nm", "--dynamic", "--defined-only", "--just-symbols", library, cwd=library.parent).split())
