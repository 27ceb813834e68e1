"""Reads a user's file as plain text or as a data set. Its content tells which, and its name where that leaves doubt."""

import gzip
import zlib
from pathlib import Path

from nybble._models.calibration.sets import json_rows
from nybble._models.calibration.sets.choice import Choice
from nybble._models.calibration.sets.decoding import TextFile
from nybble._models.calibration.sets.documents import Document
from nybble._models.conversion import limits

_GZIP = b"\x1f\x8b"
_PARQUET = b"PAR1\x15"
"""The signature, and the byte that starts the first page's header."""
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
# The files that people mistake for the data, by their first bytes.
_REFUSED = {
    b"version https://git-lfs": "a Git LFS pointer, not the file itself; fetch it with 'git lfs pull'",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard; unpack it first",
    b"\xfd7zXZ\0": "compressed with xz; unpack it first",
    b"BZh91AY": "compressed with bzip2; unpack it first",
    b"PK\3\4": "a ZIP archive; unpack it first",
    b"\xff\xff\xff\xff": "an Arrow file; export the data set with its to_parquet or to_json",
    b"ARROW1\0": "an Arrow file; export the data set with its to_parquet or to_json",
    _PARQUET: "a Parquet file inside gzip or a pipe; expected an ordinary file",
}


def read(path: Path, choice: Choice) -> str | list[Document]:
    """Gives a plain text, or the documents in a set's chosen rows."""
    with path.open("rb") as file:
        start = file.peek(len(_PARQUET))
        is_parquet = start.startswith(_PARQUET) or (start.startswith(b"PAR1") and path.suffix == ".parquet")
        try:
            if is_parquet and file.seekable():
                from nybble._models.calibration.sets import parquet_rows  # Only this needs pyarrow's libraries.

                content: str | list[Document] = parquet_rows.read(path, file, choice)
            else:
                content = _read_text(
                    TextFile(path, gzip.GzipFile(fileobj=file) if start.startswith(_GZIP) else file), choice
                )
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise ValueError(f"{path} is a damaged or incomplete gzip file: {error}") from error
    if not content:
        raise ValueError(f"{path} is empty, or all its rows are; expected text for the model to read")
    return content


def _read_text(file: TextFile, choice: Choice) -> str | list[Document]:
    for start, what in _REFUSED.items():
        if file.first_bytes.startswith(start):
            raise ValueError(f"{file.path} is {what}")
    is_named = file.path.name.lower().removesuffix(".gz").endswith(_JSON_SUFFIXES)
    if is_named or json_rows.starts_set(file.start):
        return json_rows.read(file, choice)
    text = "".join(file.pieces(limits.TEXT_BYTES)).rstrip("\n")
    return "" if text.isspace() else text
