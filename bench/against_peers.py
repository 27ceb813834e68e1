"""Times nybble beside ggml, onnxruntime and PyTorch, and draws the chart at the given path."""

import statistics
import sys
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from importlib import import_module
from multiprocessing import get_context

import numpy as np
from matplotlib.figure import Figure

import nybble as nb
from nybble._cli import timing
from nybble._cli.tables import print_table
from nybble._cli.timing import K, N
from nybble._system.command import processor

ROUNDS = 7
ROW_COUNTS = (1, 16, 512)
MODULES = {"nybble": "own", "ggml": "ggml", "onnxruntime": "onnx_runtime", "PyTorch": "pytorch"}


@dataclass(frozen=True)
class Case:
    label: str
    format: str
    group_size: int | None
    peers: tuple[str, ...]

    @property
    def name(self) -> str:
        return " ".join(self.label.split())


CASES = (
    Case("Q4_0", "q4_0", None, ("ggml",)),
    Case("Q4_K", "q4_k", None, ("ggml",)),
    Case("int4\nby 32", "int4", 32, ("onnxruntime", "PyTorch")),
    Case("int4\nby 128", "int4", 128, ("onnxruntime", "PyTorch")),
)

Rounds = dict[tuple[Case, int, str], list[float]]
"""The seconds of each round, by case, row count and library."""


def seconds_of(library: str, case: Case, rows: int, threads: int) -> float:
    """Times one library on one case, and checks that it computes the same product."""
    q, x = timing.weights(case.format, N, K, case.group_size), timing.normal(rows, K)
    wanted = x[:1] @ nb.dequantize(q[:64]).T
    copies = 2 if rows > 64 else timing.ROTATION_BYTES // q.nbytes  # Many rows are not bound by memory.
    times = []
    for product in import_module(f"peers.{MODULES[library]}").products(q, x, copies, threads):
        if np.linalg.norm(product()[:1, :64] - wanted) > 0.05 * np.linalg.norm(wanted):
            raise RuntimeError(f"{library} gives a different result for {case.format}")
        times.append(timing.median_seconds(product) / copies)
    return min(times)


def measure(threads: int) -> Rounds:
    """Each library has a process of its own, since thread pools that spin on the same cores slow each other."""
    rounds: Rounds = defaultdict(list)
    for case in CASES:
        print(f"Timing {case.name}", flush=True)
        pools = {name: ProcessPoolExecutor(1, get_context("spawn")) for name in ("nybble", *case.peers)}
        for rows in ROW_COUNTS * ROUNDS:
            for library, pool in pools.items():
                rounds[case, rows, library].append(pool.submit(seconds_of, library, case, rows, threads).result())
        for pool in pools.values():
            pool.shutdown()
    return rounds


def gops(rounds: Rounds, case: Case, rows: int, library: str) -> float:
    return 2 * rows * N * K / statistics.median(rounds[case, rows, library]) / 1e9


def ratio(rounds: Rounds, case: Case, rows: int, peer: str) -> float:
    return float(np.median(np.divide(rounds[case, rows, peer], rounds[case, rows, "nybble"])))


def draw(rounds: Rounds, title: str, path: str) -> None:
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    colors = dict(zip(MODULES, ("#0b6fb8", "#e69f00", "#8c8c8c", "#cc79a7"), strict=True))
    bars = {}
    for axes, rows in zip(figure.subplots(1, len(ROW_COUNTS)), ROW_COUNTS, strict=True):
        for place, case in enumerate(CASES):
            for index, library in enumerate(("nybble", *case.peers)):
                offset = (index - len(case.peers) / 2) * 0.28
                bars[library] = axes.bar(place + offset, gops(rounds, case, rows, library), 0.26, color=colors[library])
                axes.bar_label(bars[library], fmt="%.0f", fontsize=8)
        axes.set_xticks(range(len(CASES)), [case.label for case in CASES])
        axes.set(title=f"{rows} row{'s' if rows > 1 else ''}", ylabel="GOP/s" if rows == ROW_COUNTS[0] else "")
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(bars.values(), bars.keys(), loc="outside lower center", ncols=len(bars), frameon=False)
    figure.suptitle(title, fontsize=11)
    figure.savefig(path, dpi=100)


def main(chart: str) -> None:
    threads = nb.get_num_threads()
    title = f"Weights of {N} x {K} on {processor()} ({nb.instruction_set()}), {threads} threads"
    print(f"{title}\n", flush=True)
    rounds = measure(threads)
    headers = ("times faster on", "than", *(f"at {rows}" for rows in ROW_COUNTS))
    table = (
        [case.name, peer, *(f"{ratio(rounds, case, rows, peer):.2f}" for rows in ROW_COUNTS)]
        for case in CASES
        for peer in case.peers
    )
    print()
    print_table(headers, table, right=headers[2:])
    draw(rounds, title, chart)
    print(f"\nThe chart is in {chart}.")


if __name__ == "__main__":
    main(sys.argv[1])
