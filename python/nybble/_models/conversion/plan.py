"""Which tensors a conversion writes, and in which formats."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from nybble._dtypes import FLOAT_FORMATS, PLAIN_FORMATS
from nybble._formats import format_info
from nybble._gguf import TensorInfo, tensor_info
from nybble._models.conversion import floats, mixes
from nybble._models.conversion.outline import Outline
from nybble._models.conversion.scales import SCALED_FORMATS, applies_scales, llama_cpp_scales, scale_info
from nybble._models.conversion.source import Source, SourceTensor


class AlreadyQuantizedError(ValueError):
    """The conversion would go ahead with `requantize`."""


@dataclass(frozen=True)
class Item:
    """One tensor of the plan: where it comes from, and what is written."""

    source: SourceTensor
    info: TensorInfo
    fallback_from: str | None = None
    is_matrix: bool = False
    is_free: bool = False
    """Whether it is a weight matrix that may take any format: no override has fixed it, and it may be rounded."""
    takes_scale: bool = False
    """Whether llama.cpp would apply a scale that is written for it."""

    @property
    def keeps_format(self) -> bool:
        """Whether the tensor is written with the bytes that it has."""
        return self.source.format == self.info.format

    @property
    def rounds_again(self) -> bool:
        """Whether a tensor that was quantized gets another format."""
        return self.source.quantized_as is not None and not self.keeps_format

    @property
    def rounds(self) -> bool:
        """Whether the tensor is rounded to a block format."""
        return not self.keeps_format and self.info.format not in FLOAT_FORMATS

    @property
    def is_scaled(self) -> bool:
        """Whether a scale is written after the tensor."""
        if self.keeps_format:
            return self.source.scale is not None
        return self.info.format in SCALED_FORMATS and self.takes_scale

    @property
    def infos(self) -> tuple[TensorInfo, ...]:
        """The tensors that are written for it."""
        return (self.info, scale_info(self.info.name, self.info.shape)) if self.is_scaled else (self.info,)

    def in_format(self, format: str) -> "Item":
        return replace(self, info=tensor_info(self.info.name, format, self.info.shape), fallback_from=None)


def plan(
    source: Source, mix: mixes.Mix, overrides: Mapping[str, str], has_importance: bool, requantize: bool = False
) -> list[Item]:
    if not (matrices := _matrices(source)):
        raise ValueError(
            f"{source.metadata.origin} has no weight matrix to quantize; expected a model, "
            "with matrices whose names end in .weight"
        )
    outline = Outline.of(source.architecture, source.metadata, matrices, has_importance)
    fixed = _overridden(source, matrices, overrides)

    items, chosen = [], set(matrices)
    for tensor in source.tensors:
        if tensor.name not in chosen:
            items.append(Item(tensor, tensor_info(tensor.name, tensor.format, tensor.shape)))
            continue
        takes_scale = applies_scales(outline.architecture, outline.experts > 0) and llama_cpp_scales(tensor.name)
        exact = tensor.exact if tensor.exact and (tensor.exact.scale is None or takes_scale) else None
        if tensor.name in fixed:
            wanted, format = fixed[tensor.name], mixes.fit(fixed[tensor.name], tensor.shape[-1])
        elif is_mxfp4_experts(tensor) and not requantize:
            wanted = format = tensor.format
        else:
            wanted, format = _by_mix(mix, tensor, outline, takes_scale)
        if exact and (format == exact.format or not (requantize or format == "f32" or tensor.name in fixed)):
            tensor, wanted, format = exact, exact.format, exact.format
        if tensor.quantized_as and tensor.format != format:
            _check_requantizing(tensor, format, requantize)
        may_round = not tensor.quantized_as or requantize
        info, fallback_from = tensor_info(tensor.name, format, tensor.shape), wanted if wanted != format else None
        items.append(Item(tensor, info, fallback_from, True, may_round and tensor.name not in fixed, takes_scale))
    return items


def is_mxfp4_experts(tensor: SourceTensor) -> bool:
    """Models such as gpt-oss are published with their experts in mxfp4, so those are the original weights."""
    return tensor.format == "mxfp4" and floats.matches(tensor.name, mixes.EXPERTS)


def _matrices(source: Source) -> list[str]:
    """The names of the weight matrices. A table of integers is none, whatever its name."""
    weights = {t.name: t for t in source.tensors if t.format in FLOAT_FORMATS or t.format not in PLAIN_FORMATS}
    names = floats.weight_matrices(source.architecture, {name: tensor.shape for name, tensor in weights.items()})
    narrow = [name for name in names if weights[name].format != "f32"]
    # Projectors differ too much for names to tell all. Their converters leave in f32 what llama.cpp needs in f32.
    return narrow if source.architecture == floats.PROJECTOR and 2 * len(narrow) > len(names) else names


def _overridden(source: Source, matrices: Collection[str], overrides: Mapping[str, str]) -> dict[str, str]:
    """The format of each weight matrix that an override matches."""
    fixed: dict[str, str] = {}
    for pattern, format in reversed(list(overrides.items())):
        if not (matched := [name for name in matrices if fnmatchcase(name, pattern)]):
            others = [tensor.name for tensor in source.tensors if fnmatchcase(tensor.name, pattern)]
            kept = f", only tensors that no type changes, such as {others[0]}" if others else ""
            example = max(matrices, key=lambda name: "ffn_down" in name)
            raise ValueError(
                f"the override {pattern!r} matches no weight matrix{kept}; "
                f"expected a GGUF name or a glob pattern, such as {example.replace('.0.', '.*.', 1)!r}"
            )
        fixed.update(dict.fromkeys(matched, format))
    return fixed


def _by_mix(mix: mixes.Mix, tensor: SourceTensor, outline: Outline, takes_scale: bool) -> tuple[str, str]:
    """As `Mix.formats_for`, but a matrix that can have no scale is kept out of the formats that need one."""
    wanted, format = mix.formats_for(tensor.name, outline, tensor.shape[-1])
    if wanted not in SCALED_FORMATS or takes_scale or tensor.format == format:
        return wanted, format
    if not applies_scales(outline.architecture, outline.experts > 0):
        raise ValueError(
            f"{tensor.origin} would be {wanted}, which needs a scale beside each matrix, and llama.cpp is not known to "
            f"apply those in the architecture {outline.architecture!r}{' with experts' * (outline.experts > 0)}; "
            "choose another type, such as q4_k_m or q8_0"
        )
    return "q8_0", mixes.fit("q8_0", tensor.shape[-1])


def _check_requantizing(tensor: SourceTensor, format: str, requantize: bool) -> None:
    if not format_info(tensor.format).computable:
        raise ValueError(f"{tensor.origin} is {tensor.format}, a format that nybble cannot decode")
    if not requantize:
        unfit = " in a way that llama.cpp has no type for" if tensor.quantized_by and not tensor.exact else ""
        raise AlreadyQuantizedError(
            f"{tensor.origin} is already quantized ({tensor.quantized_as}){unfit}, and converting it to {format} "
            f"would add to its error; expected the original weights ({', '.join(FLOAT_FORMATS)}), or --requantize "
            "(in Python, requantize=True)"
        )
