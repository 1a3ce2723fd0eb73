"""Lists of axes that may come from data.

A list's length is known, and that alone gives a result's rank. Its values only choose among
dimensions, which the host program does by arithmetic on truth values. Constant axes go through
the same arithmetic, and it folds away.
"""

from collections.abc import Sequence
from itertools import accumulate

from tilewright.dialects import symbolic as sym
from tilewright.dialects.symbolic import Dim
from tilewright.frontend.building.node import HUGE, OUR_LIMIT, Node


def checked_axes(n: Node, listed: Sequence[Dim], rank: int, may_repeat: bool = False) -> list[Dim]:
    """The axes counted from the front, after a check that they are in range and distinct.

    With `may_repeat`, an axis that is listed twice counts once, but only if it is constant.
    """
    if may_repeat:
        listed = list(dict.fromkeys(n.axis(x, rank) if isinstance(x, int) else x for x in listed))
    axes: list[Dim] = []
    for axis in listed:
        if isinstance(axis, int):
            axes.append(n.axis(axis, rank))
        else:
            fits = sym.at_least(axis, -rank) * sym.at_least(rank - 1, axis)
            n.check(fits if rank else 0, "axis ", axis, f" is out of range for rank {rank}")
            axes.append(n.named(axis % rank, "?axis"))
    for position, axis in enumerate(axes):
        repeats = sym.total(sym.equal(axis, earlier) for earlier in axes[:position])
        n.check(sym.at_least(0, repeats), "the axes ", listed, " repeat", OUR_LIMIT * may_repeat)
    return axes


def spread(
    n: Node, axes: Sequence[Dim], values: Sequence[Dim], rank: int, default: int
) -> list[Dim]:
    """A value for each of `rank` axes: the one listed with it, or else the default."""
    pairs = list(zip(axes, values, strict=True))
    if not sym.variables(*axes):
        return [dict(pairs).get(axis, default) for axis in range(rank)]
    pairs = [(a, sym.clamp(x, -HUGE, HUGE) if isinstance(x, int) else x) for a, x in pairs]
    return [
        n.named(default + sym.total(sym.equal(a, axis) * (x - default) for a, x in pairs), "?value")
        for axis in range(rank)
    ]


def is_listed(n: Node, axes: Sequence[Dim], rank: int) -> list[Dim]:
    return spread(n, axes, [1] * len(axes), rank, 0)


def _among_others(flags: Sequence[Dim]) -> list[Dim]:
    """Each axis' position among those that are not listed, or -1 if it is listed."""
    listed = accumulate(flags)
    return [sym.select(flag, -1, a - count) for a, (flag, count) in enumerate(zip(flags, listed))]


def chosen(n: Node, condition: Dim, a: Dim, b: Dim) -> Dim:
    """`a` if the condition holds, and otherwise `b`."""
    return n.size(sym.select(condition, a, b))


def _product_at(n: Node, shape: Sequence[Dim], places: Sequence[Dim], place: Dim) -> Dim:
    """The product of the dimensions whose entry in `places` is `place`."""
    product = sym.product(chosen(n, sym.equal(p, place), dim, 1) for p, dim in zip(places, shape))
    return n.named(product) if sym.variables(place, *places) else product


def without_axes(n: Node, shape: Sequence[Dim], axes: Sequence[Dim]) -> list[Dim]:
    places = _among_others(is_listed(n, axes, len(shape)))
    return [_product_at(n, shape, places, place) for place in range(len(shape) - len(axes))]


def with_unit_axes(n: Node, shape: Sequence[Dim], axes: Sequence[Dim]) -> list[Dim]:
    sources = _among_others(is_listed(n, axes, len(shape) + len(axes)))
    return [_product_at(n, shape, range(len(shape)), source) for source in sources]


def around_axes(n: Node, shape: Sequence[Dim], axes: Sequence[Dim]) -> list[Dim]:
    """Merge the dimensions between the axes: [a, b, c, d] with axis 2 gives [a * b, c, d]."""
    flags = is_listed(n, axes, len(shape))
    places = [2 * count - flag for flag, count in zip(flags, accumulate(flags))]
    return [_product_at(n, shape, places, place) for place in range(2 * len(axes) + 1)]
