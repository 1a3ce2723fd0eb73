"""Seal an exported `.so`, and check the seal before loading it. native/library.c checks it in C."""

import ctypes
import os
import struct
import weakref
import zlib
from collections.abc import Iterator
from io import BufferedReader
from typing import BinaryIO

from tilewright.errors import Error
from tilewright.runtime.files.contents import memory_file
from tilewright.runtime.files.problems import Damaged, check_version

ELF_MAGIC = b"\x7fELF"

# The seal is the file's last 32 bytes. First come the archive's offset and size. Then come a CRC-32
# of all earlier bytes outside the archive, the format's version and a fixed mark.
_PLACE = struct.Struct("<QQ")
_PROOF = struct.Struct("<II8s")
_MARK = b"TILEWRGT"
_CHUNK = 1 << 20


def seal(file: BinaryIO, archive_offset: int, archive_size: int, version: int) -> None:
    file.seek(0, os.SEEK_END)
    file.write(_PLACE.pack(archive_offset, archive_size))
    crc = 0
    for _, piece in _outside(file, archive_offset, archive_offset + archive_size, file.tell()):
        crc = zlib.crc32(piece, crc)
    file.write(_PROOF.pack(crc, version, _MARK))


def _outside(file: BinaryIO, first: int, last: int, end: int) -> Iterator[tuple[int, bytes]]:
    """The file up to `end`, in chunks with their offsets, skipping from `first` to `last`."""
    for start, stop in ((0, first), (last, end)):
        for offset in range(start, stop, _CHUNK):
            file.seek(offset)
            yield offset, file.read(min(_CHUNK, stop - offset))


class SealedLibrary:
    """An exported library whose seal is intact. The archive inside has checksums of its own."""

    def __init__(self, file: BufferedReader, size: int) -> None:
        seal_size = _PLACE.size + _PROOF.size
        file.seek(max(0, size - seal_size))
        tail = file.read()
        if len(tail) != seal_size or not tail.endswith(_MARK):
            raise Damaged("it is truncated or stripped, or Tilewright did not export it")
        expected, version, _ = _PROOF.unpack_from(tail, _PLACE.size)
        check_version(version)
        self.archive_start, archive_size = _PLACE.unpack_from(tail)
        self.archive_end = self.archive_start + archive_size
        if self.archive_end > size - seal_size:
            raise Damaged("it was altered: its seal does not fit its size")
        self._pieces = list(
            _outside(file, self.archive_start, self.archive_end, size - _PROOF.size)
        )
        crc = 0
        for _, piece in self._pieces:
            crc = zlib.crc32(piece, crc)
        if crc != expected:
            raise Damaged("it was altered: the checksum of its code does not match")

    def load(self) -> ctypes.CDLL:
        """The code, which is unloaded when the result is collected.

        It is loaded from a copy in memory. So the bytes that were checked are the ones that run,
        whatever happens to the file, and `dlopen` cannot mistake it for an earlier export.
        """
        copy = memory_file()
        # A debugger opens libraries by name, so it must not be /proc/self.
        name = f"{os.path.realpath('/proc/self')}/fd/{copy}"
        try:
            for offset, piece in self._pieces:
                os.pwrite(copy, piece, offset)
            library = ctypes.CDLL(name)
        except OSError as error:
            os.close(copy)
            raise Error(
                f"the system's loader refused it ({error}); export it with a C compiler for this "
                "system, or as a .tar"
            ) from None
        # At exit, daemon threads may still be running this code.
        weakref.finalize(library, _unload, library._handle, copy).atexit = False
        return library


def _unload(handle: int, copy: int) -> None:
    ctypes.CDLL(None).dlclose(ctypes.c_void_p(handle))
    os.close(copy)  # Not earlier: `dlopen` would mistake a file that reused the number for this.
