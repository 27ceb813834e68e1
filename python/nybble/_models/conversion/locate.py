"""Finds the model that a user names: a folder, a GGUF file or a Hugging Face id."""

import os
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

from nybble._gguf.hub import HUB_NAME, check_revision, hub_errors, is_file_id, local_path
from nybble._models.conversion import limits
from nybble._models.conversion.adapter.settings import CONFIG_FILE, WEIGHTS_FILE, AdapterSettings
from nybble._models.conversion.checkpoint import SETTINGS_FILES, open_checkpoint
from nybble._models.conversion.description import CARD_FILE
from nybble._models.conversion.source import Shapes, Source, open_gguf
from nybble._system.files import is_on_another_machine

_HUB_ID = re.compile(f"({HUB_NAME}/)?{HUB_NAME}", re.ASCII)
VOCABULARY_FILES = (
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model"),
    *("vocab.json", "merges.txt", "vocab.txt"),
)
"""The files from which transformers makes a tokenizer where there is no tokenizer.json."""
_ACCEPTED = "expected a model folder, a GGUF file or a Hugging Face id"


def open_source(
    model: str | os.PathLike[str], revision: str | None = None, check: Callable[[Shapes], None] = lambda shapes: None
) -> Source:
    """`check` may refuse a checkpoint by its tensors' shapes, before its weights are downloaded."""
    if not os.fspath(model):
        raise ValueError(f"the model's name is empty; {_ACCEPTED}")
    if is_file_id(model):
        return open_gguf(Path(local_path(model, revision)))
    check_revision(model, revision, is_hub_id(model))
    path = Path(model)
    if path.is_dir():
        return _open_folder(path, None, check)
    if path.exists():
        if path.suffix == ".safetensors":
            raise ValueError(f"{path} holds weights alone; give its folder, which has the config and tokenizer too")
        return open_gguf(path)
    if is_hub_id(model):
        folder = _download_settings(str(model), revision)
        if not any((folder / name).exists() for name in ("config.json", CONFIG_FILE)):
            raise FileNotFoundError(f"{model} has no config.json; a GGUF file in it is named {model}/FILE.gguf")
        return _open_folder(folder, str(model), check)
    raise FileNotFoundError(f"{path} does not exist; {_ACCEPTED}")


def is_hub_id(model: str | os.PathLike[str]) -> bool:
    """Whether a name is a Hugging Face id. A local path wins over an id of the same name."""
    looks_like_one = isinstance(model, str) and _HUB_ID.fullmatch(model) is not None
    return looks_like_one and Path(model).suffix not in (".gguf", ".safetensors") and not Path(model).exists()


def local_folder(model: str | os.PathLike[str], revision: str | None) -> tuple[Path, Callable[[list[str]], None]]:
    """The folder that has a model's settings, and a function that makes it have these files of weights too."""
    check_revision(model, revision, is_hub_id(model))
    if not is_hub_id(model):
        return Path(model), lambda _: None
    folder = _download_settings(str(model), revision)
    if not (folder / "config.json").exists():
        raise FileNotFoundError(f"{model} has no config.json; a GGUF file in it is named {model}/FILE.gguf")
    return folder, partial(_download_weights, str(model), folder)


def original_files(model: str | os.PathLike[str]) -> list[Path]:
    """The files that may be read of the model that a GGUF file was converted from. A Hugging Face id has none yet."""
    if not os.fspath(model) or not (is_hub_id(model) or Path(model, "config.json").is_file()):
        raise FileNotFoundError(
            f"the original {os.fspath(model)!r} is neither a folder with a config.json nor a Hugging Face id"
        )
    patterns = (*SETTINGS_FILES, *VOCABULARY_FILES, CARD_FILE, "*.safetensors")
    return sorted({path for pattern in patterns for path in Path(model).glob(pattern)})


def _open_folder(folder: Path, hub_id: str | None, check: Callable[[Shapes], None]) -> Source:
    adapter = AdapterSettings(folder) if (folder / CONFIG_FILE).exists() else None
    base, base_id = _base_of(adapter, hub_id) if adapter else (folder, hub_id)

    def fetch(shard_names: list[str], shapes: Shapes) -> None:
        if base_id:
            check(shapes)
        if adapter and hub_id:
            _download_weights(hub_id, folder, [WEIGHTS_FILE])
        if base_id:
            _download_weights(base_id, base, shard_names)

    return open_checkpoint(base, adapter, hub_id, fetch)


def _base_of(adapter: AdapterSettings, hub_id: str | None) -> tuple[Path, str | None]:
    """The folder of the model that an adapter changes, and its id if it is on the Hub.

    As in transformers, a local folder's own weights win over the model that the adapter names, and a repository's lose.
    """
    key = "base_model_name_or_path"
    if (adapter.folder / "config.json").exists() and not (hub_id and adapter.fields.get(key)):
        return adapter.folder, hub_id
    name = adapter.fields.text(key)
    if is_on_another_machine(name, adapter.folder):
        raise adapter.fields.invalid(key, "a folder on this machine or on the adapter's share, or a Hugging Face id")
    if name and os.path.isdir(name):
        return Path(name), None
    if len(name) > limits.NAME_BYTES or not is_hub_id(name):
        raise adapter.fields.invalid(key, "a model folder that exists, or a Hugging Face id")
    try:
        return _download_settings(name), name
    except OSError as error:
        raise OSError(f"{adapter.fields.origin}: {key}: {error}") from error


def _download_settings(model: str, revision: str | None = None) -> Path:
    """Fetches only the small files that conversion reads, into the Hugging Face cache."""
    # Imported here because it is slow to import and a local model does not need it.
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    with hub_errors(model), disable_progress_bars():
        return Path(snapshot_download(model, revision=revision, allow_patterns=[*SETTINGS_FILES, CARD_FILE]))


def _download_weights(model: str, snapshot: Path, names: list[str]) -> None:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import RemoteEntryNotFoundError

    for name in names:
        with hub_errors(model):
            try:
                hf_hub_download(model, name, revision=snapshot.name)  # A snapshot's folder is named after its commit.
            except RemoteEntryNotFoundError:
                break  # Opening the checkpoint says which file it lacks.
