"""Prints the speed of each operation on this machine. `make bench` runs it; arguments pick formats."""

import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import count

import numpy as np

import nybble as nb
from nybble._formats import FormatInfo, formats

N = K = 4096
ROTATION_BYTES = 256 << 20  # Weights take turns through this much memory, so that they come from DRAM as a model's do.
WEIGHTS = np.random.default_rng(0).standard_normal((N, K), np.float32)
GATHERED_ROWS = 512
EXPERTS, ACTIVE, EXPERT_N, EXPERT_K = 128, 8, 768, 2048

Row = tuple[str, dict[str, float | None]]


def giga_per_second(amount: float, work: Callable[[], object]) -> float:
    work()
    times: list[float] = []
    while len(times) < 3 or sum(times) < 0.15:
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return amount / statistics.median(times) / 1e9


def copies_of(q: nb.Tensor) -> Callable[[], nb.Tensor]:
    copies, turns = [q.copy() for _ in range(ROTATION_BYTES // q.nbytes)], count()
    return lambda: copies[next(turns) % len(copies)]


def matmul_speed(weights: Callable[[], nb.Tensor], x: np.ndarray | nb.Tensor, activations: str = "auto") -> float:
    """GB/s of weights for one row, where memory is the limit, and otherwise GOP/s."""
    out = np.empty((len(x), N), np.int32 if isinstance(x, nb.Tensor) else np.float32)
    amount = weights().nbytes if len(x) == 1 else 2 * len(x) * N * K
    return giga_per_second(amount, lambda: nb.matmul(x, weights(), activations=activations, out=out))


def layout_rows(info: FormatInfo) -> Iterator[Row]:
    ids, gathered = np.random.default_rng(0).permutation(N)[:GATHERED_ROWS], np.empty((GATHERED_ROWS, K), np.float32)
    rows = nb.quantize(WEIGHTS, info.name)
    for layout in info.layouts:
        q = rows.to_layout(layout)
        weights, fastest = copies_of(q), layout == "packed"
        exact = fastest and info.family == "per-tensor"
        yield (
            f"{info.name} {layout}",
            {
                "1 row": matmul_speed(weights, WEIGHTS[:1]),
                "16 rows": matmul_speed(weights, WEIGHTS[:16]),
                "512 rows": matmul_speed(weights, WEIGHTS[:512]),
                "int16": matmul_speed(weights, WEIGHTS[:512], "int16") if fastest else None,
                "float": matmul_speed(weights, WEIGHTS[:512], "float") if fastest else None,
                "exact": matmul_speed(weights, rows[:512]) if exact else None,
                "gather": giga_per_second(gathered.nbytes, lambda w=weights: nb.gather(w(), ids, out=gathered)),
                "quantize": giga_per_second(WEIGHTS.nbytes, partial(nb.quantize, WEIGHTS, info.name, layout=layout)),
                "dequantize": giga_per_second(WEIGHTS.nbytes, partial(nb.dequantize, q)),
                "from rows": giga_per_second(q.nbytes, partial(q.copy().copy_from, rows)),
                "take": giga_per_second(q.nbytes * GATHERED_ROWS / N, partial(q.take, ids)),
            },
        )


def expert_row(format: str) -> Row:
    rng = np.random.default_rng(0)
    experts = nb.stack([nb.quantize(WEIGHTS[:EXPERT_N, :EXPERT_K], format, layout="packed")] * EXPERTS)
    ids = np.argsort(rng.random((512, EXPERTS)))[:, :ACTIVE]
    x, turns = WEIGHTS[:, :EXPERT_K].copy(), count()
    sizes = rng.multinomial(len(x), rng.dirichlet(np.full(EXPERTS, 0.2)))
    operations = 2 * len(x) * EXPERT_N * EXPERT_K
    return format, {
        "1 token": giga_per_second(
            experts.nbytes * ACTIVE / EXPERTS, lambda: nb.expert_matmul(x[0], experts, ids[next(turns) % 512])
        ),
        "512 tokens": giga_per_second(operations, partial(nb.expert_matmul, x[:512], experts, ids)),
        "uneven groups": giga_per_second(operations, partial(nb.grouped_matmul, x, experts, sizes)),
    }


def unary_rows() -> Iterator[Row]:
    """NumPy has one thread, so nybble is timed on one too."""
    threads, positive = nb.get_num_threads(), np.abs(WEIGHTS) + 0.01
    peers = {
        "sqrt": np.sqrt,
        "rsqrt": lambda x: 1 / np.sqrt(x),
        "log": np.log,
        "reciprocal": np.reciprocal,
        "relu": lambda x: np.maximum(x, 0),
        "logical_not": np.logical_not,
    }
    for name, peer in peers.items():
        for x in [np.tile(WEIGHTS > 0, 4)] if name == "logical_not" else [positive, positive.astype(np.float16)]:
            speeds = {"NumPy": giga_per_second(x.size, partial(peer, x))}
            for label, used in [("one thread", 1), ("all threads", threads)]:
                nb.set_num_threads(used)
                speeds[label] = giga_per_second(x.size, partial(getattr(nb, name), x))
            yield f"{name} {x.dtype}", speeds


def print_table(caption: str, rows: Iterable[Row]) -> None:
    print(f"\n{caption}")
    for index, (label, speeds) in enumerate(rows):
        if index == 0:
            print(" " * 18, *(f"{name:>6}" for name in speeds), sep="  ")
        cells = (("" if speed is None else f"{speed:.1f}").rjust(max(len(name), 6)) for name, speed in speeds.items())
        print(f"{label:18}", *cells, sep="  ", flush=True)


def main() -> None:
    print(f"{nb.instruction_set()}, {nb.get_num_threads()} threads")
    picked = [info for info in formats() if info.computable and info.name in (sys.argv[1:] or [info.name])]
    print_table(
        f"Weights of {N} x {K} from DRAM. 1 row, from rows, take: GB/s of weights. gather, quantize, dequantize: GB/s\n"
        "of f32. Other products: GOP/s, at 512 rows unless stated.",
        (row for info in picked for row in layout_rows(info)),
    )
    print_table(
        f"{EXPERTS} experts of {EXPERT_N} x {EXPERT_K}, {ACTIVE} active. 1 token: GB/s. Others: GOP/s.",
        map(expert_row, sys.argv[1:] or ["q4_k", "mxfp4", "int4"]),
    )
    print_table("Unary operations into a new array, in billions of elements a second.", unary_rows())


if __name__ == "__main__":
    main()
