"""DequantizePacked: the block formats of GGUF files, but for those that need large codebooks."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from onnx import TensorProto

from tilewright import dtypes
from tilewright.dialects import relax
from tilewright.dialects.relax import dtype_of, shape_of
from tilewright.dtypes import Array
from tilewright.frontend.building.arguments import result_dtype
from tilewright.frontend.building.delegation import posing_as
from tilewright.frontend.building.node import Node, Value, operator
from tilewright.frontend.operators.math.elementwise import bit_cast

_NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_DOUBLED_FLOAT4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


@dataclass
class _Blocks:
    """A row of bytes for each block. Every method gives a matrix with a row for each block too."""

    n: Node
    data: Value

    def bytes(self, start: int, count: int) -> Value:
        return self.n.slice(self.data, 1, start, count)

    def signed(self, start: int, count: int) -> Value:
        return self.n.cast(self.bytes(start, count), "int8")

    def number(self, start: int, size: int = 2) -> Value:
        """A little-endian float of 2 or 4 bytes."""
        n, dtype = self.n, f"uint{8 * size}"
        wide = n.cast(self.bytes(start, size), dtype)
        placed = n.apply("shl", wide, n.constant(np.arange(0, 8 * size, 8, dtype=dtype)))
        bits = n.emit(relax.ReduceOp, placed, axes=[1], combiner="add")
        to = TensorProto.FLOAT16 if size == 2 else TensorProto.FLOAT
        return n.cast(bit_cast(posing_as(n, "BitCast", to=to), bits), "float32")

    def fields(self, start: int, count: int, bits: int, run: int) -> Value:
        """Each run of bytes gives the lowest bits of them all, then the next bits, and so on."""
        n, rows = self.n, shape_of(self.data)[0]
        runs = n.reshape(self.bytes(start, count), (rows, count // run, 1, run))
        shifted = n.apply("shr", runs, n.constant(np.arange(0, 8, bits, dtype=np.uint8)[:, None]))
        return n.reshape(n.apply("and", shifted, (1 << bits) - 1), (rows, count * 8 // bits))

    def topped(self, low: Value, high: Value, shift: int) -> Value:
        return self.n.apply("or", low, self.n.apply("shl", high, shift))

    def less(self, x: Value, amount: int) -> Value:
        return self.n.apply("sub", self.n.cast(x, "float32"), amount)

    def looked_up(self, table: Sequence[float] | Array, x: Value) -> Value:
        return self.n.emit(relax.TakeOp, self.n.constant(np.array(table, np.float32)), x, axis=0)

    def combined(self, name: str, x: Value, y: Value) -> Value:
        """Each column of `y` goes with an equal share of the columns of `x`."""
        n, (rows, columns), groups = self.n, shape_of(x), shape_of(y)[1]
        x = n.reshape(n.cast(x, "float32"), (rows, groups, columns // groups))
        return n.reshape(n.apply(name, x, n.reshape(y, (rows, groups, 1))), (rows, columns))

    def scaled(self, x: Value, scales: Value, minima: Value | None = None) -> Value:
        y = self.combined("mul", x, scales)
        return self.combined("sub", y, minima) if minima else y


def _plain(bits: int, with_offset: bool, b: _Blocks) -> Value:
    start = 4 if with_offset else 2
    q = b.fields(start + 4 * (bits == 5), 16, 4, 16)
    q = b.topped(q, b.fields(start, 4, 1, 1), 4) if bits == 5 else q
    if with_offset:
        return b.combined("add", b.scaled(q, b.number(0)), b.number(2))
    return b.scaled(b.less(q, 1 << bits - 1), b.number(0))


def _q2_k(b: _Blocks) -> Value:
    scales, minima = (b.n.slice(b.fields(0, 16, 4, 16), 1, start, 16) for start in (0, 16))
    q = b.fields(16, 64, 2, 32)
    return b.scaled(q, b.scaled(scales, b.number(80)), b.scaled(minima, b.number(82)))


def _q3_k(b: _Blocks) -> Value:
    q = b.less(b.topped(b.fields(32, 64, 2, 32), b.fields(0, 32, 1, 32), 2), 4)
    scales = b.less(b.topped(b.fields(96, 8, 4, 8), b.fields(104, 4, 2, 4), 4), 32)
    return b.scaled(q, b.scaled(scales, b.number(108)))


def _q4_or_5_k(bits: int, b: _Blocks) -> Value:
    def six_bit(which: int) -> Value:
        """The eight scales or minima. The last four have their top bits above the first four."""
        n, own = b.n, b.bytes(4 + 4 * which, 4)
        last = b.topped(n.slice(b.fields(12, 4, 4, 4), 1, 4 * which, 4), n.apply("shr", own, 6), 4)
        both = n.emit(relax.ConcatOp, n.apply("and", own, 63), last, axis=1)
        return b.scaled(both, b.number(2 * which))

    q = b.fields(16 + 32 * (bits == 5), 128, 4, 32)
    q = b.topped(q, b.fields(16, 32, 1, 32), 4) if bits == 5 else q
    return b.scaled(q, six_bit(0), six_bit(1))


def _q6_k(b: _Blocks) -> Value:
    q = b.less(b.topped(b.fields(0, 128, 4, 64), b.fields(128, 64, 2, 32), 4), 32)
    return b.scaled(q, b.scaled(b.signed(192, 16), b.number(208)))


def _iq4_xs(b: _Blocks) -> Value:
    scales = b.less(b.topped(b.fields(4, 4, 4, 1), b.fields(2, 2, 2, 1), 4), 32)
    return b.scaled(b.looked_up(_NONLINEAR, b.fields(8, 128, 4, 16)), b.scaled(scales, b.number(0)))


def _iq4_nl(b: _Blocks) -> Value:
    return b.scaled(b.looked_up(_NONLINEAR, b.fields(2, 16, 4, 16)), b.number(0))


def _mxfp4(b: _Blocks) -> Value:
    halved = b.looked_up(2.0 ** np.arange(-128, 128), b.bytes(0, 1))
    return b.scaled(b.looked_up(_DOUBLED_FLOAT4, b.fields(1, 16, 4, 16)), halved)


# The elements and the bytes of a block, and how to decode it.
_FORMATS: dict[str, tuple[int, int, Callable[[_Blocks], Value]]] = {
    "gguf:q4_0": (32, 18, partial(_plain, 4, False)),
    "gguf:q4_1": (32, 20, partial(_plain, 4, True)),
    "gguf:q5_0": (32, 22, partial(_plain, 5, False)),
    "gguf:q5_1": (32, 24, partial(_plain, 5, True)),
    "gguf:q8_0": (32, 34, lambda b: b.scaled(b.signed(2, 32), b.number(0))),
    "gguf:q8_1": (32, 36, lambda b: b.scaled(b.signed(4, 32), b.number(0))),
    "gguf:q2_k": (256, 84, _q2_k),
    "gguf:q3_k": (256, 110, _q3_k),
    "gguf:q4_k": (256, 144, partial(_q4_or_5_k, 4)),
    "gguf:q5_k": (256, 176, partial(_q4_or_5_k, 5)),
    "gguf:q6_k": (256, 210, _q6_k),
    "gguf:q8_k": (256, 292, lambda b: b.scaled(b.signed(4, 256), b.number(0, 4))),
    "gguf:iq4_nl": (32, 18, _iq4_nl),
    "gguf:iq4_xs": (256, 136, _iq4_xs),
    "gguf:mxfp4": (32, 17, _mxfp4),
}


@operator("DequantizePacked")
def dequantize_packed(n: Node, x: Value) -> Value:
    elements, size, decode = _FORMATS[n.choice("format", *_FORMATS, required=True)]
    shape: list[int] = n.attr("shape")
    dtype = result_dtype(n, "output_dtype", "float32")
    if dtype_of(x) != "uint8" or dtype not in dtypes.FLOATS:
        n.fail(f"it makes floats from uint8, not {dtype} from {dtype_of(x)}")
    if min(shape, default=-1) < 0 or shape[-1] % elements:
        n.fail(f"the shape {shape} must end in a multiple of {elements}, and not be negative")
    count = math.prod(shape) // elements
    data = n.reshape(n.conform(x, [count * size], "the data"), (count, size))
    return n.cast(n.reshape(decode(_Blocks(n, data)), shape), dtype)
