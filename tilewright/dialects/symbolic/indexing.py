"""Row-major index arithmetic."""

from collections.abc import Sequence

from tilewright.dialects.symbolic.polynomial import Dim, product, total
from tilewright.dialects.symbolic.ranges import NO_RANGES, Ranges, floordiv


def strides(shape: Sequence[Dim]) -> list[Dim]:
    return [product(shape[axis + 1 :]) for axis in range(len(shape))]


def flatten(indices: Sequence[Dim], shape: Sequence[Dim]) -> Dim:
    return total(index * step for index, step in zip(indices, strides(shape), strict=True))


def unflatten(flat: Dim, shape: Sequence[Dim], ranges: Ranges = NO_RANGES) -> list[Dim]:
    indices: list[Dim] = [0] * len(shape)
    axes = [axis for axis, extent in enumerate(shape) if extent != 1]
    for axis in reversed(axes[1:]):
        outer = floordiv(flat, shape[axis], ranges)
        indices[axis], flat = flat - outer * shape[axis], outer
    if axes:
        indices[axes[0]] = flat
    return indices


def reindex(
    indices: Sequence[Dim], shape: Sequence[Dim], other: Sequence[Dim], ranges: Ranges = NO_RANGES
) -> list[Dim]:
    """The indices in shape `other` of the same element.

    Axes are matched in the smallest groups of equal size, so only those that are really merged
    or split cost a division.
    """
    result: list[Dim] = []
    start = 0
    for end in range(1, len(shape) + 1):
        size, rest = product(shape[start:end]), other[len(result) :]
        for count in range(len(rest) + 1):
            if size == product(rest[:count]):
                flat = flatten(indices[start:end], shape[start:end])
                if product(shape[end:]) == product(rest[count:]):
                    result += unflatten(flat, rest[:count], ranges)
                    start = end
                break
    flat = flatten(indices[start:], shape[start:])
    return result + unflatten(flat, other[len(result) :], ranges)
