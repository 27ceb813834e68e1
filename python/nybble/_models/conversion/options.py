"""A conversion's arguments, checked before any file is opened."""

from collections.abc import Mapping

from nybble._formats import METHODS, formats
from nybble._gguf import PathLike
from nybble._models.conversion import mixes
from nybble._models.conversion.budget import parse_size
from nybble._models.conversion.user_keys import check_keys
from nybble._models.defaults import CALIBRATION_TOKENS, METHOD, TYPE


class Options:
    """The arguments of `convert`, which describes them."""

    def __init__(
        self,
        type: str = TYPE,
        method: str = METHOD,
        overrides: Mapping[str, str] | None = None,
        imatrix: PathLike | None = None,
        *,
        calibrate: PathLike | None = None,
        calibration_tokens: int = CALIBRATION_TOKENS,
        size: int | str | None = None,
        overwrite: bool = False,
        requantize: bool = False,
        metadata: Mapping[str, object] | None = None,
        dry_run: bool = False,
        split_size: int | str | None = None,
        revision: str | None = None,
    ) -> None:
        for name, value in (("overwrite", overwrite), ("requantize", requantize), ("dry_run", dry_run)):
            if not isinstance(value, bool):
                raise TypeError(f"{name} is {value!r}; expected True or False")
        self.overwrite, self.requantize, self.dry_run, self.revision = overwrite, requantize, dry_run, revision
        self.type = _accepted_type("type", type, list(mixes.mixes()))
        self.method = _accepted("method", method, list(METHODS.names))
        if overrides is not None and not isinstance(overrides, Mapping):
            raise TypeError(f"overrides is {overrides!r}; expected a mapping from tensor names to formats")
        self.overrides = {
            pattern: _accepted_type(f"the override for {pattern!r}", format, mixes.format_names())
            for pattern, format in (overrides or {}).items()
        }
        if calibrate is not None and imatrix is not None:
            raise ValueError("calibration measures the importance itself; give a text or an importance file, not both")
        if calibrate is not None and self.method != "best":
            raise ValueError(f"the method is {method!r}; calibration is a search, and needs 'best'")
        self.imatrix, self.calibrate, self.calibration_tokens = imatrix, calibrate, calibration_tokens
        self.most_bytes = None if size is None else parse_size(size)
        self.split_bytes = None if split_size is None else parse_size(split_size, "the split size")
        if self.split_bytes == 0:
            raise ValueError(f"the split size is {split_size!r}; expected a size such as 40GB")
        self.metadata = check_keys({} if metadata is None else metadata)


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
