"""Tensors on a device."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import DTypeLike

from tilewright import dtypes
from tilewright.dtypes import Array
from tilewright.errors import Error
from tilewright.runtime.host.memory import aligned_empty
from tilewright.runtime.tensors import dlpack, gpu_exchange
from tilewright.runtime.tensors.buffers import (
    Buffer,
    copy_into,
    copy_to,
    device_of,
    is_writeable,
    on_host,
)
from tilewright.runtime.tensors.cuda.array import DeviceArray
from tilewright.runtime.tensors.cuda.driver import open_gpu
from tilewright.runtime.tensors.device import CPU, DLPACK_TYPES, Device, RemoteDevice, usable


class Tensor:
    """Memory on a device, with a shape and an element type. Make one with `tensor` or `empty`."""

    __slots__ = ("__weakref__", "_array")

    def __init__(self, array: Buffer) -> None:
        """Shares the array's memory."""
        self._array = array

    @property
    def shape(self) -> tuple[int, ...]:
        return self._array.shape

    @property
    def dtype(self) -> str:
        return dtypes.from_numpy(self._array.dtype)

    @property
    def device(self) -> Device:
        return device_of(self._array)

    def numpy(self) -> Array:
        """A copy of the contents. On the CPU, `np.asarray(tensor)` shares them instead."""
        return self._array.numpy() if isinstance(self._array, DeviceArray) else self._array.copy()

    def copyfrom(self, source: object) -> Tensor:
        """Overwrite the contents with those of an array or tensor of the same shape and type."""
        array = as_array(source, "the source", self._array.dtype)
        if (array.shape, array.dtype.name) != (self.shape, self.dtype):
            raise Error(
                f"cannot copy {array.dtype.name}{list(array.shape)} into a tensor of "
                f"{self.dtype}{list(self.shape)}; the shape and element type must be the same"
            )
        if not is_writeable(self._array):
            raise Error("cannot copy into a read-only tensor; make a new one with tw.tensor")
        copy_into(self._array, array)
        return self

    def copyto(self, target: Tensor | Device) -> Tensor:
        """Copy into a tensor, or to a new one on a device."""
        return target.copyfrom(self) if isinstance(target, Tensor) else tensor(self, target)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if isinstance(self._array, DeviceArray):
            raise Error(f"NumPy cannot share a tensor on {self.device}; copy it with .numpy()")
        # A view, so that setting its `shape` or its flags leaves this tensor alone.
        return np.array(self._array.view(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        if isinstance(self._array, DeviceArray):
            return gpu_exchange.to_capsule(self._array, **options)
        return dlpack.to_capsule(self._array, **options)

    @property
    def __cuda_array_interface__(self) -> dict[str, object]:
        if not isinstance(self._array, DeviceArray):
            raise AttributeError("a tensor on the CPU has no __cuda_array_interface__")
        return gpu_exchange.to_interface(self._array)

    def __dlpack_device__(self) -> tuple[int, int]:
        return DLPACK_TYPES[self.device.kind], self.device.index

    def __repr__(self) -> str:
        title = f"<tw.Tensor {self.dtype}{list(self.shape)} on {self.device}>"
        return f"{title}\n{on_host(self._array)}"


def tensor(source: object, device: Device | str = CPU) -> Tensor:
    """A copy of an array, a tensor or a nested list, on a device."""
    if isinstance(device, RemoteDevice):
        return device.peer.request("tensor", source, device)
    device = usable(device)
    array = as_array(source, "the tensor's data")
    _element_type(array.dtype)
    return Tensor(copy_to(array, device))


def empty(
    shape: int | Sequence[int], dtype: DTypeLike = "float32", device: Device | str = CPU
) -> Tensor:
    """An uninitialized tensor."""
    element = _element_type(dtype)
    if isinstance(device, RemoteDevice):
        return device.peer.request("empty", shape, element.name, device)
    device = usable(device)
    try:
        sizes = [operator.index(n) for n in (shape if isinstance(shape, Sequence) else [shape])]
        if any(size < 0 for size in sizes):
            raise ValueError("a size is negative")
        if device.kind == "cuda":
            return Tensor(DeviceArray.empty(open_gpu(device.index), sizes, element))
        return Tensor(aligned_empty(sizes, element, shared=False))
    except (MemoryError, OSError, OverflowError, TypeError, ValueError) as error:
        raise Error(
            f"cannot make a tensor of shape {shape} ({error}); pass sizes that are whole numbers, "
            "are not negative, and fit in memory"
        ) from None


def from_dlpack(source: object) -> Tensor:
    """A tensor that shares the memory of a DLPack producer or capsule, or of a CUDA array."""
    array = shared_array(source, "the argument")
    _element_type(array.dtype)
    return Tensor(array)


def own_array(tensor: Tensor) -> Buffer:
    """The tensor's array itself, for a caller that will neither keep it nor reshape it."""
    return tensor._array  # pyright: ignore[reportPrivateUsage]


def shared_array(source: Any, what: str, stream: int | None = None) -> Buffer:
    """A new array object over `source`'s memory. `what` names it in errors.

    On a GPU, the data is ready for work on our own stream, or on `stream` if that is given.
    """
    if isinstance(source, Tensor):
        source = own_array(source)
    if isinstance(source, np.ndarray):
        return np.asarray(cast(Array, source)).view()
    if isinstance(source, DeviceArray):
        return source
    if not hasattr(source, "__dlpack__") and hasattr(source, "__cuda_array_interface__"):
        return gpu_exchange.from_interface(source, what, stream)
    device = dlpack.locate(source, what)
    if device.kind == "cuda":
        return gpu_exchange.from_capsule(source, usable(device).index, what, stream)
    return dlpack.to_array(source, what)


def host_array(source: Any, what: str, hint: np.dtype[Any] | None = None) -> Array:
    """As `as_array`, but copied to the host if it is on a GPU."""
    return on_host(as_array(source, what, hint))


def as_array(source: Any, what: str, hint: np.dtype[Any] | None = None) -> Buffer:
    """`source` as an array, shared if it can be.

    Python's numbers and lists have no element type, so they take `hint` if it can hold their
    kind. A float may be rounded, but a number out of range is an error.
    """
    if isinstance(source, Tensor) and isinstance(source.device, RemoteDevice):
        return source.numpy()
    if hasattr(source, "__dlpack__") or hasattr(source, "__cuda_array_interface__"):
        return shared_array(source, what)
    try:
        array = np.asarray(source)
    except (OverflowError, TypeError, ValueError) as error:
        raise Error(f"{what} is not a regular array ({error}); pass a NumPy array") from None
    if hint is None or hasattr(source, "dtype") or not _holds(hint, array):
        return array
    return narrowed(array, hint, what)


def narrowed(array: Array, dtype: np.dtype[Any], what: str) -> Array:
    """The same numbers in another type. NumPy alone would wrap them, or make them infinite."""
    if not array.size:
        return np.empty(array.shape, dtype)
    with np.errstate(all="ignore"):
        result = array.astype(dtype, copy=False)
    lost = np.isinf(result) & np.isfinite(array) if dtype.name in dtypes.FLOATS else result != array
    if lost.any():
        raise Error(
            f"{what} must be {dtype.name}, which cannot hold {array[lost][0]}; scale or clip the "
            "values to its range"
        )
    return result


def _holds(dtype: np.dtype[Any], numbers: Array) -> bool:
    kinds = {"b": ("bool",), "i": dtypes.INTEGERS + dtypes.FLOATS, "f": dtypes.FLOATS}
    return numbers.size == 0 or dtype.name in kinds.get(numbers.dtype.kind, ())


def _element_type(dtype: DTypeLike) -> np.dtype[Any]:
    try:
        name = dtype if isinstance(dtype, str) and dtype in dtypes.ALL else np.dtype(dtype).name
    except (TypeError, ValueError, SyntaxError):
        name = str(dtype)
    if name not in dtypes.ALL:
        raise Error(f"a tensor cannot hold {name}; use one of {', '.join(dtypes.ALL)}")
    return dtypes.to_numpy(name)
