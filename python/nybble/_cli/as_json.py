"""The output of `--json`."""

import json
import math
from typing import Any

import numpy as np


def print_json(document: object) -> None:
    print(json.dumps(_plain(document), indent=2, allow_nan=False))


def _plain(value: Any) -> Any:
    """JSON has no NaN, no infinity and no bytes that are not text: they become "nan", "inf", "-inf" and "\\xff"."""
    if isinstance(value, str):
        return value.encode(errors="surrogateescape").decode(errors="backslashreplace")
    if isinstance(value, float | np.floating):
        return float(str(value)) if math.isfinite(value) else str(value)  # An f32 keeps its shortest decimal.
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind != "f":
        return value.tolist()
    if isinstance(value, list | tuple | np.ndarray):
        return [_plain(item) for item in value]
    return {_plain(key): _plain(item) for key, item in value.items()} if isinstance(value, dict) else value
