"""What indexing a quantized weight gives, where a float tensor would give a view."""

from functools import cache
from typing import Any, NoReturn

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

_aten = torch.ops.aten
# These share memory with their input, though their schemas do not say so.
_UNMARKED_VIEWS = (_aten.unsafe_split, _aten.unsafe_split_with_sizes, _aten.unsafe_chunk, _aten._unsafe_view)


class ReadOnlyRows(torch.Tensor):
    """Decoded values of a quantized weight. A write would never reach the weight, so it raises.

    Its views are read-only too. Every other result, such as that of `clone()`, is an ordinary tensor.
    """

    _decoded: torch.Tensor

    @staticmethod
    def __new__(cls: type["ReadOnlyRows"], values: torch.Tensor) -> "ReadOnlyRows":
        rows = torch.Tensor._make_wrapper_subclass(
            cls, values.shape, values.stride(), values.storage_offset(), dtype=values.dtype, device=values.device
        )
        torch._C._set_throw_on_mutable_data_ptr(rows)
        rows._decoded = values
        return rows

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        # In inference mode, operators such as `to` arrive whole, and only their parts tell a view from a copy.
        if func.is_view and (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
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

    # These would otherwise look for the values in this tensor's own storage, which holds none.

    def numpy(self, *, force: bool = False) -> Any:
        array = self._decoded.numpy(force=force)
        array.flags.writeable = False
        return array

    def tolist(self) -> Any:
        return self._decoded.tolist()

    def __dlpack__(self, *_: object, **__: object) -> NoReturn:
        raise BufferError("the rows of a quantized weight are read-only; export their clone()")

    def __repr__(self) -> str:  # type: ignore[override]
        return f"ReadOnlyRows({self._decoded!r})"

    def __format__(self, format_spec: str) -> str:
        return format(self._decoded, format_spec)

    def __copy__(self) -> "ReadOnlyRows":
        return ReadOnlyRows(self._decoded)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._decoded.clone().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self._decoded.clone()

    # What torch.compile takes it apart with.

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["_decoded"], None

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, torch.Tensor], *_: object) -> "ReadOnlyRows":
        return ReadOnlyRows(inner["_decoded"])


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def read_only(values: torch.Tensor) -> torch.Tensor:
    return ReadOnlyRows(values)


@cache
def _written_by(operator: Any) -> list[tuple[int, str]]:
    """The positions and names of the arguments that it may write to, or as `set_` does, open to later writes."""
    schema, opens = torch._C._SchemaInfo(operator._schema), operator.overloadpacket is _aten.set_
    names = [parameter.name for parameter in operator._schema.arguments]
    return [(index, name) for index, name in enumerate(names) if opens or schema.is_mutable(name)]


def _refuse_write(operation: object) -> NoReturn:
    raise TypeError(
        f"{operation} would write to part of a quantized weight, which is read-only; change the floats before "
        "quantize_, copy_ into the whole weight, or clone() the part for a tensor of your own"
    )


# torch's own would swallow the refusal, and Python would then compute `rows += 1` as `rows = rows + 1`.
for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift"):
    setattr(ReadOnlyRows, f"__i{_name}__", lambda *_: _refuse_write("an augmented assignment"))
