"""Matrix products, reductions, and the normalizations that are built on them."""

from collections.abc import Sequence
from functools import partial

from xdsl.dialects.builtin import StringAttr
from xdsl.irdl import irdl_op_definition, prop_def

from tilewright.dialects import symbolic as sym
from tilewright.dialects.attributes import DimAttr, DimsAttr, RealAttr
from tilewright.dialects.relax.elementwise import broadcast_index, broadcast_shape
from tilewright.dialects.relax.tensor import (
    Tensor,
    TensorOp,
    product_dtype,
    require,
    require_axis,
    require_float,
)
from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir import Buffer, Element, Expr, KernelBuilder, expr


@irdl_op_definition
class MatmulOp(TensorOp):
    """Both operands have rank 2 or more. Their leading axes broadcast.

    Integers of any types are multiplied and summed as `dtype`, if that is given. A `bound` clamps
    the magnitudes of an int8 right operand, which tells a schedule how large a product can be.
    A float32 left operand may also be multiplied by float16 weights, and either operand may be
    bfloat16 if `dtype` is float32.
    With `optional_bytes`, a pass may round the left operand to 8 bits, in blocks along each row.
    """

    name = "relax.matmul"
    dtype = prop_def(StringAttr, default_value=StringAttr(""))
    bound = prop_def(DimAttr, default_value=DimAttr(0))
    optional_bytes = prop_def(DimAttr, default_value=DimAttr(0))

    @staticmethod
    def infer(a: Tensor, b: Tensor, *, dtype: str, bound: int, optional_bytes: int) -> Tensor:
        if min(a.rank, b.rank) < 2 or a.shape[-1] != b.shape[-2] or a.dtype == "bool":
            require(False, f"cannot multiply <{a}> by <{b}>")
        batch = broadcast_shape(a.shape[:-2], b.shape[:-2])
        b = b._replace(dtype=a.dtype) if (a.dtype, b.dtype) == ("float32", "float16") else b
        return Tensor((*batch, a.shape[-2], b.shape[-1]), product_dtype(a, b, dtype, bound))

    @staticmethod
    def define(
        k: KernelBuilder,
        out: Buffer,
        a: Buffer,
        b: Buffer,
        *,
        dtype: str,
        bound: int,
        optional_bytes: int,
    ) -> None:
        def term(*i: Dim) -> Expr:
            *batch, row, column, inner = i
            left = a[(*broadcast_index(a.shape[:-2], batch), row, inner)]
            right = b[(*broadcast_index(b.shape[:-2], batch), inner, column)]
            return expr.product(left, right, dtype, bound)

        k.reduce(out, term, over=a.shape[-1:])


def _along(axes: Sequence[int], element: Element, *i: Dim) -> Expr:
    """`element` at a point whose last indices are those for `axes`."""
    point = list(i[: len(i) - len(axes)])
    for axis, index in zip(axes, i[len(point) :], strict=True):
        point[axis] = index
    return element(*point)


class _Rows:
    """Builds reductions of a buffer over some axes. Each result keeps those axes, with extent 1."""

    def __init__(self, k: KernelBuilder, x: Buffer, axes: Sequence[int]) -> None:
        self.k, self.axes = k, axes
        self.shape = [1 if axis in axes else dim for axis, dim in enumerate(x.shape)]
        self.over = [x.shape[axis] for axis in axes]
        self.count = expr.cast(expr.index(sym.product(self.over)), expr.compute_dtype(x.dtype))

    def reduce(self, name: str, element: Element, combiner: str = "add") -> Element:
        term = partial(_along, self.axes, element)
        return self._broadcast(
            self.k.compute(name, self.shape, term, over=self.over, combiner=combiner)
        )

    def compute(self, name: str, element: Element) -> Element:
        return self._broadcast(self.k.compute(name, self.shape, element))

    def _broadcast(self, buffer: Buffer) -> Element:
        return lambda *i: buffer[broadcast_index(self.shape, i)]


