"""The three transforms of F(n, r), which gets n outputs of an r-tap filter from n + r - 1 products.

That number is the tile's `side`. The filter is evaluated as a polynomial at so many points, of
which the last is infinity. The other two transforms are the transposes of evaluating at those
points and of interpolating from them. Along an axis with a side of 1, they do nothing.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import reduce

import numpy as np

from tilewright.dialects.tir import Expr
from tilewright.dtypes import Array
from tilewright.passes.algorithms.replacement import weighted_sum

# Besides 0, the points are these and their negatives, which lets two rows share their sums.
# Points near 1 on either side keep the rounding error at a third of that of the usual 1 and 2.
_POINTS = {4: (1.0,), 6: (0.625, 1.5), 8: (0.5, 1.0, 2.0)}
SIZES, SIDES = (2, 4), tuple(_POINTS)


def _points(side: int) -> list[float]:
    return [0.0, *(sign * point for point in _POINTS[side] for sign in (1, -1))]


def _filter_rows(side: int, taps: int) -> Array:
    """What each tap adds to the filter's value at each point: [side, taps]."""
    points = _points(side) if side > 1 else []
    rows = [p ** np.arange(taps) / np.prod([p - q for q in points if q != p]) for p in points]
    return np.array([*rows, np.eye(taps)[-1]])


def filter_matrix(sides: tuple[int, int], taps: tuple[int, int]) -> Array:
    """What each of a filter's taps adds to each transformed weight: [*taps, points]."""
    return np.einsum("ai,bj->ijab", *map(_filter_rows, sides, taps)).reshape(*taps, -1)


def transform_input(d: Sequence[Expr]) -> list[Expr]:
    """Each point's row is the polynomial that has all the other points as its roots."""
    if (side := len(d)) == 1:
        return list(d)

    def with_roots(squares: Iterable[float], first: int) -> Expr:
        """The product of `x * x - square` for each, with `d[first + n]` for the nth power of x."""
        factors = np.atleast_1d(np.poly(list(squares)))[::-1].tolist()
        return weighted_sum(zip(factors, d[first::2], strict=False))

    squares = [point * point for point in _POINTS[side]]
    rows = [with_roots(squares, 0)]
    for point in _points(side)[1:]:
        others = [square for square in squares if square != point * point]
        rows.append(weighted_sum([(1, with_roots(others, 2)), (point, with_roots(others, 1))]))
    return [*rows, with_roots(squares, 1)]


def transform_output(size: int, m: Sequence[Expr]) -> list[Expr]:
    """Output n sums each point's product times the nth power of the point."""
    if len(m) == 1:
        return list(m)
    pairs = list(zip(_POINTS[len(m)], m[1::2], m[2::2], strict=False))
    return [
        weighted_sum(
            [
                (n == 0, m[0]),
                (n == size - 1, m[-1]),
                *((point**n, a - b if n % 2 else a + b) for point, a, b in pairs),
            ]
        )
        for n in range(size)
    ]


def recover_taps(side: int, transformed: Callable[[int, int], Expr], centre: Expr) -> list[Expr]:
    """A 3 × 3 filter's taps, row by row, from its transformed weights at pairs of points.

    The values at 0 and at infinity are multiples of the outer taps. Those at a point and at its
    negative differ by a multiple of the middle tap, and are equal to the bit if that tap is 0.
    Only the centre would need a difference in both directions, which rounds, so it is given.
    """
    g = _filter_rows(side, 3)
    points, scales = ([0], [1, 2], [side - 1]), (1 / g[0, 0], 0.5 / g[1, 1], 1.0)

    def tap(row: int, column: int) -> Expr:
        values = (transformed(i, j) for i in points[row] for j in points[column])
        return reduce(Expr.__sub__, values) * (scales[row] * scales[column])

    return [centre if i == j == 1 else tap(i, j) for i in range(3) for j in range(3)]
