"""Blocks of device memory."""

import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from tilewright.errors import Error
from tilewright.runtime.tensors.cuda.driver import Gpu

ALIGNMENT = 16
"""The alignment in bytes that kernels assume of every input, output and weight."""

_SMALL = 64 << 10
_POOL_LIMIT = 256 << 20
_SHARED_AT_ONCE = 8
"""So many shared blocks of one size collect before the device is waited for, once for them all."""


class OutOfMemory(Error):
    pass


class _Pool:
    """Blocks that tensors have finished with. Freeing one would stall the whole device.

    Another library's streams may still be using a block that it has dropped, so such a block is
    reused only after a wait for the whole device.

    Finalizers add to it at any moment, so it has no lock, and `_bytes` is only an estimate.
    """

    def __init__(self) -> None:
        self._idle: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
        self._shared: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
        self._bytes = 0

    def take(self, gpu: Gpu, size: int) -> tuple[int, int] | None:
        shared = len(self._shared.get(size, ()))
        is_full = self._bytes + 2 * size > _POOL_LIMIT
        if not self._idle[size] and shared >= (1 if is_full else _SHARED_AT_ONCE):
            self._reclaim(gpu)
        try:
            found = self._idle[size].pop()
        except IndexError:
            return None
        self._bytes -= max(size, _SMALL)
        return found

    def give(self, gpu: Gpu, size: int, key: int, address: int, shared: bool) -> None:
        if self._bytes + size > _POOL_LIMIT:
            self.drain(gpu)
        self._bytes += max(size, _SMALL)
        (self._shared if shared else self._idle)[size].append((key, address))

    def drain(self, gpu: Gpu) -> None:
        self._bytes = 0
        gpu.discard(*(key for _, (key, _) in [*_emptied(self._idle), *_emptied(self._shared)]))

    def _reclaim(self, gpu: Gpu) -> None:
        blocks, lists = list(_emptied(self._shared)), self._shared
        try:
            if gpu.wait_for_all_streams():
                lists = self._idle
        finally:
            # In a fixed order, so that runs get the same addresses again and replay their graphs.
            for size, block in sorted(blocks):
                lists[size].append(block)


def _emptied(lists: dict[int, list[tuple[int, int]]]) -> Iterator[tuple[int, tuple[int, int]]]:
    for size, blocks in list(lists.items()):
        with suppress(IndexError):
            while True:
                yield size, blocks.pop()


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
        pool = _pools[gpu]
        size = size or ALIGNMENT  # The driver refuses 0.
        pooled = pooled and size <= _POOL_LIMIT // 2
        self.size = _size_class(size) if pooled else size
        found = pool.take(gpu, self.size) if pooled else None
        key, self.address = found or _allocate(gpu, self.size)
        self._give = partial(pool.give, gpu, self.size, key, self.address) if pooled else None
        release = partial(self._give, False) if self._give else partial(gpu.discard, key)
        self._release = weakref.finalize(self, release)
        self._release.atexit = False

    def mark_shared(self) -> None:
        """Work on streams other than ours may use this block, even after it is dropped."""
        give, self._give = self._give, None
        if give and self._release.detach():
            self._release = weakref.finalize(self, give, True)
            self._release.atexit = False
