"""Checks a conversion's arguments and inputs, then streams it."""

import math
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from gguf import GGML_QUANT_VERSION

import nybble as nb
from nybble._conversion.report import ConversionReport, TensorReport
from nybble._dtypes import FLOAT_FORMATS
from nybble._formats import METHODS, formats
from nybble._gguf import PathLike, write_tensors
from nybble._models.conversion import effects, mixes, overwriting
from nybble._models.conversion.budget import Budget, parse_size
from nybble._models.conversion.importance import output_importance, read_importance
from nybble._models.conversion.locate import is_hub_id, open_source
from nybble._models.conversion.low_bits import method_for, refuse_blind_rounding
from nybble._models.conversion.outputs import check_output, refuse_overwriting
from nybble._models.conversion.plan import Item, plan
from nybble._models.conversion.scales import Scaled, quantize_scaled
from nybble._models.defaults import CALIBRATION_TOKENS, METHOD, TYPE
from nybble._models.waiting import interruptible
from nybble._text import blaming

if TYPE_CHECKING:
    from nybble._models.calibration.study import Study

_MIXED = "mixed"

Progress = Callable[[float, str], None]
"""A callback that is given the share of the work that is done, and what was done last."""


def convert(
    model: PathLike,
    out: PathLike,
    type: str = TYPE,
    method: str = METHOD,
    overrides: Mapping[str, str] | None = None,
    imatrix: PathLike | None = None,
    *,
    calibrate: PathLike | None = None,
    calibration_tokens: int = CALIBRATION_TOKENS,
    size: int | str | None = None,
    overwrite: bool = False,
    requantize: bool = False,
) -> ConversionReport:
    """Quantizes a model and writes it, with its tokenizer, as a GGUF file that llama.cpp can run.

    Memory holds one tensor at a time, or with `calibrate` or `size` one layer and its activations. Those two need the
    `models` extra. `out` is replaced only when the whole file has been written. The report's notes name any argument
    that had no effect.

    Args:
        model: A Hugging Face id, a model folder with safetensors weights, or a GGUF file of any architecture.
        out: The file to write.
        type: A llama.cpp mix such as "q4_k_m", or one format for every weight matrix, such as "q4_k" or "f16".
            Below 2.5 bits it needs `imatrix` or `calibrate`, unless the weights are ternary or binary already.
        method: "best" or "fast", as for `quantize`.
        overrides: Formats for chosen weight matrices, by GGUF name or glob pattern: {"blk.*.ffn_down.weight": "q8_0"}.
            The first pattern that matches wins.
        imatrix: A file from llama-imatrix, of either kind, by which to weight the error.
        calibrate: A text file. The model is run on it, and rounding errors are made up for where they matter.
        calibration_tokens: The most of that text to use.
        size: The most bytes, as a number or as text such as "90MB". Each weight matrix that is not overridden then
            gets its format from its measured effect on the output, and not from `type`.
        overwrite: Whether to replace a file that is not an earlier conversion of this model.
        requantize: Whether a tensor that is quantized already may get another format, which adds to its error.

    Raises:
        FileExistsError: `out` is such a file.
        OSError: A file is missing or cannot be read, fetched or written.
        ValueError: An argument is not accepted, or an input is malformed or not supported.
    """
    chosen = {
        "type": type != TYPE,
        "method": method != METHOD,
        "imatrix": imatrix is not None,
        "calibrate": calibrate is not None,
        "calibration_tokens": calibration_tokens != CALIBRATION_TOKENS,
        "requantize": requantize,
    }
    given = {name: name for name in chosen if chosen[name]}
    options = (type, method, overrides, imatrix, calibrate, calibration_tokens, size)
    return Conversion(model, out, *options, overwrite=overwrite, requantize=requantize, given=given).run()


