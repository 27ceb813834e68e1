"""Times `nybble run` on idle cores and beside busy programs, and `generate` on the same file.

The argument is a GGUF file, such as the one that `make demo` writes. The cases take turns in this process.
"""

import contextlib
import io
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator

import torch

import nybble as nb
import nybble.torch
from nybble._cli import run
from nybble._cli.tables import print_table
from nybble._system.command import processor

ROUNDS, NEW_TOKENS = 3, 96
PROMPT = "Tell a long story about a lighthouse keeper."


@contextlib.contextmanager
def busy_programs(count: int) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            program = stack.enter_context(subprocess.Popen(["sh", "-c", "while :; do :; done"]))
            stack.callback(program.kill)
        yield


def rate_of_run(path: str) -> float:
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as report:
        run.main(path, None, prompt=PROMPT, max_tokens=NEW_TOKENS, raw=False, seed=None)
    return float(re.findall(r"([0-9.]+) tokens/s", report.getvalue())[-1])


def rate_of_generate(path: str) -> float:
    model, start = nybble.torch.from_pretrained(path), time.perf_counter()
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    model.generate(torch.tensor([[1]]), **lengths, do_sample=False, pad_token_id=0)  # type: ignore[operator]
    return NEW_TOKENS / (time.perf_counter() - start)


def main(path: str) -> None:
    threads = nb.get_num_threads()
    print(f"{processor()} ({nb.instruction_set()}), {threads} threads, torch {torch.__version__}")
    rates: dict[int, list[tuple[float, float]]] = {count: [] for count in (0, 1, threads)}
    for _ in range(ROUNDS):
        for count, found in rates.items():
            time.sleep(1)  # The busy programs of the case before are forgotten by then.
            with busy_programs(count):
                found.append((rate_of_run(path), rate_of_generate(path)))
    headers = ("busy programs", "nybble run, tokens/s", "generate, tokens/s")
    medians = {count: map(statistics.median, zip(*found, strict=True)) for count, found in rates.items()}
    print_table(headers, ([str(count), *(f"{rate:.1f}" for rate in row)] for count, row in medians.items()), headers)


if __name__ == "__main__":
    main(*sys.argv[1:])
