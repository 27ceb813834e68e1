"""How long one operation of each kind takes on this machine, from a few milliseconds of each."""

import time
from collections.abc import Callable
from functools import cache

import numpy as np
import torch

import nybble as nb
from nybble.torch import QuantizedWeight

INT8, FLOAT, VALUE, CALL = "int8", "float", "value", "call"
"""A multiply-add on nybble's kernels or torch's, a value's pass through memory, and a call of torch from Python.

Any other kind is a format, whose operation is the search for one weight.
"""
_SIDE = 1024
_LEAST_SECONDS = 0.004
_MOST_GROWTH = 64


def seconds_each(kind: str, device: torch.device) -> float:
    return _measured(kind, device, torch.get_num_threads(), nb.get_num_threads())


@cache
def _measured(kind: str, device: torch.device, *threads: int) -> float:
    """The task grows until it is long enough to time. Its best time counts, since other programs may cut in."""
    size = 1
    while True:
        task, operations = _task(kind, size, device)
        if (seconds := min(_timed(task, device) for _ in range(3))) > _LEAST_SECONDS or size == _MOST_GROWTH:
            return seconds / operations
        size *= 4


def _task(kind: str, size: int, device: torch.device) -> tuple[Callable[[], object], int]:
    if kind == CALL:
        one = torch.ones(1, device=device)
        return lambda: [one + one for _ in range(1000)], 1000
    if kind == VALUE:
        values = torch.ones(_SIDE // 4 * size, _SIDE, device=device)
        return values.square, values.numel()
    if kind in (INT8, FLOAT):
        x, weight = torch.ones(128 * size, _SIDE, device=device), torch.ones(_SIDE, _SIDE)
        weight = (QuantizedWeight(nb.quantize(weight, "q8_0", layout="packed")) if kind == INT8 else weight).to(device)
        return lambda: torch.nn.functional.linear(x, weight), len(x) * _SIDE**2
    rows = torch.from_numpy(np.random.default_rng(0).standard_normal((32 * size, 256), np.float32)).to(device)
    return lambda: nb.quantize(rows, kind, "best"), rows.numel()


def _timed(task: Callable[[], object], device: torch.device) -> float:
    start = time.perf_counter()
    task()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter() - start
