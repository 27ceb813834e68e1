"""When parallel regions stall, as they do beside a busy program, products leave torch's threads for a while.

A stand-in for OpenMP makes the stalls. What that is worth in speed is for bench/generation.py to say.
"""

import ctypes
import ctypes.util
import sys
import threading
import time
from types import SimpleNamespace

import pytest

import nybble as nb
from nybble import _core
from nybble._system.openmp import kernels_on, openmp_of
from tiny_models import nybble_torch, torch
from torch_models import normal, quantized, randomized

WORK = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
PARALLEL = ctypes.CFUNCTYPE(None, WORK, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
PROCESSORS = 5


def address_of(function):
    return ctypes.cast(function, ctypes.c_void_p).value


class Runtime:
    def __init__(self, stalls):
        self.regions, self.second_teams, self.second_team_started = 0, [], threading.Event()
        self._stalls, self.parallel = iter(stalls), PARALLEL(self._parallel)

    def kernels(self):
        return _core.TorchKernels(address_of(self.parallel), PROCESSORS)

    def _parallel(self, work, context, threads, _):
        work(context)
        if threads:
            self.second_teams.append(threads)
            self.second_team_started.set()
        else:
            self.regions += 1
            if stall := next(self._stalls, 0):
                time.sleep(stall)


class LlvmRuntime:
    """The real one, but for a stall that comes before each of its first regions."""

    def __init__(self, library, stalls):
        self.library, self.regions, self._stalls = library, 0, iter(stalls)
        pointer = ctypes.c_void_p
        self._fork_call = ctypes.CFUNCTYPE(None, pointer, ctypes.c_int, pointer, pointer, pointer)(self._stalling)

    def kernels(self):
        blocktime = self.library.kmp_get_blocktime, self.library.kmp_set_blocktime
        return _core.TorchKernels(*map(address_of, (self._fork_call, *blocktime)))

    def _stalling(self, *arguments):
        self.regions += 1
        time.sleep(next(self._stalls, 0))
        self.library["__kmpc_fork_call"](*map(ctypes.c_void_p, arguments))


@pytest.fixture
def llvm_openmp(require):
    """torch's own runtime on macOS and Windows."""
    if sys.platform != "linux":
        return openmp_of(torch._C.__file__)
    require(name := ctypes.util.find_library("omp"), "LLVM's OpenMP runtime is not installed (Debian's libomp5)")
    return ctypes.CDLL(name)


@pytest.fixture
def multiply_on(monkeypatch):
    """Makes a function that checks one product on a runtime, with two threads for torch and so many for the pool."""
    layer, x = quantized(randomized(torch.nn.Linear(1024, 512, bias=False))), normal(9, 1024)
    expected, before = nb.matmul(x, layer.weight.quantized), nb.get_num_threads()

    def multiply(rows=9):
        assert torch.equal(layer(x[:rows]), expected[:rows])

    def make(runtime, pool_threads=2):
        monkeypatch.setattr(nybble_torch._kernels, "_KERNELS", runtime.kernels())
        monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
        nb.set_num_threads(pool_threads)
        return multiply

    yield make
    nb.set_num_threads(before)


def test_products_leave_a_team_that_stalls_and_come_back(multiply_on):
    multiply = multiply_on(runtime := Runtime([0.05] * 20))
    for _ in range(20):
        multiply()
    assert (
        3 <= (regions := runtime.regions) < 20
    )  # Three stalls are enough, unless this process is held up between them.
    assert runtime.second_team_started.wait(30)
    assert runtime.second_teams[0] - 1 + 2 == PROCESSORS + 1  # Its workers and torch's are one thread too many.
    time.sleep(1.05)
    multiply()
    assert runtime.regions == regions + 1


def test_products_run_on_llvms_runtime(multiply_on, llvm_openmp):
    multiply_on(SimpleNamespace(kernels=lambda: kernels_on(llvm_openmp)))()


@pytest.mark.skipif(sys.platform == "darwin", reason="ctypes cannot stand in for a variadic function on Apple's chips")
def test_llvms_runtime_does_not_spin_in_a_crowd(multiply_on, llvm_openmp, request):
    usual = llvm_openmp.kmp_get_blocktime()
    request.addfinalizer(lambda: llvm_openmp.kmp_set_blocktime(usual))
    llvm_openmp.kmp_set_blocktime(7)
    multiply, blocktimes = multiply_on(runtime := LlvmRuntime(llvm_openmp, [0.05] * 20)), []
    for _ in range(20):
        multiply()
        blocktimes.append(llvm_openmp.kmp_get_blocktime())
    assert (blocktimes[0], min(blocktimes), 3 <= runtime.regions < 20) == (7, 0, True)
    time.sleep(1.05)
    multiply()
    assert llvm_openmp.kmp_get_blocktime() == 7


def test_one_long_stall_changes_nothing(multiply_on):
    multiply = multiply_on(runtime := Runtime([0.2]))
    multiply()
    multiply()
    assert runtime.regions == 2


def test_a_pool_of_more_threads_than_torch_may_use_is_not_taken(multiply_on):
    multiply = multiply_on(runtime := Runtime([0.05] * 10), pool_threads=3)
    for _ in range(10):
        multiply()
    assert runtime.second_team_started.wait(30)
    assert runtime.regions == 10
    for _ in range(10):
        multiply(rows=1)  # This is small enough for the calling thread.
    assert runtime.regions < 20


def test_no_second_team_starts_under_a_limit_on_memory(multiply_on):
    resource = pytest.importorskip("resource", reason="Windows has no such limits")
    multiply, before = multiply_on(runtime := Runtime([0.05] * 20)), resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (1 << 50, before[1]))
    try:
        for _ in range(20):
            multiply()
        assert not runtime.second_team_started.wait(0.2)
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)
    assert runtime.regions < 20
