"""The main job, for an environment on any system that has only nybble and what it depends on.

It writes into the current folder, and prints the instruction set last.
"""

import argparse
import importlib.metadata
import importlib.util
import json
import subprocess
import sys
import sysconfig
from pathlib import Path

import gguf
import huggingface_hub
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
    """The command's entry point runs in this process, since an emulator would not follow it into another."""
    weights = write_model(Path("modèle"))
    sys.argv = ["nybble", "quantize", "modèle", "modèle.gguf", "--type", "q4_0"]
    assert importlib.metadata.entry_points(group="console_scripts")["nybble"].load()() == 0
    up = decoded("modèle.gguf")["blk.0.ffn_up.weight"]
    assert 0.001 < nmse(up, weights["model.layers.0.mlp.up_proj.weight"]) < 0.01


def convert_gpt2():
    """The installed command quantizes the published model, whose layers hold their matrices transposed."""
    model = "openai-community/gpt2"
    command = Path(sysconfig.get_path("scripts"), "nybble")
    subprocess.run([command, "quantize", model, "gpt2.gguf", "--type", "q4_k_m"], check=True)
    assert Path("gpt2.gguf").stat().st_size < 100e6  # 124 million weights, at under 6.5 bits
    got = decoded("gpt2.gguf")
    original = safetensors.numpy.load_file(huggingface_hub.hf_hub_download(model, "model.safetensors"))
    assert nmse(got["token_embd.weight"], original["wte.weight"]) < 0.01
    names = {"attn_qkv": "attn.c_attn", "attn_output": "attn.c_proj", "ffn_up": "mlp.c_fc", "ffn_down": "mlp.c_proj"}
    for layer in range(12):
        for ours, theirs in names.items():
            error = nmse(got[f"blk.{layer}.{ours}.weight"], original[f"h.{layer}.{theirs}.weight"].T)
            assert 0 < error < 0.01, (layer, ours, error)


def reach(device):
    """A tensor comes back from the device, or else the error shows that its back end looked for a driver."""
    q = nb.quantize(random.standard_normal((32, 256), np.float32), "q4_k")
    try:
        back = q.to(device).to("cpu")
    except RuntimeError as error:
        if not any(words in str(error) for words in ("the NVIDIA driver", "the OpenCL loader")):
            raise
        print(error)
    else:
        assert back.tobytes() == q.tobytes()


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--gpt2", action="store_true", help="also download GPT-2 and quantize it")
parser.add_argument("--back-ends", nargs="*", default=[], help="the kinds of device that must be built in")
options = parser.parse_args()

assert Path(nb.__file__).resolve().is_relative_to(Path(sys.prefix).resolve())
assert importlib.util.find_spec("torch") is None
multiply()
convert()
if options.gpt2:
    convert_gpt2()
for kind in options.back_ends:
    reach(kind)
print(nb.instruction_set())
