"""The three transforms of F(n, 3), which gets n outputs of a 3-tap filter from n + 2 products.

The filter is evaluated as a polynomial at n + 1 points and at infinity. The other two transforms
are the transposes of evaluating at those points and of interpolating from them.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import reduce

import numpy as np

from tilewright.dialects.tir import Expr
from tilewright.dtypes import Array
from tilewright.passes.algorithms.replacement import weighted_sum

# Besides 0, the points are these and their negatives, which lets two rows share their sums.
# Points near 1 on either side keep the rounding error at a third of that of the usual 1 and 2.
_POINTS = {2: (1.0,), 4: (0.625, 1.5)}
SIZES = tuple(_POINTS)


def _points(size: int) -> list[float]:
    return [0.0, *(sign * point for point in _POINTS[size] for sign in (1, -1))]


def _filter_rows(size: int) -> Array:
    """What each of three taps adds to the filter's value at each point: [size + 2, 3]."""
    points = _points(size)
    rows = [p ** np.arange(3) / np.prod([p - q for q in points if q != p]) for p in points]
    return np.array([*rows, [0, 0, 1]])


def filter_matrix(size: int) -> Array:
    """What each of a 3 × 3 filter's taps adds to each transformed weight: [3, 3, (size + 2)²]."""
    g = _filter_rows(size)
    return np.einsum("ai,bj->ijab", g, g).reshape(3, 3, -1)


def transform_input(size: int, d: Sequence[Expr]) -> list[Expr]:
    """Each point's row is the polynomial that has all the other points as its roots."""

    def with_roots(squares: Iterable[float], first: int) -> Expr:
        """The product of `x * x - square` for each, with `d[first + n]` for the nth power of x."""
        factors = np.atleast_1d(np.poly(list(squares)))[::-1].tolist()
        return weighted_sum(zip(factors, d[first::2], strict=False))

    squares = [point * point for point in _POINTS[size]]
    rows = [with_roots(squares, 0)]
    for point in _points(size)[1:]:
        others = [square for square in squares if square != point * point]
        rows.append(weighted_sum([(1, with_roots(others, 2)), (point, with_roots(others, 1))]))
    return [*rows, with_roots(squares, 1)]


def transform_output(size: int, m: Sequence[Expr]) -> list[Expr]:
    """Output n sums each point's product times the nth power of the point."""
    pairs = list(zip(_POINTS[size], m[1::2], m[2::2], strict=False))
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


def recover_taps(size: int, transformed: Callable[[int, int], Expr], centre: Expr) -> list[Expr]:
    """A filter's nine taps, row by row, from its transformed weights at pairs of points.

    The values at 0 and at infinity are multiples of the outer taps. Those at a point and at its
    negative differ by a multiple of the middle tap, and are equal to the bit if that tap is 0.
    Only the centre would need a difference in both directions, which rounds, so it is given.
    """
    g = _filter_rows(size)
    points, scales = ([0], [1, 2], [size + 1]), (1 / g[0, 0], 0.5 / g[1, 1], 1.0)

    def tap(row: int, column: int) -> Expr:
        values = (transformed(i, j) for i in points[row] for j in points[column])
        return reduce(Expr.__sub__, values) * (scales[row] * scales[column])

    return [centre if i == j == 1 else tap(i, j) for i in range(3) for j in range(3)]
