"""What the targets share: running one input, judging an error, and writing a case's files."""

import json
import os
import tempfile
import warnings
from contextlib import contextmanager
from pathlib import Path


class Skipped(Exception):
    """The input has gone as far as it can: it was refused as it should be, or describes no file that can be written."""


def run_once(target, data):
    """Says whether the input was accepted."""
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)  # NumPy's overflows would reach the user's terminal.
        try:
            target.check(data, Path(folder))
        except Skipped:
            return False
    return True


@contextmanager
def refusals_name(*names):
    """The reader in this block may refuse its input, but only with an error of its own that has one of these names."""
    try:
        yield
    except (ValueError, FileNotFoundError) as error:
        if not any(os.fspath(name) in str(error) for name in names):
            raise
        raise Skipped from error


@contextmanager
def building():
    """The block makes an input from a case, which a mutation may have left without meaning."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except Exception as error:
        raise Skipped from error


def write_json(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))


def damaged(data, edits):
    """An edit is a place, how many bytes go there, and the bytes that come instead."""
    result = bytearray(data)
    for place, count, new in edits:
        start = place % (len(result) + 1)
        result[start : start + abs(count)] = bytes(each % 256 for each in new)
    return bytes(result)


def as_json(metadata):
    """GGUF keys as a part of a case. The JSON in nybble's own keys is unfolded, so that mutations reach its members."""
    return {
        key: json.loads(value) if key in _EMBEDDED else value.tolist() if hasattr(value, "tolist") else value
        for key, value in metadata.items()
    }


def as_metadata(keys):
    return {key: json.dumps(value) if key in _EMBEDDED else value for key, value in keys.items() if value is not None}


_EMBEDDED = ("nybble.generation", "nybble.tokenizer")
