"""Writes an importance file as llama-imatrix does, from the sums that calibration took."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import nybble as nb
from nybble._gguf import PathLike
from nybble._gguf.shard_names import whole_name
from nybble._models.conversion import importance, overwriting
from nybble._models.conversion.outputs import check_output, refuse_overwriting
from nybble._system.files import folded

Sums = tuple[NDArray[np.float32], NDArray[np.float32]]
"""The sums of each column's squared inputs, with a row for each expert, and a column of the counts of their tokens."""

_MEASURED_ON = "nybble.imatrix.source_fingerprint"
"""A conversion has its fingerprint under another key, so that neither kind of file is taken for the other."""


class ImportanceOutput:
    """The constructor refuses a path that is `out`, one of its shards or one of the others that the run needs."""

    def __init__(self, path: PathLike, out: Path, others: Sequence[Path], *, overwrite: bool) -> None:
        self.path, self._overwrite = check_output(path), overwrite
        own = Path(os.path.realpath(self.path))
        names = {folded(own), folded(own.with_name(whole_name(own.name) or own.name))}
        for taken in (out, *others):
            if names & {
                folded(Path(os.path.realpath(taken))),
                folded(Path(os.path.realpath(taken.parent), taken.name)),
            }:
                raise ValueError(f"the importance file {self.path} has a name that the output {out} needs")

    def check_inputs(self, inputs: Sequence[PathLike]) -> None:
        refuse_overwriting(inputs, self.path)

    def check_replaceable(self, fingerprint: str | None = None) -> None:
        """Refuses a file that nybble did not measure on this source. Without a fingerprint, any source passes."""
        if self._overwrite or not self.path.exists():
            return
        recorded = None
        with suppress(ValueError, OSError):
            recorded = nb.load(self.path).metadata.get(_MEASURED_ON)
        if not isinstance(recorded, str) or fingerprint not in (None, recorded):
            raise FileExistsError(
                f"{self.path} exists, and is not an importance file that nybble made for this model; "
                f"{overwriting.ADVICE}"
            )

    def write(self, sums: Mapping[str, Sums], text: PathLike, windows: Sequence[int], fingerprint: str) -> None:
        """`windows` has their number and their length."""
        tensors: dict[str, NDArray[np.float32]] = {}
        for name, (squares, counts) in sorted(sums.items()):
            if not np.isfinite(squares).all():
                raise ValueError(f"the inputs of {name} overflow in calibration; the model's weights are not sound")
            tensors |= {f"{name}.in_sum2": squares, f"{name}.counts": counts}
        metadata = {
            "general.type": "imatrix",
            importance.DATASETS_KEY: [importance.base_name(os.fspath(text))],
            importance.CHUNKS_KEY: np.uint32(windows[0]),
            "imatrix.chunk_size": np.uint32(windows[1]),
            _MEASURED_ON: fingerprint,
        }
        with overwriting.claimed(self.path, lambda: self.check_replaceable(fingerprint)):
            nb.save(self.path, tensors, metadata)
