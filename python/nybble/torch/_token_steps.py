"""One token's norm, rotation, cache and attention, each in a single call where torch starts several operators.

transformers' code still calls every step. The tensors are f32 on the CPU, for one text. Several tokens, a mask or a
long context take the original, and so does a norm or a rotation that disagrees with it on random values.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]
from transformers.cache_utils import DynamicLayer

from nybble import _core

Step = Callable[..., Any]

_IDLE_OPTIONS = frozenset(("position_ids", "cache_position", "use_cache", "sliding_window", "is_causal"))
"""The options of an attention function that change nothing for one token with no mask."""
_MOST_ATTENTION_WORK = 1 << 18
"""From this many multiply-adds of queries and keys on, torch's threads and wider vectors make up for its overhead."""
_SPARE_TOKENS = 128
"""A layer of the cache is copied once in this many tokens."""


def _random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def _agree(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    return actual.shape == expected.shape and torch.allclose(actual, expected, rtol=1e-5, atol=1e-6)


def quicker_norm(module: nn.Module) -> Step | None:
    """What can stand for the module, if it is an RMS norm."""
    epsilon, gains = getattr(module, "variance_epsilon", None), getattr(module, "weight", None)
    if not isinstance(epsilon, float) or type(gains) is not nn.Parameter or gains.ndim != 1:
        return None
    if len(inspect.signature(module.forward).parameters) != 1:  # A gated norm takes its gate too.
        return None
    kernel = _core.RmsNorm(to_dlpack(gains.contiguous()), epsilon)

    def norm(x: torch.Tensor) -> Any:
        if x.shape[1] != 1 or not x.is_contiguous():
            return module.forward(x)
        out = torch.empty_like(x)
        kernel(to_dlpack(x), to_dlpack(out))
        return out

    # The second row is so small that epsilon counts, and the mean is not zero, so that another formula would show.
    x = (_random(1, 1, 2, len(gains)) + 1) * torch.tensor([[1], [abs(epsilon) ** 0.5]])
    return norm if _agree(norm(x), module.forward(x)) else None


def quicker_rotation(original: Step) -> Step:
    def rotate(q: torch.Tensor, k: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> Any:
        """q and k are [1, heads, tokens, size], and the others are [1, tokens, size]."""
        if cos.numel() != q.shape[-1] or not (q.is_contiguous() and k.is_contiguous()):
            return original(q, k, cos, sin)
        turned = torch.empty_like(q), torch.empty_like(k)
        _core.rotate(*map(to_dlpack, (q, k, cos, sin, *turned)))
        return turned

    given = _random(1, 4, 1, 8), _random(1, 2, 1, 8), *_random(2, 1, 1, 8)
    try:
        expected = original(*given)
    except RuntimeError:  # It takes other shapes, such as one cosine for each pair of values.
        return original
    return rotate if all(map(_agree, rotate(*given), expected)) else original


def quicker_cache_update(original: Step) -> Step:
    """transformers copies a layer of the cache to add a token. This keeps its keys and values in tensors with room."""

    def update(layer: Any, k: torch.Tensor, v: torch.Tensor, *rest: Any, **options: Any) -> Any:
        keeps_all = type(layer) is DynamicLayer  # Its subclasses drop tokens, or change them.
        if not keeps_all or k.shape[2] != 1 or not layer.is_initialized or layer.keys.ndim != 4:
            return original(layer, k, v, *rest, **options)
        length, (last_keys, keys, values) = layer.keys.shape[2], getattr(layer, "_room", (None, k, v))
        if layer.keys is not last_keys or length == keys.shape[2]:
            keys, values = (functional.pad(each, (0, 0, 0, _SPARE_TOKENS)) for each in (layer.keys, layer.values))
        _core.put_token(to_dlpack(k), length, to_dlpack(keys))
        _core.put_token(to_dlpack(v), length, to_dlpack(values))
        layer.keys, layer.values = keys.narrow(2, 0, length + 1), values.narrow(2, 0, length + 1)
        layer._room = layer.keys, keys, values
        return layer.keys, layer.values

    return update


def quicker_attention(original: Step) -> Step:
    def attend(
        module: nn.Module,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        mask: torch.Tensor | None,
        dropout: float = 0,
        scaling: float | None = None,
        **options: Any,
    ) -> Any:
        batch, heads, tokens, size = q.shape
        is_plain = mask is None and not dropout and _IDLE_OPTIONS.issuperset(options)
        if tokens != 1 or batch != 1 or v.shape[-1] != size or not is_plain:
            return original(module, q, k, v, mask, dropout=dropout, scaling=scaling, **options)
        _, key_heads, length, _ = k.shape
        if heads * length * size >= _MOST_ATTENTION_WORK:
            # The heads that share keys go in as one head with several queries, so the cache is read once for them.
            out = functional.scaled_dot_product_attention(q.reshape(1, key_heads, -1, size), k, v, scale=scaling)
            return out.reshape(1, 1, heads, size), None
        out = q.new_empty((1, 1, heads, size))
        _core.attend(size**-0.5 if scaling is None else scaling, *map(to_dlpack, (q, k, v, out)))
        return out, None

    return attend
