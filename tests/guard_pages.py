"""Arrays beside memory that may not be touched, so that a stray access stops the process."""

import ctypes
import mmap

import numpy as np

from tilewright.dtypes import Array

_libc = ctypes.CDLL(None, use_errno=True)
_PROT_NONE = 0


def fenced(size: int, at_end: bool = True) -> Array:
    """Bytes that end where a guard page starts, or start where one ends."""
    page = mmap.PAGESIZE
    room = -(-size // page) * page
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * page, mmap.MAP_PRIVATE), np.uint8)
    for offset in (0, page + room):
        address = ctypes.c_void_p(memory.ctypes.data + offset)
        assert _libc.mprotect(address, ctypes.c_size_t(page), _PROT_NONE) == 0
    return np.ndarray(size, np.uint8, memory, page + (room - size if at_end else 0))


def guarded(array: Array, at_end: bool = True) -> Array:
    """A copy in `fenced` memory."""
    copy = fenced(array.nbytes, at_end).view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy
