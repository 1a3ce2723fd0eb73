"""Blocks of device memory."""

import weakref
from collections import defaultdict

from tilewright.errors import Error
from tilewright.runtime.tensors.cuda.driver import Gpu

ALIGNMENT = 16
"""The alignment in bytes that kernels assume of every input, output and weight."""

_SMALL = 64 << 10
_POOL_LIMIT = 256 << 20


class OutOfMemory(Error):
    pass


class _Pool:
    """Blocks that tensors have finished with. Freeing one would stall the whole device.

    Finalizers add to it at any moment, so it has no lock, and `_bytes` is only an estimate.
    """

    def __init__(self) -> None:
        self._idle: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
        self._bytes = 0

    def take(self, size: int) -> tuple[int, int] | None:
        try:
            found = self._idle[size].pop()
        except IndexError:
            return None
        self._bytes -= max(size, _SMALL)
        return found

    def give(self, gpu: Gpu, size: int, key: int, address: int) -> None:
        if self._bytes + size > _POOL_LIMIT:
            self.drain(gpu)
        self._bytes += max(size, _SMALL)
        self._idle[size].append((key, address))

    def drain(self, gpu: Gpu) -> None:
        keys: list[int] = []
        for size in list(self._idle):
            while found := self.take(size):
                keys.append(found[0])
        self._bytes = 0
        gpu.discard(*keys)


_pools: defaultdict[Gpu, _Pool] = defaultdict(_Pool)


def _size_class(size: int) -> int:
    """Round up by at most an eighth, so that an output which grows slowly can reuse its block."""
    return size if size <= _SMALL else size + -size % (1 << size.bit_length() - 4)


def _allocate(gpu: Gpu, size: int) -> tuple[int, int]:
    with gpu:
        for _ in range(2 if 0 < size <= gpu.total_memory else 0):
            try:
                memory = gpu.api.mem_alloc(size)
                return gpu.own(memory), int(memory)
            except gpu.api.MemoryError:
                _pools[gpu].drain(gpu)
        free, total = gpu.api.mem_get_info()
    raise OutOfMemory(
        f"{gpu} is out of memory: it has {free} of {total} bytes free, and {size} more are needed; "
        "use smaller inputs, or drop other models and tensors"
    )


class Block:
    """Uninitialized memory, which is given up when nothing refers to this object."""

    def __init__(self, gpu: Gpu, size: int, *, pooled: bool = False) -> None:
        """`pooled` suits a tensor that comes and goes with each run."""
        self._gpu = gpu
        pool = _pools[gpu]
        size = size or ALIGNMENT  # The driver refuses 0.
        pooled = pooled and size <= _POOL_LIMIT // 2
        self.size = _size_class(size) if pooled else size
        found = pool.take(self.size) if pooled else None
        self._key, self.address = found or _allocate(gpu, self.size)
        if pooled:
            self._release = weakref.finalize(
                self, pool.give, gpu, self.size, self._key, self.address
            )
        else:
            self._release = weakref.finalize(self, gpu.discard, self._key)
        self._release.atexit = False

    def leave_pool(self) -> None:
        """Never reuse this block. Another library has it, and only freeing waits for its work."""
        if self._release.detach():
            self._release = weakref.finalize(self, self._gpu.discard, self._key)
            self._release.atexit = False
