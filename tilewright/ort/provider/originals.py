"""The file that keeps a graph, so that `native/variants.c` can have a part compiled again.

It has the weights and then the model, both as `native/graph.c` wrote them, and ends in a trailer.
"""

import os
import struct
from pathlib import Path
from typing import BinaryIO

from tilewright.errors import Error
from tilewright.runtime.files.checksums import CHUNK, read_with_crc

_TRAILER = struct.Struct("<QI")
"""The size of the weights, and the CRC-32 of all before the trailer."""


def size_of(file: BinaryIO) -> int:
    return os.fstat(file.fileno()).st_size


def original_size(model: BinaryIO, weights: BinaryIO) -> int:
    return size_of(model) + size_of(weights) + _TRAILER.size


def write_original(model: BinaryIO, weights: BinaryIO, path: Path) -> None:
    with path.open("w+b") as file:
        for source in (weights, model):
            for start in range(0, size_of(source), CHUNK):
                file.write(os.pread(source.fileno(), CHUNK, start))
        file.flush()
        file.write(_TRAILER.pack(size_of(weights), read_with_crc(file.fileno(), 0, file.tell())))


def model_in_original(file: BinaryIO) -> bytes:
    """The file itself then serves as the model's weights."""
    if (end := size_of(file) - _TRAILER.size) >= 0:
        start, crc = _TRAILER.unpack(os.pread(file.fileno(), _TRAILER.size, end))
        if start <= end and crc == read_with_crc(file.fileno(), 0, end):
            return os.pread(file.fileno(), end - start, start)
    raise Error("the copy of the graph in the compile cache is damaged; empty that cache")
