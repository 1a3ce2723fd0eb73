"""Random numbers. Each is a hash of a key and its position, so threads need share no state.

`relax.draw` gives a count that rises each time it runs, which makes every key a new one, and
random bits for nodes that have no seed. The hash is SplitMix64's (Steele, Lea and Flood, 2014).
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from tilewright import dtypes
from tilewright.dialects import relax
from tilewright.dialects import symbolic as sym
from tilewright.dialects.relax import Tensor, dtype_of, shape_of
from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir import Buffer, Expr, KernelBuilder, expr
from tilewright.frontend.building.arguments import (
    dims_of_rank,
    doublings,
    float_dtype,
    one_number,
    result_dtype,
)
from tilewright.frontend.building.node import Node, Value, operator

_GOLDEN_STEP = 0x9E3779B97F4A7C15
_PRECISION = {"bfloat16": 8, "float16": 11, "float32": 24, "float64": 53}


def _hashed(key: Expr, position: Expr) -> Expr:
    z = key + (expr.cast(position, "uint64") + 1) * _GOLDEN_STEP
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        z = expr.apply("xor", z, expr.apply("shr", z, shift)) * factor
    return expr.apply("xor", z, expr.apply("shr", z, 31))


def _key(n: Node) -> Value:
    seed = n.attr("seed", None)

    def element(_: Sequence[Dim], draw: Buffer) -> Expr:
        if seed is None:
            return _hashed(expr.cast(draw[1], "uint64"), draw[0])
        bits = int(np.float64(seed).view(np.uint64)) if isinstance(seed, float) else seed
        return _hashed(_hashed(expr.const(bits, "uint64"), expr.index(0)), draw[0])

    return n.compute((), "uint64", element, n.add_op(relax.DrawOp.of()).result)


def _draws(
    n: Node, shape: Sequence[Dim], dtype: str, element: Callable[..., Expr], count: int = 1
) -> Value:
    """Elements of `count` numbers each, which are uniform in [0, 1) and exact in `dtype`."""
    bits, wide = _PRECISION[dtype], expr.compute_dtype(dtype)

    def drawn(i: Sequence[Dim], key: Buffer) -> Expr:
        hashes = (_hashed(key[()], expr.index(i[0] * count + j)) for j in range(count))
        tops = (expr.apply("shr", z, 64 - bits) for z in hashes)
        whole = (expr.cast(z, "int64" if bits > 31 else "int32") for z in tops)
        return element(*(expr.cast(z, wide) * 2.0**-bits for z in whole))

    return n.reshape(n.compute([sym.product(shape)], dtype, drawn, _key(n)), shape)


def _uniform(n: Node, shape: Sequence[Dim], dtype: str, low: float = 0, high: float = 1) -> Value:
    def scaled(unit: Expr) -> Expr:
        return unit * (high - low) + low

    return _draws(n, shape, dtype, scaled)


def _distributed(n: Node, shape: Sequence[Dim], default: str) -> Value:
    if (dtype := result_dtype(n, "dtype", default)) not in dtypes.FLOATS:
        n.fail(f"its result must hold floats, not {dtype}; set the attribute 'dtype'")
    if "Uniform" in n.proto.op_type:
        return _uniform(n, shape, dtype, n.attr("low", 0.0), n.attr("high", 1.0))

    def box_muller(u: Expr, v: Expr) -> Expr:
        radius = expr.apply("sqrt", expr.apply("log", 1 - u) * -2)
        return radius * expr.apply("cos", v * math.tau) * n.attr("scale", 1.0) + n.attr("mean", 0.0)

    return n.cast(_draws(n, shape, expr.compute_dtype(dtype), box_muller, count=2), dtype)


@operator("RandomUniform", "RandomNormal")
def random_tensor(n: Node) -> Value:
    return _distributed(n, n.sizes(n.attr("shape"), "the shape"), "float32")


@operator("RandomUniformLike", "RandomNormalLike")
def random_like(n: Node, x: Value) -> Value:
    return _distributed(n, shape_of(x), dtype_of(x))


@operator("Bernoulli")
def bernoulli(n: Node, p: Value) -> Value:
    units = _uniform(n, shape_of(p), expr.compute_dtype(float_dtype(n, p, "the input")))
    return n.cast(n.apply("lt", units, n.widen(p)), result_dtype(n, "dtype", dtype_of(p)))


@operator("Multinomial")
def multinomial(n: Node, logits: Value) -> Value:
    """A uniform number is looked up in each row's running sums, by bisection."""
    batch, classes = dims_of_rank(n, logits, 2, "the input")
    (samples,) = n.sizes([n.attr("sample_size", 1)], "sample_size")
    dtype = result_dtype(n, "dtype", "int32")
    if dtype not in ("int32", "int64"):
        n.fail(f"its result must be int32 or int64, not {dtype}")
    n.check(sym.at_least(classes, sym.minimum(batch * samples, 1)), "there are no classes to draw")
    levels = doublings(n, classes)

    def define(k: KernelBuilder, out: Buffer, shares: Buffer, units: Buffer) -> None:
        with k.loop("row", batch, "parallel") as row:
            before, total = k.alloc("before", "float64", [classes]), k.alloc("total", "float64", ())
            k.store(total, (), expr.index(0))
            with k.loop("class", classes) as c:
                k.store(before, [c], total[()])
                k.store(total, (), total[()] + expr.cast(shares[row, c], "float64"))
            with k.loop("sample", samples) as sample:
                k.store(found := k.alloc("found", "int64", ()), (), expr.index(0))
                with k.loop("halving", levels) as halving:
                    probe = found[()] + expr.apply("shl", 1, expr.index(levels - 1 - halving))
                    reached = before[probe] <= units[row, sample] * total[()]
                    reached &= probe < expr.index(classes)
                    k.store(found, (), expr.select(reached, probe, found[()]))
                k.store(out, (row, sample), found[()])

    shares = n.emit(relax.SoftmaxOp, n.widen(logits), axis=1)
    units = _uniform(n, (batch, samples), "float64")
    return n.kernel([Tensor((batch, samples), dtype)], define, shares, units)[0]


@operator("Dropout")
def dropout(
    n: Node, x: Value, ratio: Value | None = None, training: Value | None = None
) -> list[Value]:
    if training is None or n.dim(training, "training_mode") == 0:
        return [x, n.filled(shape_of(x), 1, "bool" if n.opset >= 10 else dtype_of(x))]
    dtype = expr.compute_dtype(float_dtype(n, x, "the input"))
    ratio = one_number(n, ratio or n.scalar(0.5, dtype), dtype, "the ratio")
    ratio = n.apply("where", one_number(n, training, "bool", "training_mode"), ratio, 0)
    valid = n.apply("and", n.apply("le", 0, ratio), n.apply("lt", ratio, 1))
    n.check(n.dim(valid, ""), "the ratio must be at least 0 and less than 1")
    kept = n.apply("le", ratio, _uniform(n, shape_of(x), dtype))
    factors = n.apply("div", n.cast(kept, dtype), n.apply("sub", 1, ratio))
    return [n.cast(n.apply("mul", n.widen(x), factors), dtype_of(x)), kept]
