"""A quantized matrix, or stack of experts, that stands in for a module's `weight`."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.nn import functional

import nybble as nb
from nybble.torch import _kernels

_aten = torch.ops.aten
_FLOAT_TYPES = (torch.float32, torch.float16, torch.bfloat16)


class QuantizedWeight(torch.Tensor):
    """A tensor with a float matrix's shape and dtype, whose only storage is a nybble tensor.

    Model code can read its shape and dtype, and the module keeps its class. Products with it and lookups in it run on
    nybble's kernels. Anything that would need its values as floats raises TypeError; `dequantize()` gives them.
    """

    quantized: nb.Tensor
    """[N, K], or [G, N, K] for a stack of experts."""
    transposed: bool
    """Whether this tensor is the [K, N] view of `quantized`."""
    activations: str

    @staticmethod
    def __new__(
        cls: type["QuantizedWeight"],
        quantized: nb.Tensor,
        transposed: bool = False,
        activations: str = "auto",
        dtype: torch.dtype = torch.float32,
    ) -> "QuantizedWeight":
        shape = quantized.shape[::-1] if transposed else quantized.shape
        weight = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=torch.device("cpu"))
        torch._C._set_throw_on_mutable_data_ptr(weight)  # C++ code that asks for the floats gets an error, not null.
        weight.quantized, weight.transposed, weight.activations = quantized, transposed, activations
        return weight

    def dequantize(self) -> torch.Tensor:
        """The values, as an ordinary tensor."""
        values: torch.Tensor = nb.dequantize(self.quantized, self.dtype)
        return values.T if self.transposed else values

    def __repr__(self) -> str:  # type: ignore[override]
        return f"QuantizedWeight(shape={tuple(self.shape)}, format={self.quantized.format!r}, dtype={self.dtype})"

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        # Every layer's call comes through here, so the kernels are reached before any of torch's dispatching.
        if handler := _HANDLERS.get(func):
            return handler(*args, **kwargs) if kwargs else handler(*args)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        weight, kwargs = args[0], kwargs or {}
        if func in (_aten.detach.default, _aten.alias.default, _aten.clone.default):
            return weight._view(weight.transposed, weight.dtype)  # Nothing writes to the storage, so a clone shares it.
        if func in (_aten.t.default, _aten.transpose.int, _aten.permute.default) and weight.ndim != 2:
            _refuse("transposing a stack of experts")
        if func is _aten.t.default:
            return weight._view(not weight.transposed, weight.dtype)
        if func is _aten.transpose.int:
            return weight.t() if args[1] % 2 != args[2] % 2 else weight.detach()
        if func is _aten.permute.default:
            return weight.t() if args[1][0] % 2 else weight.detach()
        if func is _aten._to_copy.default:
            dtype, device = kwargs.get("dtype") or weight.dtype, kwargs.get("device") or weight.device
            if dtype not in _FLOAT_TYPES or device.type != "cpu":
                raise TypeError(
                    f"a quantized weight cannot become {dtype} on {device}; expected f32, f16 or bf16 on the CPU"
                )
            return weight._view(weight.transposed, dtype)
        # In inference mode, operations such as `to` arrive before torch has broken them into those above.
        result = func.decompose(*args, **kwargs)
        return _refuse(func) if result is NotImplemented else result

    def _view(self, transposed: bool, dtype: torch.dtype) -> "QuantizedWeight":
        with torch.inference_mode(self.is_inference()):  # torch demands that a view be of its base's kind.
            return QuantizedWeight(self.quantized, transposed, self.activations, dtype)


def _refuse(operation: object) -> NoReturn:
    raise TypeError(
        f"{operation} is not supported on a quantized weight, which serves linear layers, experts and embeddings; "
        "call its dequantize() for a float copy"
    )


def refuse_gradients(x: torch.Tensor, bias: torch.Tensor | None = None) -> None:
    if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
        raise TypeError("a quantized weight passes no gradient back; run the model under torch.no_grad()")


def _product(
    operation: str, x: torch.Tensor, weight: object, bias: torch.Tensor | None, transposed: bool
) -> torch.Tensor:
    if not isinstance(weight, QuantizedWeight) or weight.transposed != transposed or isinstance(x, QuantizedWeight):
        _refuse(f"{operation} in this orientation")
    refuse_gradients(x, bias)
    return _kernels.linear(x, weight.quantized, bias, weight.activations)


def _linear(input: torch.Tensor, weight: object, bias: torch.Tensor | None = None) -> torch.Tensor:
    return _product("linear", input, weight, bias, False)


def _matmul(input: torch.Tensor, other: object) -> torch.Tensor:
    return _product("matmul", input, other, None, True)


def _addmm(input: torch.Tensor, mat1: torch.Tensor, mat2: object, *, beta: float = 1, alpha: float = 1) -> torch.Tensor:
    """GPT-2's Conv1D, where `input` is the bias."""
    if beta != 1 or alpha != 1:
        _refuse("addmm with beta or alpha")
    return _product("addmm", mat1, mat2, input, True)


def _embedding(
    input: torch.Tensor,
    weight: object,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    *_: Any,
    **__: Any,
) -> torch.Tensor:
    """Apart from `max_norm`, the options affect only gradients."""
    if not isinstance(weight, QuantizedWeight) or weight.transposed or max_norm is not None:
        _refuse("embedding with max_norm or a transposed table")
    return _kernels.embedding(weight.quantized, input, weight.dtype)


def _storage(*_: Any, **__: Any) -> NoReturn:
    """torch would hand out the address of floats that do not exist."""
    _refuse("saving or exporting its values")


def _set_data(weight: torch.Tensor, data: torch.Tensor) -> None:
    """`weight.data = data`, as `Module.to` does it. torch itself would replace the shape and dtype alone."""
    if not (isinstance(weight, QuantizedWeight) and isinstance(data, QuantizedWeight)):
        _refuse("assigning .data between quantized and float tensors (replace the parameter instead)")
    with torch._C.DisableTorchFunctionSubclass():
        weight.data = data
    weight.quantized, weight.transposed, weight.activations = data.quantized, data.transposed, data.activations


_HANDLERS: dict[Callable[..., Any], Callable[..., torch.Tensor | None]] = {
    vars(torch._C.TensorBase)["data"].__set__: _set_data,
    torch.Tensor.share_memory_: lambda weight: weight,  # Nothing writes to it, so a forked child shares it already.
    functional.linear: _linear,
    functional.embedding: _embedding,
    torch.addmm: _addmm,
    torch.matmul: _matmul,
    torch.Tensor.matmul: _matmul,
    torch.Tensor.storage: _storage,
    torch.Tensor.numpy: _storage,
    torch.Tensor.tolist: _storage,
    torch.Tensor.__array__: _storage,
    torch.Tensor.__dlpack__: _storage,
}
