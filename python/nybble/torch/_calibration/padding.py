"""Tells which rows of a product's input are padding, by the `attention_mask` that the model was given.

Padding can be most of a batch, and its rows are unlike any token's. By the time of a product the rows have lost their
axes, so the modules on the way there are watched too.
"""

import inspect
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import PreTrainedModel

from nybble.torch import _experts
from nybble.torch._calibration.borrowing import swap


class _Scope(NamedTuple):
    """What holds during a module's call. A mask is [sequences, positions], and true for the tokens."""

    mask: torch.Tensor | None = None
    encoded: int = 0
    """The address of an encoder's states, which a decoder multiplies beside its own."""
    encoded_mask: torch.Tensor | None = None
    axes: tuple[int, ...] = ()
    """Those of the layer's input, without the last."""
    positions_first: bool = False
    is_all_padding: bool = False


class Padding:
    def __init__(self, model: nn.Module, layers: Collection[nn.Module], undo: ExitStack) -> None:
        """`layers` are the modules whose weights are watched."""
        self._scope = _Scope()
        for module in model.modules():
            if module in layers:
                _wrap(module, self._run_experts if _experts.is_experts(module) else self._run_layer, undo)
            if module is model or isinstance(module, PreTrainedModel):
                _wrap(module, self._run_model, undo)

    def without(self, x: torch.Tensor) -> torch.Tensor:
        """The rows of `x[M, K]` that are not known to be padding."""
        if self._scope.is_all_padding:
            return x[:0]
        return x if (tokens := self._tokens_of(x)) is None else x[tokens]

    def _tokens_of(self, x: torch.Tensor) -> torch.Tensor | None:
        scope = self._scope
        mask = scope.encoded_mask if x.data_ptr() == scope.encoded else scope.mask
        if mask is None or mask.numel() != len(x):
            return None
        if scope.positions_first or (len(scope.axes) == 2 and scope.axes != mask.shape):
            mask = mask.T
        return None if len(scope.axes) == 2 and scope.axes != mask.shape else mask.flatten().to(x.device)

    @contextmanager
    def _within(self, scope: _Scope) -> Iterator[None]:
        outer, self._scope = self._scope, scope
        try:
            yield
        finally:
            self._scope = outer

    def _run_model(self, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Each of a model's towers has its own mask, or none."""
        given = dict(zip(inspect.signature(forward).parameters, args, strict=False)) | kwargs
        # Outside its encoder and decoder, such a model multiplies only what the decoder gave.
        has_decoder = any(given.get(name) is not None for name in ("decoder_input_ids", "decoder_inputs_embeds"))
        is_whole = has_decoder or "decoder_attention_mask" in inspect.signature(forward).parameters
        mask, encoded = given.get(f"{'decoder_' * is_whole}attention_mask"), given.get("encoder_hidden_states")
        if mask is not None and _as_mask(mask) is None:  # The outer model has prepared it for attention.
            return forward(*args, **kwargs)
        address = encoded.data_ptr() if isinstance(encoded, torch.Tensor) else 0
        with self._within(_Scope(_as_mask(mask), address, _as_mask(given.get("encoder_attention_mask")))):
            return forward(*args, **kwargs)

    def _run_layer(self, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(module, nn.MultiheadAttention):  # It multiplies with positions first, whatever it is given.
            scope = self._scope._replace(positions_first=True)
        else:
            scope = self._scope._replace(axes=getattr(args[0], "shape", ())[:-1] if args else ())
        with self._within(scope):
            return forward(*args, **kwargs)

    def _run_experts(self, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Each expert gets rows from anywhere, so the tokens and the padding pass apart."""
        x = tree_leaves((args, kwargs))[0]
        if (tokens := self._tokens_of(x)) is None or tokens.all():
            return forward(*args, **kwargs)
        result = torch.empty_like(x)
        for rows, is_padding in ((tokens, False), (~tokens, True)):
            own_args, own_kwargs = tree_map_only(torch.Tensor, partial(_rows_of, rows), (args, kwargs))
            with self._within(_Scope(is_all_padding=is_padding)):
                result[rows] = forward(*own_args, **own_kwargs).to(x.dtype)
        return result


def _wrap(module: nn.Module, run: Callable[..., Any], undo: ExitStack) -> None:
    swap(vars(module), "forward", wraps(module.forward)(partial(run, module, module.forward)), undo)


def _rows_of(rows: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    return tensor[rows] if tensor.shape[:1] == rows.shape else tensor


def _as_mask(value: object) -> torch.Tensor | None:
    """Only a matrix of ones and zeros marks padding. One that is added to attention's scores has no ones."""
    is_mask = isinstance(value, torch.Tensor) and value.ndim == 2
    return value == 1 if is_mask and value.any() and ((value == 0) | (value == 1)).all() else None  # type: ignore[attr-defined, return-value]
