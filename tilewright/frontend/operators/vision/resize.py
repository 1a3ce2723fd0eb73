"""Resize and Upsample, one axis at a time.

Small tables give each output position its sources and their weights. With static shapes they fold
to constants. Coordinates are float32, so that ties round as they do in the frameworks.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np

from tilewright import dtypes
from tilewright.dialects import relax
from tilewright.dialects import symbolic as sym
from tilewright.dialects.relax import Tensor, dtype_of, shape_of, tensor_of
from tilewright.dialects.relax.tensor import replaced
from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir import Buffer, Expr, KernelBuilder, expr
from tilewright.frontend.building.formulas import real
from tilewright.frontend.building.node import Node, Value, operator
from tilewright.frontend.building.views import item_at

_TRANSFORMS = (
    "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "tf_half_pixel_for_nn",
    "align_corners", "asymmetric", "tf_crop_and_resize",
)  # fmt: skip
_ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
# Multiplying a length by a fraction with so small a denominator is exact in float32.
_EXACT_DENOMINATOR = 16
_UNROLLED_TAPS = 4


@dataclass(frozen=True)
class _Axis:
    axis: int
    before: Dim
    after: Dim
    scale: Value
    factor: float | None
    """The scale, if it is known."""


def _item(n: Node, vector: Value, position: int) -> Value:
    return n.cast(item_at(n, vector, position), "float32")


def _whole(n: Node, x: Value) -> Dim:
    """A scalar, rounded down."""
    length = n.dim(n.cast(n.apply("floor", x), "int64"), "a length")
    n.check(sym.at_least(length, 0), "a length would be ", length, "; scales must be positive")
    return n.size(length)


def _factor(n: Node, scale: Value) -> float | None:
    known = n.session.value_of(scale)
    return None if known is None else float(known)


def _by_scales(n: Node, shape: Sequence[Dim], axes: Sequence[int], scales: Value) -> list[_Axis]:
    scales, result = n.conform(scales, [len(axes)], "the tensor of scales"), list[_Axis]()
    for position, axis in enumerate(axes):
        factor = _factor(n, scale := _item(n, scales, position))
        if factor is not None and not 0 < factor < 1 << 24:
            n.fail(f"the scale {factor} is out of range")
        if factor is not None and (ratio := factor.as_integer_ratio())[1] <= _EXACT_DENOMINATOR:
            after = shape[axis] * ratio[0] // ratio[1]
        else:
            after = _whole(n, n.apply("mul", n.number(shape[axis], "float32"), scale))
        result.append(_Axis(axis, shape[axis], after, scale, factor))
    return result


def _by_sizes(n: Node, shape: Sequence[Dim], axes: Sequence[int], sizes: Value) -> list[_Axis]:
    before = [shape[axis] for axis in axes]
    after = n.sizes(n.dims(n.conform(sizes, [len(axes)], "the tensor of sizes")), "the sizes")
    pairs = list(zip(before, after, strict=True))
    scales = [n.apply("div", n.number(b, "float32"), n.number(a, "float32")) for a, b in pairs]
    factors = [sym.exact_quotient(b, a) for a, b in pairs]
    known = [float(q) if isinstance(q, int) else _factor(n, s) for q, s in zip(factors, scales)]
    policy = n.choice("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
    if policy != "stretch":
        scale = reduce(partial(n.apply, "min" if policy == "not_larger" else "max"), scales)
        lengths = (n.apply("mul", n.number(dim, "float32"), scale) for dim in before)
        after = [_whole(n, n.apply("add", length, 0.5)) for length in lengths]
        scales, known = [scale] * len(axes), [_factor(n, scale)] * len(axes)
    return list(map(_Axis, axes, before, after, scales, known))


def _coordinates(n: Node, a: _Axis, transform: str, *region: Value) -> Value:
    """Where each output position falls in the input."""
    before, after = real(a.before, "float32"), real(a.after, "float32")
    several = expr.test([a.after - 2])

    def element(i: Sequence[Dim], *scalars: Buffer) -> Expr:
        x, (scale, *ends) = real(i[0], "float32"), (buffer[()] for buffer in scalars)
        centered = (x + 0.5) / scale - 0.5
        match transform:
            case "half_pixel":
                return centered
            case "half_pixel_symmetric":
                return before / 2 * (1 - after / (before * scale)) + centered
            case "pytorch_half_pixel":
                return expr.select(several, centered, 0)
            case "tf_half_pixel_for_nn":
                return (x + 0.5) / scale
            case "align_corners":
                return expr.select(several, x * (before - 1) / (after - 1), 0)
            case "asymmetric":
                return x / scale
            case _:
                start, end = ends
                spread = start * (before - 1) + x * (end - start) * (before - 1) / (after - 1)
                return expr.select(several, spread, (start + end) * 0.5 * (before - 1))

    return n.compute([a.after], "float32", element, a.scale, *region)


def _nearest(n: Node, x: Value, a: _Axis, places: Value) -> Value:
    def source(i: Sequence[Dim], places: Buffer, scale: Buffer) -> Expr:
        down, up = (expr.apply(way, places[i]) for way in ("floor", "ceil"))
        if n.opset < 11:
            nearest = expr.select(scale[()] < 1, up, down)
        elif (rounding := n.choice("nearest_mode", *_ROUNDINGS)) in ("floor", "ceil"):
            nearest = down if rounding == "floor" else up
        else:
            past = places[i] - down
            nearest = expr.select(past <= 0.5 if "floor" in rounding else past < 0.5, down, up)
        return expr.apply("max", nearest, 0)

    sources = n.compute([a.after], "int64", source, places, a.scale)
    return n.emit(relax.TakeOp, x, sources, axis=a.axis)


def _repeats(n: Node, a: _Axis, transform: str) -> int | None:
    """The whole factor by which a nearest-neighbour resize just repeats each element, or None."""
    rounding = n.choice("nearest_mode", *_ROUNDINGS) if n.opset >= 11 else "floor"
    plain = (transform, rounding) == ("asymmetric", "floor")
    centered = transform in ("half_pixel", "pytorch_half_pixel") and rounding.startswith("round")
    count = int(a.factor) if a.factor is not None and a.factor.is_integer() else None
    return count if (plain or centered) and count and a.after == a.before * count else None


def _filter(n: Node, cubic: bool, distance: Expr) -> Expr:
    if not cubic:
        return expr.apply("max", 1 - distance, 0)
    a, d = n.attr("cubic_coeff_a", -0.75), distance
    far = expr.select(d < 2, (((d - 5) * d + 8) * d - 4) * a, 0)
    return expr.select(d <= 1, (d * (a + 2) - (a + 3)) * d * d + 1, far)


def _interpolated(n: Node, x: Value, a: _Axis, places: Value, cubic: bool) -> Value:
    reach: Dim = 1 + cubic
    # Antialiasing widens the filter by as much as the axis shrinks.
    narrowing = n.apply("min", a.scale, 1) if n.attr("antialias", 0) else n.scalar(1, "float32")
    if n.attr("antialias", 0):
        widened = n.apply("ceil", n.apply("div", reach, narrowing))
        reach = sym.maximum(_whole(n, widened), 1) if a.after != 0 else 1
    taps, exclude = 2 * reach, n.attr("exclude_outside", 0)

    def source(i: Sequence[Dim], places: Buffer) -> Expr:
        return expr.apply("floor", places[i[1]]) + real(i[0] + 1 - reach, "float32")

    def weight(i: Sequence[Dim], places: Buffer, narrowing: Buffer) -> Expr:
        tap = source(i, places)
        value = _filter(n, cubic, expr.apply("abs", tap - places[i[1]]) * narrowing[()])
        inside = (tap >= 0) & (tap < real(a.before, "float32"))
        return expr.select(inside, value, 0) if exclude else value

    sources = n.compute([taps, a.after], "int64", source, places)
    weights = n.compute([taps, a.after], "float32", weight, places, narrowing)
    if exclude or n.attr("antialias", 0):
        weights = n.apply("div", weights, n.emit(relax.ReduceOp, weights, axes=[0], combiner="add"))

    def define(k: KernelBuilder, out: Buffer, x: Buffer, sources: Buffer, weights: Buffer) -> None:
        def term(*i: Dim) -> Expr:
            at = i[-1], i[a.axis]
            return x[replaced(i[:-1], a.axis, sources[at])] * weights[at]

        if isinstance(taps, int) and taps <= _UNROLLED_TAPS:
            later = range(1, taps)
            k.block(out, lambda *i: sum((term(*i, t) for t in later), term(*i, 0)))
        else:
            k.block(out, term, over=[taps])

    result = Tensor(replaced(shape_of(x), a.axis, a.after), dtype_of(x))
    return n.kernel([result], define, x, sources, n.cast(weights, dtype_of(x)))[0]


def _resized(n: Node, x: Value, axes: Sequence[_Axis], transform: str, roi: Value | None) -> Value:
    mode, dtype = n.choice("mode", "nearest", "linear", "bilinear", "cubic"), dtype_of(x)
    if mode != "nearest":
        x = n.cast(x, "float64" if dtype in ("float64", "int32", "int64") else "float32")
    outside: list[Value] = []
    # The last axis is the costly one to gather along, so it goes first, before the others grow.
    for position, a in sorted(enumerate(axes), key=lambda each: -each[1].axis):
        if a.factor == 1 and a.before == a.after and roi is None:
            continue
        n.check(sym.at_least(a.before, sym.minimum(a.after, 1)), "cannot resize an empty axis")
        if mode == "nearest" and (count := _repeats(n, a, transform)):
            x = n.repeat(x, a.axis, count)
            continue
        region = [_item(n, roi, position + side) for side in (0, len(axes))] if roi else []
        places = _coordinates(n, a, transform, *region)
        if mode == "nearest":
            x = _nearest(n, x, a, places)
        else:
            x = _interpolated(n, x, a, places, mode == "cubic")
        if roi:
            beyond = n.apply("lt", n.number(a.before - 1, "float32"), places)
            flags = n.apply("or", n.apply("lt", places, 0), beyond)
            outside.append(n.reshape(flags, replaced([1] * len(shape_of(x)), a.axis, a.after)))
    for flags in outside:
        x = n.apply("where", flags, n.attr("extrapolation_value", 0.0), x)
    # A cast truncates, and so does ONNX Runtime, but only in plain linear interpolation.
    rounds = mode == "cubic" or (mode != "nearest" and n.attr("antialias", 0))
    return n.cast(n.apply("roundeven", x) if rounds and dtype in dtypes.INTEGERS else x, dtype)


@operator("Upsample")
def upsample(n: Node, x: Value, scales: Value | None = None) -> Value:
    shape, scales = shape_of(x), scales or n.constant(np.array(n.attr("scales"), np.float32))
    return _resized(n, x, _by_scales(n, shape, range(len(shape)), scales), "asymmetric", None)


@operator("Resize")
def resize(
    n: Node,
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
) -> Value:
    if n.opset < 11:
        return upsample(n, x, roi)
    shape, transform = shape_of(x), n.choice("coordinate_transformation_mode", *_TRANSFORMS)
    axes = [n.axis(axis, len(shape)) for axis in n.attr("axes", range(len(shape)))]
    if len(set(axes)) < len(axes):
        n.fail(f"the axes {axes} repeat")
    # Opset 11 has no way to leave an input out but to make it empty.
    roi, scales, sizes = (v if v and tensor_of(v).size != 0 else None for v in (roi, scales, sizes))
    if transform != "tf_crop_and_resize":
        roi = None
    elif roi is None:
        n.fail("tf_crop_and_resize needs the input 'roi'")
    else:
        roi = n.conform(roi, [2 * len(axes)], "the region")
    if sizes and not scales:
        return _resized(n, x, _by_sizes(n, shape, axes, sizes), transform, roi)
    if scales and not sizes:
        return _resized(n, x, _by_scales(n, shape, axes, scales), transform, roi)
    return n.fail("it needs either scales or sizes")