class Conversion:
    """A conversion, planned and checked. Any fault that shows without reading the weights is refused before `run`.

    `given` has the arguments that the user chose, each with the name by which the user knows it.
    """

    def __init__(
        self,
        model: PathLike,
        out: PathLike,
        type: str = TYPE,
        method: str = METHOD,
        overrides: Mapping[str, str] | None = None,
        imatrix: PathLike | None = None,
        calibrate: PathLike | None = None,
        calibration_tokens: int = CALIBRATION_TOKENS,
        size: int | str | None = None,
        *,
        overwrite: bool = False,
        requantize: bool = False,
        given: Mapping[str, str] | None = None,
    ) -> None:
        for name, value in (("overwrite", overwrite), ("requantize", requantize)):
            if not isinstance(value, bool):
                raise TypeError(f"{name} is {value!r}; expected True or False")
        self._model, self._overwrite, self._given = os.fspath(model), overwrite, given or {}
        self._type = _accepted_type("type", type, list(mixes.mixes()))
        self._method = _accepted("method", method, list(METHODS.names))
        if overrides is not None and not isinstance(overrides, Mapping):
            raise TypeError(f"overrides is {overrides!r}; expected a mapping from tensor names to formats")
        chosen = {
            pattern: _accepted_type(f"the override for {pattern!r}", format, mixes.format_names())
            for pattern, format in (overrides or {}).items()
        }
        if calibrate is not None and imatrix is not None:
            raise ValueError("calibration measures the importance itself; give a text or an importance file, not both")
        if calibrate is not None and self._method != "best":
            raise ValueError(f"the method is {method!r}; calibration is a search, and needs 'best'")
        most_bytes = None if size is None else parse_size(size)
        self._out = check_output(out)
        extras = [path for path in (imatrix, calibrate) if path is not None]
        for path in extras:
            Path(path).stat()  # A mistyped name should not wait for a download.
        if not overwrite and is_hub_id(model):  # Nor should the refusal to replace a file.
            overwriting.check_replaceable(self._out, self._model)

        self._source = source = open_source(model)
        self._fingerprint = overwriting.UNKNOWN_FINGERPRINT
        self._patterns = list(chosen)
        refuse_overwriting((*source.files, *extras), self._out)
        has_importance = bool(extras)
        self._items = plan(source, mixes.mixes()[self._type], chosen, has_importance, requantize)
        if not has_importance:
            refuse_blind_rounding(item for item in self._items if size is None or not item.is_free)
        if size is not None:
            self._type = _MIXED
        self._budget = None if most_bytes is None else Budget(most_bytes, self._items, self._metadata(), has_importance)
        self._importance = {}
        if imatrix is not None:
            needed = [item.info.name for item in self._items if item.rounds or (self._budget and item.is_free)]
            shapes = {tensor.name: tensor.shape for tensor in source.tensors}
            self._importance = read_importance(imatrix, shapes, needed)
        self._study: Study | None = None
        if size is not None or (calibrate is not None and any(item.rounds for item in self._items)):
            from nybble._models.calibration import study  # torch takes seconds to import.

            self._study = study.Study(source, calibrate, calibration_tokens)
        if not overwrite:
            overwriting.check_replaceable(self._out, self._model)

    def run(self, progress: Progress = lambda done, what: None) -> ConversionReport:
        source_bytes = sum(path.stat().st_size for path in self._source.weight_files)
        study, budget = self._study, self._budget
        progress(0, "taking the model's fingerprint")
        self._fingerprint = overwriting.fingerprint(self._source)
        if not self._overwrite:
            overwriting.check_replaceable(self._out, self._model, self._fingerprint)
        weighted = list(self._importance)
        if self._method == "best":
            self._importance = output_importance(self._source) | self._importance
        measuring, writing = {}, {item.info.name: float(math.prod(item.info.shape)) for item in self._items}
        if study and budget:
            measuring = study.measuring_work()
        if study and study.calibrates:
            writing |= study.calibrating_work()
        done, total = 0.0, sum(measuring.values()) + sum(writing.values()) or 1

        if study and budget:
            harms = {}
            for name, harms[name] in interruptible(study.measure(budget.formats(), self._importance, self._method)):
                progress((done := done + measuring[name]) / total, f"measuring {name}")
            self._items = budget.choose(harms)
        calibrated: Iterator[Scaled] = iter(())
        ranks = {name: rank for rank, name in enumerate(study.order())} if study and study.calibrates else {}
        if study and ranks:  # The file takes its tensors as they become ready.
            self._items.sort(key=lambda item: ranks.get(item.info.name, -1))
            calibrated = interruptible(study.calibrate({item.info.name: item.info.format for item in self._items}))

        reports: list[TensorReport] = []
        infos = [info for item in self._items for info in item.infos]
        with ExitStack() as around_commit, write_tensors(self._out, self._metadata(), infos) as write:
            for item in self._items:
                reports += self._write(item, next(calibrated) if item.info.name in ranks else None, write)
                progress((done := done + writing[item.info.name]) / total, item.info.name)
            if not self._overwrite:
                around_commit.enter_context(overwriting.claimed(self._out, self._model, self._fingerprint))
        inherited = effects.quantized_source_notes(self._items)
        idle = effects.idle_notes(self._items, self._given, self._patterns, weighted, sized=budget is not None)
        return ConversionReport(
            path=self._out,
            architecture=self._source.architecture,
            type=self._type,
            source_bytes=source_bytes,
            output_bytes=self._out.stat().st_size,
            tensors=tuple(reports),
            notes=(
                *self._source.notes,
                *(study.notes if study else ()),
                *effects.version_notes(self._items),
                *inherited,
                *idle,
            ),
        )

    def _metadata(self) -> dict[str, Any]:
        metadata = {**self._source.metadata.values, "general.quantization_version": np.uint32(GGML_QUANT_VERSION)}
        metadata[overwriting.FINGERPRINT_KEY] = self._fingerprint
        metadata.pop("general.file_type", None)
        if self._type != _MIXED and (file_type := mixes.file_type(self._type)) is not None:
            metadata["general.file_type"] = np.uint32(file_type)
        return metadata

    def _write(self, item: Item, result: Scaled | None, write: Callable[[Any], None]) -> list[TensorReport]:
        """Reads, quantizes and writes one tensor with its scale, so that its memory is free before the next is read."""
        info, weights = item.info, item.source.read()
        if item.source.format in FLOAT_FORMATS or not item.keeps_format:
            weights = weights if isinstance(weights, np.ndarray) else item.source.floats()
            if result is None:
                importance = self._importance.get(info.name) if item.rounds else None
                method = method_for(self._method, item.fallback_from) if item.rounds else self._method
                quantize = partial(nb.quantize, format=info.format, method=method, importance=importance)
                with blaming(item.source.origin):
                    result = quantize_scaled(weights, info.format, quantize, item.is_scaled)
            error, scale = result.error(weights), result.scale
            write(result.stored)
        else:
            error, scale = 0.0, item.source.scale
            write(weights)
        reports = [TensorReport(info.name, info.shape, info.format, info.nbytes, error, item.fallback_from)]
        if scale is not None:
            _, own = item.infos
            write(scale.reshape(own.shape))
            reports.append(TensorReport(own.name, own.shape, own.format, own.nbytes, 0.0, None))
        return reports


def _accepted(what: str, value: object, choices: list[str]) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{what} is {value!r}; expected a string, one of {', '.join(choices)}")
    if value.lower() not in choices:
        raise ValueError(f"{what} is {value!r}; expected one of {', '.join(choices)}")
    return value.lower()


def _accepted_type(what: str, value: object, choices: list[str]) -> str:
    for info in formats():
        if isinstance(value, str) and info.name == value.lower() and info.name not in choices:
            cause = "nybble cannot quantize to" if info.in_gguf else "GGUF cannot hold"
            raise ValueError(f"{what} is {value!r}, a format that {cause}; expected one of {', '.join(choices)}")
    return _accepted(what, value, choices)
