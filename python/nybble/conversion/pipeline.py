"""Plans a conversion, then streams it."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_VERSION

import nybble as nb
from nybble._dtypes import FLOAT_FORMATS
from nybble._formats import METHODS, formats
from nybble._gguf import TensorInfo, Writer
from nybble._tensor import relative_error
from nybble.conversion import mixes
from nybble.conversion.fields import Fields
from nybble.conversion.locate import open_source
from nybble.conversion.report import Report, TensorReport
from nybble.conversion.source import Source, SourceTensor


def convert(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str],
    type: str = "q4_k_m",
    method: str = "fast",
    overrides: Mapping[str, str] | None = None,
    imatrix: str | os.PathLike[str] | None = None,
) -> Report:
    """Quantizes a model and writes it, with its tokenizer, as a GGUF file that llama.cpp can run.

    Memory holds one tensor at a time. `out` is replaced only when the whole file has been written.

    Args:
        model: A Hugging Face id, a model folder with safetensors weights, or a GGUF file with float weights.
        out: The file to write.
        type: A llama.cpp mix such as "q4_k_m", or one format for every weight matrix, such as "q4_k" or "f16".
        method: "fast", the only method so far.
        overrides: Formats for chosen weight matrices, by GGUF name or glob pattern: {"blk.*.ffn_down.weight": "q8_0"}.
            The first pattern that matches wins.
        imatrix: Must be None: importance matrices are not supported.

    Raises:
        OSError: A file is missing or cannot be read, fetched or written.
        ValueError: An argument is not accepted, or the model is malformed or not supported.
    """
    if imatrix is not None:
        raise ValueError(f"imatrix is {str(imatrix)!r}; importance matrices are not supported, so it must be None")
    return Conversion(model, out, type, method, overrides).run()


@dataclass(frozen=True)
class _Step:
    source: SourceTensor
    info: TensorInfo
    fallback_from: str | None


class Conversion:
    """A checked plan. All that can be known without reading the weights is refused before `run` writes a byte."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        out: str | os.PathLike[str],
        type: str,
        method: str,
        overrides: Mapping[str, str] | None = None,
    ) -> None:
        self._type = _accepted_type("type", type, list(mixes.mixes()))
        self._method = _accepted("method", method, list(METHODS.names))
        if overrides is not None and not isinstance(overrides, Mapping):
            raise TypeError(f"overrides is {overrides!r}; expected a mapping from tensor names to formats")
        chosen = {
            pattern: _accepted_type(f"the override for {pattern!r}", format, mixes.format_names())
            for pattern, format in (overrides or {}).items()
        }
        self._out = Path(out)
        if self._out.is_dir() or os.fspath(out).endswith(os.sep):
            raise IsADirectoryError(f"the output {os.fspath(out)} is a folder; expected the name of a file")
        if not self._out.parent.is_dir():
            raise FileNotFoundError(f"cannot write {self._out}: the folder {self._out.parent} does not exist")
        self._source = open_source(model)
        _refuse_overwriting(self._source, self._out)
        self._steps = _plan(self._source, mixes.mixes()[self._type], chosen)

    @property
    def infos(self) -> list[TensorInfo]:
        """The tensors that `run` will write."""
        return [step.info for step in self._steps]

    def run(self, on_tensor: Callable[[TensorReport], None] | None = None) -> Report:
        """Writes the file, calling `on_tensor` after each tensor."""
        source_bytes = sum(path.stat().st_size for path in self._source.weight_files)
        reports = []
        with Writer(self._out, self._metadata(), self.infos) as writer:
            for step in self._steps:
                reports.append(self._write(step, writer))
                if on_tensor:
                    on_tensor(reports[-1])
        return Report(
            path=self._out,
            architecture=self._source.metadata["general.architecture"],
            type=self._type,
            source_bytes=source_bytes,
            output_bytes=self._out.stat().st_size,
            tensors=tuple(reports),
            notes=tuple(self._source.notes),
        )

    def _metadata(self) -> dict[str, Any]:
        metadata = {**self._source.metadata, "general.quantization_version": np.uint32(GGML_QUANT_VERSION)}
        metadata.pop("general.file_type", None)
        if (file_type := mixes.file_type(self._type)) is not None:
            metadata["general.file_type"] = np.uint32(file_type)
        return metadata

    def _write(self, step: _Step, writer: Writer) -> TensorReport:
        """One tensor's whole life, so that its memory is free before the next is read."""
        info, weights = step.info, step.source.read()
        if isinstance(weights, np.ndarray) and step.source.format in FLOAT_FORMATS:
            try:
                stored = nb.quantize(weights, info.format, method=self._method)
            except ValueError as problem:
                raise ValueError(f"{step.source.origin}: {problem}") from problem
            error = relative_error(stored, weights)
            writer.write(stored)
        else:
            error = 0.0
            writer.write(weights)
        return TensorReport(info.name, tuple(info.shape), info.format, info.nbytes, error, step.fallback_from)


def _accepted(what: str, value: object, choices: list[str]) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{what} is {value!r}; expected a string, one of {', '.join(choices)}")
    if value.lower() not in choices:
        raise ValueError(f"{what} is {value!r}; expected one of {', '.join(choices)}")
    return value.lower()


def _accepted_type(what: str, value: object, choices: list[str]) -> str:
    if isinstance(value, str) and any(info.name == value.lower() and not info.in_gguf for info in formats()):
        raise ValueError(f"{what} is {value!r}, a format that GGUF cannot hold; expected one of {', '.join(choices)}")
    return _accepted(what, value, choices)


def _refuse_overwriting(source: Source, out: Path) -> None:
    for path in (*source.weight_files, *source.other_files):
        if out.exists() and out.samefile(path):
            raise ValueError(f"the output {out} is the same file as the input {path}; choose another path")


def _plan(source: Source, mix: mixes.Mix, overrides: Mapping[str, str]) -> list[_Step]:
    outline = mixes.Outline.of(Fields(source.metadata, "metadata"), (tensor.name for tensor in source.tensors))
    matrices = [tensor.name for tensor in source.tensors if mixes.is_weight_matrix(tensor.name, tensor.shape)]
    wanted = {name: mix.format_for(name, outline) for name in matrices}
    for pattern, format in reversed(list(overrides.items())):
        matched = [name for name in matrices if fnmatchcase(name, pattern)]
        if not matched:
            raise ValueError(
                f"the override {pattern!r} matches no weight matrix; "
                "expected a GGUF name or a glob pattern, such as 'blk.*.ffn_down.weight'"
            )
        wanted.update(dict.fromkeys(matched, format))

    steps = []
    for tensor in source.tensors:
        format = mixes.fit(wanted[tensor.name], tensor.shape[-1]) if tensor.name in wanted else tensor.format
        if tensor.format not in (*FLOAT_FORMATS, format):
            raise ValueError(
                f"{tensor.origin} is already quantized ({tensor.format}), and converting it to {format} would add to "
                f"its error; expected the original weights: {', '.join(FLOAT_FORMATS)}"
            )
        fallback_from = wanted[tensor.name] if wanted.get(tensor.name, format) != format else None
        steps.append(_Step(tensor, TensorInfo.of(tensor.name, format, tensor.shape), fallback_from))
    return steps
