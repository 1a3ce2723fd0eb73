"""Gives memory back to Linux that the process has done with."""

import ctypes
import mmap
from pathlib import Path


def release_llvm_pages() -> None:
    """Gives back the memory that LLVM's own code occupies. Linux reloads a page if it is needed.

    It lowers the peak of loading and running a `.tar` by 29 MB: for resnet50 from 238 to 209 MB,
    where ONNX Runtime takes 212 MB or more (`python -m benchmarks load`).
    """
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        if line.endswith(b"/libllvmlite.so") and line.split()[1] == b"r-xp":
            start, end = (int(x, 16) for x in line.split()[0].split(b"-"))
            where = ctypes.c_void_p(start), ctypes.c_size_t(end - start)
            ctypes.CDLL(None).madvise(*where, mmap.MADV_DONTNEED)


def keep_free_heap(size: int) -> None:
    """Has glibc keep up to twice `size` bytes of free heap, for work that makes many temporaries.

    Its limit follows the largest block that it has seen freed. Above that it gives the pages back,
    and faulting them in again takes as long as NumPy's arithmetic on them.
    """
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    libc.free(ctypes.c_void_p(libc.malloc(ctypes.c_size_t(size))))


def release_free_heap() -> None:
    """Gives back the free parts of the C heap, which glibc keeps if anything lies above them."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # musl needs none, and has none.
        trim(ctypes.c_size_t(0))
