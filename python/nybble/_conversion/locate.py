"""Finds the model that a user names: a folder, a GGUF file or a Hugging Face id."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nybble._conversion import shards
from nybble._conversion.checkpoint import SETTINGS_FILES, Checkpoint
from nybble._conversion.source import Source, open_gguf

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_ACCEPTED = "expected a model folder, a GGUF file or a Hugging Face id"


def open_source(model: str | os.PathLike[str]) -> Source:
    if not os.fspath(model):
        raise ValueError(f"the model's name is empty; {_ACCEPTED}")
    path = Path(model)
    if path.is_dir():
        return Checkpoint(path).open()
    if path.exists():
        if path.suffix == ".safetensors":
            raise ValueError(f"{path} holds weights alone; give its folder, which has the config and tokenizer too")
        return open_gguf(path)
    if is_hub_id(model):
        return _download(str(model))
    raise FileNotFoundError(f"{path} does not exist; {_ACCEPTED}")


def is_hub_id(model: str | os.PathLike[str]) -> bool:
    """A local path wins over an id of the same name."""
    looks_like_one = isinstance(model, str) and _HUB_ID.fullmatch(model) is not None
    return looks_like_one and Path(model).suffix not in (".gguf", ".safetensors") and not Path(model).exists()


def _download(model: str) -> Source:
    """Fetches only the files that conversion reads, into the Hugging Face cache."""
    # Imported here because it is slow to import and a local model does not need it.
    from huggingface_hub import hf_hub_download, snapshot_download
    from huggingface_hub.errors import RemoteEntryNotFoundError
    from huggingface_hub.utils.tqdm import disable_progress_bars

    with _hub_errors(model), disable_progress_bars():
        folder = Path(snapshot_download(model, allow_patterns=list(SETTINGS_FILES)))
    checkpoint = Checkpoint(folder)
    for name in shards.shard_names(folder):
        with _hub_errors(model):
            try:
                hf_hub_download(model, name, revision=folder.name)  # A snapshot's folder is named after its commit.
            except RemoteEntryNotFoundError:
                break  # Opening the checkpoint says which file it lacks.
    return checkpoint.open()


@contextmanager
def _hub_errors(model: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The client passes on its HTTP library's errors, which share no base with its own.
        cause = " ".join(str(error).split())
        raise OSError(f"{model} is not a local path and could not be fetched from Hugging Face: {cause}") from error
