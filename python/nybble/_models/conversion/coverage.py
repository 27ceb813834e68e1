"""Which weight matrices an importance file must cover.

llama-imatrix records a matrix only if it is in a layer, and a plain run of the model multiplies by it. A gap among the
matrices that every such run uses shows a wrong file. Any other matrix is quantized without importance.
"""

from collections.abc import Collection, Iterator, Sequence

from nybble._models.conversion.floats import matches
from nybble._models.conversion.low_bits import needs_importance
from nybble._models.conversion.outline import ENDS, first_count, layer_of
from nybble._models.conversion.plan import Item
from nybble._models.conversion.source import Source
from nybble._text import counted

_KEYS_AND_VALUES = ("blk.*.attn_[kv]",)
_ALWAYS_USED = tuple(
    f"blk.*.{kind}"
    for kind in (
        "attn_q",
        "attn_qkv",
        "attn_output",
        "ffn_gate",
        "ffn_up",
        "ffn_down",
        "ffn_*_exps",
        "ssm_in",
        "ssm_out",
    )
)


def required(source: Source, items: Sequence[Item]) -> list[str]:
    """The names of those `items` that cannot do without importance."""

    def count(key: str, default: int) -> int:
        return first_count(source.metadata, f"{source.architecture}.{key}", default)

    # The last layers may predict further tokens, which a plain run skips, or reuse an earlier layer's keys and values.
    layers = count("block_count", len(source.tensors)) - count("nextn_predict_layers", 0)
    with_keys = layers - count("attention.shared_kv_layers", 0)

    def is_used(name: str) -> bool:
        if (layer := layer_of(name)) is None:
            return False
        return layer < with_keys if matches(name, _KEYS_AND_VALUES) else layer < layers and matches(name, _ALWAYS_USED)

    return [item.info.name for item in items if is_used(item.info.name) or needs_importance(item)]


def notes(items: Sequence[Item], weighted: Collection[str]) -> Iterator[str]:
    """Yields a note if the importance file, which has the `weighted` tensors, left out some that were rounded."""
    rounded = [item.info.name for item in items if item.rounds]
    lacking = [name for name in rounded if name not in weighted and name not in ENDS]
    if lacking and any(name in weighted for name in rounded):
        yield f"{counted(len(lacking), 'tensor')} had no entry in the importance file, such as {lacking[0]}"
