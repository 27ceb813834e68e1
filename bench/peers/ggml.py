"""ggml's shared libraries in the folder GGML_LIBRARIES, with plain and with repacked weights."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from ctypes import CDLL, CFUNCTYPE, POINTER, Structure, c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import nybble as nb
from nybble._formats import format_id
from peers import Product

LIBRARY = CDLL(str(Path(os.environ["GGML_LIBRARIES"], "libggml-cpu.so")))
QUIET = CFUNCTYPE(None, c_int, c_char_p, c_void_p)(lambda *_: None)


class Parameters(Structure):
    _fields_ = (("bytes", c_size_t), ("memory", c_void_p), ("no_alloc", c_bool))


class Handle(c_void_p):
    """A subclass, so that ctypes does not turn it into an int."""


def call(name: str, *arguments: object, returns: Any = Handle) -> Any:
    function = LIBRARY[f"ggml_{name}"]
    function.restype = returns
    return function(*arguments)


def buffer_types() -> Iterator[Handle]:
    yield call("backend_cpu_buffer_type")
    registry = call("backend_cpu_reg")
    address = call("backend_reg_get_proc_address", registry, b"ggml_backend_dev_get_extra_bufts", returns=c_void_p)
    extra = CFUNCTYPE(POINTER(Handle), Handle)(address)(call("backend_reg_dev_get", registry, c_size_t(0)))
    yield from takewhile(bool, extra)


def products(q: nb.Tensor, x: NDArray[np.float32], copies: int, threads: int) -> Iterator[Product]:
    call("log_set", QUIET, None)
    for buffer_type in buffer_types():
        with product_in(buffer_type, q, x, copies, threads) as product:
            if product is not None:
                yield product


@contextmanager
def product_in(
    buffer_type: Handle, q: nb.Tensor, x: NDArray[np.float32], copies: int, threads: int
) -> Iterator[Product | None]:
    """None if that kind of buffer has no kernel for the format."""
    (n, k), stored = map(c_int64, q.shape), q.tobytes()
    with ExitStack() as stack:

        def owned(handle: Handle, free: str) -> Handle:
            stack.callback(call, free, handle)
            return handle

        constants, rest = (owned(call("init", Parameters(16 << 20, None, True)), "free") for _ in range(2))
        weights = [call("new_tensor_2d", constants, format_id(q.format), k, n) for _ in range(copies)]
        inputs = call("new_tensor_2d", rest, format_id("f32"), k, c_int64(len(x)))
        results, graph = [call("mul_mat", rest, w, inputs) for w in weights], call("new_graph", rest)
        for result in results:
            call("build_forward_expand", graph, result)
        backend = owned(call("backend_cpu_init"), "backend_free")
        call("backend_cpu_set_n_threads", backend, threads)
        owned(call("backend_alloc_ctx_tensors_from_buft", constants, buffer_type), "backend_buffer_free")
        owned(call("backend_alloc_ctx_tensors", rest, backend), "backend_buffer_free")
        if not call("backend_supports_op", backend, results[0], returns=c_bool):
            yield None
            return
        for w in weights:
            call("backend_tensor_set", w, stored, c_size_t(0), c_size_t(len(stored)))
        call("backend_tensor_set", inputs, x.ctypes, c_size_t(0), c_size_t(x.nbytes))

        address = call("get_data", results[0], returns=POINTER(c_float))

        def run() -> NDArray[np.float32]:
            call("backend_graph_compute", backend, graph)
            return np.ctypeslib.as_array(address, (len(x), q.shape[0]))

        yield run
