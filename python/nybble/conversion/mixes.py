"""Which format each weight matrix of a model gets."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from gguf import LlamaFileType

from nybble._formats import format_info, formats
from nybble.conversion.architectures.base import EMBEDDING, OUTPUT, POSITIONS
from nybble.conversion.fields import Fields


@dataclass(frozen=True)
class Outline:
    """What the mixes need to know about a model."""

    layers: int
    tied: bool
    is_70b: bool
    """llama.cpp's test for the models whose value projections are small enough to deserve more bits."""

    @classmethod
    def of(cls, metadata: Fields, names: Iterable[str]) -> "Outline":
        names = set(names)
        architecture = metadata.get("general.architecture")
        layers = len({match[1] for match in map(_IN_LAYER.fullmatch, names) if match})
        heads = metadata.get(f"{architecture}.attention.head_count")
        grouped = metadata.get(f"{architecture}.attention.head_count_kv", heads) != heads
        is_70b = layers == 80 and (architecture == "qwen2" or (architecture == "llama" and grouped))
        return cls(layers, OUTPUT not in names, is_70b)


_IN_LAYER = re.compile(r"blk\.([0-9]+)\.(\w+)\.weight")
_VALUES = ("attn_v", "attn_qkv")
_DOWN = ("ffn_down",)


@dataclass(frozen=True)
class _Raise:
    """Gives some layers' tensors of the named roles another format."""

    roles: tuple[str, ...]
    format: str
    applies: Callable[[int, Outline], bool]


def _ends_and_every_third(layer: int, model: Outline) -> bool:
    first = model.layers // 8
    return layer < first or layer >= 7 * model.layers // 8 or (layer - first) % 3 == 2


_SENSITIVE_LAYERS = _Raise(_VALUES + _DOWN, "q6_k", _ends_and_every_third)
_FIRST_VALUES = _Raise(_VALUES, "q5_k", lambda layer, _: layer < 4)
_FIRST_DOWN = _Raise(_DOWN, "q5_k", lambda layer, model: layer < model.layers // 8)
_70B_VALUES = _Raise(_VALUES, "q5_k", lambda _, model: model.is_70b)


@dataclass(frozen=True)
class Mix:
    default: str
    output: str
    """For the output layer, or the token embedding when the two are tied."""
    raises: tuple[_Raise, ...] = ()
    """The first that applies wins."""

    def format_for(self, name: str, model: Outline) -> str:
        if name == (EMBEDDING if model.tied else OUTPUT):
            return self.output
        if match := _IN_LAYER.fullmatch(name):
            for rule in self.raises:
                if match[2] in rule.roles and rule.applies(int(match[1]), model):
                    return rule.format
        return self.default


# The choices of llama-quantize without an importance matrix.
_MIXES: Mapping[str, Mix] = {
    "q4_0": Mix("q4_0", "q6_k"),
    "q4_1": Mix("q4_1", "q6_k"),
    "q5_0": Mix("q5_0", "q6_k"),
    "q5_1": Mix("q5_1", "q6_k"),
    "q8_0": Mix("q8_0", "q8_0"),
    "q4_k_s": Mix("q4_k", "q6_k", (_FIRST_VALUES, _FIRST_DOWN, _70B_VALUES)),
    "q4_k_m": Mix("q4_k", "q6_k", (_SENSITIVE_LAYERS, _70B_VALUES)),
    "q5_k_s": Mix("q5_k", "q6_k"),
    "q5_k_m": Mix("q5_k", "q6_k", (_SENSITIVE_LAYERS,)),
    "q6_k": Mix("q6_k", "q6_k"),
}

# For rows that a format's blocks do not divide: one with smaller blocks and no more error. The last resort is f16.
_FALLBACKS = {"q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0"}


def format_names() -> list[str]:
    """The formats that a tensor can be converted to."""
    return [info.name for info in formats() if info.computable]


def mixes() -> dict[str, Mix]:
    """Every `type`: llama.cpp's mixes, then each other format as a mix of itself alone."""
    return {**_MIXES, **{name: Mix(name, name) for name in format_names() if name not in _MIXES}}


def file_type(type_name: str) -> int | None:
    """The value of `general.file_type`. It has no name for Q4_K alone, so that counts as the nearest mix, Q4_K_S."""
    upper = type_name.upper()
    for name in (f"MOSTLY_{upper}", f"MOSTLY_{upper}_S", f"ALL_{upper}"):
        if name in LlamaFileType.__members__:
            return int(LlamaFileType[name])
    return None


def is_weight_matrix(name: str, shape: tuple[int, ...]) -> bool:
    """Whether a mix applies. Norms, biases and the table of positions keep their precision."""
    return len(shape) >= 2 and name.endswith(".weight") and not name.endswith("_norm.weight") and name != POSITIONS


def fit(format: str, row_length: int) -> str:
    """`format`, or the first of its fallbacks whose blocks divide the row."""
    while row_length % format_info(format).block_size:
        format = _FALLBACKS.get(format, "f16")
    return format
