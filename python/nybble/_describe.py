"""A tensor's description, from the arguments that the public functions share."""

from collections.abc import Sequence

from nybble import _arrays, _core
from nybble._device import CPU
from nybble._formats import LAYOUTS, format_info


def describe(
    format: str,
    shape: int | Sequence[int],
    layout: str = "rows",
    *,
    group_size: int | None = None,
    symmetric: bool | None = None,
    scale: float | None = None,
    zero_point: int | None = None,
    device: int = CPU,
) -> _core.Desc:
    """None leaves an option to the library. One that the format has no use for is refused, whatever its value."""
    info = format_info(format)
    if info.family != "groups" and (group_size is not None or symmetric is not None):
        raise ValueError(f"{info.name} takes neither group_size nor symmetric; int4 and int8 do")
    if (info.family != "per-tensor" and scale is not None) or (info.block_bytes > 0 and zero_point is not None):
        raise ValueError(f"{info.name} takes neither scale nor zero_point; quint8, qint8, quint4, qint4 and qint32 do")
    size = 0 if group_size is None else _arrays.integer(group_size, "group_size")
    if group_size is not None and size < 1:
        raise ValueError(f"group_size is {size}; it must be positive")
    return _core.Desc(
        info.id,
        _arrays.extents(shape),
        LAYOUTS.number(layout),
        size,
        symmetric is not None and not symmetric,
        0 if scale is None else float(scale),
        0 if zero_point is None else _arrays.integer(zero_point, "zero_point", bits=32),
        device,
    )
