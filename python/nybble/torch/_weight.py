"""A quantized matrix, or stack of experts, that stands in for a module's `weight`."""

from collections.abc import Callable
from typing import Any

import torch

import nybble as nb
from nybble._dtypes import FLOAT_FORMATS
from nybble._formats import ACTIVATIONS
from nybble._tensor import handle_of
from nybble.torch import _memory, _ops, _tails
from nybble.torch._kernels import FLOAT_TYPES
from nybble.torch._refusal import refuse

Handler = Callable[..., Any]
FUNCTIONS: dict[object, Handler] = {}
"""The handlers of torch's Python functions, which come here before autograd and before they become operators."""
OPERATORS: dict[object, Handler] = {}
"""The handlers of torch's operators. `_handlers` fills both tables."""


class QuantizedWeight(torch.Tensor):
    """A frozen tensor with a float matrix's shape and dtype, whose only storage is a nybble tensor's bytes.

    Model code can read its shape and dtype, and the module keeps its class. Products with it and lookups in it run on
    nybble's kernels. Anything that would need its values as floats raises TypeError; `dequantize()` gives them.

    Args:
        quantized: [N, K], or [G, N, K] for a stack of experts. Writable memory on the CPU is shared, not copied.
        transposed: Whether this tensor stands for `quantized` with its last two axes swapped.
        activations: As for `nybble.matmul`.
        dtype: The type that it reports, and that lookups give.
        scales: What to multiply the rows by, as an array that broadcasts to [N] or [G, N]. The memory is then a copy.
        requires_grad: For accelerate, which makes a moved weight a parameter again with
            `type(weight)(weight, requires_grad=...)`. The result is frozen either way.
    """

    _memory: torch.Tensor
    _description: str
    """This and `_memory` are what the operators of `torch.ops.nybble` take."""
    _transposed: bool
    _activations: str

    @staticmethod
    def __new__(
        cls: type["QuantizedWeight"],
        quantized: nb.Tensor,
        transposed: bool = False,
        activations: str = "auto",
        dtype: torch.dtype = torch.float32,
        *,
        scales: Any = None,
        requires_grad: bool | None = None,
    ) -> "QuantizedWeight":
        if isinstance(quantized, QuantizedWeight) and requires_grad is not None:
            return frozen(quantized)
        handle_of(quantized)
        ACTIVATIONS.number(activations)
        own = None if scales is None else _checked_scales(scales, quantized.shape[:-1])
        return wrap(_memory.adopt(quantized, own), bool(transposed), _suited(activations, quantized), dtype)

    @property
    def quantized(self) -> nb.Tensor:
        """The nybble tensor over this weight's memory, never transposed, and without its `scales`.

        It is read-only while the weight lies in a mapped file.
        """
        return _memory.tensor_in(self._memory, self._description)

    @property
    def scales(self) -> torch.Tensor | None:
        """What each row of `quantized` is multiplied by, if anything: f32 over this weight's memory.

        Raises:
            TypeError: No such numbers make `quantized` into this weight, as with GPTQ's activation order or block FP8.
        """
        if (tail := _memory.tail_of(self._description)) and tail.kind != "rows":
            refuse(f"taking apart a matrix with {_tails.MEANINGS[tail.kind]}", self)
        return _memory.split(self._memory, self._description)[1]

    @property
    def format(self) -> str:
        return _memory.parse(self._description)[0].format

    @property
    def transposed(self) -> bool:
        return self._transposed

    @property
    def activations(self) -> str:
        return self._activations

    def dequantize(self) -> torch.Tensor:
        """The values, as an ordinary tensor."""
        values: torch.Tensor = _ops.dequantize(self._memory, self._description, self.dtype)
        return values.mT if self.transposed else values

    def data_ptr(self) -> int:
        """A number that tied weights share, by which accelerate knows them, or 0 on the meta device.

        It is negative so that no kernel can take it for the address of floats. It depends on the description too, since
        accelerate remembers a weight's shape by it, and the next mapped file may get the same address.
        """
        address = self._memory.data_ptr()
        return address and -1 - hash((address, self._description, self._settings())) % 2**62

    def __repr__(self) -> str:  # type: ignore[override]
        device = "" if self.is_cpu else f", device='{self.device}'"
        return f"QuantizedWeight(shape={tuple(self.shape)}, format={self.format!r}, dtype={self.dtype}{device})"

    @classmethod
    def __torch_function__(
        cls, func: Handler, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in FUNCTIONS:
            return FUNCTIONS[func](*args, **kwargs) if kwargs else FUNCTIONS[func](*args)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        # In inference mode, operators such as `to` arrive before torch has broken them into those of the table.
        result = OPERATORS.get(func, func.decompose)(*args, **(kwargs or {}))
        return refuse(func, args, kwargs) if result is NotImplemented else result

    # torch.compile takes the weight apart and puts it together with the next two methods.

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        return ["_memory"], (self._description, *self._settings())

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, torch.Tensor], context: tuple[Any, ...], *_: object) -> "QuantizedWeight":
        return wrap((inner["_memory"], context[0]), *context[1:])

    def _stable_hash_for_caching(self) -> str:
        """Includes nybble's version, since torch's cache of compiled code is on disk and outlives a release."""
        return repr((nb.__version__, self.__tensor_flatten__(), self._memory.shape, self.device, self.is_inference()))

    # Tied weights stay tied, since a copy remembers the memory that it has met. `_stored` adds pickling.

    def __copy__(self) -> "QuantizedWeight":
        return self._over(self._memory)

    def __deepcopy__(self, memo: dict[int, Any]) -> "QuantizedWeight":
        if id(self._memory) not in memo:
            memo[id(self._memory)] = _memory.copy(self._memory, self._description, self.device)[0]
        return self._over(memo[id(self._memory)])

    def _over(self, memory: torch.Tensor) -> "QuantizedWeight":
        weight = wrap((memory, self._description), *self._settings())
        return frozen(weight) if isinstance(self, torch.nn.Parameter) else weight

    def _settings(self) -> tuple[bool, str, torch.dtype]:
        return self._transposed, self._activations, self.dtype


