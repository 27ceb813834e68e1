"""The CPU's instruction set and threads."""

import operator

from nybble import _core


def instruction_set() -> str:
    """The kernels in use: the best that the processor runs, capped by NYBBLE_ISA."""
    return _core.instruction_set()


def set_num_threads(n: int) -> None:
    """Sets the threads that one operation uses, the calling one included."""
    if abs(operator.index(n)) >= 2**31:
        raise ValueError(f"the thread count {n} is out of range")
    _core.set_num_threads(operator.index(n))


def get_num_threads() -> int:
    """By default NYBBLE_NUM_THREADS, or what the affinity mask and the CPU quota allow."""
    return _core.get_num_threads()
