"""The commands and their options."""

import argparse
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import nybble as nb
from nybble._cli.notes import print_error
from nybble._models.defaults import CALIBRATION_TOKENS, COMPARISON_TOKENS, METHOD, TYPE

# For each command, the options that have an effect only beside one of some others.
_NEEDS: dict[str, dict[str, tuple[str, ...]]] = {
    "quantize": {"tokens": ("calibrate", "size")},
    "compare": {"tokens": ("text",), "activations": ("text",)},
    "run": {"seed": ("temperature", "top_k", "top_p", "min_p")},
}
_MODEL = "a Hugging Face id, a model folder or a GGUF file"
_FILE = "a GGUF file or the first of its shards; on Hugging Face, OWNER/REPO/FILE.gguf"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        print_error(self.prog, f"{message} (see '{self.prog} --help')")
        self.exit(2)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _whole(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**63:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 to 2^63 - 1")
    return int(text)


def _number_up_to(most: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 <= float(text) <= most:
            raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 to {most}")
        return float(text)

    return number


def _pair(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not name or not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not a name, an equals sign and a value")
    return name, value


def parse_arguments(argv: Sequence[str] | None) -> dict[str, Any]:
    parser = _parser()
    arguments = vars(parser.parse_args(argv))
    for option, others in _NEEDS.get(arguments["command"], {}).items():
        if arguments[option] is not None and all(arguments[other] is None for other in others):
            flags = " or ".join(f"--{other.replace('_', '-')}" for other in others)
            parser.error(f"--{option} has no effect without {flags}")
    return arguments


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="nybble", description="Quantize neural-network weights and compute on them.")
    parser.add_argument("--version", action="version", version=f"nybble {nb.__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")

    quantize = command("quantize", "convert a model to a quantized GGUF file")
    quantize.add_argument("model", metavar="MODEL", help=_MODEL)
    quantize.add_argument("out", metavar="OUT.gguf", help="the file to write")
    quantize.add_argument(
        "--type", help=f"a llama.cpp mix, a format or f16; 'nybble info' lists them (default: {TYPE})"
    )
    quantize.add_argument("--method", help=f"best, which searches, or fast (default: {METHOD})")
    quantize.add_argument("--imatrix", metavar="FILE", help="weight the error by this file from llama-imatrix")
    quantize.add_argument(
        "--calibrate",
        metavar="TEXT",
        help="for the best quality, run the model on this text or data set, or with 'auto' on text that it writes",
    )
    quantize.add_argument(
        "--tokens",
        type=_positive,
        metavar="N",
        help=f"the most to run, with --calibrate or --size (default: {CALIBRATION_TOKENS})",
    )
    quantize.add_argument(
        "--save-imatrix", metavar="FILE", help="with --calibrate, also write an importance file, as llama-imatrix does"
    )
    quantize.add_argument("--device", help="where calibration and the search run: cpu, cuda or cuda:N (default: cpu)")
    quantize.add_argument(
        "--size", metavar="BYTES", help="fit this size, such as 90MB or 4.5GiB, with formats chosen by their effect"
    )
    quantize.add_argument(
        "--original",
        metavar="MODEL",
        help="what a GGUF file was converted from, to run any architecture for --calibrate or --size",
    )
    quantize.add_argument(
        "--requantize",
        action="store_true",
        default=None,
        help="take a source that is quantized already, though that adds to its error",
    )
    quantize.add_argument(
        "--force", action="store_true", help="replace a file that is not an earlier conversion of this model"
    )
    quantize.add_argument(
        "--override",
        dest="overrides",
        type=_pair,
        action="append",
        metavar="PATTERN=FORMAT",
        help="a format for the matching matrices, as in 'blk.*.ffn_down.weight=q8_0'; of several, the first wins",
    )
    quantize.add_argument(
        "--set",
        dest="metadata",
        type=_pair,
        action="append",
        metavar="KEY=VALUE",
        help="set a key of the metadata, which keeps its type if it has one; may be repeated",
    )
    quantize.add_argument("--split-size", metavar="BYTES", help="write shards of at most this size, such as 40GB")
    quantize.add_argument("--dry-run", action="store_true", help="show the plan and the exact size, and write nothing")
    style = quantize.add_mutually_exclusive_group()
    style.add_argument("--verbose", action="store_true", help="list every tensor and file")
    style.add_argument("--json", dest="as_json", action="store_true", help="print the whole report as JSON")

    compare = command("compare", "measure what a quantized file has lost")
    compare.add_argument("original", metavar="ORIGINAL", help=_MODEL)
    compare.add_argument("quantized", metavar="QUANTIZED.gguf", help="a file made from it, by any quantizer")
    compare.add_argument("--text", metavar="FILE", help="also compare the two models' predictions on this text or set")
    compare.add_argument(
        "--tokens", type=_positive, metavar="N", help=f"the most of that text to read (default: {COMPARISON_TOKENS})"
    )
    compare.add_argument(
        "--activations",
        choices=("auto", "float", "int16", "int8"),
        help="with --text: auto is what `run` uses, and float judges the weights alone (default: auto)",
    )
    compare.add_argument("--plot", metavar="OUT.png", help="draw the error by layer")
    compare.add_argument("--json", dest="as_json", action="store_true", help="print JSON")

    inspect = command("inspect", "list a GGUF file's metadata and tensors")
    inspect.add_argument("path", metavar="FILE", help=_FILE)
    inspect.add_argument("--json", dest="as_json", action="store_true", help="print JSON, with nothing abridged")

    run = command("run", "generate text from a model")
    run.add_argument("path", metavar="MODEL.gguf", help=f"{_FILE}; or a model's id or folder, which is converted first")
    run.add_argument("prompt", metavar="PROMPT", help="a message to a chat model, or text for any other to continue")
    run.add_argument(
        "--max-tokens", type=_positive, default=128, metavar="N", help="the most to generate (default: %(default)s)"
    )
    run.add_argument(
        "--raw", action="store_true", help="continue the prompt without the chat template, and read its special tokens"
    )
    sampling = run.add_argument_group(
        "sampling", "Any of the first four turns sampling on, with the model's own settings for the others."
    )
    sampling.add_argument("--temperature", type=_number_up_to(100), metavar="T", help="0 is greedy, as by default")
    sampling.add_argument("--top-k", type=_whole, metavar="K", help="keep the K likeliest tokens; 0 keeps all")
    sampling.add_argument(
        "--top-p", type=_number_up_to(1), metavar="P", help="keep the fewest tokens whose probabilities add up to P"
    )
    sampling.add_argument(
        "--min-p", type=_number_up_to(1), metavar="P", help="keep the tokens at least P times as likely as the first"
    )
    sampling.add_argument(
        "--seed", type=_whole, metavar="N", help="repeat a run (default: a random one, which is shown)"
    )

    for each in (quantize, compare, inspect, run):
        each.add_argument(
            "--revision", metavar="REV", help="the branch, tag or commit, if the first argument is on Hugging Face"
        )

    bench = command("bench", "measure this machine's speed beside its ceilings, in a minute or two")
    bench.add_argument(
        "--type", dest="types", action="append", metavar="FORMAT", help="only this format; may be repeated"
    )
    bench.add_argument("--json", dest="as_json", action="store_true", help="print JSON")

    command("info", "show the instruction set, threads, what can be converted, and each device's kernels")
    return parser
