"""A program's weights in device memory."""

import itertools
import threading
import weakref
from collections.abc import Sequence

from tilewright.dtypes import Array
from tilewright.runtime.tensors.cuda.array import DeviceArray
from tilewright.runtime.tensors.cuda.driver import Gpu
from tilewright.runtime.tensors.cuda.memory import Block
from tilewright.runtime.tensors.weights import Weights

_ALIGNMENT = 256


def _upload(gpu: Gpu, arrays: Sequence[Array]) -> list[DeviceArray]:
    """Put all in one block, since the driver rounds each large block up to megabytes."""
    *offsets, total = 0, *itertools.accumulate(a.nbytes + -a.nbytes % _ALIGNMENT for a in arrays)
    block = Block(gpu, total)
    return [
        DeviceArray(gpu, block.address + offset, array.shape, array.dtype, block).copy_from(array)
        for offset, array in zip(offsets, arrays)
    ]


class Upload:
    """One GPU's copies of a table of weights. Each is uploaded at the first run after it is set."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._sources: dict[int, Array] = {}
        self._copies: dict[int, DeviceArray] = {}
        self._addresses: list[int] = []
        self._version = -1
        self._lock = threading.Lock()

    def addresses(self, host: Weights) -> list[int]:
        if self._version != host.version:
            with self._lock:
                self._update(host)
        return self._addresses

    def _update(self, host: Weights) -> None:
        host.require_all()
        arrays, module = host.by_index(), host.original
        stale = [index for index, array in arrays.items() if self._sources.get(index) is not array]
        # An executor shares the module's copy of each weight that it has not replaced.
        if module and (shared := {n for n in stale if host.table[n] == module.table[n]}):
            (upload := upload_of(module, self._gpu)).addresses(module)
            self._copies.update({index: upload._copies[index] for index in shared})
            stale = [index for index in stale if index not in shared]
        if stale:
            self._copies.update(zip(stale, _upload(self._gpu, [arrays[index] for index in stale])))
        self._sources = arrays
        self._addresses = [self._copies[index].address for index in range(len(arrays))]
        self._version = host.version


_uploads = weakref.WeakKeyDictionary[Weights, dict[Gpu, Upload]]()


def upload_of(weights: Weights, gpu: Gpu) -> Upload:
    """The one upload of a table to a GPU. It lives as long as the table."""
    return _uploads.setdefault(weights, {}).setdefault(gpu, Upload(gpu))
