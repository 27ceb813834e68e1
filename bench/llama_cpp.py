"""Times llama-bench with and without nybble's plug-in, back to back in each round, and watches its memory."""

import argparse
import json
import os
import re
import statistics
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import nybble as nb
from nybble._cli.tables import print_table

MIXES = ("q4_0", "q4_k_m")
HEADS = 32
HEAD_SIZE = 128


@dataclass(frozen=True)
class Layers:
    """A real model's layers. The vocabulary shrinks with their number, so that the output keeps its share of work."""

    architecture: str
    width: int
    inner: int
    kv_heads: int
    vocabulary: int
    experts: int = 0
    experts_used: int = 0
    count: int = 4


MODELS: dict[str, Layers | str] = {
    "llama-8b": Layers("llama", width=4096, inner=14336, kv_heads=8, vocabulary=16384),
    "qwen3-30b-a3b": Layers("qwen3moe", 2048, 768, kv_heads=4, vocabulary=12288, experts=128, experts_used=8),
    "smollm2-135m": "HuggingFaceTB/SmolLM2-135M-Instruct",
}


@dataclass(frozen=True)
class Run:
    prompt: float
    decode: float
    """Both speeds are in tokens a second."""
    resident: float
    peak: float
    """Both sizes are in MiB."""


def shapes_of(model: Layers) -> dict[str, tuple[int, ...]]:
    width, inner = model.width, model.inner
    stack, suffix = ((model.experts,), "_exps") if model.experts else ((), "")
    layer = {
        "attn_norm": (width,),
        "attn_q": (HEADS * HEAD_SIZE, width),
        "attn_k": (model.kv_heads * HEAD_SIZE, width),
        "attn_v": (model.kv_heads * HEAD_SIZE, width),
        "attn_output": (width, HEADS * HEAD_SIZE),
        "ffn_norm": (width,),
        f"ffn_gate{suffix}": (*stack, inner, width),
        f"ffn_up{suffix}": (*stack, inner, width),
        f"ffn_down{suffix}": (*stack, width, inner),
    }
    if model.experts:
        layer |= {"attn_q_norm": (HEAD_SIZE,), "attn_k_norm": (HEAD_SIZE,), "ffn_gate_inp": (model.experts, width)}
    ends = {"output": (model.vocabulary, width), "output_norm": (width,), "token_embd": (model.vocabulary, width)}
    return ends | {f"blk.{index}.{name}": shape for index in range(model.count) for name, shape in layer.items()}


def save_random(model: Layers, path: Path) -> Path:
    """The embeddings outweigh what the layers add, so that tokens spread over the experts."""
    shapes = shapes_of(model)
    generator = np.random.default_rng(0)
    pool = (generator.standard_normal(max(int(np.prod(s)) for s in shapes.values()), np.float32) / 100).astype("f2")

    def values(name: str, shape: tuple[int, ...]) -> np.ndarray:
        if len(shape) == 1:
            return np.ones(shape, np.float32)
        if name.endswith(("token_embd", "gate_inp")):
            return generator.standard_normal(shape, np.float32)
        return pool[: np.prod(shape)].reshape(shape)

    settings = {
        "vocab_size": model.vocabulary,
        "context_length": 8192,
        "embedding_length": model.width,
        "block_count": model.count,
        "feed_forward_length": model.inner,
        "attention.head_count": HEADS,
        "attention.head_count_kv": model.kv_heads,
        "attention.key_length": HEAD_SIZE,
        "attention.value_length": HEAD_SIZE,
        "attention.layer_norm_rms_epsilon": 1e-5,
    }
    if model.experts:
        settings |= {"expert_count": model.experts, "expert_used_count": model.experts_used}
        settings |= {"expert_feed_forward_length": model.inner}
    metadata: dict[str, object] = {"general.architecture": model.architecture, "tokenizer.ggml.model": "none"}
    metadata |= {f"{model.architecture}.{key}": value for key, value in settings.items()}
    nb.save(path, {f"{name}.weight": values(name, shape) for name, shape in shapes.items()}, metadata)
    return path


def file_of(name: str, mix: str, folder: Path) -> Path:
    path, model = folder / f"{name}-{mix}.gguf", MODELS[name]
    if not path.exists():
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            source = model if isinstance(model, str) else save_random(model, Path(scratch, "floats.gguf"))
            nb.convert(source, path, type=mix)
    return path


def measure(command: list[str], plugin: Path | None) -> Run:
    environment = {name: value for name, value in os.environ.items() if name != "GGML_BACKEND_PATH"}
    environment |= {"GGML_BACKEND_PATH": str(plugin.resolve())} if plugin else {}
    resident, peak = [], 0.0
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(command, env=environment, stdout=output, stderr=log)
        while process.poll() is None:
            sizes = dict(re.findall(r"Vm(RSS|HWM):\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text()))
            if sizes:
                resident.append(int(sizes["RSS"]) / 1024)
                peak = max(peak, int(sizes["HWM"]) / 1024)
            time.sleep(0.1)
        output.seek(0)
        log.seek(0)
        messages = log.read()
        if process.returncode or ("nybble: multiplying" in messages) != bool(plugin):
            raise RuntimeError(f"llama-bench failed, or ran the wrong kernels: {messages[-1000:]}")
        prompt, decode = (statistics.median(test["samples_ts"]) for test in json.load(output))
    return Run(prompt, decode, statistics.median(resident), peak)


def compare(command: list[str], plugin: Path, rounds: int) -> list[str]:
    """A ratio is the median of the rounds', with their range. The two take turns to go first."""
    stock: list[Run] = []
    ours: list[Run] = []
    for index in range(rounds):
        for loaded in (False, True) if index % 2 else (True, False):
            (ours if loaded else stock).append(measure(command, plugin if loaded else None))

    def both(field: str) -> str:
        return " > ".join(f"{statistics.median(getattr(run, field) for run in runs):.0f}" for runs in (stock, ours))

    def ratio(field: str) -> str:
        ratios = [getattr(new, field) / getattr(old, field) for old, new in zip(stock, ours, strict=True)]
        return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"

    return [both("prompt"), ratio("prompt"), both("decode"), ratio("decode"), both("resident"), both("peak")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to llama-bench.", allow_abbrev=False)
    parser.add_argument("programs", type=Path, help="the folder of a native llama-bench")
    parser.add_argument("plugin", type=Path)
    parser.add_argument("folder", type=Path, help="where the models are kept; they take 4 GB")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--mixes", nargs="+", default=MIXES)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--in-place", action="store_true", help="neither side repacks, as under --no-repack")
    arguments, others = parser.parse_known_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    options = ["-p", "512", "-n", "64", "-r", "2", "-t", str(nb.get_num_threads()), "-o", "json", *others]
    options += ["--repack", "0"] if arguments.in_place else []
    rows = []
    for name in arguments.models:
        for mix in arguments.mixes:
            command = [str(arguments.programs / "llama-bench"), "-m", str(file_of(name, mix, arguments.folder))]
            rows.append([name, mix, *compare([*command, *options], arguments.plugin, arguments.rounds)])
    print("Each pair is stock > with the plug-in.")
    print_table(
        ["model", "mix", "prompt tokens/s", "times", "decode tokens/s", "times", "resident MiB", "peak MiB"], rows
    )


if __name__ == "__main__":
    main()
