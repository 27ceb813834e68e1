"""`nybble inspect`: prints a GGUF file's metadata and tensors."""

from dataclasses import asdict
from typing import Any

import numpy as np
from rich import filesize

import nybble as nb
from nybble._cli.as_json import print_json
from nybble._cli.tables import print_format_totals, print_table
from nybble._text import printable, shape_text

_SHOWN_ITEMS = 4
_SHOWN_CHARACTERS = 72


def main(path: str, as_json: bool, revision: str | None) -> None:
    file = nb.load(path, revision=revision)
    infos = list(file.infos.values())
    nbytes = sum(shard.stat().st_size for shard in file.paths)
    if as_json:
        files, tensors = list(map(str, file.paths)), list(map(asdict, infos))
        print_json({"files": files, "nbytes": nbytes, "metadata": file.metadata, "tensors": tensors})
        return

    shards = f" in {len(file.paths)} shards" if len(file.paths) > 1 else ""
    print(f"{printable(path)}: {filesize.decimal(nbytes)}{shards}\n")
    print_table(("key", "value"), ([_abridged(key), _abridged(value)] for key, value in file.metadata.items()))
    print()
    rows = ([info.name, shape_text(info.shape), info.format, filesize.decimal(info.nbytes)] for info in infos)
    print_table(("tensor", "shape", "format", "size"), rows, right=("shape", "size"))
    print()
    print_format_totals(infos)


def _abridged(value: Any) -> str:
    if isinstance(value, list | np.ndarray):
        items = [f'"{_abridged(item)}"' if isinstance(item, str) else _abridged(item) for item in value[:_SHOWN_ITEMS]]
        more = f", ... ({len(value):,} items)" if len(value) > _SHOWN_ITEMS else ""
        return f"[{', '.join(items)}{more}]"
    text = str(value)
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}... ({len(text):,} characters)"
