"""Times generation from other quantizers' checkpoints, in nybble and in transformers with their own libraries.

Usage: checkpoints.py FOLDER [RECIPE...]. The checkpoints are written to FOLDER by the tests' recipes, and kept there.
The model has four layers of Llama 3.2 3B's size, random weights, and a small vocabulary, so that the quantized layers
take nearly all of the time.
"""

import importlib
import json
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file

import nybble.torch

THREADS, LAYERS, TOKENS, ROUNDS, MOST_SECONDS = 2, 4, 8, 7, 6
SIZES = {"hidden_size": 3072, "intermediate_size": 8192, "num_attention_heads": 24, "num_key_value_heads": 8}
RECIPES = {
    "gptq-128": "GPTQ, 4 bits",
    "awq-128": "AWQ",
    "int4-128": "compressed-tensors, int4",
    "int8": "compressed-tensors, int8",
    "nvfp4": "compressed-tensors, NVFP4",
    "fp8-row": "compressed-tensors, FP8 by rows",
    "deepseek": "FP8 by blocks",
    "nf4": "bitsandbytes, NF4",
}
AUTO_ROUND_PACKINGS = {"gptq": "auto_round:auto_gptq", "awq": "auto_round:auto_awq"}


def write(root: Path, recipe: str) -> Path:
    """Quantizes one layer, and repeats it."""
    source, folder = root / "floats", root / recipe
    if not source.exists():
        config = transformers.AutoConfig.for_model("llama", **SIZES, num_hidden_layers=1, vocab_size=256)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)  # type: ignore[no-untyped-call]
        model.save_pretrained(source)
    if not folder.exists():
        sys.path.append(str(Path(__file__).parents[1] / "tests/python/support"))
        importlib.import_module("their_quantizers").by_layer(source, recipe, folder, decodes=False)
        tensors = load_file(folder / "model.safetensors")
        repeated = {
            name.replace("layers.0.", f"layers.{layer}."): tensor.clone()
            for name, tensor in tensors.items()
            for layer in range(LAYERS)
        }
        save_file(repeated, folder / "model.safetensors", {"format": "pt"})
        settings = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(settings | {"num_hidden_layers": LAYERS}))
    return folder


def in_transformers(folder: Path) -> Any:
    """GPTQ and AWQ are run by auto-round, which reads the same tensors."""
    config = transformers.AutoConfig.from_pretrained(folder)
    if packing := AUTO_ROUND_PACKINGS.get((own := config.quantization_config)["quant_method"]):
        shared = {"bits": own["bits"], "group_size": own["group_size"], "sym": own.get("sym", False)}
        config.quantization_config = {"quant_method": "auto-round", "packing_format": packing, **shared}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, config=config, device_map="cpu")


def seconds_per_token(model: Any) -> float:
    """The prompt is one token, so that every step is one of generation."""
    start = time.perf_counter()
    model.generate(torch.tensor([[5]]), min_new_tokens=TOKENS, max_new_tokens=TOKENS, do_sample=False, pad_token_id=0)
    return (time.perf_counter() - start) / TOKENS


def medians(models: list[Any]) -> list[float]:
    """The models take turns."""
    rounds: list[list[float]] = []
    end = time.perf_counter() + MOST_SECONDS
    while len(rounds) < ROUNDS and time.perf_counter() < end:
        rounds.append([seconds_per_token(model) for model in models])
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def main(root: Path, recipes: list[str]) -> None:
    torch.set_num_threads(THREADS)
    torch.set_grad_enabled(False)
    print("| Checkpoint | transformers, ms a token | nybble | Ratio |\n|---|---|---|---|")
    for recipe in recipes:
        folder = write(root, recipe)
        models = [in_transformers(folder), nybble.torch.from_pretrained(folder)]
        # Some libraries decode or rearrange their weights in the first pass, so that is not timed.
        expected, found = (model(torch.tensor([[5]])).logits.float() for model in models)
        if (error := float((found - expected).norm() / expected.norm())) > 0.05:
            raise RuntimeError(f"the logits of {recipe} differ by {error:.0%}, so the two do not run the same model")
        theirs, ours = medians(models)
        print(f"| {RECIPES[recipe]} | {1000 * theirs:.1f} | {1000 * ours:.1f} | {theirs / ours:.1f} |", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:] or list(RECIPES))
