"""Pooling over regions of interest. Each region is cut into bins, and each bin is sampled."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import TypeAlias

from tilewright.dialects import symbolic as sym
from tilewright.dialects.relax import Tensor, dtype_of, shape_of
from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir import Buffer, Expr, KernelBuilder, expr
from tilewright.frontend.building.arguments import check_within, dims_of_rank, extreme, float_dtype
from tilewright.frontend.building.formulas import clamped, real
from tilewright.frontend.building.node import Node, Value, operator
from tilewright.frontend.building.views import channels_first, channels_last

# The channels that one task sums, which share the work of placing each sample.
_CHANNELS_TOGETHER = 256

_Tap: TypeAlias = tuple[Expr, Expr]
"""A pixel along one axis, and its weight."""


@dataclass(frozen=True)
class _Samples:
    """The sampling points of one bin along one axis. All the values are floats."""

    count: Expr
    visited: Expr
    """How many samples are read. The image's size bounds this, however large the region is."""
    taps: Callable[[Expr], Sequence[_Tap]]
    """The pixels of the nth visited sample."""


_Sampler: TypeAlias = Callable[[Expr, Expr, Dim, int, Dim], _Samples]
"""From a region's two ends, a bin's index, the number of bins and the image's extent."""


def _samples(
    sampler: _Sampler, x: Sequence[Dim], bins: Sequence[int], boxes: Buffer, *i: Dim
) -> list[_Samples]:
    """For the rows and the columns of a bin."""
    region, *cell = i
    return [
        sampler(boxes[region, 1 - axis], boxes[region, 3 - axis], cell[axis], bins[axis], extent)
        for axis, extent in enumerate(x[2:])
    ]


def _pooled(
    n: Node,
    x: Value,
    boxes: Value,
    images: Value,
    bins: Sequence[int],
    sampler: _Sampler,
    combiner: str,
    most: int = 0,
) -> Value:
    """`most` is how many samples a bin has along an axis, if that does not depend on its size."""
    shape, regions = dims_of_rank(n, x, 4, "the input"), shape_of(boxes)[0]
    dtype, channels = expr.compute_dtype(float_dtype(n, x, "the input")), shape[1]
    if len(bins) != 2 or min(bins) < 1:
        n.fail(f"the output needs a positive height and width, not {list(bins)}")
    n.check(sym.at_least(shape[2] * shape[3], sym.minimum(regions, 1)), "the image is empty")
    check_within(n, images, shape[0] - 1, "a region's batch index")
    boxes, samples_of = n.cast(boxes, dtype), partial(_samples, sampler, shape, bins)

    def longest(i: Sequence[Dim], boxes: Buffer) -> Expr:
        visits = (expr.cast(axis.visited, "int64") for axis in samples_of(boxes, *i))
        return expr.apply("max", *visits)

    turns = most or n.size(
        n.dim(extreme(n, n.compute((regions, *bins), "int64", longest, boxes), "max"), "")
    )
    width = int(min(max(sym.bounds(channels)[1], 1), _CHANNELS_TOGETHER))
    widest = expr.total_dtype(dtype, turns * turns) if combiner == "add" else dtype
    tasks = (regions, *bins, sym.ceildiv(channels, width))

    def define(k: KernelBuilder, out: Buffer, x: Buffer, boxes: Buffer, images: Buffer) -> None:
        def kept(value: Expr) -> Expr:
            """Store a value in a local, so that it is not computed again for each channel."""
            k.store(scalar := k.alloc("kept", value.dtype, ()), (), value)
            return scalar[()]

        def taps_of(axis: _Samples, turn: Dim) -> list[_Tap]:
            taps = axis.taps(real(turn, dtype))
            return [(kept(expr.cast(pixel, "int64")), kept(weight)) for pixel, weight in taps]

        def pool(task: Dim, total_dtype: str) -> None:
            *cell, part = sym.unflatten(task, tasks, k.ranges)
            rows, columns = samples_of(boxes, *cell)
            lanes = [sym.minimum(width, channels - part * width, k.ranges)]
            total, combine = k.alloc("total", total_dtype, [width]), partial(expr.apply, combiner)
            height, length = (kept(expr.cast(a.visited, "int64")) for a in (rows, columns))
            k.block(total, lambda *_: expr.identity(combiner, total_dtype), shape=lanes)
            with k.loop("row", turns) as row, k.when(expr.index(row) < height):
                down = taps_of(rows, row)
                with k.loop("column", turns) as column, k.when(expr.index(column) < length):
                    across = taps_of(columns, column)
                    taps = [(v, h, kept(a * b)) for v, a in down for h, b in across]

                    def gathered(c: Dim) -> Expr:
                        image, channel = images[cell[0]], part * width + c
                        terms = (x[image, v, h, channel] * weight for v, h, weight in taps)
                        return combine(total[c], expr.cast(reduce(combine, terms), total_dtype))

                    k.block(total, gathered, shape=lanes)
            scale = kept(1 / (rows.count * columns.count)) if combiner == "add" else 1
            filled = (height > 0) & (length > 0)
            k.block(
                out,
                lambda *c: expr.select(filled, expr.cast(total[c], dtype) * scale, 0),
                shape=lanes,
                at=lambda *c: (*cell, part * width + sym.total(c)),
            )

        with k.loop("bin", sym.product(tasks), "parallel") as task:
            if widest == dtype:
                pool(task, dtype)
            else:  # A float64 total is slower, so only a run that has a large bin pays for it.
                with k.when(is_short := expr.index(turns * turns) <= expr.MOST_ADDITIONS):
                    pool(task, dtype)
                with k.when(~is_short):
                    pool(task, widest)

    result = Tensor((regions, *bins, channels), dtype_of(x))
    inputs = channels_last(n, x), boxes, n.cast(images, "int64")
    return channels_first(n, n.kernel([result], define, *inputs)[0])


