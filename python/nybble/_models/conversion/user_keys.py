"""The metadata that a user sets. llama.cpp refuses a key of another type than it expects, so a key keeps its type."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from nybble._gguf.metadata import typed_numbers
from nybble._models.conversion.fields import is_unicode
from nybble._models.conversion.overwriting import FINGERPRINT_KEY

_ARCHITECTURE_KEY = "general.architecture"
# Examples of the types of llama-quantize's --override-kv, whose values start with one of these names and a colon.
_NAMED_TYPES = {"str": "", "int": np.int64(0), "float": np.float32(0), "bool": False}
# Examples of the types of standard keys that a file may lack, where a value such as 2 would suggest another.
_USUAL_TYPES = {
    r"general\.(tags|languages|datasets)": [""],
    r"general\.(alignment|file_type|quantization_version|.*\.count)": np.uint32(0),
    r"general\.(?!sampling\.).*": "",
    r"tokenizer\.chat_template(\..*)?|tokenizer\.ggml\.(model|pre)|quantize\.imatrix\.(file|dataset)": "",
    r".*\.rope\..*(factor|freq_base\w*|alpha|yarn_log_multiplier|yarn_beta_\w+)": np.float32(0),
    r".*(_epsilon|_softcapping|(?<!sparsity)_scale|\.attention\.(scale|clamp_kqv|max_alibi_bias))": np.float32(0),
    r"general\.sampling\.(temp|top_p|min_p|penalty_repeat|xtc_\w+|mirostat_\w+)": np.float32(0),
    r"general\.sampling\.(top_k|penalty_last_n|mirostat)": np.int32(0),
    r"tokenizer\.ggml\.(add_\w+|remove_extra_whitespaces)|clip\.(has|use)_\w+|diffusion\.shift_logits": False,
    r".*\.(attention\.causal|scaling\.finetuned|use_parallel_residual|expert_weights_norm|swin_norm|dt_b_c_rms)": False,
}


class Spelled(str):
    """A value as it was typed on the command line, which may stand for a number, a boolean or a list."""


def check_keys(settings: object) -> dict[str, Any]:
    if not isinstance(settings, Mapping) or not all(isinstance(key, str) for key in settings):
        raise TypeError(f"metadata is {settings!r}; expected a mapping from GGUF keys to values")
    for key, value in settings.items():
        if not re.fullmatch(r"[!-~]+", key):
            raise ValueError(f"{key!r} is not a GGUF key; expected ASCII without spaces, such as general.name")
        if key == FINGERPRINT_KEY or key.startswith("split."):
            raise ValueError(f"{key} cannot be set, since the conversion writes it")
        if isinstance(value, str) and not is_unicode([value]):
            raise ValueError(f"the value for {key} is not valid UTF-8")
    return dict(settings)


def typed_keys(settings: Mapping[str, Any], metadata: Mapping[str, Any]) -> dict[str, Any]:
    """The settings, each in the type that its key has in `metadata`, or usually has."""
    typed = {}
    for key, value in settings.items():
        usual = next((each for pattern, each in _USUAL_TYPES.items() if re.fullmatch(pattern, key)), None)
        example = metadata.get(key, usual)
        given = _parsed(key, value, example) if isinstance(value, Spelled) else value
        typed[key] = given if example is None else _like(example, key, given)
    _check_renaming(typed, metadata)
    return typed


def _check_renaming(settings: Mapping[str, Any], metadata: Mapping[str, Any]) -> None:
    """A model's keys are named after its architecture, so with only that name changed, no reader would find them."""
    old, new = metadata.get(_ARCHITECTURE_KEY), settings.get(_ARCHITECTURE_KEY)
    if new is None or any(key.startswith(f"{new}.") for key in (*metadata, *settings)):
        return
    for key in (key for key in metadata if key.startswith(f"{old}.")):
        raise ValueError(
            f"{_ARCHITECTURE_KEY} cannot become {new!r} alone, since keys such as {key} are named after it; "
            f"set those of {new!r} too"
        )


def _parsed(key: str, text: str, example: object) -> object:
    kind, colon, rest = text.partition(":")
    if colon and kind in _NAMED_TYPES:
        value = rest if kind == "str" else _like(_NAMED_TYPES[kind], key, _json_or_text(rest))
        return int(value) if kind == "int" else value
    return str(text) if isinstance(example, str) else _json_or_text(text)


def _json_or_text(text: str) -> object:
    with suppress(ValueError, RecursionError):
        value = json.loads(text.lower() if text.lower() in ("true", "false") else text, parse_constant=str)
        if isinstance(value, int | float | list):
            return value
    return str(text)


def _like(example: Any, key: str, value: Any) -> Any:
    """The value in the example's type, which must hold it."""
    is_list = isinstance(example, list | np.ndarray)
    dtype = _type_of(example, key)
    items = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    items = items if is_list else [items]
    if isinstance(items, list | tuple) and all(_holds(dtype, item) for item in items):
        values = list(items) if dtype is None else np.array(items, dtype)
        return values if is_list else values[0]
    one = "text" if dtype is None else "true or false" if dtype.kind == "b" else f"a number of type {dtype}"
    raise ValueError(f"the value for {key} is {value!r}; expected {f'a list in [...], each {one}' if is_list else one}")


def _type_of(example: object, key: str) -> np.dtype[Any] | None:
    """The type in which a value or its items would be written, or None for text."""
    items = example if isinstance(example, list) else [example]
    if all(isinstance(item, str) for item in items):
        return None
    dtype: np.dtype[Any] = (example if isinstance(example, np.ndarray) else typed_numbers(key, items)).dtype
    return dtype


def _holds(dtype: np.dtype[Any] | None, item: Any) -> bool:
    item = item.item() if isinstance(item, np.generic) else item
    if dtype is None:
        return isinstance(item, str) and is_unicode([item])
    if dtype.kind == "b":
        return type(item) is bool
    if dtype.kind == "f":
        limits = np.finfo(dtype)
        return type(item) in (int, float) and (item == 0 or float(limits.tiny) <= abs(item) <= float(limits.max))
    return type(item) is int and np.iinfo(dtype).min <= item <= np.iinfo(dtype).max
