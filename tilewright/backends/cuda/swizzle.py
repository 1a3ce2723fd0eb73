"""Where an element lies in a swizzled buffer."""

import math

from tilewright.backends.cuda.source import Source, bare
from tilewright.dialects import symbolic as sym
from tilewright.dialects.tir import Load, expr

# One pass over the 32 banks moves 8 pieces of 16 bytes.
_PIECE_BYTES, _PIECES = 16, 8


def swizzled(source: Source, access: Load) -> str:
    """An element's position in its buffer. The row's number flips some bits of the column."""
    *leading, column = expr.dims_of(access)[: len(access.indices)] or (0,)
    *rows, width = access.buffer.shape or (1,)
    row, piece = sym.flatten(leading, rows), _PIECE_BYTES // access.buffer.itemsize
    pieces = sym.exact_quotient(width, piece)
    if not isinstance(pieces, int) or (span := math.gcd(pieces, _PIECES)) == 1 or row == 0:
        return bare(source.index(access.offset))
    residue = row - _PIECES * sym.floordiv(row, _PIECES, source.ranges)
    flip = f"tw_swizzle<{span}>({bare(source.index(residue))}) * {piece}"
    return f"{bare(source.index(row * width))} + ({source.index(column)} ^ {flip})"
