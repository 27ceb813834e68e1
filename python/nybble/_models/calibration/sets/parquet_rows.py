"""Reads the chosen rows of a Parquet file, and no row group or column that they do not need."""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path
from typing import BinaryIO

import pyarrow
from pyarrow.parquet import ParquetFile

from nybble._models.calibration.sets.choice import Choice
from nybble._models.calibration.sets.documents import COLUMNS, Document, check_columns, document_of
from nybble._models.conversion import limits
from nybble._text import blaming

_BATCH_ROWS = 64
_BUFFER_BYTES = 1 << 20


def read(path: Path, file: BinaryIO, choice: Choice) -> list[Document]:
    try:
        table = ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
        with blaming(path):
            check_columns(table.schema_arrow.names)
        documents = (document_of(row, f"{path}, row {index + 1}") for index, row in _rows(path, table, choice))
        return [document for document in documents if document]
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise ValueError(f"{path} is a damaged or incomplete Parquet file: {error}") from error


def _rows(path: Path, table: ParquetFile, choice: Choice) -> Iterator[tuple[int, object]]:
    columns = [name for name in table.schema_arrow.names if name in COLUMNS]
    counts = [table.metadata.row_group(group).num_rows for group in range(table.num_row_groups)]
    chosen, read_rows, read_bytes = choice.rows(sum(counts)), 0, 0

    def among(start: int, count: int) -> list[int]:
        return chosen[bisect_left(chosen, start) : bisect_left(chosen, start + count)]

    for group, (start, count) in enumerate(zip(accumulate(counts, initial=0), counts, strict=False)):
        if not (wanted := among(start, count)):
            continue
        if (read_rows := read_rows + wanted[-1] + 1 - start) > limits.SET_ROWS:
            raise _too_large(path, f"{limits.SET_ROWS} rows")
        for batch in table.iter_batches(_BATCH_ROWS, [group], columns, use_threads=False):
            if (read_bytes := read_bytes + batch.nbytes) > limits.SET_BYTES:
                raise _too_large(path, f"{limits.SET_BYTES >> 20} MiB")
            for index in among(start, len(batch)):
                yield index, batch.slice(index - start, 1).to_pylist()[0]
            if (start := start + len(batch)) > wanted[-1]:
                break


def _too_large(path: Path, limit: str) -> ValueError:
    return ValueError(f"{path}: the row groups to read have more than {limit}, the limit; take a part of the set")
