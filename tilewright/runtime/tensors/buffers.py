"""What the runtime does with an array, whether it is in host memory or on a GPU."""

import math
from collections.abc import Sequence
from typing import TypeAlias

from tilewright.dtypes import Array
from tilewright.errors import Error
from tilewright.runtime.host.memory import address, aligned_copy
from tilewright.runtime.tensors.cuda.array import DeviceArray
from tilewright.runtime.tensors.cuda.driver import open_gpu
from tilewright.runtime.tensors.device import CPU, Device, cuda

Buffer: TypeAlias = Array | DeviceArray


def device_of(array: Buffer) -> Device:
    return cuda(array.gpu.index) if isinstance(array, DeviceArray) else CPU


def start_of(array: Buffer) -> int:
    return array.address if isinstance(array, DeviceArray) else address(array)


def is_writeable(array: Buffer) -> bool:
    return array.writeable if isinstance(array, DeviceArray) else array.flags.writeable


def on_host(array: Buffer) -> Array:
    """The array itself if it is there already."""
    return array.numpy() if isinstance(array, DeviceArray) else array


def copy_to(array: Buffer, device: Device) -> Buffer:
    """A row-major copy in native byte order."""
    if device.kind == "cpu":
        try:
            return aligned_copy(on_host(array), shared=False)
        except (MemoryError, OSError):
            raise Error(
                f"there is no memory for a copy of {array.dtype.name}{list(array.shape)}; pass a "
                "smaller tensor"
            ) from None
    dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder()
    return DeviceArray.empty(open_gpu(device.index), array.shape, dtype).copy_from(array)


def copy_into(target: Buffer, source: Buffer) -> None:
    if isinstance(target, DeviceArray):
        target.copy_from(source)
    else:
        target[...] = on_host(source)


def prefix(array: Buffer, shape: Sequence[int]) -> Buffer:
    """The first elements of a row-major array, in a shape of their own."""
    if isinstance(array, DeviceArray):
        return array.prefix(shape)
    return array.reshape(-1)[: math.prod(shape)].reshape(shape)
