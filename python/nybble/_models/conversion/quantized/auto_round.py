"""AutoRound's own kind of checkpoint, whose layers are GPTQ's or AWQ's."""

from nybble._models.conversion.fields import Fields
from nybble._models.conversion.quantized import awq, gptq, stored
from nybble._models.conversion.shards import StoredTensor

_FIRST_GPTQ, _AWQ = "auto_round:auto_gptq", "auto_round:auto_awq"


def check(settings: Fields) -> None:
    settings.choice("data_type", "int")
    settings.choice("bits", 4, 8)
    _packing(settings)
    for key in (key for key in settings.values if "rotation" in key or "hadamard" in key):
        settings.absent(key, "the layers would need their inputs rotated")
    stored.named_size(settings, "group_size")


def _packing(settings: Fields) -> str:
    key = "backend" if "backend" in settings and "packing_format" not in settings else "packing_format"
    return str(settings.choice(key, _FIRST_GPTQ, _AWQ, "auto_round", "auto_round:gptqmodel", required=True))


def read(settings: Fields, tensors: dict[str, StoredTensor]) -> None:
    packing, sizes = _packing(settings), [stored.named_size(settings, "group_size")]
    for layer in stored.layers_with(tensors, "qweight"):
        if packing == _AWQ:
            awq.read_layer(layer, sizes)
        else:
            gptq.read_layer(layer, sizes, packing == _FIRST_GPTQ)
