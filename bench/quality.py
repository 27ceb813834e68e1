"""Judges nybble's files beside llama-quantize's, by llama-perplexity's KL divergence, and draws it against size.

Results stay in the folder, so that models, mixes and quantizers can be run one at a time and still make one table.
"""

import argparse
import json
import math
import os
import re
import statistics
import subprocess
import sys
import sysconfig
from collections import defaultdict
from dataclasses import asdict, dataclass
from pathlib import Path

from matplotlib.figure import Figure

import nybble as nb
from nybble._cli.tables import print_table
from nybble._models.conversion.architectures.base import EMBEDDING, OUTPUT
from nybble._models.defaults import CALIBRATION_TOKENS

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2")
MIXES = ("q3_k_m", "q4_k_m")
WINDOW = 512
JUDGED_WINDOWS = 10
KINDS = ("news", "fiction", "code")
PEER = "llama-quantize --imatrix"
CONVERT = "import json, sys, nybble; nybble.convert(**json.loads(sys.argv[1]))"
COLORS = {PEER: "#e69f00", "--imatrix": "#8c8c8c", "--calibrate": "#56b4e9", "--calibrate --size": "#0b6fb8"}


@dataclass(frozen=True)
class Result:
    nbytes: int
    seconds: float
    """Of processor time."""
    divergences: list[tuple[float, float]]
    """The KL divergence for each kind of text, with its standard error."""

    @property
    def mean(self) -> float:
        return statistics.mean(value for value, _ in self.divergences)

    @property
    def error(self) -> float:
        """The standard error of the mean."""
        return math.hypot(*(error for _, error in self.divergences)) / len(self.divergences)


@dataclass(frozen=True)
class Rules:
    judge: str
    """The llama-perplexity to run."""
    windows: int
    """How much of each kind of text it reads."""
    f16_output: bool
    """Whether both sides keep the output layer in f16, so that the figure is about the other matrices' quantizer."""

    @property
    def name(self) -> str:
        return f"{self.windows}-windows{'-f16-output' if self.f16_output else ''}"


Results = dict[tuple[str, str, str], Result]
"""The results by model, mix and quantizer."""


def run(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), stdin=subprocess.DEVNULL, capture_output=True, check=False)
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed: {done.stderr.decode(errors='replace')[-1000:]}")
    return done.stdout.decode(errors="replace")


def _children_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system


def write_texts(corpora: Path, folder: Path) -> None:
    """Both sides calibrate on science news. The judge reads later news, a novel and a program."""
    science = (corpora / "abc/science.txt").read_text("latin-1")
    texts = {
        "calibration": science[:160_000],
        "news": science[1_500_000:1_560_000],
        "fiction": (corpora / "gutenberg/austen-persuasion.txt").read_text("latin-1")[100_000:160_000],
        "code": Path(sysconfig.get_path("stdlib"), "argparse.py").read_text("utf-8")[10_000:70_000],
    }
    for name, text in texts.items():
        (folder / f"{name}.txt").write_text(text, "utf-8")


