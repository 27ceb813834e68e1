"""Any bytes as an importance file. It is refused by name, or gives sound values."""

import struct
import tempfile
from pathlib import Path

import numpy as np

import nybble as nb
from nybble._models.conversion.importance import read_importance
from readers.harness import refusals_name

SHAPES = {"token_embd.weight": (3, 4), "blk.0.attn_q.weight": (2, 4), "blk.0.ffn_up_exps.weight": (2, 3, 4)}
WANTED = {name: (*shape[:-2], shape[-1]) for name, shape in SHAPES.items()}


def seeds():
    sums = {name: np.arange(np.prod(shape), dtype=np.float32).reshape(-1, 4) for name, shape in WANTED.items()}
    tensors = {f"{name}.in_sum2": values for name, values in sums.items()}
    tensors |= {f"{name}.counts": np.ones((len(values), 1), np.float32) for name, values in sums.items()}
    entries = [
        struct.pack(f"<i{len(name)}sii", len(name), name.encode(), 1, values.size) + values.tobytes()
        for name, values in sums.items()
    ]
    with tempfile.TemporaryDirectory() as folder:
        nb.save(path := Path(folder, "gguf"), tensors, {"general.type": "imatrix", "imatrix.datasets": ["text"]})
        return [path.read_bytes(), struct.pack("<i", len(entries)) + b"".join(entries)]


def check(data, folder):
    (path := folder / "importance").write_bytes(data)
    with refusals_name(path):
        found = read_importance(path, SHAPES, ["blk.0.attn_q.weight"])
    for name, values in found.items():
        assert (values.shape, values.dtype) == (WANTED[name], np.float32)
        assert np.all(np.isfinite(values) & (values >= 0))
