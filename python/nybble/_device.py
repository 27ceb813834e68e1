"""Devices, their streams, and arrays in their memory."""

import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, NoReturn

import numpy as np
from numpy.typing import DTypeLike, NDArray

from nybble import _core
from nybble._dtypes import dtype_of, format_of
from nybble._formats import format_id

CPU = 0
_CUDA = range(256, 512)
_DLPACK_VERSION = (1, 0)
_DLPACK_CPU, _DLPACK_CUDA, _DLPACK_CUDA_MANAGED = 1, 2, 13
_DLPACK_DEFAULT_STREAM = 1  # DLPack's number for the stream that CUDA calls 0
_TYPES = ("f32", "f16", "bf16", "i8", "i32", "i64", "bool")

_given_stream: ContextVar[tuple[int, object] | None] = ContextVar("stream", default=None)
_NO_STREAM = nullcontext()


def devices() -> list[str]:
    """Those that can be used here. Asking for any other says what is missing."""
    return [_core.device_name(device) for device in _core.devices()]


def device_number(device: object) -> int:
    """From a name or a torch device."""
    name = str(device) if type(device).__module__ == "torch" else device
    if not isinstance(name, str):
        raise TypeError(f"the device is {device!r}; it must be a name such as 'cpu' or 'cuda:0'")
    return _core.device_from_name(name.encode("unicode_escape").decode())


def synchronize(device: object = None) -> None:
    """Waits for a device, or for all that have been used, and raises the first error that their work has met."""
    for number in _core.devices() if device is None else [device_number(device)]:
        _core.synchronize(number)


def using(stream: object) -> AbstractContextManager[None]:
    """Makes `stream`, unless it is None, that of the calls within."""
    return _NO_STREAM if stream is None else _using(stream)


@contextmanager
def _using(stream: object) -> Iterator[None]:
    protocol = getattr(stream, "__cuda_stream__", None)
    attribute = next((name for name in ("cuda_stream", "ptr", "int_ptr") if hasattr(stream, name)), None)
    handle = protocol()[1] if protocol else getattr(stream, attribute) if attribute else stream
    if type(handle) is not int or not 0 <= handle < 2**64:
        raise TypeError(
            f"stream is {stream!r}; it must be a stream of torch, CuPy or PyOpenCL, or its handle as an int"
        )
    token = _given_stream.set((handle, stream))
    try:
        yield
    finally:
        _given_stream.reset(token)


def stream_on(device: int) -> int:
    """The caller's stream, or else torch's current one if torch uses CUDA, or else the default."""
    given = _given_stream.get()
    if device == CPU:
        if given is not None:
            raise ValueError("a stream was given, but this operation runs on the CPU; leave it as None")
        return 0
    if given is not None:
        return given[0]
    torch = sys.modules.get("torch")
    return (
        int(torch.cuda.current_stream(device - _CUDA.start).cuda_stream)
        if torch and device in _CUDA and torch.cuda.is_initialized()
        else 0
    )


