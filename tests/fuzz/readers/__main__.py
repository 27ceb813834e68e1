"""Runs a target under libFuzzer, through atheris.

Usage: python -m readers TARGET [libFuzzer's options] CORPUS, or a failed input in place of CORPUS
"""

import importlib
import os
import random
import sys
from pathlib import Path

import atheris

from readers.harness import run_once

_FOR_CASES = ("-max_len=65536", "-mutate_depth=1")
"""By default libFuzzer piles up five mutations, and few cases survive that many."""


def main(name, *options):
    sys.setdlopenflags(os.RTLD_LAZY)  # Atheris's runtime lacks one of Clang 14's handlers, which only a finding calls.
    with atheris.instrument_imports(include=["nybble"]):
        target = importlib.import_module(f"readers.{name}")
    if (corpus := Path(options[-1])).is_dir():
        for number, seed in enumerate(target.seeds()):
            (corpus / f"seed-{number}").write_bytes(seed)

    def mutate(data, most_bytes, seed):
        changed = target.mutate(data, random.Random(seed))
        return changed if len(changed) <= most_bytes else data

    structured = {"custom_mutator": mutate} if hasattr(target, "mutate") else {}
    arguments = [name, *(_FOR_CASES if structured else ()), *options]
    atheris.Setup(arguments, lambda data: run_once(target, data), **structured)
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
