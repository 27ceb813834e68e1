"""`nybble bench`: times each format's operations, beside what the memory and the processor could do at best."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from rich.console import Console

import nybble as nb
from nybble import _core
from nybble._cli import timing
from nybble._cli.as_json import print_json
from nybble._cli.tables import print_table
from nybble._cli.timing import K, N, Timing
from nybble._dtypes import FLOAT_FORMATS
from nybble._formats import format_info, formats
from nybble._system.command import processor

_ROW_COUNTS = (1, 16, 512)
_TYPICAL_FORMAT = "q4_k"


def main(types: Sequence[str] | None, as_json: bool) -> None:
    quantized = (info for info in formats() if info.family != "per-tensor" and info.name not in FLOAT_FORMATS)
    known = [info.name for info in quantized if info.computable]
    chosen = list(dict.fromkeys(format_info(name).name for name in types or known))
    for name in chosen:
        if name not in known:
            raise ValueError(f"--type is {name}; it must be one of {', '.join(known)}")

    machine = {"processor": processor(), "instruction_set": nb.instruction_set(), "threads": nb.get_num_threads()}
    with Console(stderr=True).status("Measuring the ceilings") as status:
        before = _core.measure_ceilings()
        timings = []
        for timed in _timings(chosen):
            timings.append(timed)
            status.update(f"Measured {timed.operation} on {timed.format}")
        # Other programs' load can only lower a ceiling, so the higher of two measurements is the truer.
        bytes_per_second, ops_per_second = map(max, before, _core.measure_ceilings())
    ceilings = {"gb_per_s": bytes_per_second / 1e9, "gop_per_s": ops_per_second / 1e9}
    results = [_result(timing, bytes_per_second, ops_per_second) for timing in timings]

    if as_json:
        print_json({"version": nb.__version__, **machine, "ceilings": ceilings, "results": results})
        return
    print_table(("", ""), ([name.replace("_", " "), str(value)] for name, value in machine.items()))
    print(f"\nCeilings: {ceilings['gb_per_s']:.1f} GB/s from memory, {ceilings['gop_per_s']:.0f} GOP/s of int8\n")
    headers = ("operation", "format", "rows", "weights", "ms", "GB/s", "GOP/s", "of ceiling", "kernel")
    print_table(headers, map(_row, results), right=headers[2:-1])
    print("\nGB/s counts the weights of a product, and otherwise the floats. The ceiling is the nearer of the two.")


def _timings(chosen: Sequence[str]) -> Iterator[Timing]:
    for format in chosen:
        turns = timing.in_turns(nb.pack(timing.weights(format, N, K)))
        yield from (timing.time_matmul(turns, rows) for rows in _ROW_COUNTS)
        del turns
    format = _TYPICAL_FORMAT if _TYPICAL_FORMAT in chosen else chosen[0]
    turns = timing.in_turns(timing.stack_of_experts(format))
    yield from (timing.time_experts(turns, tokens) for tokens in (1, 512))
    del turns
    yield timing.time_gather(timing.in_turns(timing.weights(format, timing.TABLE_ROWS, K)), 512)
    yield timing.time_quantize(timing.normal(N, K), format)


def _result(timing: Timing, bytes_per_second: float, ops_per_second: float) -> dict[str, Any]:
    least_seconds = max(timing.nbytes / bytes_per_second, timing.ops / ops_per_second)
    return asdict(timing) | {
        "gb_per_s": timing.nbytes / timing.seconds / 1e9,
        "gop_per_s": timing.ops / timing.seconds / 1e9 if timing.ops else None,
        "of_ceiling": least_seconds / timing.seconds if timing.ops else None,
    }


def _row(result: dict[str, Any]) -> list[str]:
    row = [result["operation"], result["format"], str(result["rows"]), f"{result['n']} x {result['k']}"]
    row += [f"{1e3 * result['seconds']:.2f}", f"{result['gb_per_s']:.1f}"]
    if result["ops"]:
        row += [f"{result['gop_per_s']:.0f}", f"{result['of_ceiling']:.0%}", result["kernel"]]
    return row
