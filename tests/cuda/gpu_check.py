"""Builds the CUDA back end, checks it against the CPU and under compute-sanitizer, times it, and writes a report.

It needs a GPU, nvcc, CMake and PyTorch, and no network. The steps share ten minutes.
"""

import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
BUILD = ROOT / "build/gpu"
PROGRAMS = BUILD / "tests/cuda/nvcc"
MODELS_EXTRA = ["transformers", "gguf", "pyarrow", "rich", "webencodings"]
SMALL = ["dense/", "edges/", "faults/", "header/", "inputs/", "kernels/", "stacked/", "tensor_cores/", "tensors/"]
SEARCHES = ["searches/best/q4_k", "searches/feedback/q4_k", "searches/feedback/iq2_xs", "searches/many_rows"]


class Report:
    """Written after every step, so that an interrupted check leaves what it found."""

    def __init__(self, path):
        self.path, self.outcomes, self.sections = path, {}, []
        self.deadline = time.monotonic() + 590

    def add(self, name, outcome, text=""):
        print(f"{name}: {outcome}", flush=True)
        self.outcomes[name] = outcome
        self.sections.append(f"## {name}\n\n{text}\n" if text else "")
        summary = "".join(f"| {step} | {result} |\n" for step, result in self.outcomes.items())
        self.path.write_text(
            f"# GPU check\n\n| Step | Outcome |\n|---|---|\n{summary}\n" + "\n".join(filter(None, self.sections))
        )

    def run(self, name, *command, markdown=False, **environment):
        start = time.monotonic()
        try:
            process = subprocess.Popen(
                command,
                cwd=ROOT,
                env=os.environ | environment,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
                start_new_session=True,
            )
        except OSError as error:
            self.add(name, f"FAILED: {error}")
            return False
        try:
            output, outcome = (
                process.communicate(timeout=max(self.deadline - start, 1))[0],
                "FAILED" if process.wait() else "passed",
            )
        except (subprocess.TimeoutExpired, KeyboardInterrupt) as stop:
            os.killpg(process.pid, signal.SIGKILL)
            if isinstance(stop, KeyboardInterrupt):
                raise
            output, outcome = process.communicate()[0], "FAILED: out of time"
        passed = outcome == "passed"
        tail = "\n".join(output.splitlines()[-12 if passed else -80 :])
        self.add(
            name,
            f"{outcome} ({time.monotonic() - start:.0f} s)",
            output if markdown and passed else f"```\n{tail}\n```",
        )
        return passed


def check(report):
    missing = [
        name
        for name in ["nanobind", "pytest", "hypothesis", "numpy", "ml_dtypes"]
        if not importlib.util.find_spec(name)
    ]
    python = [f"-DNYBBLE_BUILD_PYTHON={'OFF' if missing else 'ON'}", f"-DPython_EXECUTABLE={sys.executable}"]
    generator = ["-GNinja"] if shutil.which("ninja") else []
    targets = ["nybble_gpu_checks", "nybble_gpu_bench", *([] if missing else ["_core"])]
    if not (
        report.run("GPU", "nvidia-smi", "--query-gpu=name,compute_cap,driver_version,memory.total", "--format=csv")
        and report.run("Configure", "cmake", "--preset", "gpu", *python, *generator)
        and report.run(
            "Build",
            "cmake",
            "--build",
            BUILD,
            "--parallel",
            str(len(os.sched_getaffinity(0))),
            "--target",
            *targets,
        )
    ):
        return
    report.run("Every operation against the CPU", PROGRAMS / "nybble_gpu_checks")
    if missing:
        report.add("Python and torch tensors", f"not run, for want of {', '.join(missing)}")
    else:
        pytest = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", "not opencl and not ascend"]
        environment = {"PYTHONPATH": str(BUILD / "package"), "NYBBLE_TESTED_CUDA": "gpu"}
        files = [f"tests/python/devices/test_{name}.py" for name in ["cuda", "devices", "device_inputs", "dlpack"]]
        report.run("Python and torch tensors", *pytest, *files, **environment)
        if wanted := [name for name in ["transformers", "gguf"] if not importlib.util.find_spec(name)]:
            report.add("Quantized layers never wait", f"not run, for want of {', '.join(wanted)}")
        else:
            report.run("Quantized layers never wait", *pytest, "tests/python/torch/test_gpu_paths.py", **environment)
            report.run("Offloading with accelerate", *pytest, "tests/python/torch/test_offloading.py", **environment)
        if wanted := [name for name in MODELS_EXTRA if not importlib.util.find_spec(name)]:
            report.add("Calibration", f"not run, for want of {', '.join(wanted)}")
        else:
            cases = ["-k", "cuda-llama or cuda-deepseek2", "tests/python/convert/test_on_a_gpu.py"]
            report.run("Calibration", *pytest, *cases, **environment)
    report.run("Speed beside cuBLAS", PROGRAMS / "nybble_gpu_bench", markdown=True)
    report.run("Speed of PyTorch's int4 kernel", sys.executable, "bench/gpu_torch.py", markdown=True)
    # Some checks make calls fail on purpose.
    sanitizer = ["compute-sanitizer", "--error-exitcode", "1", "--report-api-errors", "no", "--tool"]
    for tool, families in [("memcheck", SMALL + SEARCHES), ("synccheck", ["edges/"]), ("racecheck", SMALL[:2])]:
        report.run(f"compute-sanitizer {tool}", *sanitizer, tool, PROGRAMS / "nybble_gpu_checks", *families)


if __name__ == "__main__":
    report = Report(Path(sys.argv[1]))
    report.path.parent.mkdir(parents=True, exist_ok=True)
    check(report)
    print(f"The report is {report.path}")
    sys.exit(any("FAILED" in outcome for outcome in report.outcomes.values()))
