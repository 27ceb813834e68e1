"""The main job, for an environment that has only nybble and what it depends on. Prints the instruction set."""

import importlib.util
import json
import runpy
import sys
from pathlib import Path

import gguf
import numpy as np
import safetensors.numpy

import nybble as nb

random = np.random.default_rng(0)


def nmse(got, want):
    return np.sum((got - want) ** 2) / np.sum(want**2)


def decoded(path):
    return {tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in gguf.GGUFReader(path).tensors}


def multiply():
    w, x = random.standard_normal((2, 32, 256), np.float32)
    q = nb.quantize(w, "q4_k")
    nb.save("w.gguf", {"w": q}, {"note": "kept"})
    file, values = nb.load("w.gguf"), decoded("w.gguf")["w"].astype(np.float64)
    assert (file["w"].tobytes(), file.metadata) == (q.tobytes(), {"note": "kept"})
    assert nmse(values, w) < 0.01
    assert nmse(nb.matmul(x, nb.pack(file["w"])), x @ values.T) < 1e-4


def write_model(folder, width=32):
    """A Llama of one layer, whose tokens are single letters."""
    letters = "abcdefghijklmnop"
    layer = [f"self_attn.{name}_proj" for name in "qkvo"] + [f"mlp.{name}_proj" for name in ("gate", "up", "down")]
    shapes = {f"layers.0.{name}": (width, width) for name in layer}
    shapes |= dict.fromkeys(["norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"], width)
    shapes["embed_tokens"] = (len(letters), width)
    weights = {f"model.{name}.weight": random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    config = {"model_type": "llama", "vocab_size": len(letters), "hidden_size": width, "intermediate_size": width}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 2, "tie_word_embeddings": True}
    tokenizer = {
        "model": {"type": "BPE", "vocab": {letter: id for id, letter in enumerate(letters)}, "merges": []},
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False},
    }
    folder.mkdir()
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return weights


def convert():
    """The installed command runs in this process, since an emulator would not follow it into another."""
    weights = write_model(Path("model"))
    sys.argv = ["nybble", "quantize", "model", "model.gguf", "--type", "q4_0"]
    try:
        runpy.run_path(f"{sys.prefix}/bin/nybble", run_name="__main__")
    except SystemExit as exit:
        status = exit.code
    assert status == 0
    assert (
        0.001 < nmse(decoded("model.gguf")["blk.0.ffn_up.weight"], weights["model.layers.0.mlp.up_proj.weight"]) < 0.01
    )


assert Path(nb.__file__).is_relative_to(sys.prefix)
assert importlib.util.find_spec("torch") is None
multiply()
convert()
print(nb.instruction_set())
