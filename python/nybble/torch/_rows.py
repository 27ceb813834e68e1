"""What indexing a quantized weight gives, where a float tensor would give a view."""

from functools import cache
from typing import Any, NoReturn

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

_aten = torch.ops.aten
# These operators' results share memory with their input, though their schemas do not say so.
_UNMARKED_VIEWS = (_aten.unsafe_split, _aten.unsafe_split_with_sizes, _aten.unsafe_chunk, _aten._unsafe_view)
# These are marked as writes, but change only one tensor's shape and strides.
_RESHAPES = (_aten.squeeze_, _aten.unsqueeze_, _aten.t_, _aten.transpose_, _aten.as_strided_)
_set_data = vars(torch._C.TensorBase)["data"].__set__


class ReadOnlyRows(torch.Tensor):
    """Decoded values of a quantized weight. A write would never reach the weight, so it raises.

    Its views are read-only too. Every other result, such as that of `clone()`, is an ordinary tensor.
    """

    _decoded: torch.Tensor
    """An ordinary tensor over the same memory."""

    @staticmethod
    def __new__(cls: type["ReadOnlyRows"], values: torch.Tensor) -> "ReadOnlyRows":
        rows = torch.Tensor._make_wrapper_subclass(
            cls, values.shape, values.stride(), values.storage_offset(), dtype=values.dtype, device=values.device
        )
        rows._decoded = values
        if type(values) is torch.Tensor:  # Those that torch.compile traces with have no storage to share.
            # A slice is a second storage over the same memory; torch 2.11 cannot trace two tensors that share one.
            storage = values.untyped_storage()[:]
            _set_data(rows, values.new_empty(0).set_(storage, values.storage_offset(), values.shape, values.stride()))
        return rows

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_dispatch__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        # In inference mode, operators such as `to` arrive whole, and only their parts tell a view from a copy.
        if func.is_view and (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if func.overloadpacket in _RESHAPES:
            args[0].data = cls(func(args[0]._decoded.detach(), *args[1:], **kwargs))
            return args[0]
        for index, name in _written_by(func):
            given = args[index] if index < len(args) else kwargs.get(name)
            if any(isinstance(tensor, cls) for tensor in tree_leaves(given)):
                _refuse_write(func)
        plain_args, plain_kwargs = tree_map_only(cls, lambda rows: rows._decoded, (args, kwargs))
        result = func(*plain_args, **plain_kwargs)
        if not ((func.is_view or func.overloadpacket in _UNMARKED_VIEWS) and isinstance(args[0], cls)):
            return result
        with torch.inference_mode(args[0].is_inference()):  # torch demands that a view be of its base's kind.
            return tree_map_only(torch.Tensor, cls, result)

    @property
    def data(self) -> torch.Tensor:
        return super().data

    @data.setter
    def data(self, data: torch.Tensor) -> None:
        """A module's `to` sets this. With other values the rows are no part of a weight, so they become ordinary."""
        if isinstance(data, ReadOnlyRows):
            _set_data(self, data)
            self._decoded = data._decoded
        else:
            ordinary = self._ordinary()
            ordinary.data = data
            torch.utils.swap_tensors(self, ordinary)  # type: ignore[no-untyped-call]

    def share_memory_(self) -> "ReadOnlyRows":
        """Shares a copy of the values, since torch would free them under the storages of other views."""
        if not self.is_shared():
            self.data = ReadOnlyRows(self._decoded.clone().share_memory_())  # type: ignore[no-untyped-call]
        return self

    def is_shared(self) -> Any:
        return self._decoded.is_shared()  # type: ignore[no-untyped-call]

    def _ordinary(self) -> torch.Tensor:
        values = self._decoded.clone().requires_grad_(self.requires_grad)
        copy = torch.nn.Parameter(values, self.requires_grad) if isinstance(self, torch.nn.Parameter) else values
        if self.is_leaf and self.grad is not None:
            copy.grad = self.grad.clone()
        return copy

    # torch refuses the next methods to a subclass, or its own would leave the values open to writes.

    def numpy(self, *, force: bool = False) -> Any:
        array = self._decoded.numpy(force=force)
        array.flags.writeable = False
        return array

    def tolist(self) -> Any:
        return self._decoded.tolist()

    def __dlpack__(self, **options: Any) -> Any:
        """Only numpy marks an export as read-only, and only in DLPack 1 or later."""
        can_mark = self.is_cpu and self.dtype != torch.bfloat16 and (options.get("max_version") or (0,))[0] >= 1
        return (self.numpy() if can_mark else self._decoded).__dlpack__(**options)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"ReadOnlyRows({self._decoded!r})"

    def __format__(self, format_spec: str) -> str:
        return format(self._decoded, format_spec)

    def __copy__(self) -> "ReadOnlyRows":
        return ReadOnlyRows(self._decoded)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._ordinary().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self._ordinary()

    # torch.compile takes the tensor apart and puts it together with the next two methods.

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["_decoded"], None

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, torch.Tensor], *_: object) -> "ReadOnlyRows":
        return ReadOnlyRows(inner["_decoded"])


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def read_only(values: torch.Tensor) -> torch.Tensor:
    """Wraps decoded rows, except under torch.export, which cannot trace the making of a subclass."""
    return values if torch.compiler.is_exporting() else ReadOnlyRows(values)


@cache
def _written_by(operator: Any) -> list[tuple[int, str]]:
    """The positions and names of the arguments that an operator may write, or like `set_` open to later writes."""
    schema, opens = torch._C._SchemaInfo(operator._schema), operator.overloadpacket is _aten.set_
    names = [parameter.name for parameter in operator._schema.arguments]
    return [(index, name) for index, name in enumerate(names) if opens or schema.is_mutable(name)]


def _refuse_write(operation: object) -> NoReturn:
    raise TypeError(
        f"{operation} would write to part of a quantized weight, which is read-only; assign to the rows, as in "
        "weight[5] = values, or clone() the part for a tensor of your own"
    )


# torch's own operators would swallow the refusal, and Python would then compute `rows += 1` as `rows = rows + 1`.
for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift"):
    setattr(ReadOnlyRows, f"__i{_name}__", lambda *_: _refuse_write("an augmented assignment"))
# These methods write without going through an operator.
for _name in ("apply_", "map_", "map2_"):
    setattr(ReadOnlyRows, _name, lambda *_: _refuse_write("a function of each element"))
