"""Checks a conversion's arguments and inputs, then streams it."""

import hashlib
import inspect
import math
import os
from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from gguf import GGML_QUANT_VERSION

from nybble._conversion.report import ConversionReport, TensorReport
from nybble._dtypes import FLOAT_FORMATS
from nybble._gguf import PathLike, start_file, without_split_keys
from nybble._gguf.hub import is_file_id, local_path
from nybble._models.conversion import coverage, effects, importance, mixes, overwriting, splitting, work_folder
from nybble._models.conversion.budget import Budget
from nybble._models.conversion.description import size_label
from nybble._models.conversion.destination import Destination
from nybble._models.conversion.importance_output import ImportanceOutput
from nybble._models.conversion.locate import is_hub_id, open_source, original_files
from nybble._models.conversion.low_bits import refuse_blind_rounding
from nybble._models.conversion.options import Options, is_auto
from nybble._models.conversion.plan import plan
from nybble._models.conversion.source import Shapes
from nybble._models.conversion.streaming import Quantizing, reports_of, stream
from nybble._models.conversion.user_keys import typed_keys
from nybble._models.defaults import CALIBRATION_TOKENS, METHOD, TYPE
from nybble._models.waiting import interruptible
from nybble._models.work import Progress, Step, Tell, Work

if TYPE_CHECKING:
    from nybble._models.calibration.study import Study

_MIXED = "mixed"
_Result = TypeVar("_Result")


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
    original: PathLike | None = None,
    size: int | str | None = None,
    overwrite: bool = False,
    requantize: bool = False,
    metadata: Mapping[str, object] | None = None,
    dry_run: bool = False,
    split_size: int | str | None = None,
    revision: str | None = None,
    save_imatrix: PathLike | None = None,
    device: str = "cpu",
) -> ConversionReport:
    """Quantizes a model and writes it, with its tokenizer, as a GGUF file that llama.cpp can run.

    Memory holds a few matrices, or with `calibrate` or `size` one layer. Those two need the `models` extra. They keep
    activations and their saved work beside the output, and the same call resumes one that was interrupted. An old
    output is replaced only when all of the new one has been written. The report's notes name any argument that had no
    effect.

    Args:
        model: A Hugging Face id, a model folder with safetensors weights, or a GGUF file of any architecture.
            A GGUF file on Hugging Face is "OWNER/REPO/FILE.gguf".
        out: The file to write.
        type: A llama.cpp mix such as "q4_k_m", or one format for every weight matrix, such as "q4_k" or "f16".
            Below 2.5 bits it needs `imatrix` or `calibrate`, unless the weights are ternary or binary already.
        method: "best" or "fast", as for `quantize`.
        overrides: Formats for chosen weight matrices, by GGUF name or glob pattern: {"blk.*.ffn_down.weight": "q8_0"}.
            The first pattern that matches wins.
        imatrix: A file from llama-imatrix, of either kind, by which to weight the error.
        calibrate: A file of plain text, JSON Lines or Parquet. The model is run on it, and rounding errors are made up
            for where they matter. With "auto" the model writes its own text, unless a file has that name.
        calibration_tokens: The most of that text to use.
        original: For `calibrate` and `size` with a float GGUF file of an architecture that nybble does not run, the
            folder or Hugging Face id of the model that it was converted from.
        size: The most bytes, as a number or as text such as "90MB". Each weight matrix that is not overridden then
            gets its format from its measured effect on the output, and not from `type`.
        overwrite: Whether to replace a file that is not an earlier conversion of this model.
        requantize: Whether a tensor that is quantized already may get another format, which adds to its error.
        metadata: Keys to set in the output. One that the model has keeps its type; others are typed as by `save`.
        dry_run: Whether to write nothing. The report has the formats and the exact sizes, and no errors.
        split_size: The most bytes of one file, as for `size`. A larger output becomes shards, OUT-00001-of-00003.gguf
            and so on, which replace an earlier conversion in any number of files.
        revision: The branch, tag or commit of a model on Hugging Face.
        save_imatrix: With `calibrate`, a file to write for llama-quantize's or nybble's `--imatrix`.
        device: Where calibration and the search run: "cpu", "cuda" or one GPU, such as "cuda:1".

    Raises:
        FileExistsError: `out` is such a file.
        MemoryError: Running the model would take more memory than there is.
        OSError: A file is missing or cannot be read, fetched or written.
        RuntimeError: The device cannot be used.
        ValueError: An argument is not accepted, or an input is malformed or not supported.
    """
    arguments, parameters = dict(locals()), inspect.signature(convert).parameters
    given = {name: name for name in effects.MAY_BE_IDLE if arguments[name] != parameters[name].default}
    return Conversion(**arguments, given=given).run()


