"""Where a GPU launch's shared buffers lie.

Static arrays may take 48 KB. Beyond that, all go in *dynamic* memory, which the launch asks for.
"""

from tilewright.dialects import symbolic as sym
from tilewright.dialects.tir import Buffer, For, expr, stmt
from tilewright.target import STATIC_SHARED_BYTES

_ALIGNMENT = 16
# The most that the code of one `AllReduce` adds, in a static array of its own.
_RESERVED_BYTES = 256


def _placed(launch: For) -> tuple[dict[Buffer, int], int]:
    offsets, end = dict[Buffer, int](), 0
    for buffer in dict.fromkeys(stmt.allocations(launch.body)):
        if buffer.scope in expr.SHARED:
            offsets[buffer] = end
            size = sym.constant_term(buffer.size) * buffer.itemsize
            end += sym.ceildiv(size, _ALIGNMENT) * _ALIGNMENT
    reserved = _RESERVED_BYTES * sum(isinstance(x, stmt.AllReduce) for x in stmt.walk(launch.body))
    return (offsets, end) if end + reserved > STATIC_SHARED_BYTES else ({}, 0)


def dynamic_offsets(launch: For) -> dict[Buffer, int]:
    """Each shared buffer's place in dynamic memory, or nothing if they all fit in static arrays."""
    return _placed(launch)[0]


def dynamic_bytes(launch: For) -> int:
    return _placed(launch)[1]
