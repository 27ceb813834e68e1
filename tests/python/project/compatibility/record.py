"""Records a release in releases/VERSION: its interfaces as text, and small files as it writes them.

Run it once for each release, after `make package opencl-tools`:

    PYTHONPATH=tests/python/support python tests/python/project/compatibility/record.py

The values that the files must give come from decoders that are not nybble's, and go into expected.npz.
"""

import json
import os
import pickle
import tempfile
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
import torch
import transformers
from record_saved import give_tail, values_of

import nybble as nb
import nybble.torch
import packers
import tiny_models
from listings import LISTINGS
from paths import RELEASES
from reference import BLOCK_FORMATS, FORMATS, affine_parts, bits_of, decoded, normal

expected = {}


def write_formats():
    """The test reads this one with the gguf package too."""
    tensors = {format: nb.quantize(normal(2, 256), format) for format in FORMATS}
    tensors["stack"] = nb.quantize(normal(2, 2, 3, 32), "q4_0")
    for dtype in map(np.dtype, ("f2", "f4", "f8", "i1", "i2", "i4", "i8", ml_dtypes.bfloat16)):
        tensors[dtype.name] = (30 * normal(2, 3)).astype(dtype)
    metadata = {"string": "naïve 🦙", "strings": ["", "two words"], "bool": True, "bools": [False, True]}
    for dtype in map(np.dtype, ("u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f4", "f8")):
        limits = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
        metadata |= {dtype.name: dtype.type(limits.max), f"{dtype.name}s": np.array([limits.min, 1], dtype)}
    nb.save("formats.gguf", tensors, metadata)


def write_rare_formats():
    """The gguf package cannot decode all of these."""
    formats = [format for format in (*BLOCK_FORMATS, "f8_e4m3") if format not in FORMATS]
    tensors = {format: nb.quantize(normal(2, 256), format) for format in formats}
    expected.update({format: decoded(q) for format, q in tensors.items()})
    nb.save("rare_formats.gguf", tensors)


def plainly_packed(q, layout):
    if layout == "planar":
        return packers.planar(q.tobytes())
    if layout == "x8":
        return packers.x8(q.tobytes(), q.shape[-1])
    codes, table = affine_parts(q)
    tiles = packers.mnn_tiles(codes.astype(np.int8), bits_of(q.format))
    return tiles.tobytes() + packers.mnn_table(*np.moveaxis(table, -1, 0)).tobytes()


def stored_tensors():
    """Rows are not whole tiles, and the last group of each is short."""
    w = normal(9, 23)
    yield "q4_0-planar", nb.quantize(normal(3, 64), "q4_0"), "planar"
    yield "q4_k-x8", nb.quantize(normal(8, 512), "q4_k"), "x8"
    for format in ("quint8", "qint8", "quint4", "qint4", "qint32"):
        yield f"{format}-rows", nb.quantize(w, format), "rows"
    for format in ("int4", "int8"):
        for name, symmetric in (("symmetric", True), ("asymmetric", False)):
            for layout in ("rows", "tiles"):
                yield f"{format}-{name}-{layout}", nb.quantize(w, format, group_size=8, symmetric=symmetric), layout


def write_layouts():
    """Each as bytes, with the arguments of `frombuffer`, and pickled."""
    stored, pickled = {}, {}
    for name, rows, layout in stored_tensors():
        expected[name], pickled[name] = decoded(rows), rows.to_layout(layout)
        stored[name] = np.frombuffer(pickled[name].tobytes(), np.uint8)
        assert layout == "rows" or stored[name].tobytes() == plainly_packed(rows, layout)
        arguments = {"format": rows.format, "shape": rows.shape, "layout": layout, **rows._options()}
        stored[f"{name}.json"] = json.dumps(arguments)
    np.savez_compressed("layouts.npz", **stored)
    q = nb.quantize(normal(3, 256), "q6_k")
    expected["q6_k-packed"], pickled["q6_k-packed"] = decoded(q), nb.pack(q)
    Path("tensors.pickle").write_bytes(pickle.dumps(pickled))

    q = pickled["int4-symmetric-rows"]
    on_device = q.to("opencl"), q.to("opencl", storage="image"), nb.to_device(decoded(q), "opencl")
    Path("opencl.pickle").write_bytes(pickle.dumps(on_device))