class DeviceArray(_core.DeviceView):
    """Plain numbers on a device. `np.asarray` brings them back, and `torch.from_dlpack` shares CUDA's.

    `to_device` and the operations make one. The constructor is not public.
    """

    def __init__(
        self,
        owner: object,
        address: int,
        dtype: np.dtype[Any],
        shape: Sequence[int],
        device: int,
        strides: Sequence[int] | None = None,
        writable: bool = True,
        /,
    ) -> None:
        self._dtype, self._shape, self._writable = dtype, tuple(shape), writable
        dense = tuple(dtype.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        self._strides = dense if strides is None else tuple(strides)
        self._dense = self.size == 0 or all(
            n == 1 or a == b for n, a, b in zip(shape, self.strides, dense, strict=True)
        )
        self._owner, self._address, self._device = owner, address, device
        self._writers: set[int] = set()  # the streams that have written to it or its views
        super().__init__(address, format_id(format_of(dtype) or dtype.name), self.shape, self.strides, device)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def strides(self) -> tuple[int, ...]:
        return self._strides

    @property
    def device(self) -> str:
        return _core.device_name(self._device)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("an array with no axes has no length")
        return self.shape[0]

    def __getitem__(self, key: int | slice) -> "DeviceArray":
        """A view along the first axis."""
        picked = range(len(self))[key]
        first, shape, strides = picked, self.shape[1:], self.strides[1:]
        if isinstance(picked, range):
            first, shape, strides = (
                max(picked.start, 0),
                (len(picked), *shape),
                (picked.step * self.strides[0], *strides),
            )
        assert isinstance(first, int)
        address = self._address + first * self.strides[0]
        view = DeviceArray(self, address, self.dtype, shape, self._device, strides, self._writable)
        view._writers = self._writers
        return view

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError(f"the array is on {self.device}, so NumPy needs a copy of it")
        result = np.empty(self.shape, self.dtype)
        _core.transfer(self, result)
        return result if dtype is None else result.astype(dtype, copy=False)

    def __dlpack_device__(self) -> tuple[int, int]:
        if self._device not in _CUDA:
            raise BufferError(f"the array is on {self.device}, and only CUDA's go through DLPack; np.asarray copies it")
        return _DLPACK_CUDA, self._device - _CUDA.start

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Waits for the device if it copies, or if the consumer's stream is not the one that wrote the array."""
        if dl_device == (_DLPACK_CPU, 0):
            if copy is False:
                raise BufferError(f"the array is on {self.device}, so the CPU needs a copy of it")
            return np.asarray(self).__dlpack__(max_version=max_version, copy=copy)
        self.__dlpack_device__()
        if copy:
            return upload(np.asarray(self), self.device).__dlpack__(max_version=max_version, dl_device=dl_device)
        consumer = 0 if stream in (None, _DLPACK_DEFAULT_STREAM) else stream
        if consumer != -1 and self._writers - {consumer}:
            _core.synchronize(self._device)
        return self._exporter().__dlpack__(max_version=max_version, dl_device=dl_device)

    def __reduce__(self) -> tuple[Any, ...]:
        return upload, (np.asarray(self), self.device)

    def __repr__(self) -> str:
        return f"nybble.DeviceArray(shape={self.shape}, dtype={self.dtype.name}, device={self.device!r})"


def place_of(array: object) -> int:
    return array._device if isinstance(array, DeviceArray) else CPU


def is_on_cuda(array: Any) -> bool:
    """For an object that has `__dlpack__`."""
    return hasattr(array, "__dlpack_device__") and array.__dlpack_device__()[0] in (_DLPACK_CUDA, _DLPACK_CUDA_MANAGED)


def capsule_of(array: Any, **options: int) -> object:
    """Only a versioned capsule can say that it is read-only, and only a newer library takes `max_version`."""
    try:
        return array.__dlpack__(max_version=_DLPACK_VERSION, **options)
    except TypeError:
        return array.__dlpack__(**options)


def shared(array: Any, name: str, is_torch: bool) -> DeviceArray:
    """Another library's CUDA array, with no copy. torch's are taken as they are, like any operand on a stream."""
    device = device_number(f"cuda:{array.__dlpack_device__()[1]}")
    if is_torch:
        capsule = sys.modules["torch"].utils.dlpack.to_dlpack(array.detach().resolve_neg())
    else:
        capsule = capsule_of(array, stream=stream_on(device) or _DLPACK_DEFAULT_STREAM)
    held, address, format, shape, strides, writable = _core.from_capsule(capsule)
    if format is None:
        _refuse_type(name, getattr(array, "dtype", "another kind"))
    dtype = np.dtype(bool) if format == "bool" else dtype_of(format)
    return DeviceArray((array, held), address, dtype, shape, device, strides, writable)


def _refuse_type(name: str, dtype: object) -> NoReturn:
    raise TypeError(f"{name} has type {dtype}; on a device it must be one of {', '.join(_TYPES)}")


def upload(array: NDArray[Any], device: object) -> DeviceArray:
    """Into memory that any stream may use."""
    if (format_of(array.dtype) or array.dtype.name) not in _TYPES:
        _refuse_type("x", array.dtype)
    number = device_number(device)
    memory = _core.Buffer(number, array.nbytes, None)
    result = DeviceArray(memory, memory.address, array.dtype, array.shape, number)
    _core.transfer(array, result)
    return result


def empty(shape: Sequence[int], dtype: np.dtype[Any], device: int, for_torch: bool) -> DeviceArray:
    """Room for a result, which belongs to the call's stream. It takes no waiting, and a graph can capture it."""
    stream = stream_on(device)
    if not (for_torch and device in _CUDA):
        memory = _core.Buffer(device, math.prod(shape) * dtype.itemsize, stream)
        # In this order, the memory is given back while its stream still lives.
        return written(DeviceArray([_given_stream.get(), memory], memory.address, dtype, shape, device))
    torch, index = sys.modules["torch"], device - _CUDA.start
    own = (
        None
        if _given_stream.get() is None
        else torch.cuda.ExternalStream(stream, index)
        if stream
        else torch.cuda.default_stream(index)
    )
    with torch.cuda.stream(own):
        return shared(torch.empty(tuple(shape), dtype=getattr(torch, dtype.name), device=f"cuda:{index}"), "out", True)


def written(array: DeviceArray) -> DeviceArray:
    array._writers.add(stream_on(array._device))
    return array


def torch_tensor_of(array: DeviceArray) -> Any:
    """Of a result that `empty` made for torch. None on a device that torch does not know."""
    owner: Any = array._owner
    return owner[0] if array._device in _CUDA else None
