"""Expected values that do not come from nybble: the gguf package's codecs, and f64 NumPy."""

import os
import subprocess
import sys

import gguf
import ml_dtypes
import numpy as np

import nybble as nb

BLOCK_32 = ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0"]
SEARCHED = ["q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_nl", "iq4_xs", "mxfp4"]
FORMATS = BLOCK_32 + SEARCHED
LAYOUTS = ["rows", "packed"]
FLOAT_TYPES = [np.float32, np.float16, ml_dtypes.bfloat16]
ERROR_LIMITS = {"int8": 1e-4, "int16": 1e-7, "float": 1e-10}

# Where a block keeps its f16 numbers.
_HALVES_AT = {"q4_1": [0, 2], "q5_1": [0, 2], "q4_k": [0, 2], "q5_k": [0, 2], "q6_k": [208]}
_HALVES_AT |= {"q2_k": [80, 82], "q3_k": [108], "mxfp4": []}


def gguf_type(format):
    return gguf.GGMLQuantizationType[format.upper()]


def block_size(format):
    return gguf.GGML_QUANT_SIZES[gguf_type(format)][0]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def decode(data, format, shape):
    with np.errstate(invalid="ignore", over="ignore"):
        return gguf.dequantize(np.frombuffer(data, np.uint8), gguf_type(format)).reshape(shape)


def decoded(q):
    return decode(q.tobytes(), q.format, q.shape)


def random_blocks(format, shape, seed=0, fill=None):
    """Every code and group factor at random (or every byte `fill`), under sane f16 scales of either sign."""
    rng = np.random.default_rng(seed)
    size, nbytes = gguf.GGML_QUANT_SIZES[gguf_type(format)]
    blocks = rng.integers(256, size=(int(np.prod(shape)) // size, nbytes), dtype=np.uint8)
    if fill is not None:
        blocks[:] = fill
    for at in _HALVES_AT.get(format, [0]):
        blocks[:, at : at + 2] = (rng.standard_normal((len(blocks), 1)) / 64).astype(np.float16).view(np.uint8)
    if format == "mxfp4":
        blocks[:, 0] = rng.integers(116, 126, len(blocks))
    return nb.frombuffer(blocks, format, shape)


def product(x, w):
    return np.asarray(x, np.float64) @ np.asarray(w, np.float64).T


def nmse(got, want):
    return np.sum((np.asarray(got, np.float64) - want) ** 2) / np.sum(np.square(want, dtype=np.float64))


def assert_same_bits(got, want):
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    bits = f"u{got.dtype.itemsize}"
    np.testing.assert_array_equal(got.view(bits), want.view(bits))


def views_of(array):
    """The same matrix at unusual strides and addresses."""
    rows, columns = array.shape
    yield np.repeat(array, 2, axis=0)[::2]
    yield np.asfortranarray(array)
    yield np.pad(array, ((0, 0), (3, 5)))[:, 3:-5]
    yield array[::-1, ::-1].copy()[::-1, ::-1]
    step = array.itemsize + 1
    for strides in [array.strides, (columns * step, step)]:
        odd = np.ndarray(array.shape, array.dtype, bytearray(rows * columns * step + 1), offset=1, strides=strides)
        odd[...] = array
        yield odd


def run_python(code, *arguments, **environment):
    """Runs `code` in a new interpreter that can import this folder, and gives what it printed."""
    done = subprocess.run(
        [sys.executable, "-c", code, *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": os.path.dirname(__file__), **environment},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()
