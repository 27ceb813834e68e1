"""The names of a split model's files, as llama.cpp spells them: NAME-00001-of-00003.gguf."""

import os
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
    """The files in its folder that are named as shards of `whole`, of any count.

    The file system decides whether a file has such a name, since it may not tell capitals from small letters.
    """
    shards = (_SHARD.fullmatch(path.name) for path in whole.parent.glob("*-of-*.gguf"))
    endings = {shard.string[shard.end(1) :] for shard in shards if shard}
    return sorted(filter(os.path.lexists, (whole.with_name(whole.name.removesuffix(".gguf") + end) for end in endings)))


def _numbered(stem: str, count: int) -> list[str]:
    return [f"{stem}-{number:05}-of-{count:05}.gguf" for number in range(1, count + 1)]