def write_mnn():
    stored = {}
    for bits in (4, 8):
        for asymmetric in (False, True):
            q = nb.quantize(normal(9, 24), f"int{bits}", group_size=8, symmetric=not asymmetric)
            name = f"mnn-{bits}-{'asymmetric' if asymmetric else 'symmetric'}"
            stored[f"{name}.tiles"], stored[f"{name}.table"], coef = q.to_mnn()
            arguments = {"shape": q.shape, "bits": bits, "block": 8, "asymmetric": asymmetric, "coef": coef}
            stored[f"{name}.json"], expected[name] = json.dumps(arguments), decoded(q)
    np.savez_compressed("mnn.npz", **stored)


def write_model():
    """transformers reads the file by itself for the logits."""
    sizes = {"hidden_size": 32, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 4}
    with tempfile.TemporaryDirectory() as temporary:
        folder = tiny_models.save_model(Path(temporary, "tiny"), "llama", **sizes, tie_word_embeddings=True)
        report = nb.convert(folder, "model.gguf")
        expected["text"] = tiny_models.PROSE[:40]
        expected["ids"] = tiny_models.original_tokenizer(folder).encode(expected["text"]).ids
    model = transformers.AutoModelForCausalLM.from_pretrained(".", gguf_file="model.gguf", dtype=torch.float32)
    expected["logits"] = tiny_models.logits(model, expected["ids"])[-1]
    expected["sizes"] = [tensor.n_bytes for tensor in gguf.GGUFReader("model.gguf").tensors]
    Path("reports.pickle").write_bytes(pickle.dumps((report, list(nb.load("model.gguf").infos.values()))))


def write_state_dict():
    """A tied table, a transposed weight and one with groups."""
    torch.manual_seed(0)
    layers = {"table": torch.nn.Embedding(5, 32), "head": torch.nn.Linear(32, 5, bias=False)}
    layers |= {"conv": transformers.pytorch_utils.Conv1D(3, 64), "linear": torch.nn.Linear(128, 3, bias=False)}
    model = torch.nn.ModuleDict(layers)
    model.head.weight = model.table.weight
    nybble.torch.quantize_(model, "int4", lambda _, name: name == "linear")
    nybble.torch.quantize_(model, "q5_1", activations="int16")
    torch.save(model.state_dict(), "state_dict.pt")
    for name, layer in layers.items():
        values = decoded(layer.weight.quantized)
        expected[f"{name}.weight"] = values.T if name == "conv" else values


def write_tails():
    """Weights with scales for their rows, with a grid of scales, and with an order of their columns."""
    tails = {"nvfp4": torch.tensor([0.5, 1, 2, 3]), "f8_e4m3": torch.tensor([[1, 0.5], [2, 3]])}
    tails["int4"] = torch.arange(64).roll(5).int()
    model = torch.nn.ModuleDict({format: torch.nn.Linear(64, 4, bias=False) for format in tails})
    for format, tail in tails.items():
        give_tail(model[format], format, tail)
        expected[f"{format}.weight"] = values_of(model[format].weight).numpy()
    torch.save(model.state_dict(), "tails.pt")


if __name__ == "__main__":
    release = RELEASES / nb.__version__
    release.mkdir(parents=True)  # A release is recorded once, and never changed.
    os.chdir(release)
    for write in (
        write_formats,
        write_rare_formats,
        write_layouts,
        write_mnn,
        write_model,
        write_state_dict,
        write_tails,
    ):
        write()
    np.savez_compressed("expected.npz", **expected)
    for listing in LISTINGS:
        Path(f"{listing.__name__}.txt").write_text("".join(f"{line}\n" for line in listing()))
