"""Lets a conversion replace only an earlier conversion of the same source, which it knows by a fingerprint."""

import hashlib
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import nybble as nb
from nybble._models.conversion.source import Source

FINGERPRINT_KEY = "nybble.source_fingerprint"
UNKNOWN_FINGERPRINT = "0" * 64
"""A stand-in for the fingerprint while sizes are planned. It takes as much room in a file as a real one."""

# Converted files store their fingerprints, so changing this size would make them all unrecognizable.
_SPAN_BYTES = 64 << 20
_READ_BYTES = 256 << 10
# A conversion's shard has the fingerprint right after its split keys. The 12 bytes are a string's type and length.
_SHARD_START = re.compile(rb"GGUF.*split\.no.*%b.{12}([0-9a-f]{64})" % re.escape(FINGERPRINT_KEY.encode()), re.DOTALL)
_SHARD_START_BYTES = 256
ADVICE = "choose another name, or replace it with --force (in Python, overwrite=True)"


class Fingerprint:
    """A SHA-256 over every byte of the source's files but its card, which other threads take until this is closed.

    Paths and times do not count: a copy is the same. A sample of the bytes would not do, since a fine-tuned model may
    differ from its base in a few rows.
    """

    def __init__(self, source: Source) -> None:
        files = (*source.weight_files, *source.other_files)
        spans = [(path, start) for path in files for start in range(0, path.stat().st_size, _SPAN_BYTES)]
        self._pool = ThreadPoolExecutor(nb.get_num_threads())
        self._digests = [self._pool.submit(_digest, span) for span in spans]

    def is_ready(self) -> bool:
        return all(digest.done() for digest in reversed(self._digests))

    def wait(self) -> str:
        return hashlib.sha256(b"".join(digest.result() for digest in self._digests)).hexdigest()

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


def _digest(span: tuple[Path, int]) -> bytes:
    path, start = span
    digest = hashlib.sha256()
    with path.open("rb") as file:
        file.seek(start)
        for _ in range(_SPAN_BYTES // _READ_BYTES):
            digest.update(file.read(_READ_BYTES))
    return digest.digest()


def check_replaceable(out: Path, origin: str, fingerprint: str | None, *, is_shard: bool) -> None:
    """Refuses a file that was not converted from the source. Without a fingerprint, any conversion passes."""
    if not out.exists():
        return
    recorded = None
    with suppress(ValueError, OSError):
        recorded = _recorded_in_shard(out) if is_shard else _recorded_in_whole(out)
    if not isinstance(recorded, str):
        raise FileExistsError(f"{out} exists, and does not say that it was converted from {origin}; {ADVICE}")
    if fingerprint not in (None, recorded):
        raise FileExistsError(
            f"{out} exists, and was converted from another model than {origin}, or before that one changed; {ADVICE}"
        )


def _recorded_in_whole(path: Path) -> object:
    file = nb.load(path)  # Splitting copies the key, and replacing one shard with a whole file would spoil the others.
    return file.metadata.get(FINGERPRINT_KEY) if len(file.paths) == 1 else None


def _recorded_in_shard(path: Path) -> str | None:
    """Each shard answers for itself. The reader would need the whole set, and would give only the first one's keys."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        match = _SHARD_START.match(file.read(_SHARD_START_BYTES))
    return match[1].decode() if match else None


@contextmanager
def claimed(out: Path, check: Callable[[], None]) -> Iterator[None]:
    """Guards the moment when a finished file gets its name, since another file may have appeared during the work.

    A free name is taken with an empty file, so that of two conversions that finish together only one gets it. For a
    name that is taken, `check` decides.
    """
    target, is_ours = out.resolve(), False
    with suppress(FileExistsError):
        target.touch(exist_ok=False)
        is_ours = True
    try:
        if not is_ours:
            check()
        yield
    except BaseException:
        if is_ours and not target.stat().st_size:
            target.unlink()
        raise
