"""Arrays beside memory that may not be touched, so that a stray access stops the process."""

import ctypes
import mmap

import numpy as np

from tilewright.dtypes import Array

_libc = ctypes.CDLL(None, use_errno=True)
_PROT_NONE = 0


def guarded(array: Array, at_end: bool = True) -> Array:
    """A copy that ends where a guard page starts, or starts where one ends."""
    page = mmap.PAGESIZE
    room = -(-array.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
    for offset in (0, page + room):
        address = ctypes.c_void_p(memory.ctypes.data + offset)
        assert _libc.mprotect(address, ctypes.c_size_t(page), _PROT_NONE) == 0
    start = page + (room - array.nbytes if at_end else 0)
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy
