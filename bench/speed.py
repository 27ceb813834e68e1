"""Prints the speed of each operation on this machine. `make bench` runs it."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from itertools import count

import numpy as np

import nybble as nb
from nybble._formats import formats

N = K = 4096
ROTATION_BYTES = 512 << 20  # Weights take turns through this much memory, so that they come from DRAM as a model's do.
WEIGHTS = np.random.default_rng(0).standard_normal((N, K), np.float32)
GATHERED_ROWS = 512


def median_seconds(work: Callable[[], object]) -> float:
    work()
    times: list[float] = []
    while len(times) < 5 or sum(times) < 0.4:
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def copies_of(q: nb.Tensor) -> Callable[[], nb.Tensor]:
    copies, turns = [q.copy() for _ in range(ROTATION_BYTES // q.nbytes)], count()
    return lambda: copies[next(turns) % len(copies)]


def matmul_speed(weights: Callable[[], nb.Tensor], m: int, activations: str = "int8") -> float:
    """GB/s of weights for one row, where memory is the limit, and otherwise GOP/s."""
    x, out = WEIGHTS[:m], np.empty((m, N), np.float32)
    seconds = median_seconds(lambda: nb.matmul(x, weights(), activations=activations, out=out))
    return (weights().nbytes if m == 1 else 2 * m * N * K) / seconds / 1e9


def measure(format: str) -> dict[str, float]:
    q = nb.quantize(WEIGHTS, format)
    rows, packed = copies_of(q), copies_of(nb.pack(q))
    ids, out = np.random.default_rng(0).permutation(N)[:GATHERED_ROWS], np.empty((GATHERED_ROWS, K), np.float32)
    return {
        "1 row GB/s": matmul_speed(packed, 1),
        "unpacked GB/s": matmul_speed(rows, 1),
        "16 rows GOP/s": matmul_speed(packed, 16),
        "512 rows GOP/s": matmul_speed(packed, 512),
        "int16 GOP/s": matmul_speed(packed, 512, "int16"),
        "float GOP/s": matmul_speed(packed, 512, "float"),
        "gather GB/s": out.nbytes / median_seconds(lambda: nb.gather(rows(), ids, out=out)) / 1e9,
        "quantize GB/s": WEIGHTS.nbytes / median_seconds(partial(nb.quantize, WEIGHTS, format)) / 1e9,
    }


def main() -> None:
    print(f"{nb.instruction_set()}, {nb.get_num_threads()} threads, weights of {N} x {K} from DRAM")
    print("int16 and float: those activations at 512 rows. gather and quantize: bytes of f32.\n")
    for index, format in enumerate(info.name for info in formats() if info.computable and info.block_size > 1):
        speeds = measure(format)
        if index == 0:
            print("format", *speeds, sep="  ")
        print(f"{format:6}", *(f"{speed:{len(name)}.1f}" for name, speed in speeds.items()), sep="  ", flush=True)


if __name__ == "__main__":
    main()
