"""Times `nybble quantize` and llama-quantize on one random model and importance file, and watches their memory."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import nybble as nb
from llama_cpp import Layers, save_random, shapes_of
from nybble._cli.tables import print_table


@dataclass(frozen=True)
class Run:
    seconds: float
    processor_seconds: float
    peak_bytes: int


def save_inputs(experts: int, source: Path, importance: Path) -> None:
    """One layer of experts. With 256 of them the file has 4 GB, and each stack alone has more than 1 GB."""
    model = Layers("qwen3moe", 2048, 1024, 4, vocabulary=256 * experts, experts=experts, experts_used=2, count=1)
    save_random(model, source)
    generator, entries = np.random.default_rng(0), {}
    for name, shape in shapes_of(model).items():
        if name.startswith("blk.") and len(shape) > 1:
            matrices = shape[0] if len(shape) == 3 else 1
            entries[f"{name}.weight.in_sum2"] = generator.lognormal(size=(matrices, shape[-1])).astype(np.float32)
            entries[f"{name}.weight.counts"] = np.ones((matrices, 1), np.float32)
    nb.save(importance, entries, {"imatrix.datasets": ["random"], "imatrix.chunk_count": 1, "imatrix.chunk_size": 1})


def measure(*command: object) -> Run:
    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log)
        _, process.returncode, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        if process.returncode:
            log.seek(0)
            sys.exit(f"{command[0]} failed: {log.read()[-2000:]}")
    return Run(seconds, usage.ru_utime + usage.ru_stime, 1024 * usage.ru_maxrss)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_quantize", type=Path, help="an optimized llama-quantize")
    parser.add_argument("--experts", type=int, default=256, help="each adds about 16 MB to the model")
    parser.add_argument("--types", nargs="+", default=["q4_k_m"])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    threads, rows = nb.get_num_threads(), []
    with tempfile.TemporaryDirectory(dir=".", prefix="conversion-") as folder:
        source, importance, out = (Path(folder, f"{name}.gguf") for name in ("source", "importance", "out"))
        with ProcessPoolExecutor(1) as other:  # A program's peak memory starts from that of the process that starts it.
            other.submit(save_inputs, options.experts, source, importance).result()
        os.sync()
        print(f"{source.stat().st_size / 1e9:.2f} GB, {threads} threads, the median of {options.rounds} rounds")
        for mix in options.types:
            ours = ("quantize", source, out, "--type", mix, "--method", "best", "--imatrix", importance)
            commands = {
                "nybble": (sys.executable, "-m", "nybble", *ours),
                "llama-quantize": (options.llama_quantize, "--imatrix", importance, source, out, mix, threads),
            }
            runs: dict[str, list[Run]] = {name: [] for name in commands}
            sizes = {}
            for _ in range(options.rounds):
                for name, command in commands.items():
                    runs[name].append(measure(*command))
                    sizes[name] = out.stat().st_size
                    out.unlink()
            for name, each in runs.items():
                seconds = statistics.median(run.seconds for run in each)
                processor = statistics.median(run.processor_seconds for run in each)
                megabytes = (max(run.peak_bytes for run in each) / 1e6, sizes[name] / 1e6)
                rows.append([mix, name, f"{seconds:.1f}", f"{processor:.1f}", *(f"{mb:.0f}" for mb in megabytes)])
    headers = ("type", "program", "seconds", "processor seconds", "peak MB", "output MB")
    print_table(headers, rows, right=headers[2:])


if __name__ == "__main__":
    main()
