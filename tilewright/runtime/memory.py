"""Host memory for tensors and weights: aligned to cache lines, and on huge pages when large."""

import contextlib
import math
import mmap
import threading
from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from tilewright.dtypes import Array

ALIGNMENT = 64
HUGE_PAGE = 2 << 20

# Below this size an array is too small for its TLB entries to matter.
_SMALL = 32 << 10
# A slab is freed with its last array, so one survivor can pin this much and no more.
_SLAB = 4 * HUGE_PAGE


def address(array: Array) -> int:
    """Where an array's first element is."""
    return array.__array_interface__["data"][0]


def _align(block: Array, size: int, alignment: int) -> Array:
    start = -address(block) % alignment
    return block[start : start + size]


def _huge_pages(size: int) -> Array:
    """Fresh memory that starts on a huge page. What is never touched costs nothing."""
    mapping = mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    block = np.frombuffer(mapping, np.uint8)
    start = -address(block) % HUGE_PAGE
    # The tail stays on small pages: rounding it up would waste a megabyte for each array.
    with contextlib.suppress(AttributeError, OSError):  # The system may have no huge pages.
        mapping.madvise(mmap.MADV_HUGEPAGE, start, size - size % HUGE_PAGE)
    return block[start : start + size]


class _Slabs:
    """Lays mid-sized arrays end to end, so that they share huge pages."""

    def __init__(self) -> None:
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
    return block.view(dtype).reshape(shape)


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
