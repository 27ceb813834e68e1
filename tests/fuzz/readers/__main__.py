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

_MEMORY = ("-malloc_limit_mb=512", "-rss_limit_mb=4096")
"""Under AddressSanitizer, importing torch takes most of libFuzzer's usual 2 GB."""
_FOR_CASES = ("-max_len=65536", "-mutate_depth=1")
"""By default libFuzzer piles up five mutations, and few cases survive that many."""


def main(name, *options):
    os.environ.pop("LD_PRELOAD", None)  # The mutator needs Python, which a child such as the symbolizer lacks.
    sys.setdlopenflags(os.RTLD_LAZY)  # Atheris's runtime lacks one of Clang 14's handlers, which only a finding calls.
    with atheris.instrument_imports(include=["nybble"]):
        target = importlib.import_module(f"readers.{name}")
    if (corpus := Path(options[-1])).is_dir():
        for number, seed in enumerate(target.seeds()):
            (corpus / f"seed-{number}").write_bytes(seed)

    has_cases = hasattr(target, "mutate")

    def mutate(data, most_bytes, seed):
        changed = target.mutate(data, random.Random(seed)) if has_cases else atheris.Mutate(data, most_bytes)
        return changed if len(changed) <= most_bytes else data

    arguments = [name, *_MEMORY, *(_FOR_CASES if has_cases else ()), *options]
    atheris.Setup(arguments, lambda data: run_once(target, data), custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
