"""Winograd's algorithm on bytes. It gives the very sums of the plain convolution, so has no guard.

With the points 0, ±1 and ±2, transformed pixels and weights fit in 16 bits. The filter's transform
is multiplied by its denominators, so each output comes out as a multiple of its sum, modulo 2³².
Dividing that out loses the highest bits, which leaves enough if the filter is not too long.
"""

# Blocks are written as lambdas of their indices, and a lambda's parameters cannot be annotated.
# pyright: reportUnknownLambdaType=false, reportUnknownArgumentType=false

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir import Apply, Buffer, Const, Expr, Load, expr
from tilewright.dtypes import Array
from tilewright.passes.algorithms.winograd.loops import Product, Writer

# For each size of tile, what three taps add to the filter's value at each point. A row's
# magnitudes add up to at most 12, and 12 × 12 × 128 is less than 2¹⁵.
_FILTER_ROWS = {
    2: [[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]],
    4: [[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 12]],
}
# An output is its sum times an odd factor and a power of two: 2 × 2, or 24 × 24.
_MULTIPLES = {2: (1, 2), 4: (9, 6)}
# The transform of a tile's pixels multiplies them by up to 10 × 10, which must fit in 16 bits.
_LARGEST_PIXEL = 327


def filter_matrix(size: int) -> Array:
    """What each of a 3 × 3 filter's taps adds to each transformed weight."""
    return np.einsum("ai,bj->ijab", *[_FILTER_ROWS[size]] * 2).reshape(3, 3, -1)


def _transform_input(d: Sequence[Expr]) -> list[Expr]:
    if len(d) == 4:
        return [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[3] - d[1]]
    near, far = (d[4] - d[2] * 4, d[3] - d[1] * 4), (d[4] - d[2], (d[3] - d[1]) * 2)
    pairs = [x for even, odd in (near, far) for x in (even + odd, even - odd)]
    return [(d[0] - d[2]) * 4 + far[0], *pairs, d[5] - d[3] - far[1] * 2]


def _transform_output(m: Sequence[Expr]) -> list[Expr]:
    even, odd = m[1] + m[2], m[1] - m[2]
    if len(m) == 4:
        return [m[0] + even, odd + m[3]]
    far_even, far_odd = m[3] + m[4], m[3] - m[4]
    last = odd + (far_odd * 4 + m[5]) * 2
    return [m[0] + even + far_even, odd + far_odd * 2, even + far_even * 4, last]


def pixel_range(pixel: Expr) -> tuple[int, int] | None:
    """The bounds of a byte, perhaps less a zero point and padded with zeros. None for the rest."""
    match pixel:
        case Load(dtype="int8" | "uint8" as dtype):
            return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
        case Const(value=int(number)):
            return number, number
        case Apply("cast", "int16", (x,)):
            return pixel_range(x)
        case Apply("select" | "sub" as op, "int16", (*_, x, y)):
            if not (a := pixel_range(x)) or not (b := pixel_range(y)):
                return None
            ends = (*a, *b) if op == "select" else (a[0] - b[1], a[1] - b[0])
            return (min(ends), max(ends)) if max(map(abs, ends)) <= _LARGEST_PIXEL else None
        case _:
            return None


def middle(pixels: tuple[int, int]) -> int:
    return (sum(pixels) + 1) // 2


def largest_size(pixels: tuple[int, int], bound: int, channels: int) -> int:
    """The largest tile that is exact for all such pixels, and all weights within ±`bound`, or 0."""
    reach = (middle(pixels) - pixels[0]) * bound * 9 * channels
    return max((n for n, (_, lost) in _MULTIPLES.items() if reach < 1 << 31 - lost), default=0)


@dataclass(frozen=True)
class IntegerWriter(Writer):
    """`kept` has each filter's sum for pixels in the middle of their range.

    The bits that are left tell how far a sum is from that.
    """

    @property
    def input_lanes(self) -> int:
        return 2 * self.lanes if self.layer.channels % (2 * self.lanes) == 0 else self.lanes

    def transform_pixels(self, pixels: Sequence[Expr]) -> Sequence[Expr]:
        return _transform_input(pixels)

    def transform_sums(self, outputs: int, sums: Sequence[Expr]) -> Sequence[Expr]:
        return _transform_output(sums)

    def tile_sums(self, tile: Dim, product: Product, first: Dim, plane: Sequence[Dim]) -> Buffer:
        k, size, columns = self.k, self.tiles.size, self.tiles.columns
        half, (factor, lost) = self.transform_columns(product), _MULTIPLES[size]
        sums = k.alloc("outputs", "int32", (size, size, columns))
        with self.lines(size, columns // self.lanes) as (i, f):
            assert self.kept
            centre = self.weight(self.kept, first + f)
            for j, value in enumerate(self.transform_row(half, i, f)):
                distance = value * pow(factor, -1, 1 << 32) - centre * (1 << lost)
                k.store(sums, (i, j, f), expr.apply("shr", distance, lost) + centre)
        return sums
