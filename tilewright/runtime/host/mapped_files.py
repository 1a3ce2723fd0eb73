"""Files that are mapped to be read once, such as a model's weights while they are packed.

Each page that was read counts as the process's memory until it is released. Releasing loses
nothing: the page stays in Linux's file cache, and is mapped again if it is read again.
"""

import contextlib
import mmap
from typing import BinaryIO, Self

import numpy as np

from tilewright.dtypes import Array
from tilewright.runtime.host.memory import aligned_empty

_PART_BYTES = 16 << 20


class MappedFile(mmap.mmap):
    """A read-only mapping of a whole file, which must not be empty."""

    def __new__(cls, file: BinaryIO) -> Self:
        return super().__new__(cls, file.fileno(), 0, access=mmap.ACCESS_READ)  # pyright: ignore


def release_file_pages(*views: object) -> None:
    """Release the pages of any `MappedFile` that these arrays are views of.

    It takes the whole file, since Linux also maps the neighbours of a page that is read.
    """
    for view in views:
        while view is not None and not isinstance(view, MappedFile):
            view = view.obj if isinstance(view, memoryview) else getattr(view, "base", None)  # pyright: ignore
        if view is not None:
            with contextlib.suppress(OSError):  # A process may have locked its memory.
                view.madvise(mmap.MADV_DONTNEED)


def copy_and_release(array: Array) -> Array:
    """As `aligned_copy`, but only a small part of a `MappedFile` is in memory at a time."""
    dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder()
    copy = aligned_empty(array.shape, dtype)
    # Parts of the axis with the longest stride lie in separate parts of the file.
    source, target = array[None], copy[None]
    axis = max(range(source.ndim), key=lambda n: (source.shape[n] > 1, abs(source.strides[n])))
    count = min(array.nbytes // _PART_BYTES, source.shape[axis]) or 1
    for old, new in zip(*(np.array_split(x, count, axis) for x in (source, target)), strict=True):
        new[...] = old
        release_file_pages(array)
    return copy
