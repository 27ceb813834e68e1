"""Which format each weight matrix of a model gets."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from gguf import LlamaFileType

from nybble._formats import format_info, formats
from nybble._models.conversion.floats import matches
from nybble._models.conversion.outline import Outline, Place, Role

_VALUES = (Role.VALUES,)
_KEYS = (Role.KEYS,)
_QUERIES = (Role.QUERIES,)
_FUSED = (Role.QUERIES_KEYS_AND_VALUES,)
_ATTENTION_OUTPUT = (Role.ATTENTION_OUTPUT,)
_DOWN = (Role.DOWN,)
_GATE_AND_UP = (Role.GATE, Role.UP)

EXPERTS = ("*_exps", "*_chexps")
"""Glob patterns for the stacks of experts."""

# The architectures that have a 70B model, each with that model's layers.
_70B_LAYERS = {"llama": 80, "llama-embed": 80, "qwen2": 80, "deci": 80, "olmo": 80, "jais2": 68}
# Small matrices that every mix leaves at q8_0, by architecture.
_ALWAYS_8_BITS = {
    "glm5-next": ("*attn_q_[ab]*", "*nextn.eh_proj*"),
    "muse-spark": ("*ffn_latent*", "*attn_gate"),
}

_Condition = Callable[[Place, Outline], bool]


@dataclass(frozen=True)
class _Rule:
    """Gives some of the matrices of these roles another format."""

    roles: tuple[Role, ...]
    format: str
    applies: _Condition = lambda place, model: True


def _first(count: int) -> _Condition:
    return lambda place, _: place.index < count


def _first_sixteenth(place: Place, _: Outline) -> bool:
    return place.index < place.count // 16


def _first_eighth(place: Place, _: Outline) -> bool:
    return place.index < place.count // 8


def _between_the_ends(place: Place, _: Outline) -> bool:
    return place.count // 8 <= place.index < 7 * place.count // 8


def _ends_and_every_third(place: Place, model: Outline) -> bool:
    return not _between_the_ends(place, model) or (place.index - place.count // 8) % 3 == 2


def _shares_values(_: Place, model: Outline) -> bool:
    return model.heads >= 4 * model.kv_heads > 0


def _is_70b(_: Place, model: Outline) -> bool:
    """Whether llama.cpp takes it for a 70B model, whose value projections are small enough to get more bits."""
    is_65b = model.architecture.startswith("llama") and model.kv_heads == model.heads
    return model.layers == _70B_LAYERS.get(model.architecture) and not is_65b


def _has_8_experts(_: Place, model: Outline) -> bool:
    """This is how llama.cpp tells Mixtral, whose attention is small beside its experts. No other count passes."""
    return model.experts == 8


def _is_falcon(_: Place, model: Outline) -> bool:
    return model.architecture == "falcon"


def _lacks_importance(_: Place, model: Outline) -> bool:
    return not model.has_importance


def _both(first: _Condition, second: _Condition) -> _Condition:
    return lambda place, model: first(place, model) and second(place, model)


def _not(condition: _Condition) -> _Condition:
    return lambda place, model: not condition(place, model)


_SENSITIVE_LAYERS = _Rule(_VALUES + _DOWN, "q6_k", _ends_and_every_third)
_70B_VALUES = _Rule(_VALUES, "q5_k", _is_70b)
_8_EXPERT_OUTPUT = _Rule(_ATTENTION_OUTPUT, "q5_k", _has_8_experts)
_8_EXPERT_KEYS_AND_VALUES = _Rule(_KEYS + _VALUES, "q8_0", _has_8_experts)

_Q2_K = (
    _70B_VALUES,
    _8_EXPERT_OUTPUT,
    _Rule(_VALUES, "q4_k", _shares_values),
    _Rule(_VALUES + _DOWN, "q3_k"),
    _Rule(_ATTENTION_OUTPUT, "q3_k", _not(_is_falcon)),
)
_Q3_K_M = (
    _70B_VALUES,
    _8_EXPERT_OUTPUT,
    _Rule(_VALUES, "q5_k", _first(2)),
    _Rule(_DOWN, "q5_k", _first_sixteenth),
    _Rule(_VALUES, "q4_k"),
    _Rule(_DOWN, "q4_k", _ends_and_every_third),
    _Rule(_ATTENTION_OUTPUT + _DOWN, "q4_k", _not(_is_falcon)),
)
_Q3_K_L = (
    _Rule(_ATTENTION_OUTPUT + _DOWN, "q4_k", _is_falcon),
    _Rule(_VALUES + _DOWN, "q5_k"),
    _Rule(_ATTENTION_OUTPUT, "q5_k", _not(_has_8_experts)),
)
_Q4_K_S = (
    _70B_VALUES,
    _8_EXPERT_OUTPUT,
    _Rule(_VALUES, "q5_k", _first(4)),
    _Rule(_DOWN, "q5_k", _both(_first_eighth, _not(_is_falcon))),
)
_Q4_K_M = (
    _Rule(_DOWN, "q6_k", _first_sixteenth),
    _Rule(_DOWN, "q5_k", _both(_is_falcon, _ends_and_every_third)),
    _SENSITIVE_LAYERS,
    _70B_VALUES,
    _8_EXPERT_OUTPUT,
)
_IQ4 = (_Rule(_VALUES, "q5_k", _shares_values), _Rule(_DOWN, "q5_k", _first_eighth), _8_EXPERT_OUTPUT)
_SHARED_VALUES_IN_4_BITS = (
    _Rule(_VALUES, "q5_k", _both(_shares_values, _is_70b)),
    _Rule(_VALUES, "q4_k", _shares_values),
)
_Q2_K_S = (*_SHARED_VALUES_IN_4_BITS, _Rule(_DOWN, "q4_k", _first_eighth))
_IQ3_S = (*_SHARED_VALUES_IN_4_BITS, _8_EXPERT_OUTPUT)
_IQ3_XXS = (
    _8_EXPERT_KEYS_AND_VALUES,
    *_IQ3_S,
    _Rule(_QUERIES + _KEYS, "iq2_s"),
    _Rule(_ATTENTION_OUTPUT, "iq3_s", _not(_is_falcon)),
    _Rule(_VALUES, "iq3_s", _lacks_importance),
    _Rule(_DOWN, "q4_k", _both(_lacks_importance, _first_eighth)),
    _Rule(_DOWN, "q3_k", _lacks_importance),
)
_IQ3_XS = (*_IQ3_S, _Rule(_QUERIES + _KEYS, "iq3_xxs"), _Rule(_GATE_AND_UP, "iq3_xxs", _between_the_ends))
_IQ3_M = (
    _70B_VALUES,
    _8_EXPERT_OUTPUT,
    _Rule(_VALUES, "q4_k"),
    _Rule(_ATTENTION_OUTPUT, "q4_k", _not(_is_falcon)),
    _Rule(_DOWN, "q4_k", _first_eighth),
    _Rule(_DOWN, "q4_k", _both(_has_8_experts, _ends_and_every_third)),
)
# These make the choices of ComfyUI-GGUF's quantizer. Any other mix gives a diffusion model its default throughout.
_DIFFUSION_RULES: Mapping[str, tuple[_Rule, ...]] = {
    "q2_k": (_Rule(_VALUES, "q3_k"),),
    "q3_k_m": (_Rule(_VALUES, "q5_k", _first(2)), _Rule(_VALUES + _FUSED + _DOWN, "q4_k")),
    "q3_k_l": (_Rule(_VALUES + _DOWN, "q5_k"), _Rule(_FUSED, "q4_k")),
    "q4_0": (_Rule(_DOWN, "q4_1"),),
    "q4_k_s": (_Rule(_VALUES, "q5_k", _first(4)), _Rule(_DOWN, "q5_k")),
    "q4_k_m": (_Rule(_VALUES + _DOWN, "q6_k"), _Rule(_FUSED, "q5_k")),
    "q5_0": (_Rule(_DOWN, "q5_1"),),
    "q5_k_m": (_Rule(_VALUES + _FUSED + _DOWN, "q6_k"),),
}


@dataclass(frozen=True)
class Mix:
    default: str
    output: str | None = None
    """The format of the output layer, or of a token embedding that is tied to it. A format alone has none."""
    rules: tuple[_Rule, ...] = ()
    """The first that applies wins."""
    embedding: str | None = None
    """The format of a token embedding that is not tied, if that is not the default."""
    output_fallback: str | None = None
    """What the output layer gets in place of its format's own fallback."""
    experts: str | None = None
    """The format of every stack of experts, if the rules do not choose it."""
    diffusion_rules: tuple[_Rule, ...] = ()

    def formats_for(self, name: str, model: Outline, row_length: int) -> tuple[str, str]:
        """The format that a weight matrix should have, and the one that its rows allow."""
        if self.output is None:
            return self.default, fit(self.default, row_length)
        place = model.place(name)
        if place.role is not (Role.EMBEDDING if model.tied else Role.OUTPUT):
            return (wanted := self._wanted(name, place, model)), fit(wanted, row_length)
        wanted = "q8_0" if _is_falcon(place, model) else self.output
        fits = row_length % format_info(wanted).block_size == 0
        return wanted, wanted if fits else fit(self.output_fallback or wanted, row_length)

    def _wanted(self, name: str, place: Place, model: Outline) -> str:
        if place.role is Role.EMBEDDING:
            return self.embedding or self.default
        if self.experts and matches(name, EXPERTS):
            return self.experts
        if matches(name, _ALWAYS_8_BITS.get(model.architecture, ())):
            return "q8_0"
        rules = self.diffusion_rules if model.is_diffusion else self.rules
        return next((r.format for r in rules if place.role in r.roles and r.applies(place, model)), self.default)


