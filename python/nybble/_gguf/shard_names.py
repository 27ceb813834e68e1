"""The names of a split model's files, as llama.cpp spells them: NAME-00001-of-00003.gguf."""

import re
from pathlib import Path

MOST_SHARDS = 4096
"""The most that the reader opens."""
_SHARD = re.compile(r"(.*)-[0-9]{5}-of-([0-9]{5})\.gguf", re.DOTALL)


def shard_names(whole: str, count: int) -> list[str]:
    """The names of the shards of a model whose single file would be named `whole`."""
    return _numbered(whole.removesuffix(".gguf"), count)


def whole_name(name: str) -> str | None:
    """The name that a shard's model would have as a single file, or None if this is not the name of a shard."""
    return f"{match[1]}.gguf" if (match := _SHARD.fullmatch(name)) else None


def fellow_shards(name: str) -> list[str]:
    """The names of all the files of the model that a file belongs to, as far as its name tells."""
    match = _SHARD.fullmatch(name)
    return _numbered(match[1], int(match[2])) if match else [name]


def existing_shards(whole: Path) -> list[Path]:
    """The files in its folder that are named as shards of `whole`, of any count."""
    name = f"{whole.name.removesuffix('.gguf')}.gguf"
    return sorted(path for path in whole.parent.glob("*-of-*.gguf") if whole_name(path.name) == name)


def _numbered(stem: str, count: int) -> list[str]:
    return [f"{stem}-{number:05}-of-{count:05}.gguf" for number in range(1, count + 1)]
