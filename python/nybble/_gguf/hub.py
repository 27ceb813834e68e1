"""GGUF files on Hugging Face, which are named OWNER/REPO/FILE.gguf, and what all downloads share."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nybble._gguf.shard_names import MOST_SHARDS, fellow_shards

HUB_NAME = r"\w[\w.-]*"
_FILE_ID = re.compile(rf"({HUB_NAME}/{HUB_NAME})/((?:[^/.][^/]*/)*[^/]+\.gguf)", re.ASCII)


def is_file_id(path: object) -> bool:
    """Whether a name is that of a GGUF file on the Hub. A local folder wins over a repository of the same name."""
    match = _FILE_ID.fullmatch(path) if isinstance(path, str) else None
    return match is not None and not os.path.lexists(match[1])


def local_path(path: str | os.PathLike[str], revision: str | None = None) -> str:
    """Where a file is on this machine. One on the Hub is first fetched into the cache, with its fellow shards."""
    check_revision(path, revision, is_file_id(path))
    if not is_file_id(path):
        return os.fsdecode(path)
    from huggingface_hub import hf_hub_download  # It is slow to import, and a local file does not need it.

    owner, repository, name = str(path).split("/", 2)
    if len(names := fellow_shards(name)) > MOST_SHARDS:
        raise ValueError(f"{path} claims {len(names)} shards; the limit is {MOST_SHARDS}")
    with hub_errors(str(path)):
        found = Path(hf_hub_download(f"{owner}/{repository}", name, revision=revision))
        commit = found.parents[name.count("/")].name  # A snapshot's folder is named after it. A branch could move.
        for other in (other for other in names if other != name):
            hf_hub_download(f"{owner}/{repository}", other, revision=commit)
    return str(found)


def check_revision(model: str | os.PathLike[str], revision: object, is_on_hub: bool) -> None:
    if revision is None:
        return
    if not isinstance(revision, str):
        raise TypeError(f"revision is {revision!r}; expected the name of a branch, a tag or a commit")
    if not revision:
        raise ValueError("the revision is empty; expected the name of a branch, a tag or a commit")
    if not is_on_hub:
        raise ValueError(f"the revision {revision!r} needs a Hugging Face id, and {os.fsdecode(model)} is a local path")


@contextmanager
def hub_errors(model: str) -> Iterator[None]:
    """Makes any failure a FileNotFoundError, since the name may as well be a mistyped path."""
    try:
        yield
    except Exception as error:  # The client passes on its HTTP library's errors, which share no base with its own.
        cause = " ".join(str(error).split())
        raise FileNotFoundError(
            f"{model} is not a local path and could not be fetched from Hugging Face: {cause}"
        ) from error