class Conversion:
    """A conversion, planned and checked. Any fault that shows without reading the weights is refused before `run`.

    It takes the arguments of `convert`. `given` has those that the user chose, each with the name that the user knows.
    """

    def __init__(
        self, model: PathLike, out: PathLike, *arguments: Any, given: Mapping[str, str] | None = None, **keywords: Any
    ) -> None:
        bound = inspect.signature(convert).bind(model, out, *arguments, **keywords)
        bound.apply_defaults()
        self._options = options = Options(bound.arguments)
        self._given, self._type = given or {}, options.type if options.most_bytes is None else _MIXED
        splits = options.split_bytes is not None
        self._destination = Destination(out, os.fspath(model), splits=splits, overwrite=options.overwrite)
        self._work_folder = work_folder.folder_for(self._destination.path)
        self._importance_output = None
        if options.save_imatrix is not None:
            self._importance_output = ImportanceOutput(
                options.save_imatrix, self._destination.path, [self._work_folder], overwrite=options.overwrite
            )
        if options.device != "cpu" and (options.calibrate is not None or options.most_bytes is not None):
            from nybble._models.calibration.gpu import torch_device  # torch takes seconds to import.

            torch_device(options.device)
        imatrix = None if options.imatrix is None else local_path(options.imatrix)
        extras = [path for path in (imatrix, options.calibrate) if path is not None]
        files = [path for path in extras if not is_auto(path)]
        for path in files:
            Path(path).stat()  # A mistyped name should not wait for a download.
        self._check_inputs([] if options.original is None else original_files(options.original))
        if not options.dry_run and (is_hub_id(model) or is_file_id(model) or options.original is not None):
            self._check_replaceable()  # Nor should the refusal to replace a file.

        is_sized = options.most_bytes is not None
        self._source = source = open_source(model, options.revision, self._check_shapes)
        self._check_inputs((*source.files, *files))
        self._items = plan(source, mixes.mixes()[options.type], options.overrides, bool(extras), options.requantize)
        if not extras:
            refuse_blind_rounding(item for item in self._items if not (is_sized and item.is_free))
        self._importance: dict[str, importance.Importance] = {}
        self._importance_keys: dict[str, object] = {}
        if imatrix is not None:
            needed = [item for item in self._items if item.rounds or (is_sized and item.is_free)]
            shapes = {tensor.name: tensor.shape for tensor in source.tensors}
            self._importance = importance.read_importance(imatrix, shapes, coverage.required(source, needed))
            if any(item.info.name in self._importance for item in needed):
                self._importance_keys = importance.importance_keys(imatrix)
        self._metadata = self._output_metadata()
        self._budget = None
        if options.most_bytes is not None:
            start_file(self._destination.path, self._metadata, ()).close()  # A bad key should not wait for the trials.
            self._budget = Budget(options.most_bytes, self._items, self._metadata, bool(extras), options.split_bytes)
        self._study: Study | None = None
        has_use = self._importance_output or any(item.rounds for item in self._items)
        if is_sized or (options.calibrate is not None and has_use):
            from nybble._models.calibration import study

            self._study = study.Study(
                source,
                options.calibrate,
                options.calibration_tokens,
                self._destination.path.parent,
                options.device,
                options.original,
            )
            self._check_inputs(self._study.original_files)
            if options.calibrate is not None and self._study.unmatched:
                self._keep_from_low_bits(self._study.unmatched)
            self._study.sums = {} if self._importance_output else None
            budget = self._budget
            self._study.estimate(budget.typical if budget else self._items, budget.formats() if budget else None)
            if budget:  # A dry run measures too.
                self._study.needs.check_memory()
        if not options.dry_run:
            self._check_replaceable()
            self._check_room()
        self.files: list[splitting.PlannedFile] = []
        """The files of the output, once it has run."""

    def run(self, progress: Progress = lambda done, what: None, tell: Tell | None = None) -> ConversionReport:
        """`tell` gets what the user should know while the run lasts. Without it, the report has what still holds."""
        told: list[str] = []
        if tell and self._study and not self._options.dry_run:
            tell(self._study.needs.describe("this"))
        options, weighted = self._options, list(self._importance)
        source_bytes = sum(path.stat().st_size for path in self._source.weight_files)
        if options.method == "best":
            self._importance = importance.output_importance(self._source) | self._importance
        if options.dry_run:
            tensors, notes = self._rehearse(progress)
        else:
            with closing(overwriting.Fingerprint(self._source)) as fingerprint:
                tensors, notes = self._write(fingerprint, progress, tell or told.append), told
        is_sized, is_matched = self._budget is not None, bool(self._study and self._study.original_files)
        used = ("calibrate", "calibration_tokens", "device") if self._importance_output else ()
        given = {option: name for option, name in self._given.items() if option not in used}
        return ConversionReport(
            path=self.files[0].path,
            architecture=self._source.architecture,
            type=self._type,
            source_bytes=source_bytes,
            output_bytes=sum(file.nbytes for file in self.files),
            tensors=tuple(tensors),
            notes=(
                *self._source.notes,
                *(self._study.notes if self._study else ()),
                *effects.version_notes(self._items),
                *effects.quantized_source_notes(self._items),
                *coverage.notes(self._items, weighted),
                *effects.unmatched_notes(self._items, self._study.unmatched if self._study else ()),
                *effects.idle_notes(
                    self._items,
                    given,
                    list(options.overrides),
                    weighted,
                    method=options.method,
                    sized=is_sized,
                    matched=is_matched,
                ),
                *splitting.oversize_notes(self.files, options.split_bytes),
                *self._destination.notes(self.files, dry_run=options.dry_run),
                *notes,
            ),
            shards=tuple(file.path for file in self.files) if len(self.files) > 1 else (),
        )

    def _keep_from_low_bits(self, unmatched: Collection[str]) -> None:
        size, split_bytes = self._options.most_bytes, self._options.split_bytes
        fixed = (item for item in self._items if size is None or not item.is_free)
        refuse_blind_rounding((item for item in fixed if item.info.name in unmatched), are_unmatched=True)
        if size is not None:
            self._budget = Budget(size, self._items, self._metadata, True, split_bytes, unmatched)

    def _output_metadata(self) -> dict[str, Any]:
        metadata = without_split_keys(self._source.metadata.values)
        if "general.size_label" not in metadata:
            metadata["general.size_label"] = size_label(self._source.tensors)
        metadata["general.quantization_version"] = np.uint32(GGML_QUANT_VERSION)
        metadata[overwriting.FINGERPRINT_KEY] = overwriting.UNKNOWN_FINGERPRINT
        metadata.pop("general.file_type", None)
        if self._type != _MIXED and (file_type := mixes.file_type(self._type)) is not None:
            metadata["general.file_type"] = np.uint32(file_type)
        if self._importance_keys:
            metadata = {key: value for key, value in metadata.items() if not key.startswith(importance.KEYS_PREFIX)}
            metadata |= self._importance_keys
        return metadata | typed_keys(self._options.metadata, metadata)

    def _check_shapes(self, shapes: Shapes) -> None:
        """A dry run without a size does not run the model, and a float type may have no use for calibration."""
        options = self._options
        calibrates = options.calibrate is not None and options.type not in FLOAT_FORMATS
        if options.most_bytes is not None or (calibrates and not options.dry_run):
            from nybble._models.calibration.needs import check_shapes

            check_shapes(shapes, with_moments=calibrates and options.device == "cpu")

    def _check_inputs(self, inputs: Sequence[PathLike]) -> None:
        self._destination.check_inputs(inputs)
        if self._importance_output:
            self._importance_output.check_inputs(inputs)

    def _check_replaceable(self, fingerprint: str | None = None) -> None:
        self._destination.check_replaceable(fingerprint)
        if self._importance_output:
            self._importance_output.check_replaceable(fingerprint)

    def _check_room(self) -> None:
        if self._study:
            work_folder.check_folder(self._work_folder)
            self._study.needs.check_memory()
            self._study.needs.check_disk(self._work_folder)

    def _rehearse(self, progress: Progress) -> tuple[list[TensorReport], list[str]]:
        """Does all that comes before the first tensor is written. Gives the tensors, and notes on a real run."""
        notes = [self._study.needs.describe("a real run")] if self._study else []
        self._settle_files(Work(progress, self._study.seconds_left(calibrating=False) if self._study else 0))
        with ExitStack() as stack:
            splitting.OpenFiles(self.files, stack)
        for check in (self._check_replaceable, self._check_room):
            try:
                check()
            except (OSError, MemoryError) as error:
                notes.append(f"a real run would be refused: {error}")
        return [report for item in self._items for report in reports_of(item, math.nan)], notes

    def _write(self, fingerprint: overwriting.Fingerprint, progress: Progress, tell: Tell) -> list[TensorReport]:
        is_checked = False

        def check_and_show(done: float, what: str) -> None:
            """Refuses to replace another model's conversion as soon as that can be known, and not after the work."""
            nonlocal is_checked
            if not is_checked and (is_checked := fingerprint.is_ready()):
                self._check_replaceable(fingerprint.wait())
            progress(done, what)

        study, options = self._study, self._options
        with ExitStack() as stack:
            if study:
                self._check_replaceable(fingerprint.wait())
                stack.enter_context(study.resuming(self._work_folder, fingerprint.wait(), self._terms(), tell))
                sizes, running = study.needs.streaming_seconds(), study.seconds_left(calibrating=True)
            else:
                sizes, running = {item.info.name: math.prod(item.info.shape) for item in self._items}, 0
            work = Work(check_and_show, running + sum(sizes.values()))
            self._settle_files(work)
            ranks, items = self._ranks(), {item.info.name: item for item in self._items}
            steps = study.calibrate(items) if study and study.calibrates else iter(())
            finished = stack.enter_context(closing(_results(steps, work)))
            how = Quantizing(
                options.method, self._importance, lambda name: next(finished) if name in ranks else None, options.device
            )
            opened = splitting.OpenFiles(self.files, stack)
            tensors = stream(
                self._items, how, opened.write, lambda name, share: work.advance(Step(share * sizes[name], name))
            )
            next(finished, None)  # Calibration ends after its last tensor.
            if self._importance_output and study and options.calibrate is not None:
                self._importance_output.write(study.sums or {}, options.calibrate, study.windows, fingerprint.wait())
            self._destination.commit(opened, fingerprint.wait())
        return tensors

    def _terms(self) -> tuple[object, ...]:
        """All that the options have to do with the tensors' bytes. Work that was saved on other terms is of no use."""
        planned = [(item.info.name, item.info.format, item.source.format, item.is_scaled) for item in self._items]
        weighted = {name: hashlib.sha256(values.tobytes()).hexdigest() for name, values in self._importance.items()}
        return planned, self._options.method, weighted, self._budget.terms() if self._budget else None

    def _settle_files(self, work: Work) -> None:
        """Chooses the formats that were left to a size, puts the tensors in order, and deals them out to the files."""
        if self._study and (self._budget or not self._options.dry_run):
            self._study.write_text(work)
        if self._study and self._budget:
            measured = self._study.measure(self._budget.formats(), self._importance, self._options.method)
            self._items = self._budget.choose(dict(_results(measured, work)))
        ranks = self._ranks()
        self._items.sort(key=lambda item: ranks.get(item.info.name, -1))  # A file takes tensors as they become ready.
        infos = [info for item in self._items for info in item.infos]
        self.files = splitting.plan_files(self._destination.path, self._metadata, infos, self._options.split_bytes)

    def _ranks(self) -> dict[str, int]:
        """The matrices that calibration makes, each with its place in their order."""
        names = self._study.order() if self._study and self._study.calibrates else []
        rounded = {item.info.name for item in self._items if item.rounds}
        return {name: rank for rank, name in enumerate(names) if name in rounded}


def _results(items: Iterator[Step | _Result], work: Work) -> Generator[_Result, None, None]:
    """Counts the steps that come between the results."""
    with closing(interruptible(items)) as made:
        for item in made:
            if isinstance(item, Step):
                work.advance(item)
            else:
                yield item