@irdl_op_definition
class ReduceOp(TensorOp):
    """`add`, `mul`, `max`, `min` or `mean` over some axes, which stay with extent 1."""

    name = "relax.reduce"
    axes = prop_def(DimsAttr)
    combiner = prop_def(StringAttr)

    @staticmethod
    def infer(x: Tensor, *, axes: Sequence[int], combiner: str) -> Tensor:
        arithmetic = () if x.dtype == "bool" else ("add", "mul", "mean")
        require(combiner in ("max", "min", *arithmetic), f"cannot reduce {x.dtype} by {combiner}")
        require(list(axes) == sorted(set(axes)), "the axes must be distinct and in order")
        for axis in axes:
            require_axis(x, axis)
        return x.with_shape([1 if axis in axes else dim for axis, dim in enumerate(x.shape)])

    @staticmethod
    def define(
        k: KernelBuilder, out: Buffer, x: Buffer, *, axes: Sequence[int], combiner: str
    ) -> None:
        rows = _Rows(k, x, axes)
        if combiner == "mean":
            total = rows.reduce("total", lambda *i: x[i])
            count = sym.maximum(sym.product(rows.over), 1)  # So that the mean of nothing is 0.
            divisor = expr.cast(expr.index(count), rows.count.dtype)
            k.block(out, lambda *i: total(*i) / divisor)
        else:
            k.reduce(out, partial(_along, axes, lambda *i: x[i]), over=rows.over, combiner=combiner)


@irdl_op_definition
class SoftmaxOp(TensorOp):
    name = "relax.softmax"
    axis = prop_def(DimAttr)

    @staticmethod
    def infer(x: Tensor, *, axis: int) -> Tensor:
        require_float(x)
        require_axis(x, axis)
        return x

    @staticmethod
    def define(k: KernelBuilder, out: Buffer, x: Buffer, *, axis: int) -> None:
        rows = _Rows(k, x, [axis])
        peak = rows.reduce("peak", lambda *i: x[i], "maxnum")
        power = k.compute("power", x.shape, lambda *i: expr.apply("exp", x[i] - peak(*i)))
        total = rows.reduce("total", lambda *i: power[i])
        scale = rows.compute("scale", lambda *i: 1 / total(*i))
        k.block(out, lambda *i: power[i] * scale(*i))


@irdl_op_definition
class LogSoftmaxOp(TensorOp):
    name = "relax.log_softmax"
    axis = prop_def(DimAttr)
    infer = staticmethod(SoftmaxOp.infer)

    @staticmethod
    def define(k: KernelBuilder, out: Buffer, x: Buffer, *, axis: int) -> None:
        # The maximum's term is 1. It stays out of the sum, where small terms would round away.
        rows = _Rows(k, x, [axis])
        peak = rows.reduce("peak", lambda *i: x[i], "maxnum")

        def is_peak(*i: Dim) -> Expr:
            return expr.apply("eq", x[i] - peak(*i), 0)

        def power(*i: Dim) -> Expr:
            return expr.select(is_peak(*i), 0, expr.apply("exp", x[i] - peak(*i)))

        rest = rows.reduce("rest", power)
        ties = rows.reduce("ties", lambda *i: expr.cast(is_peak(*i), rows.count.dtype))
        log = rows.compute("log", lambda *i: expr.apply("log1p", rest(*i) + (ties(*i) - 1)))
        k.block(out, lambda *i: x[i] - peak(*i) - log(*i))


def _infer_norm(x: Tensor, *, axes: Sequence[int], epsilon: float) -> Tensor:
    require_float(x)
    ReduceOp.infer(x, axes=axes, combiner="mean")
    return x


def _normalize(rows: _Rows, out: Buffer, element: Element, epsilon: float) -> None:
    squares = rows.reduce("squares", lambda *i: element(*i) * element(*i))
    scale = rows.compute(
        "scale", lambda *i: 1 / expr.apply("sqrt", squares(*i) / rows.count + epsilon)
    )
    rows.k.block(out, lambda *i: element(*i) * scale(*i))


@irdl_op_definition
class LayerNormOp(TensorOp):
    """Zero mean and unit variance. A scale and a bias are ordinary operations that fuse in."""

    name = "relax.layer_norm"
    axes = prop_def(DimsAttr)
    epsilon = prop_def(RealAttr)
    infer = staticmethod(_infer_norm)

    @staticmethod
    def define(
        k: KernelBuilder, out: Buffer, x: Buffer, *, axes: Sequence[int], epsilon: float
    ) -> None:
        # Two passes, because E[x * x] - E[x] * E[x] cancels when the mean is large.
        rows = _Rows(k, x, axes)
        total = rows.reduce("total", lambda *i: x[i])
        mean = rows.compute("mean", lambda *i: total(*i) / rows.count)
        _normalize(rows, out, lambda *i: x[i] - mean(*i), epsilon)


@irdl_op_definition
class RmsNormOp(TensorOp):
    name = "relax.rms_norm"
    axes = prop_def(DimsAttr)
    epsilon = prop_def(RealAttr)
    infer = staticmethod(_infer_norm)

    @staticmethod
    def define(
        k: KernelBuilder, out: Buffer, x: Buffer, *, axes: Sequence[int], epsilon: float
    ) -> None:
        _normalize(_Rows(k, x, axes), out, lambda *i: x[i], epsilon)
