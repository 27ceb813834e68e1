"""A conversion's arguments, checked before any file is opened."""

import os
import re
from collections.abc import Mapping
from typing import Any

from nybble import _core
from nybble._formats import METHODS, formats
from nybble._gguf import PathLike
from nybble._models.conversion import mixes
from nybble._models.conversion.budget import parse_size
from nybble._models.conversion.user_keys import check_keys
from nybble._runtime import device_number


class Options:
    """All the arguments of `convert`, by name. Its signature has their defaults, and its docstring their meanings."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self.overwrite, self.requantize, self.dry_run = (
            _switch(name, given[name]) for name in ("overwrite", "requantize", "dry_run")
        )
        self.revision: str | None = given["revision"]
        self.type = _accepted_type("type", given["type"], list(mixes.mixes()))
        self.method = _accepted("method", given["method"], list(METHODS.names))
        if (overrides := given["overrides"]) is not None and not isinstance(overrides, Mapping):
            raise TypeError(f"overrides is {overrides!r}; expected a mapping from tensor names to formats")
        self.overrides: dict[str, str] = {
            pattern: _accepted_type(f"the override for {pattern!r}", format, mixes.format_names())
            for pattern, format in (overrides or {}).items()
        }
        self.imatrix: PathLike | None = given["imatrix"]
        self.calibrate: PathLike | None = given["calibrate"]
        self.original: PathLike | None = given["original"]
        self.calibration_tokens: int = given["calibration_tokens"]
        self.save_imatrix: PathLike | None = given["save_imatrix"]
        self.device = _device(given["device"])
        if self.calibrate is not None and self.imatrix is not None:
            raise ValueError("calibration measures the importance itself; give a text or an importance file, not both")
        if self.calibrate is not None and self.method != "best":
            raise ValueError(f"the method is {given['method']!r}; calibration is a search, and needs 'best'")
        if self.calibrate is None and self.save_imatrix is not None:
            raise ValueError(
                "an importance file is measured on a text; give one with --calibrate (in Python, calibrate=)"
            )
        size, split_size = given["size"], given["split_size"]
        self.most_bytes = None if size is None else parse_size(size)
        self.split_bytes = None if split_size is None else parse_size(split_size, "the split size")
        if self.split_bytes == 0:
            raise ValueError(f"the split size is {split_size!r}; expected a size such as 40GB")
        self.metadata = check_keys({} if given["metadata"] is None else given["metadata"])


def _device(device: object) -> str:
    """Refuses at once a GPU that nybble cannot use. torch's own name for a device does as well as a string."""
    if str(device) != "cpu" and not re.fullmatch(r"cuda(:[0-9]+)?", str(device)):
        raise ValueError(f"the device is {device!r}; expected cpu, cuda or one GPU, such as cuda:1")
    return _core.device_name(device_number(device))


def _switch(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} is {value!r}; expected True or False")
    return value


def is_auto(calibrate: PathLike | None) -> bool:
    """Whether the model is to write its own text. A file of that name wins, and a `Path` always means a file."""
    return calibrate == "auto" and (os.path.isdir("auto") or not os.path.lexists("auto"))


def _accepted(what: str, value: object, choices: list[str]) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{what} is {value!r}; expected a string, one of {', '.join(choices)}")
    if value.lower() not in choices:
        raise ValueError(f"{what} is {value!r}; expected one of {', '.join(choices)}")
    return value.lower()


def _accepted_type(what: str, value: object, choices: list[str]) -> str:
    for info in formats():
        if isinstance(value, str) and info.name == value.lower() and info.name not in choices:
            cause = "nybble cannot quantize to" if info.in_gguf else "GGUF cannot hold"
            raise ValueError(f"{what} is {value!r}, a format that {cause}; expected one of {', '.join(choices)}")
    return _accepted(what, value, choices)
