"""Finds the OpenMP runtime that torch computes on: GNU's on Linux, LLVM's on macOS and Intel's on Windows."""

import ctypes
import sys

from nybble import _core

_LLVM_FUNCTIONS = ("__kmpc_fork_call", "kmp_get_blocktime", "kmp_set_blocktime")
"""Intel's runtime has these too."""


def openmp_of(extension: str) -> ctypes.CDLL:
    """A library in which to look for the runtime of an extension that is loaded. It loads nothing new."""
    if sys.platform == "win32":  # Elsewhere, looking in a library also looks in all that it depends on.
        find_loaded = ctypes.WinDLL("kernel32").GetModuleHandleW
        find_loaded.restype = ctypes.c_void_p
        if handle := find_loaded("libiomp5md.dll"):
            return ctypes.CDLL("libiomp5md.dll", handle=handle)
    return ctypes.CDLL(extension)


def kernels_on(openmp: ctypes.CDLL) -> _core.TorchKernels:
    """If the library has no runtime, nybble's own pool does the work."""

    def address(name: str) -> int:
        try:
            return ctypes.cast(openmp[name], ctypes.c_void_p).value or 0
        except AttributeError:
            return 0

    if all(llvm := [address(name) for name in _LLVM_FUNCTIONS]):
        return _core.TorchKernels(*llvm)
    parallel = address("GOMP_parallel")
    return _core.TorchKernels(parallel, openmp.omp_get_num_procs() if parallel else 0)
