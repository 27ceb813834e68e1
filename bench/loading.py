"""Measures the peak of anonymous memory while transformers loads and quantizes a checkpoint.

Another process reads RssAnon without a pause, since the kernel keeps no peak of that alone.
"""

import argparse
import json
import multiprocessing
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import nybble.torch as nt


def anonymous_bytes(process: int) -> int:
    return 1024 * int(re.findall(r"RssAnon:\s+(\d+)", Path(f"/proc/{process}/status").read_text())[0])


def watch(process: int, peak: Any, done: Any) -> None:
    while not done.value:
        peak.value = max(peak.value, anonymous_bytes(process))


def with_peak(load: Callable[[], torch.nn.Module]) -> tuple[torch.nn.Module, int]:
    """The peak is counted from what the process has when `load` starts."""
    context = multiprocessing.get_context("fork")
    peak, done = context.RawValue("q", 0), context.RawValue("b", 0)
    watcher = context.Process(target=watch, args=(os.getpid(), peak, done), daemon=True)
    watcher.start()
    before, model = anonymous_bytes(os.getpid()), load()
    done.value = 1
    watcher.join()
    return model, peak.value - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--type", default="q4_k_m")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--method", default="best")
    parser.add_argument("--afterwards", action="store_true", help="load the floats, and then call quantize_")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    with torch.device("meta"):  # This imports the model's code, which is not to be counted.
        AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(options.model))  # type: ignore[no-untyped-call]

    def load() -> torch.nn.Module:
        if options.afterwards:
            floats: torch.nn.Module = AutoModelForCausalLM.from_pretrained(options.model, dtype=options.dtype)
            nt.quantize_(floats, options.type, method=options.method)
            return floats
        config = nt.NybbleConfig(options.type, method=options.method)
        return AutoModelForCausalLM.from_pretrained(options.model, dtype=options.dtype, quantization_config=config)

    model, peak = with_peak(load)
    weights = list(model.parameters())
    found = {
        "peak": peak,
        "result": sum(getattr(weight, "quantized", weight).nbytes for weight in weights),
        "largest": max(weight.shape[-2:].numel() * weight.itemsize for weight in weights),
    }
    print(
        json.dumps(found)
        if options.json
        else ", ".join(f"{key} {value / 2**20:.0f} MiB" for key, value in found.items())
    )


if __name__ == "__main__":
    main()
