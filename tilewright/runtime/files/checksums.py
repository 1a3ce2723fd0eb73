"""Reads a large part of a file and finds its CRC-32, on several threads."""

import os
import zlib
from functools import cache

from tilewright.runtime.host.threads import in_parallel

CHUNK = 256 << 10
"""Small enough that the checksum finds each piece still in the cache."""
_TASK = 4 << 20
# As in zlib, a polynomial's highest bit stands for x^0.
_POLYNOMIAL, _ONE = 0xEDB88320, 1 << 31


def read_with_crc(descriptor: int, offset: int, size: int, into: memoryview | None = None) -> int:
    """The CRC-32 of `size` bytes, which are kept only if there is an `into`.

    Raises `EOFError` if the file ends before them.
    """

    def read(part: range) -> int:
        crc, spare = 0, memoryview(bytearray(CHUNK if into is None else 0))
        at = part.start
        while at < part.stop:
            chunk = (spare if into is None else into[at:])[: min(CHUNK, part.stop - at)]
            if not (count := os.preadv(descriptor, [chunk], offset + at)):
                raise EOFError
            crc, at = zlib.crc32(chunk[:count], crc), at + count
        return crc

    parts = [range(start, min(start + _TASK, size)) for start in range(0, size, _TASK)]
    total = 0
    for part, crc in zip(parts, in_parallel(read, parts), strict=True):
        # A CRC is a remainder of polynomials, so appending n bits multiplies it by x^n.
        total = _multiply(total, _power_of_x(8 * len(part))) ^ crc
    return total


def _multiply(a: int, b: int) -> int:
    product = 0
    for bit in range(32):
        if a & _ONE >> bit:
            product ^= b
        b = b >> 1 ^ (_POLYNOMIAL if b & 1 else 0)
    return product


@cache
def _power_of_x(exponent: int) -> int:
    if exponent < 32:
        return _ONE >> exponent
    return _multiply(_power_of_x(exponent // 2), _power_of_x(exponent - exponent // 2))
