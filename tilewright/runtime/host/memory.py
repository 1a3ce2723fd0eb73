"""Host memory for tensors and weights: aligned to cache lines, and on huge pages when large."""

import contextlib
import ctypes
import math
import mmap
import os
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tilewright.dtypes import Array

ALIGNMENT = 64
HUGE_PAGE = 2 << 20

# An array smaller than this spans so few pages that huge pages would not make it faster.
_SMALL = 32 << 10
# Mid-sized arrays share slabs of this size. A slab is freed with its last array, so this is also
# the most memory that one surviving array can hold on to.
_SLAB = 4 * HUGE_PAGE


_word_at = ctypes.c_size_t.from_address
_OBJECT_HEADER = object.__basicsize__


def address(array: Array) -> int:
    """Where an array's first element is.

    It reads the field that NumPy's `PyArray_DATA` reads, whose place is part of NumPy's C ABI.
    `array.ctypes.data` takes ten times as long, and a run may need it for a hundred arrays.
    """
    return _word_at(id(array) + _OBJECT_HEADER).value


def view_at(start: int, shape: Sequence[int], dtype: DTypeLike) -> Array:
    """An array over memory that something else owns, and must keep while the array is in use."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    return np.ndarray(shape, dtype, memoryview((ctypes.c_char * size).from_address(start)))


def _align(block: Array, size: int, alignment: int) -> Array:
    start = -address(block) % alignment
    return block[start : start + size]


def _map(size: int) -> tuple[mmap.mmap, int]:
    """A new mapping, and the offset in it of `size` bytes, on a huge page if they fill one."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    if size < HUGE_PAGE:
        return mmap.mmap(-1, size, flags=flags), 0
    mapping = mmap.mmap(-1, size + HUGE_PAGE, flags=flags)
    start = -address(np.frombuffer(mapping, np.uint8)) % HUGE_PAGE
    # The tail stays on small pages: rounding it up would waste a megabyte for each array.
    with contextlib.suppress(OSError):  # The kernel may be built without huge pages.
        mapping.madvise(mmap.MADV_HUGEPAGE, start, size - size % HUGE_PAGE)
    return mapping, start


def _huge_pages(size: int) -> Array:
    mapping, start = _map(size)
    return np.frombuffer(mapping, np.uint8, size, start)


class _Slabs:
    """Lays mid-sized arrays end to end, so that they share huge pages."""

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)  # Another thread may have held the lock.

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._free: Array = np.empty(0, np.uint8)

    def take(self, size: int) -> Array:
        padded = size + -size % ALIGNMENT
        with self._lock:
            if padded > self._free.size:
                self._free = _huge_pages(_SLAB)
            block, self._free = self._free[:size], self._free[padded:]
        return block


_slabs = _Slabs()


def aligned_empty(shape: Sequence[int], dtype: DTypeLike, *, shared: bool = True) -> Array:
    """An uninitialized array that starts on a cache line.

    Mid-sized arrays share huge pages, which are freed when all the arrays on them are. That suits
    a model's weights. Pass `shared=False` for an array that comes and goes on its own.
    """
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size >= _SLAB // 2:
        block = _huge_pages(size)
    elif size >= _SMALL and shared:
        block = _slabs.take(size)
    else:
        block = _align(np.empty(size + ALIGNMENT, np.uint8), size, ALIGNMENT)
    return np.ndarray(shape, dtype, block)


def aligned_copy(array: Array, *, shared: bool = True) -> Array:
    """A row-major copy in native byte order, placed as by `aligned_empty`."""
    dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder()
    copy = aligned_empty(array.shape, dtype, shared=shared)
    copy[...] = array
    return copy


def as_aligned(array: Array) -> Array:
    """The array itself if kernels can use it as a weight, and otherwise a copy that they can."""
    if array.flags.c_contiguous and array.dtype.isnative and address(array) % ALIGNMENT == 0:
        return array
    return aligned_copy(array)


class Recycler:
    """Makes arrays for one output, on the pages of earlier ones that nothing refers to any more.

    malloc returns large blocks to the system, and faulting them in again can take longer than
    the kernel that fills them. Two blocks are remembered, since a loop commonly still holds the
    last result while it computes the next.
    """

    def __init__(self) -> None:
        self._blocks: list[tuple[weakref.ref[Array], mmap.mmap, int]] = []

    def empty(self, shape: Sequence[int], dtype: np.dtype[Any], size: int) -> Array:
        if size < 2 * _SMALL:
            return np.empty(shape, dtype)
        for index, (user, mapping, start) in enumerate(self._blocks):
            # A small result must not pin a much larger block.
            if user() is None and size <= len(mapping) - start <= 4 * size:
                del self._blocks[index]
                break
        else:
            mapping, start = _map(size + size // 4)  # Outputs often grow from run to run.
        # Every view of this array has it as its base, so it lives as long as any of them.
        array: Array = np.ndarray(shape, dtype, mapping, start)
        self._blocks = [*self._blocks[-1:], (weakref.ref(array), mapping, start)]
        return array
