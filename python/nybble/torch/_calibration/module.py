"""Calibrates any torch module, whatever its dataflow.

One pass of the float model puts a sample of every matrix's inputs on a spool. The matrices are then fitted with one set
of moments in memory at a time. If the samples do not fit on the disk, that pass only measures them, and each further
pass takes as many weights as do fit.
"""

import math
import shutil
import tempfile
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing

from torch import nn

from nybble._system.memory import is_in_memory, spare_bytes
from nybble.torch._calibration.batches import Batches
from nybble.torch._calibration.pieces import Calibrated, calibrated
from nybble.torch._calibration.samples import Samples
from nybble.torch._calibration.spool import Spool
from nybble.torch._calibration.watching import watch
from nybble.torch._layers import Use


def calibrate(
    model: nn.Module, batches: Batches, weights: list[list[Use]], formats: Mapping[int, str], activations: str
) -> Generator[tuple[int, Calibrated | str], None, None]:
    """Yields each index that `formats` has, with that weight's result or the reason why it has none."""
    waiting = [(list(formats), room := _room_bytes())] if formats else []
    with closing(Spool(None)) as spool:
        while waiting:
            indices, limit = waiting.pop()
            samples = Samples(spool, limit)
            hooks = dict(zip(indices, watch(model, [weights[i] for i in indices], batches, samples), strict=True))
            if samples.have_overflowed:
                waiting = [(run, math.inf) for run in _runs({i: hook.nbytes for i, hook in hooks.items()}, room)]
            else:
                yield from calibrated(hooks, formats, samples, activations)


def _runs(sizes: Mapping[int, int], room: float) -> Iterator[list[int]]:
    run, total = list[int](), 0
    for index, nbytes in sizes.items():
        if total and nbytes and total + nbytes > room:
            yield run
            run, total = [], 0
        run.append(index)
        total += nbytes
    yield run


def _room_bytes() -> float:
    """Half of what the temporary folder has free. One that lies in memory has no more than the process has."""
    folder = tempfile.gettempdir()
    return min(shutil.disk_usage(folder).free, spare_bytes() if is_in_memory(folder) else math.inf) / 2
