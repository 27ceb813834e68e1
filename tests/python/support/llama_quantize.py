"""What llama-quantize would choose, asked of the llama.cpp that `make test-llama-plugin` builds, through ctypes."""

import functools
import os
import re
from ctypes import CDLL, CFUNCTYPE, Structure, byref, c_bool, c_char_p, c_int, c_int64, c_size_t, c_uint32, c_void_p

from llama_plugin import PROGRAMS, Handle

_REPORTED = re.compile(r"\] (\S+) +- .*type = +(\w+), size = [^(\n]*(?:\((\w+)\))?")
_Logger = CFUNCTYPE(None, c_int, c_char_p, c_void_p)


class _Options(Structure):
    _fields_ = (
        *((name, c_int) for name in ("threads", "file_type", "output_type", "embedding_type")),
        *((name, c_bool) for name in ("requantize", "quantize_output", "only_copy", "pure", "keep_split", "dry_run")),
        *((name, c_void_p) for name in ("imatrix", "keys", "overrides", "pruned")),
        ("buffer_bytes", c_size_t),
    )


class _Description(Structure):
    _fields_ = (("architecture", c_char_p), ("sizes", c_uint32 * 8))


class _Context(Structure):
    _fields_ = (("bytes", c_size_t), ("memory", c_void_p), ("no_alloc", c_bool))


@functools.cache
def _library():
    return CDLL(str(PROGRAMS / "libllama.so"))


def _call(name, result, *arguments):
    function = _library()[name]
    function.restype = result
    return function(*arguments)


def formats_in(report):
    """Each tensor's format, from what a dry run prints."""
    return {name: (new or old).lower() for name, old, new in _REPORTED.findall(report)}


def dry_run(path, file_type):
    """The call that `llama-quantize --dry-run` makes. It gives None if llama.cpp gives up on the file."""
    options, lines = _call("llama_model_quantize_default_params", _Options), []
    options.file_type, options.dry_run = file_type, True
    _call("llama_log_set", None, logger := _Logger(lambda _, text, __: lines.append(text)), None)
    try:
        failed = _call("llama_model_quantize", c_uint32, os.fsencode(path), b"", byref(options))
    finally:
        _call("llama_log_set", None, None, None)
        del logger
    return None if failed else formats_in(b"".join(lines).decode(errors="replace"))


def kept_as_floats(architectures, names):
    """Yields each architecture with the names of the square matrices that llama-quantize would leave alone in it."""
    context = _call("ggml_init", Handle, _Context(1024 * (len(names) + 1), None, True))
    tensors = {name: _call("ggml_new_tensor_2d", Handle, context, 0, c_int64(256), c_int64(256)) for name in names}
    for name, tensor in tensors.items():
        _call("ggml_set_name", Handle, tensor, name.encode())
    options = _call("llama_model_quantize_default_params", _Options)
    # These functions of llama-ext.h have C++ linkage.
    allows = _library()["_Z38llama_quant_tensor_allows_quantizationPK19quantize_state_implPK11ggml_tensor"]
    allows.restype = c_bool
    for architecture in architectures:
        description = _Description(architecture.encode(), (256, 256, 1, 8, 8, 0, 32, 32))
        model = _call("_Z31llama_quant_model_from_metadataPK22llama_quant_model_desc", Handle, byref(description))
        state = _call(
            "_Z16llama_quant_initPK11llama_modelPK27llama_model_quantize_params", Handle, model, byref(options)
        )
        yield architecture, {name for name, tensor in tensors.items() if not allows(state, tensor)}
        _call("_Z16llama_quant_freeP19quantize_state_impl", None, state)
        _call("llama_model_free", None, model)
    _call("ggml_free", None, context)
