"""A file's bytes, as something to slice."""

import ctypes
import os
import weakref
from typing import TypeAlias

import numpy as np

from tilewright.runtime.host.memory import aligned_empty

_MFD_CLOEXEC = 1


class FileContents:
    """Each slice of the file is read into new, aligned memory.

    A mapping would change when the file is saved again, and crash the process if it shrank.
    """

    def __init__(self, descriptor: int) -> None:
        self._descriptor = os.dup(descriptor)
        weakref.finalize(self, os.close, self._descriptor)
        self._size, self._modified = self._version()

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, part: slice) -> memoryview:
        start, stop, _ = part.indices(self._size)
        try:
            rest = data = aligned_empty([max(stop - start, 0)], np.uint8, shared=False).data
        except (MemoryError, OSError):
            raise ValueError(f"there is no memory for {stop - start:,} of its bytes") from None
        while rest and (count := os.preadv(self._descriptor, [rest], stop - len(rest))):
            rest = rest[count:]
        if rest or self._version() != (self._size, self._modified):
            raise ValueError("it was written to while it was read")
        return data

    def _version(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns


Contents: TypeAlias = memoryview | FileContents


def memory_file() -> int:
    """An anonymous file in memory. It calls libc, as conda's Python lacks `os.memfd_create`."""
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"tilewright", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor
