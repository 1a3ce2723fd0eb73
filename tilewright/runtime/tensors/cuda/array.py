"""Row-major arrays in device memory. Every copy has finished when its function returns."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tilewright.dtypes import Array
from tilewright.runtime.tensors.cuda.driver import Gpu
from tilewright.runtime.tensors.cuda.memory import Block


def _bytes(array: Array) -> Array:
    """pycuda asks for the buffer protocol, which bfloat16 lacks."""
    return array.reshape(-1).view(np.uint8)


@dataclass(eq=False, slots=True)
class DeviceArray:
    """A GPU's array, with those attributes of a NumPy array that checks and executors use."""

    gpu: Gpu
    address: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    owner: object = field(default=None, repr=False)
    """Keeps the memory alive."""
    writeable: bool = True

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @classmethod
    def empty(cls, gpu: Gpu, shape: Sequence[int], dtype: np.dtype[Any]) -> DeviceArray:
        block = Block(gpu, math.prod(shape) * dtype.itemsize, pooled=True)
        return cls(gpu, block.address, tuple(shape), dtype, block)

    def prefix(self, shape: Sequence[int]) -> DeviceArray:
        """The first elements, in a shape of their own."""
        return replace(self, shape=tuple(shape))

    def mark_shared(self) -> None:
        if isinstance(self.owner, Block):
            self.owner.mark_shared()

    def numpy(self) -> Array:
        array = np.empty(self.shape, self.dtype)
        if self.nbytes:
            gpu = self.gpu
            with gpu:
                gpu.api.memcpy_dtoh_async(_bytes(array), self.address, gpu.stream)
                gpu.stream.synchronize()
        return array

    def copy_from(self, source: Array | DeviceArray) -> DeviceArray:
        """Copy an array of the same shape and element type, in any layout and on any device."""
        if not self.nbytes:
            return self
        gpu = self.gpu
        # Copies that overlap, which the driver forbids, or that change GPU go through the host.
        if isinstance(source, DeviceArray) and (source.gpu is not gpu or self.overlaps(source)):
            source = source.numpy()
        with gpu:
            if isinstance(source, DeviceArray):
                gpu.api.memcpy_dtod_async(self.address, source.address, self.nbytes, gpu.stream)
            else:
                source = _bytes(np.ascontiguousarray(source, self.dtype))
                gpu.api.memcpy_htod_async(self.address, source, gpu.stream)
            gpu.stream.synchronize()
        return self

    def overlaps(self, other: DeviceArray) -> bool:
        """Comparing addresses is enough, since all GPUs share one address space."""
        start = max(self.address, other.address)
        return start < min(self.address + self.nbytes, other.address + other.nbytes)
