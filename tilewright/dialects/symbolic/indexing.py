"""Row-major index arithmetic."""

from collections.abc import Sequence

from tilewright.dialects.symbolic.polynomial import Dim, product, total
from tilewright.dialects.symbolic.ranges import NO_RANGES, Ranges, floordiv


def strides(shape: Sequence[Dim]) -> list[Dim]:
    steps: list[Dim] = [1]
    for extent in reversed(shape):
        steps.append(steps[-1] * extent)
    return steps[-2::-1]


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


def matching_axes(shape: Sequence[Dim], other: Sequence[Dim]) -> list[tuple[range, range]]:
    """Pairs up axes across a reshape: from [n, 12] to [n, 3, 4], 0 with 0, and 1 with 1 and 2."""
    groups: list[tuple[range, range]] = []
    start = first = 0
    for end in range(1, len(shape) + 1):
        size = product(shape[start:end])
        ends = (*range(first + 1, len(other) + 1), first)
        last = next((n for n in ends if product(other[first:n]) == size), None)
        if last is not None and size != 0 and product(shape[end:]) == product(other[last:]):
            groups.append((range(start, end), range(first, last)))
            start, first = end, last
    if start < len(shape) or first < len(other):
        groups.append((range(start, len(shape)), range(first, len(other))))
    return groups


def reindex(
    indices: Sequence[Dim], shape: Sequence[Dim], other: Sequence[Dim], ranges: Ranges = NO_RANGES
) -> list[Dim]:
    """The indices in shape `other` of the same element. Only split axes cost a division."""
    result: list[Dim] = []
    for mine, its in matching_axes(shape, other):
        flat = flatten([indices[axis] for axis in mine], [shape[axis] for axis in mine])
        result += unflatten(flat, [other[axis] for axis in its], ranges)
    return result
