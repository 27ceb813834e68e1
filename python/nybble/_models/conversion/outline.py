"""What the mixes need to know about a model: its proportions, and each weight matrix's role and place."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

import numpy as np

from nybble._models.conversion.architectures.base import EMBEDDING, OUTPUT
from nybble._models.conversion.fields import Fields
from nybble._models.conversion.floats import has_llama_cpp_names, matches


class Role(Enum):
    OUTPUT = auto()
    EMBEDDING = auto()
    QUERIES = auto()
    KEYS = auto()
    VALUES = auto()
    QUERIES_KEYS_AND_VALUES = auto()
    """Only diffusion models have this role. llama.cpp counts such a fused matrix as values."""
    ATTENTION_OUTPUT = auto()
    GATE = auto()
    UP = auto()
    DOWN = auto()
    OTHER = auto()


EMBEDDINGS = (EMBEDDING, "per_layer_token_embd.weight")
ENDS = (*EMBEDDINGS, OUTPUT)
"""The matrices at the two ends of a model, for which llama.cpp asks no importance."""

# Glob patterns for a name without its ".weight". The first role that matches wins.
_LLAMA_CPP_ROLES = {
    Role.OUTPUT: ("output",),
    Role.EMBEDDING: tuple(name.removesuffix(".weight") for name in EMBEDDINGS),
    Role.VALUES: ("*attn_v", "*attn_qkv", "*attn_qkv_gate", "*attn_kv_b"),
    Role.KEYS: ("*attn_k",),
    Role.QUERIES: ("*attn_q",),
    Role.ATTENTION_OUTPUT: ("*attn_output",),
    Role.UP: ("*ffn_up*",),
    Role.GATE: ("*ffn_gate*",),
    Role.DOWN: ("*ffn_down*",),
}
_DIFFUSION_ROLES = {
    Role.VALUES: ("*attn_v", "*.to_v", "*.v", "*.attn.w[12]v", "*_attn.v_proj"),
    Role.QUERIES_KEYS_AND_VALUES: ("*attn[._]qkv", "*attention.qkv"),
    Role.DOWN: (
        *("*ffn_down*", "*experts.*w2", "*.feed_forward.w2", "*.ffn.2", "*.ff.net.2"),
        *("*.mlp.layer2", "*.adaln_modulation_mlp.2"),
    ),
}
_LAYER = re.compile(r"blk\.([0-9]{1,9})\.")


@dataclass(frozen=True)
class Place:
    """A weight matrix's role, and how deep in the model it lies: it is number `index` of `count`."""

    role: Role
    index: int
    count: int
    turn: int
    """How many matrices of its role come before it. A layer with shared experts has two, so this may exceed `index`."""


@dataclass(frozen=True)
class Outline:
    architecture: str
    layers: int
    tied: bool
    heads: int
    kv_heads: int
    """Both counts of heads are the first layer's, and are 0 if it has no attention."""
    experts: int
    has_importance: bool = False
    """Whether the conversion has an importance file or calibrates."""
    is_diffusion: bool = False
    places: Mapping[str, Place] = field(default_factory=dict)

    @classmethod
    def of(cls, architecture: str, metadata: Fields, matrices: Sequence[str], has_importance: bool) -> "Outline":
        def count(key: str, default: int) -> int:
            return first_count(metadata, f"{architecture}.{key}", default)

        layers = count("block_count", len({layer_of(name) for name in matrices} - {None}))
        heads, experts = count("attention.head_count", 1), count("expert_count", 0)
        kv_heads = count("attention.head_count_kv", heads)
        is_diffusion = not has_llama_cpp_names(architecture, matrices)
        places = _places(matrices, _DIFFUSION_ROLES if is_diffusion else _LLAMA_CPP_ROLES, layers, experts > 1)
        tied = OUTPUT not in matrices
        return cls(architecture, layers, tied, heads, kv_heads, experts, has_importance, is_diffusion, places)

    def place(self, name: str) -> Place:
        """Without a list of the model's matrices, each layer is taken to have one of each role."""
        layer = layer_of(name) or 0
        return self.places.get(name) or Place(_role(name, _LLAMA_CPP_ROLES), layer, self.layers, layer)


def layer_of(name: str) -> int | None:
    """The N of a name that starts with blk.N."""
    return int(match[1]) if (match := _LAYER.match(name)) else None


def first_count(metadata: Fields, key: str, default: int) -> int:
    """A count that may be 0. Where the key has one for each layer, this is the first layer's."""
    value = metadata.get(key, default)
    if isinstance(value, np.ndarray) and value.size:
        value = value[0].item()
    if type(value) not in (int, float) or value < 0 or value % 1:  # Gemma 3n's files have a count in f32.
        raise metadata.invalid(key, "a count, or one for each layer")
    return int(value)


def _role(name: str, roles: Mapping[Role, tuple[str, ...]]) -> Role:
    return next((role for role, patterns in roles.items() if matches(name, patterns)), Role.OTHER)


def _places(
    matrices: Sequence[str], patterns: Mapping[Role, tuple[str, ...]], layers: int, has_experts: bool
) -> dict[str, Place]:
    """Numbers the matrices as llama-quantize does.

    It counts values among values, since a hybrid model has them in only some layers. It counts the other roles against
    the layers, of which a vision projector declares none. Only in a model with experts does it go by a name's number.
    """
    ordered = sorted(matrices, key=lambda name: (-1 if (layer := layer_of(name)) is None else layer, name))
    roles = {name: _role(name, patterns) for name in ordered}
    totals, seen, places = Counter(roles.values()), Counter[Role](), {}
    for name, role in roles.items():
        turn, layer = seen[role], layer_of(name)
        if role is Role.VALUES:
            places[name] = Place(role, turn, totals[role], turn)
        else:
            places[name] = Place(role, layer if has_experts and layer is not None else turn, layers, turn)
        seen[role] += 1
    return places
