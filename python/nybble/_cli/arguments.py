"""The commands and their options."""

import argparse
from collections.abc import Sequence
from typing import Any, NoReturn

import nybble as nb
from nybble._cli.notes import print_error
from nybble._models.defaults import CALIBRATION_TOKENS, COMPARISON_TOKENS, METHOD, TYPE

# For each command, the options that have an effect only beside one of some others.
_NEEDS: dict[str, dict[str, tuple[str, ...]]] = {
    "quantize": {"tokens": ("calibrate", "size")},
    "compare": {"tokens": ("text",), "activations": ("text",)},
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        print_error(self.prog, f"{message} (see '{self.prog} --help')")
        self.exit(2)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def parse_arguments(argv: Sequence[str] | None) -> dict[str, Any]:
    parser = _parser()
    arguments = vars(parser.parse_args(argv))
    for option, others in _NEEDS.get(arguments["command"], {}).items():
        if arguments[option] is not None and all(arguments[other] is None for other in others):
            parser.error(f"--{option} has no effect without {' or '.join(f'--{other}' for other in others)}")
    return arguments


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="nybble", description="Quantize neural-network weights and compute on them.")
    parser.add_argument("--version", action="version", version=f"nybble {nb.__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")

    quantize = command("quantize", "convert a model to a quantized GGUF file")
    quantize.add_argument("model", metavar="MODEL", help="a Hugging Face id, a model folder or a GGUF file")
    quantize.add_argument("out", metavar="OUT.gguf", help="the file to write")
    quantize.add_argument(
        "--type", help=f"a llama.cpp mix, a format or f16; 'nybble info' lists them (default: {TYPE})"
    )
    quantize.add_argument("--method", help=f"best, which searches, or fast (default: {METHOD})")
    quantize.add_argument("--imatrix", metavar="FILE", help="weight the error by this file from llama-imatrix")
    quantize.add_argument("--calibrate", metavar="TEXT", help="run the model on this text file, for the best quality")
    quantize.add_argument(
        "--tokens",
        type=_positive,
        metavar="N",
        help=f"the most to run, with --calibrate or --size (default: {CALIBRATION_TOKENS})",
    )
    quantize.add_argument(
        "--size", metavar="BYTES", help="fit this size, such as 90MB or 4.5GiB, with formats chosen by their effect"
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

    compare = command("compare", "measure what a quantized file has lost")
    compare.add_argument("original", metavar="ORIGINAL", help="a Hugging Face id, a model folder or a GGUF file")
    compare.add_argument("quantized", metavar="QUANTIZED.gguf", help="a file made from it, by any quantizer")
    compare.add_argument("--text", metavar="FILE", help="also compare the two models' predictions on this text")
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
    inspect.add_argument("path", metavar="FILE", help="a GGUF file, or the first of its shards")
    inspect.add_argument("--json", dest="as_json", action="store_true", help="print JSON, with nothing abridged")

    run = command("run", "generate text from a GGUF model, greedily")
    run.add_argument("path", metavar="MODEL.gguf", help="a GGUF file, or the first of its shards")
    run.add_argument("prompt", metavar="PROMPT", help="a message to a chat model, or text for any other to continue")
    run.add_argument(
        "--max-tokens", type=_positive, default=128, metavar="N", help="the most to generate (default: %(default)s)"
    )
    run.add_argument(
        "--raw", action="store_true", help="continue the prompt without the chat template, and read its special tokens"
    )

    bench = command("bench", "measure this machine's speed beside its ceilings, in a minute or two")
    bench.add_argument(
        "--type", dest="types", action="append", metavar="FORMAT", help="only this format; may be repeated"
    )
    bench.add_argument("--json", dest="as_json", action="store_true", help="print JSON")

    command("info", "show the instruction set, threads, what can be converted, and each device's kernels")
    return parser
