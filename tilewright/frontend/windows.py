"""Convolution and pooling."""

from collections.abc import Sequence
from typing import Any

from tilewright.dialects import relax
from tilewright.dialects import symbolic as sym
from tilewright.dialects.relax import dtype_of, shape_of
from tilewright.dialects.relax.movement import padded_load
from tilewright.dialects.relax.tensor import replaced
from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir import Buffer, Expr, expr
from tilewright.frontend.node import Node, Value, operator


def per_channel(n: Node, values: Value, x: Value, what: str) -> Value:
    """A vector, shaped to broadcast along the channels of `x`."""
    _, channels, *spatial = shape_of(x)
    return n.reshape(n.conform(values, [channels], what), (channels, *[1] * len(spatial)))


def _window(n: Node, x: Value, size: Sequence[Dim]) -> dict[str, Any]:
    """The strides, dilations and pads that a node asks for."""
    spatial, rank = shape_of(x)[2:], len(size)
    strides, dilations = n.attr("strides", [1] * rank), n.attr("dilations", [1] * rank)
    pads: list[Dim] = n.attr("pads", [0] * 2 * rank)
    if {len(spatial), len(strides), len(dilations), len(pads) / 2} != {rank} or not rank:
        n.fail(f"its window does not suit an input of rank {len(shape_of(x))}")
    if min(*strides, *dilations) < 1 or not all(map(sym.nonnegative, pads)):
        n.fail("strides and dilations must be positive, and pads must not be negative")
    reach = [(k - 1) * d + 1 for k, d in zip(size, dilations, strict=True)]
    if (mode := n.choice("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")) == "VALID":
        pads = [0] * 2 * rank
    elif mode != "NOTSET":
        axes = zip(spatial, strides, reach, strict=True)
        totals = [sym.maximum((sym.ceildiv(i, s) - 1) * s + r - i, 0) for i, s, r in axes]
        less, more = [t // 2 for t in totals], [t - t // 2 for t in totals]
        pads = less + more if mode == "SAME_UPPER" else more + less
    return {"strides": strides, "dilations": dilations, "pads": pads}


def _check_fits(n: Node, x: Value, size: Sequence[Dim], window: dict[str, Any]) -> None:
    for axis, (extent, k, d) in enumerate(
        zip(shape_of(x)[2:], size, window["dilations"], strict=True)
    ):
        padded = extent + window["pads"][axis] + window["pads"][axis + len(size)]
        n.check(
            sym.at_least(padded, (k - 1) * d + 1),
            "the input ",
            shape_of(x),
            " is smaller than the window ",
            size,
        )


@operator("Conv")
def conv(n: Node, x: Value, w: Value, bias: Value | None = None) -> Value:
    size, groups = shape_of(w)[2:], n.attr("group", 1)
    window = _window(n, x, size)
    _check_fits(n, x, size, window)
    x = n.conform(x, replaced(shape_of(x), 1, shape_of(w)[1] * groups), "the input")
    y = n.emit(relax.ConvOp, x, w, groups=groups, **window)
    return y if bias is None else n.apply("add", y, per_channel(n, bias, y, "the bias"))


def _pool(n: Node, x: Value, combiner: str, size: Sequence[int], window: dict[str, Any]) -> Value:
    pads: list[Dim] = list(window["pads"])
    if n.attr("ceil_mode", 0) and n.attr("auto_pad", "NOTSET") == "NOTSET":
        for axis, (extent, k, s, d) in enumerate(
            zip(shape_of(x)[2:], size, window["strides"], window["dilations"], strict=True)
        ):
            room = extent + pads[axis] + pads[axis + len(size)] - (k - 1) * d - 1
            # The last window may hang over the end, but it must start in the input or before it.
            last = sym.minimum(sym.ceildiv(room, s), (extent + pads[axis] - 1) // s)
            pads[axis + len(size)] += last * s - room
    _check_fits(n, x, size, window | {"pads": pads})
    return n.emit(relax.PoolOp, x, size=size, combiner=combiner, **window | {"pads": pads})


@operator("MaxPool")
def max_pool(n: Node, x: Value) -> Value:
    size = n.attr("kernel_shape")
    return _pool(n, x, "max", size, _window(n, x, size))


@operator("AveragePool")
def average_pool(n: Node, x: Value) -> Value:
    size = n.attr("kernel_shape")
    window = _window(n, x, size)
    total, pads = _pool(n, x, "add", size, window), window["pads"]
    padding_counts = n.attr("count_include_pad", 0)
    if not n.attr("ceil_mode", 0) and (padding_counts or set(pads) == {0}):
        return n.apply("div", total, sym.constant_term(sym.product(size)))

    def count(i: Sequence[Dim]) -> Expr:
        """The taps inside the input, or inside its declared padding, but never in an overhang."""
        taps: list[Dim] = []
        for axis, (extent, k, s, d) in enumerate(
            zip(shape_of(x)[2:], size, window["strides"], window["dilations"], strict=True)
        ):
            low, high = (
                (-pads[axis], extent + pads[axis + len(size)]) if padding_counts else (0, extent)
            )
            start = i[axis] * s - pads[axis]
            taps.append(
                sym.minimum(k, sym.ceildiv(high - start, d))
                - sym.maximum(0, sym.ceildiv(low - start, d))
            )
        return expr.index(sym.product(taps))

    return n.apply("div", total, n.compute(shape_of(total)[2:], dtype_of(x), count))


@operator("LpPool")
def lp_pool(n: Node, x: Value) -> Value:
    size, p = n.attr("kernel_shape"), n.attr("p", 2)
    total = _pool(n, n.apply("pow", n.apply("abs", x), p), "add", size, _window(n, x, size))
    return n.apply("pow", total, 1 / p)


@operator("GlobalAveragePool", "GlobalMaxPool")
def global_pool(n: Node, x: Value) -> Value:
    combiner = "max" if n.proto.op_type == "GlobalMaxPool" else "mean"
    return n.emit(relax.ReduceOp, x, axes=list(range(2, len(shape_of(x)))), combiner=combiner)


@operator("GlobalLpPool")
def global_lp_pool(n: Node, x: Value) -> Value:
    p, axes = n.attr("p", 2), list(range(2, len(shape_of(x))))
    total = n.emit(relax.ReduceOp, n.apply("pow", n.apply("abs", x), p), axes=axes, combiner="add")
    return n.apply("pow", total, 1 / p)


@operator("LRN")
def local_response_norm(n: Node, x: Value) -> Value:
    size: int = n.attr("size")

    def squares(i: Sequence[Dim], x: Buffer) -> Expr:
        near = [padded_load(x, replaced(i, 1, i[1] + k - (size - 1) // 2)) for k in range(size)]
        return sum((v * v for v in near[1:]), near[0] * near[0])

    scaled = n.apply(
        "mul", n.compute(shape_of(x), dtype_of(x), squares, x), n.attr("alpha", 1e-4) / size
    )
    return n.apply(
        "div", x, n.apply("pow", n.apply("add", scaled, n.attr("bias", 1.0)), n.attr("beta", 0.75))
    )
