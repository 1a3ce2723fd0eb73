"""The memory of one tensor of a state, on either device."""

import contextlib
import math
import mmap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.dtypes import Array
from tilewright.runtime.host.memory import aligned_empty
from tilewright.runtime.tensors.buffers import Buffer, copy_into, on_host
from tilewright.runtime.tensors.cuda.array import DeviceArray
from tilewright.runtime.tensors.cuda.driver import open_gpu
from tilewright.runtime.tensors.cuda.memory import Block
from tilewright.runtime.tensors.device import Device

_BYTE = np.dtype(np.uint8)
# From this size on, a block is mapped, so that its pages cost nothing until they are written.
_SMALLEST_MAPPED = 16 << 10
# Rows that are an odd number of cache lines apart do not compete for the same sets of a cache.
# An odd multiple of 16 positions gives that for float32 on the last axis, where rows are closest.
_ROOM_UNIT = 16
# Moving a state faults in all its pages again. With this factor, it seldom has to.
_AMPLE = 8


def room_for(length: int, step: int, device: Device) -> int:
    """How many positions of `step` bytes to allocate for a length.

    Spare ones take memory only on a GPU, or where they share a page with those in use.
    """
    if device.kind != "cpu":
        ample = length + length // 4
    else:
        ample = length * (_AMPLE if length * step >= mmap.PAGESIZE else 2)
    return (ample // _ROOM_UNIT + 1 | 1) * _ROOM_UNIT


def new_block(size: int, device: Device) -> Buffer:
    """Uninitialized bytes. Raises `MemoryError` or the GPU's `OutOfMemory`."""
    if device.kind != "cpu":
        block = Block(gpu := open_gpu(device.index), size)
        return DeviceArray(gpu, block.address, (size,), _BYTE, block)
    if size < _SMALLEST_MAPPED:
        return aligned_empty([size], _BYTE, shared=False)
    try:
        mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError):
        raise MemoryError from None
    with contextlib.suppress(OSError):  # A huge page would make the spare positions resident.
        mapping.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(mapping, _BYTE)


@dataclass(frozen=True)
class Rows:
    """A tensor as `count` rows of `room` positions along one axis, each of `step` bytes."""

    block: Buffer
    count: int
    room: int
    step: int

    def like(self, room: int, device: Device) -> "Rows":
        """New rows, with another number of positions."""
        return Rows(new_block(self.count * room * self.step, device), self.count, room, self.step)

    def copy_from(self, source: "Rows", length: int, *, to: int = 0, start: int = 0) -> None:
        """Copy `length` positions of each row, from position `start` to position `to`."""
        target, origin = self.block, source.block
        if not (size := length * self.step) or not self.count:
            return
        if isinstance(target, DeviceArray) and isinstance(origin, DeviceArray):
            with target.gpu:
                for row in range(self.count):
                    target.gpu.api.memcpy_dtod_async(
                        target.address + (row * self.room + to) * self.step,
                        origin.address + (row * source.room + start) * self.step,
                        size,
                        target.gpu.stream,
                    )
                target.gpu.stream.synchronize()
        else:
            self._on_host()[:, to : to + length] = source._on_host()[:, start : start + length]

    def read(self, shape: Sequence[int], length: int, dtype: np.dtype[Any]) -> Array:
        """A new array of the first `length` positions."""
        return self._on_host()[:, :length].copy().reshape(-1).view(dtype).reshape(shape)

    def write(self, array: Array, length: int) -> None:
        """Set the first `length` positions."""
        data = np.ascontiguousarray(array).reshape(-1).view(_BYTE)
        on_gpu = isinstance(self.block, DeviceArray)
        whole = np.zeros(self.block.shape, _BYTE) if on_gpu else on_host(self.block)
        self._shaped(whole)[:, :length] = data.reshape(self.count, length, self.step)
        if on_gpu:
            copy_into(self.block, whole)

    def _on_host(self) -> Array:
        return self._shaped(on_host(self.block))

    def _shaped(self, data: Array) -> Array:
        shape = self.count, self.room, self.step
        return data[: math.prod(shape)].reshape(shape)
