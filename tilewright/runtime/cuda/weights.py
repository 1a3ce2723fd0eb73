"""A program's weights in device memory."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Sequence

from tilewright.dtypes import Array
from tilewright.runtime.tensors.cuda.array import DeviceArray
from tilewright.runtime.tensors.cuda.driver import Gpu
from tilewright.runtime.tensors.cuda.memory import Block
from tilewright.runtime.tensors.weights import Weights

__all__ = ["DeviceWeights"]

_ALIGNMENT = 256


def _upload(gpu: Gpu, arrays: Sequence[Array]) -> list[DeviceArray]:
    """In one block, since the driver rounds each large one up to megabytes."""
    *offsets, total = 0, *itertools.accumulate(a.nbytes + -a.nbytes % _ALIGNMENT for a in arrays)
    block = Block(gpu, total)
    return [
        DeviceArray(gpu, block.address + offset, array.shape, array.dtype, block).copy_from(array)
        for offset, array in zip(offsets, arrays)
    ]


class DeviceWeights:
    """Follows a host table. Each weight is uploaded at the first run after it was set."""

    def __init__(self, gpu: Gpu, host: Weights, module: DeviceWeights | None = None) -> None:
        """An executor's table shares with its `module`'s the weights that it has not replaced."""
        self.gpu = gpu
        self._host = host
        self._module = module
        self._sources: dict[int, Array] = {}
        self._copies: dict[int, DeviceArray] = {}
        self._addresses: list[int] = []
        self._version = -1
        self._lock = threading.Lock()

    def addresses(self) -> list[int]:
        if self._version != self._host.version:
            with self._lock:
                self._update()
        return self._addresses

    def _update(self) -> None:
        host, module = self._host, self._module
        host.require_all()
        arrays = host.by_index()
        stale = [index for index, array in arrays.items() if self._sources.get(index) is not array]
        if module is not None:
            # The module keeps its arrays alive and unchanged, so an address identifies one.
            shared = {index for index in stale if host.table[index] == module._host.table[index]}
            if shared:
                module.addresses()
            self._copies.update({index: module._copies[index] for index in shared})
            stale = [index for index in stale if index not in shared]
        if stale:
            self._copies.update(zip(stale, _upload(self.gpu, [arrays[index] for index in stale])))
        self._sources = arrays
        self._addresses = [self._copies[index].address for index in range(len(arrays))]
        self._version = host.version