def _usual(default: str, *rules: _Rule, embedding: str | None = None) -> Mix:
    """A mix with the rules that most of llama.cpp's below 8 bits share."""
    return Mix(default, "q6_k", (_8_EXPERT_KEYS_AND_VALUES, *rules), embedding)


def _iq1_or_iq2(default: str, sensitive: str, attention_output: str) -> Mix:
    rules = (
        _Rule(_VALUES, "q4_k", lambda place, model: _shares_values(place, model) or model.experts >= 4),
        _Rule(_VALUES, sensitive),
        _Rule(_KEYS, "q4_k", _has_8_experts),
        _Rule(_DOWN, sensitive, lambda place, _: place.turn < place.count // 8),
        _8_EXPERT_OUTPUT,
        _Rule(_ATTENTION_OUTPUT, attention_output),
    )
    return Mix(default, "q5_k", rules, embedding=sensitive, output_fallback="q8_0")


# These make llama-quantize's choices. From 4 bits up, they are those that it makes without an importance matrix.
_MIXES: Mapping[str, Mix] = {
    "q1_0": _usual("q1_0"),
    "tq1_0": _usual("tq1_0", embedding="q4_k"),
    "tq2_0": _usual("tq2_0", embedding="q4_k"),
    "q2_0": _usual("q2_0", embedding="q4_k"),
    "iq1_s": _iq1_or_iq2("iq1_s", "q2_k", "iq2_xxs"),
    "iq1_m": _iq1_or_iq2("iq1_m", "q2_k", "iq2_xxs"),
    "iq2_xxs": _iq1_or_iq2("iq2_xxs", "q2_k", "iq2_xxs"),
    "iq2_xs": _iq1_or_iq2("iq2_xs", "q2_k", "iq2_xs"),
    "iq2_s": _iq1_or_iq2("iq2_xs", "iq3_s", "iq3_s"),  # The format iq2_s is that of the next mix.
    "iq2_m": _iq1_or_iq2("iq2_s", "iq3_s", "iq3_s"),
    "q2_k_s": _usual("q2_k", *_Q2_K_S),
    "q2_k": _usual("q2_k", *_Q2_K),
    "iq3_xxs": Mix("iq3_xxs", "q5_k", _IQ3_XXS, embedding="iq3_s", output_fallback="q8_0"),
    "iq3_xs": _usual("iq3_s", *_IQ3_XS),
    "iq3_s": _usual("iq3_s", *_IQ3_S),
    "iq3_m": _usual("iq3_s", *_IQ3_M),
    "q3_k_s": _usual("q3_k", _70B_VALUES, _8_EXPERT_OUTPUT),
    "q3_k_m": _usual("q3_k", *_Q3_K_M),
    "q3_k_l": _usual("q3_k", *_Q3_K_L),
    "iq4_xs": _usual("iq4_xs", *_IQ4),
    "iq4_nl": _usual("iq4_nl", *_IQ4),
    "q4_0": _usual("q4_0"),
    "q4_1": _usual("q4_1"),
    "q4_k_s": _usual("q4_k", *_Q4_K_S),
    "q4_k_m": _usual("q4_k", *_Q4_K_M),
    "q5_0": _usual("q5_0"),
    "q5_1": _usual("q5_1"),
    "q5_k_s": _usual("q5_k"),
    "q5_k_m": _usual("q5_k", _SENSITIVE_LAYERS),
    "q6_k": _usual("q6_k"),
    "q8_0": Mix("q8_0", "q8_0"),
    "mxfp4_moe": Mix("q8_0", "q8_0", experts="mxfp4"),
}

# Rows that a format's blocks do not divide get a format with smaller blocks and no more error, or at last f16.
_FALLBACKS = {
    **dict.fromkeys(("q1_0", "tq1_0", "tq2_0", "q2_0"), "q4_0"),  # Unlike iq4_nl, it has even levels and a zero.
    **dict.fromkeys(("iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s"), "iq4_nl"),
    **dict.fromkeys(("q2_k", "q3_k", "iq4_xs", "nvfp4"), "iq4_nl"),
    "q4_k": "q5_0",
    "q5_k": "q5_1",
    "q6_k": "q8_0",
}
# Some releases of the gguf package lack these.
_NEWEST_FILE_TYPES = {"nvfp4": 39, "q1_0": 40, "q2_0": 41, "f8_e4m3": 42}


def format_names() -> list[str]:
    """The formats that a tensor can be converted to."""
    return [info.name for info in formats() if info.computable and info.in_gguf]


def mixes() -> dict[str, Mix]:
    """Every `type`: llama.cpp's mixes, then each other format as a mix of itself alone."""
    known = {name: replace(mix, diffusion_rules=_DIFFUSION_RULES.get(name, ())) for name, mix in _MIXES.items()}
    return known | {name: Mix(name) for name in format_names() if name not in known}


def file_type(type_name: str) -> int | None:
    """The value of `general.file_type`. A format alone that has none counts as its nearest mix, such as Q4_K_S."""
    names = (pattern.format(type_name.upper()) for pattern in ("MOSTLY_{}", "MOSTLY_{}_S", "MOSTLY_{}_MOE", "ALL_{}"))
    known = (int(LlamaFileType[name]) for name in names if name in LlamaFileType.__members__)
    return next(known, _NEWEST_FILE_TYPES.get(type_name))


def fit(format: str, row_length: int) -> str:
    """`format`, or the first of its fallbacks whose blocks divide the row."""
    while row_length % format_info(format).block_size:
        format = _FALLBACKS.get(format, "f16")
    return format