def _suited(activations: str, quantized: nb.Tensor) -> str:
    """Integer activations need narrow integer weights."""
    return "float" if quantized.format in (*FLOAT_FORMATS, "qint32") else activations


def over_mapping(quantized: nb.Tensor, transposed: bool, activations: str) -> QuantizedWeight:
    """Makes a weight that computes on a mapped file's own bytes."""
    return wrap(_memory.borrow(quantized), transposed, _suited(activations, quantized), torch.float32)


def _checked_scales(scales: Any, rows: tuple[int, ...]) -> torch.Tensor:
    values = torch.asarray(scales, dtype=torch.float32, device="cpu", copy=True, requires_grad=False)
    if values.ndim > len(rows) or any(
        own not in (1, row) for own, row in zip(values.shape[::-1], rows[::-1], strict=False)
    ):
        raise ValueError(f"scales has shape {list(values.shape)}; it must broadcast to the weight's rows, {list(rows)}")
    if not values.isfinite().all():
        raise ValueError("scales has a value that is not finite")
    return values


def wrap(held: tuple[torch.Tensor, str], transposed: bool, activations: str, dtype: torch.dtype) -> QuantizedWeight:
    """Makes a weight over `held`, which is its memory and that memory's description."""
    if dtype not in FLOAT_TYPES:
        raise TypeError(f"a quantized weight cannot become {dtype}; expected {', '.join(map(str, FLOAT_TYPES))}")
    memory, description = held
    *stack, outputs, depth = _memory.parse(description)[1]
    shape = (*stack, depth, outputs) if transposed else (*stack, outputs, depth)
    weight = torch.Tensor._make_wrapper_subclass(QuantizedWeight, shape, dtype=dtype, device=memory.device)
    torch._C._set_throw_on_mutable_data_ptr(weight)  # C++ code that asks for the floats gets an error, not null.
    weight._memory, weight._description = held
    weight._transposed, weight._activations = transposed, activations
    return weight


def frozen(weight: QuantizedWeight) -> QuantizedWeight:
    """Makes a weight a parameter without gradients. It stays a QuantizedWeight."""
    return torch.nn.Parameter(weight, requires_grad=False)  # type: ignore[return-value]


def has_quantized_weights(model: torch.nn.Module) -> bool:
    return any(isinstance(weight, QuantizedWeight) for weight in model.parameters())
