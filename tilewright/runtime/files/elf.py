"""The one edit that an export makes to a linked library, which is 64-bit little-endian ELF."""

import os
import struct
from collections.abc import Callable
from typing import BinaryIO

from tilewright.errors import Error

# Of the file header: where the segments' and the sections' tables are, and each one's entry size
# and count.
_TABLES = struct.Struct("<32xQQ6xHHHH")
_SEGMENT = struct.Struct("<IIQQQQQQ")  # type, flags, offset, two addresses, two sizes, alignment
_SECTION = struct.Struct("<IIQQQQ")  # name, type, flags, address, offset, size
_LOADED = 1


def replace_last_segment(file: BinaryIO, write: Callable[[], object]) -> tuple[int, int]:
    """Points the last segment, a one-byte placeholder, at the data that `write` appends.

    Returns that data's offset in the file, and its size.
    """
    file.seek(0)
    tables = _TABLES.unpack(file.read(_TABLES.size))
    segments = _read_table(file, _SEGMENT, tables[0], *tables[2:4])
    sections = _read_table(file, _SECTION, tables[1], *tables[4:6])
    loaded = (at for at, segment in segments.items() if segment[0] == _LOADED)
    last = max(loaded, key=lambda at: segments[at][3])
    kind, flags, _, address, _, _, old_size, alignment = segments[last]
    if old_size != 1:
        raise Error("the linker ignored the library's layout; use GNU ld or lld, or export a .tar")

    end = file.seek(0, os.SEEK_END)
    offset = end + file.write(bytes((address - end) % alignment))
    write()
    size = file.tell() - offset

    file.seek(last)
    file.write(_SEGMENT.pack(kind, flags, offset, address, address, size, size, alignment))
    # The loader ignores sections, but tools such as `strip` drop data that no section covers.
    for at, section in sections.items():
        if section[3] == address:
            file.seek(at)
            file.write(_SECTION.pack(*section[:4], offset, size))
    return offset, size


def _read_table(
    file: BinaryIO, entry: struct.Struct, offset: int, stride: int, count: int
) -> dict[int, tuple[int, ...]]:
    """Each entry by its offset in the file."""
    file.seek(offset)
    return {offset + i * stride: entry.unpack_from(file.read(stride)) for i in range(count)}