class Contest:
    """What the quantizers of one model share: its f16 file, its importance and its predictions."""

    def __init__(self, model: str, texts: Path, rules: Rules) -> None:
        self._texts, self._folder, self._rules = texts, texts / model.rpartition("/")[2], rules
        self._original, self._importance = self._folder / "f16.gguf", self._folder / "importance.gguf"
        self._settings = ("-c", WINDOW, "-t", nb.get_num_threads(), "--no-escape")
        if not self._importance.exists():
            self._folder.mkdir(exist_ok=True)
            nb.convert(model, self._original, "f16")
            for kind in KINDS:
                self._perplexity(self._original, kind)
            files = ("-m", self._original, "-f", texts / "calibration.txt", "-o", partial := self._folder / "part.gguf")
            run("llama-imatrix", *files, *self._settings, "--chunks", CALIBRATION_TOKENS // WINDOW, "--no-ppl")
            partial.rename(self._importance)
        self._output = OUTPUT if OUTPUT in nb.load(self._original) else EMBEDDING

    def theirs(self, mix: str) -> Result:
        out = self._folder / f"{mix}-theirs.gguf"
        options = ["--imatrix", self._importance]
        if self._rules.f16_output:
            options += ["--output-tensor-type" if self._output == OUTPUT else "--token-embedding-type", "f16"]
        return self._judge(out, "llama-quantize", *options, self._original, out, mix, nb.get_num_threads())

    def ours(self, mix: str, quantizer: str, size: int) -> Result:
        out = self._folder / f"{mix}{quantizer.replace(' ', '')}.gguf"
        values = {"--imatrix": self._importance, "--calibrate": self._texts / "calibration.txt", "--size": size}
        arguments = {option.removeprefix("--"): values[option] for option in quantizer.split()}
        arguments |= {"model": self._original, "out": out, "type": mix}
        if self._rules.f16_output:
            arguments["overrides"] = {self._output: "f16"}
        return self._judge(out, sys.executable, "-c", CONVERT, json.dumps(arguments, default=str))

    def _judge(self, out: Path, *command: object) -> Result:
        start = _children_seconds()
        run(*command)
        seconds = _children_seconds() - start
        reports = [self._perplexity(out, kind, "--kl-divergence") for kind in KINDS]
        figures = [re.findall(r"Mean +KLD: +(\S+) ± +(\S+)", report)[0] for report in reports]
        return Result(out.stat().st_size, seconds, [(float(value), float(error)) for value, error in figures])

    def _perplexity(self, path: Path, kind: str, *options: str) -> str:
        files = ("-m", path, "-f", self._texts / f"{kind}.txt", "--kl-divergence-base", self._folder / f"{kind}.logits")
        return run(self._rules.judge, *files, *self._settings, "--chunks", self._rules.windows, *options)


def show(results: Results) -> None:
    headers = ("model", "mix", "quantizer", "MB", "seconds", *KINDS, "mean", "against theirs")
    rows = (
        [
            model.rpartition("/")[2],
            mix,
            quantizer,
            f"{result.nbytes / 1e6:.2f}",
            f"{result.seconds:.1f}",
            *(f"{value:.4f} +- {error:.4f}" for value, error in result.divergences),
            f"{result.mean:.4f} +- {result.error:.4f}",
            f"{result.mean / results[model, mix, PEER].mean - 1:+.0%}",
        ]
        for (model, mix, quantizer), result in results.items()
    )
    print_table(headers, rows, right=headers[3:])


def draw(results: Results, path: Path) -> None:
    curves: dict[str, dict[str, list[tuple[float, float]]]] = defaultdict(lambda: defaultdict(list))
    for (model, _, quantizer), result in results.items():
        curves[model][quantizer].append((result.nbytes / 1e6, result.mean))
    figure = Figure(figsize=(10, 4), layout="constrained")
    for axes, model in zip(figure.subplots(1, len(curves), squeeze=False)[0], curves, strict=True):
        for quantizer, points in curves[model].items():
            label = quantizer if quantizer == PEER else f"nybble {quantizer}"
            axes.plot(*zip(*sorted(points), strict=True), marker="o", color=COLORS[quantizer], label=label)
        axes.set(title=model.rpartition("/")[2], xlabel="File size, MB", ylabel="Mean KL divergence from f16", ylim=0)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=len(COLORS), frameon=False)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpora", type=Path, help="NLTK's folder of corpora")
    parser.add_argument("folder", type=Path, help="for the files, the results and the chart")
    parser.add_argument("--models", nargs="*", default=MODELS)
    parser.add_argument("--mixes", nargs="*", default=MIXES)
    ours = [quantizer for quantizer in COLORS if quantizer != PEER]
    parser.add_argument("--only", action="append", choices=ours, help="one of nybble's ways, as in --only=--calibrate")
    parser.add_argument("--f16-output", action="store_true", help="keep the output layer in f16 on both sides")
    parser.add_argument("--windows", type=int, default=JUDGED_WINDOWS, help="to judge, of each kind of text")
    parser.add_argument("--judge", default="llama-perplexity", help="the path of another build of that program")
    arguments = parser.parse_args()
    rules = Rules(arguments.judge, arguments.windows, arguments.f16_output)
    (folder := arguments.folder / rules.name).mkdir(parents=True, exist_ok=True)
    write_texts(arguments.corpora, folder)

    kept = folder / "results.json"
    results: Results = (
        {tuple(key): Result(**each) for key, each in json.loads(kept.read_bytes())} if kept.exists() else {}
    )
    for model in arguments.models:
        contest = Contest(model, folder, rules)
        for mix in arguments.mixes:
            peer = [] if (model, mix, PEER) in results else [PEER]
            for quantizer in (*peer, *(arguments.only or ours)):
                print(f"{model}, {mix}: {quantizer}", file=sys.stderr, flush=True)
                results[model, mix, quantizer] = (
                    contest.theirs(mix)
                    if quantizer == PEER
                    else contest.ours(mix, quantizer, results[model, mix, PEER].nbytes)
                )
                kept.write_text(json.dumps([(key, asdict(result)) for key, result in results.items()]))
    show(results)
    draw(results, chart := folder / "quality.png")
    print(f"\nThe chart is in {chart}.")


if __name__ == "__main__":
    main()
