"""The `quantization_config` of transformers and diffusers. Pickled models name this module, so it stays here."""

import enum
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from transformers.utils.quantization_config import QuantizationConfigMixin

from nybble._formats import ACTIVATIONS, METHODS
from nybble.torch._plan import mix_named
from nybble.torch._record import VERSION, require_version

NAME = "nybble"
_ARGUMENTS = ("type", "skip", "activations", "method")


class _Method(str, enum.Enum):
    """diffusers asks a quantization method for its `value`."""

    NYBBLE = NAME


@dataclass(repr=False)
class NybbleConfig(QuantizationConfigMixin):
    """Makes `from_pretrained`, in transformers or diffusers, quantize each weight as it reads it.

    The weights have the bits that `quantize_` would give the float model.

    Args:
        type: A format, or a mix such as "q4_k_m". It is None in the config of a model that came quantized.
        skip: Modules that stay floats, with all that is in them. Each is one or more whole parts of a dotted name, such
            as "lm_head" or "layers.0.mlp", in which `*` stands for any text.
        activations: How a layer's input is represented in its product, as for `nybble.matmul`.
        method: As for `nybble.quantize`.
    """

    type: str | None = "q4_k_m"
    _: KW_ONLY
    skip: Sequence[str] | None = None
    activations: str = "auto"
    method: str = "best"
    quant_method: Any = field(init=False, default_factory=lambda: _Method.NYBBLE)
    within_context: bool = field(init=False, default=False)
    """Whether the saved model refuses positions past its context, as some that came from GGUF files do."""

    def __post_init__(self) -> None:
        if self.type is not None:
            mix_named(self.type)
            self.type = self.type.lower()
        skip = () if self.skip is None else self.skip
        if not isinstance(skip, list | tuple | set) or not all(isinstance(name, str) for name in skip):
            raise TypeError(f"skip is {reprlib.repr(skip)}; it must be a list of modules' names")
        self.skip = sorted(skip)
        ACTIVATIONS.number(self.activations)
        METHODS.number(self.method)

    def to_dict(self) -> dict[str, Any]:
        fields = {name: getattr(self, name) for name in _ARGUMENTS} | {"skip": list(self.skip or ())}
        limits = {"within_context": True} if self.within_context else {}
        return {"quant_method": NAME, "version": VERSION, **fields, **limits}

    @classmethod
    def from_dict(cls, config_dict: Mapping[str, Any], return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        """Refuses a field that it does not know, since that might change what the model computes."""
        fields = {name: value for name, value in config_dict.items() if name != "quant_method"}
        require_version(fields.pop("version", VERSION), "the quantization_config")
        within_context = fields.pop("within_context", False)
        for name in (name for name in fields if name not in _ARGUMENTS):
            raise ValueError(f"the quantization_config has {reprlib.repr(name)}; expected only {', '.join(_ARGUMENTS)}")
        config = cls(**fields | {name: kwargs.pop(name) for name in _ARGUMENTS if name in kwargs})
        config.within_context = bool(within_context)
        return (config, kwargs) if return_unused_kwargs else config


def is_within(path: str, name: str) -> bool:
    """Whether the module at `path` is, or is inside, one that an entry of `skip` names."""
    return fnmatchcase(f".{path}.", f"*.{name}.*")
