"""The CPU's instruction set and threads."""

from nybble import _arrays, _core


def instruction_set() -> str:
    """The kernels in use: the best that the processor runs, capped by NYBBLE_ISA."""
    return _core.instruction_set()


def set_num_threads(n: int) -> None:
    """Sets the threads that one operation uses, the calling one included."""
    _core.set_num_threads(_arrays.integer(n, "the thread count", bits=32))


def get_num_threads() -> int:
    """By default NYBBLE_NUM_THREADS, or the cores that the affinity mask and the CPU quota allow."""
    return _core.get_num_threads()
