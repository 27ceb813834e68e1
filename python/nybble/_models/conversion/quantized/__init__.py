"""Reads the checkpoints of other quantizers. A new kind is a file with `check` and `read`, and a row here."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from nybble._models.conversion.fields import Fields
from nybble._models.conversion.quantized import auto_round, awq, bitsandbytes, compressed_tensors, fp8, gptq
from nybble._models.conversion.quantized.stored import FLOATS, QuantizedTensor, raw
from nybble._models.conversion.shards import StoredTensor


class Kind(NamedTuple):
    check: Callable[[Fields], None]
    """Refuses the variants that are not supported, from the settings alone."""
    read: Callable[[Fields, dict[str, StoredTensor]], None]
    """Replaces the tensors of each quantized layer with one `QuantizedTensor`, named as the float weight would be."""


KINDS = {
    "auto-round": Kind(auto_round.check, auto_round.read),
    "awq": Kind(awq.check, awq.read),
    "bitsandbytes": Kind(bitsandbytes.check, bitsandbytes.read),
    "compressed-tensors": Kind(compressed_tensors.check, compressed_tensors.read),
    "fbgemm_fp8": Kind(fp8.check, fp8.read),
    "fp8": Kind(fp8.check, fp8.read),
    "gptq": Kind(gptq.check, gptq.read),
}
"""By the `quant_method` in a config."""

GPTQ_FILE = "quantize_config.json"
"""AutoGPTQ keeps its settings here. They count where config.json has none, or names no format."""
# These say how to round a layer's input or output, or the cache of keys and values. nybble keeps those finer.
_IDLE_ENDINGS = (
    *("input_scale", "input_scale_ub", "input_zero_point", "input_global_scale", "activation_scale"),
    *("output_scale", "output_zero_point", "kv_scale", "k_scale", "v_scale", "q_scale", "prob_scale"),
    *("k_zero_point", "v_zero_point", "q_zero_point"),
)


def settings_of(folder: Path, config: Fields) -> Fields | None:
    """What a checkpoint says about its quantization, if anything."""
    for owner in (config, config.section("text_config")):
        if "quantization_config" in owner:
            settings = owner.section("quantization_config")
            has_second = settings.get("quant_method") == "gptq" and (folder / GPTQ_FILE).exists()
            return gptq.with_format_of(settings, Fields.read(folder / GPTQ_FILE)) if has_second else settings
    if "quant_method" in (early := config.section("compression_config")):  # compressed-tensors once wrote this key.
        return early
    if (folder / GPTQ_FILE).exists():
        own = Fields.read(folder / GPTQ_FILE)
        return Fields({"quant_method": "gptq", **own.values}, own.origin)
    return None


def kind_of(settings: Fields) -> Kind:
    """Refuses a kind or a variant that is not supported."""
    kind = KINDS[settings.choice("quant_method", *KINDS, required=True)]
    kind.check(settings)
    return kind


def read_layers(settings: Fields | None, tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """The checkpoint's tensors as its float original had them, with a `QuantizedTensor` for each quantized weight."""
    if settings is None:
        return tensors
    found = {name: tensor for name, tensor in tensors.items() if not _is_idle(name)}
    kind_of(settings).read(settings, found)
    if not any(isinstance(tensor, QuantizedTensor) for tensor in found.values()):
        raise ValueError(
            f"{settings.origin} says that the model is already quantized ({settings.get('quant_method')}), but no "
            "tensor is stored in that way; if the weights are floats, remove those settings"
        )
    return found


def _is_idle(name: str) -> bool:
    return name.rpartition(".")[2] in _IDLE_ENDINGS or name.endswith("_proj_activation_scale")


def is_blank_bias(name: str, tensors: dict[str, StoredTensor]) -> bool:
    """Whether this is a quantized layer's bias of zeros. GPTQ's tools give one to layers that had none."""
    weight = tensors.get(name.removesuffix("bias") + "weight")
    is_bias = name.endswith(".bias") and tensors[name].dtype in FLOATS
    return is_bias and isinstance(weight, QuantizedTensor) and not raw(tensors[name]).any()