@operator("RoiAlign")
def roi_align(n: Node, x: Value, boxes: Value, images: Value) -> Value:
    transform = n.choice("coordinate_transformation_mode", "half_pixel", "output_half_pixel")
    shifted, ratio = n.opset >= 16 and transform == "half_pixel", n.attr("sampling_ratio", 0)
    if ratio < 0:
        n.fail(f"sampling_ratio must not be negative, but is {ratio}")

    def sampler(low: Expr, high: Expr, index: Dim, bins: int, extent: Dim) -> _Samples:
        low, high = (end * n.attr("spatial_scale", 1.0) - 0.5 * shifted for end in (low, high))
        size = (high - low if shifted else expr.apply("max", high - low, 1)) / bins
        start, length = low + real(index, size.dtype) * size, real(extent, size.dtype)
        visited = count = expr.const(ratio, size.dtype) if ratio else expr.apply("ceil", size)
        skipped = expr.const(0, size.dtype)
        if not ratio:
            # Samples are then over half a pixel apart, so few lie on the image, however large the
            # region is. Some on each side are visited too, since their 0 may be the maximum.
            visited = expr.apply("min", count, length * 2 + 10)
            skipped = clamped(
                expr.apply("floor", (-1 - start) * count / size) - 2, 0, count - visited
            )

        def taps(turn: Expr) -> Sequence[_Tap]:
            place = start + (skipped + turn + 0.5) * size / count
            inside, place = (place >= -1) & (place <= length), clamped(place, 0, length - 1)
            below = expr.apply("floor", place)
            near, far = (expr.select(inside, w, 0) for w in (1 - (place - below), place - below))
            return (below, near), (expr.apply("min", below + 1, length - 1), far)

        return _Samples(count, visited, taps)

    regions = dims_of_rank(n, boxes, 2, "the tensor of regions")[0]
    boxes = n.conform(boxes, (regions, 4), "the tensor of regions")
    images = n.conform(images, [regions], "the tensor of batch indices")
    bins = n.attr("output_height", 1), n.attr("output_width", 1)
    combiner = "add" if n.choice("mode", "avg", "max") == "avg" else "max"
    return _pooled(n, x, boxes, images, bins, sampler, combiner, ratio)


@operator("MaxRoiPool")
def max_roi_pool(n: Node, x: Value, regions: Value) -> Value:
    def rounded(end: Expr) -> Expr:
        end *= n.attr("spatial_scale", 1.0)
        return expr.select(end < 0, expr.apply("ceil", end - 0.5), expr.apply("floor", end + 0.5))

    def sampler(low: Expr, high: Expr, index: Dim, bins: int, extent: Dim) -> _Samples:
        low, dtype = rounded(low), low.dtype
        size = expr.apply("max", rounded(high) - low + 1, 1) / bins
        first, end = (
            clamped(low + expr.apply(way, real(edge, dtype) * size), 0, real(extent, dtype))
            for way, edge in (("floor", index), ("ceil", index + 1))
        )
        return _Samples(end - first, end - first, lambda t: [(first + t, expr.const(1, dtype))])

    count = dims_of_rank(n, regions, 2, "the tensor of regions")[0]
    regions = n.conform(regions, (count, 5), "the tensor of regions")
    boxes, images = n.slice(regions, 1, 1, 4), n.reshape(n.slice(regions, 1, 0, 1), [count])
    return _pooled(n, x, boxes, images, n.attr("pooled_shape"), sampler, "max")
