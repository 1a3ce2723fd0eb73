"""Operations that move elements without computing on them."""

from collections.abc import Sequence

from xdsl.irdl import irdl_op_definition, prop_def

from tilewright import dtypes
from tilewright.dialects import symbolic as sym
from tilewright.dialects.attributes import DimAttr, DimsAttr
from tilewright.dialects.relax.tensor import (
    Tensor,
    TensorOp,
    replaced,
    require,
    require_axis,
    same_dtype,
)
from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir import Buffer, Expr, KernelBuilder, expr


def inverse(perm: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(perm)), key=perm.__getitem__))


def padded_load(x: Buffer, indices: Sequence[Dim], fill: Expr | None = None) -> Expr:
    """An element of `x`, or `fill` (by default 0) for indices outside it."""
    inside = [c for i, n in zip(indices, x.shape, strict=True) for c in (i, n - 1 - i)]
    value = x.load(indices, inside)
    return value if fill is None else expr.select(expr.test(inside), value, fill)


@irdl_op_definition
class ReshapeOp(TensorOp):
    """Where the two sizes are not plainly equal, a `relax.check` must come first."""

    name = "relax.reshape"
    shape = prop_def(DimsAttr)

    @staticmethod
    def infer(x: Tensor, *, shape: Sequence[Dim]) -> Tensor:
        excess = x.size - sym.product(shape)
        if isinstance(excess, int) and excess:
            require(False, f"cannot reshape {sym.dims_text(x.shape)} to {sym.dims_text(shape)}")
        return x.with_shape(shape)

    @staticmethod
    def define(k: KernelBuilder, out: Buffer, x: Buffer, *, shape: Sequence[Dim]) -> None:
        ranges = {f"%i{axis}": dim for axis, dim in enumerate(shape)}
        k.block(out, lambda *i: x[sym.reindex(i, shape, x.shape, ranges)])


@irdl_op_definition
class TransposeOp(TensorOp):
    name = "relax.transpose"
    perm = prop_def(DimsAttr)

    @staticmethod
    def infer(x: Tensor, *, perm: Sequence[int]) -> Tensor:
        if len(perm) != x.rank or set(perm) != set(range(x.rank)):
            require(False, f"{list(perm)} is not a permutation of {x.rank} axes")
        return x.with_shape([x.shape[axis] for axis in perm])

    @staticmethod
    def define(k: KernelBuilder, out: Buffer, x: Buffer, *, perm: Sequence[int]) -> None:
        k.block(out, lambda *i: x[[i[axis] for axis in inverse(perm)]])


@irdl_op_definition
class BroadcastToOp(TensorOp):
    """Each dimension must turn out to be 1 or the result's, which a `relax.check` ensures."""

    name = "relax.broadcast_to"
    shape = prop_def(DimsAttr)

    @staticmethod
    def infer(x: Tensor, *, shape: Sequence[Dim]) -> Tensor:
        pairs = zip(reversed(x.shape), reversed(shape), strict=False)
        if x.rank > len(shape) or any(
            a not in (1, b) and not sym.variables(a, b) for a, b in pairs
        ):
            require(False, f"cannot broadcast {sym.dims_text(x.shape)} to {sym.dims_text(shape)}")
        return x.with_shape(shape)

    @staticmethod
    def define(k: KernelBuilder, out: Buffer, x: Buffer, *, shape: Sequence[Dim]) -> None:
        added = len(shape) - len(x.shape)
        pairs = zip(x.shape, shape[added:], strict=True)
        steps = [1 if a == b else sym.at_least(a, 2) for a, b in pairs]
        k.block(out, lambda *i: x[[index * s for index, s in zip(i[added:], steps, strict=True)]])


@irdl_op_definition
class SliceOp(TensorOp):
    name = "relax.slice"
    starts = prop_def(DimsAttr)
    steps = prop_def(DimsAttr)
    shape = prop_def(DimsAttr)

    @staticmethod
    def infer(
        x: Tensor, *, starts: Sequence[Dim], steps: Sequence[Dim], shape: Sequence[Dim]
    ) -> Tensor:
        require(x.rank == len(starts) == len(steps) == len(shape), "needs one entry for each axis")
        for start, step, count, dim in zip(starts, steps, shape, x.shape, strict=True):
            for end in (start, start + step * (count - 1)) if sym.nonnegative(count - 1) else ():
                outside = sym.nonnegative(-1 - end) or sym.nonnegative(end - dim)
                require(not outside, "the slice reaches outside its operand")
        return x.with_shape(shape)

    @staticmethod
    def define(
        k: KernelBuilder,
        out: Buffer,
        x: Buffer,
        *,
        starts: Sequence[Dim],
        steps: Sequence[Dim],
        shape: Sequence[Dim],
    ) -> None:
        k.block(out, lambda *i: x[[a + n * s for a, n, s in zip(starts, i, steps, strict=True)]])


@irdl_op_definition
class ConcatOp(TensorOp):
    name = "relax.concat"
    axis = prop_def(DimAttr)

    @staticmethod
    def infer(first: Tensor, *others: Tensor, axis: int) -> Tensor:
        require_axis(first, axis)
        for x in others:
            if x.rank != first.rank or replaced(x.shape, axis, 0) != replaced(first.shape, axis, 0):
                require(False, f"cannot join <{first}> and <{x}> along axis {axis}")
        length = sym.total(x.shape[axis] for x in (first, *others))
        return Tensor(replaced(first.shape, axis, length), same_dtype(first, *others))

    @staticmethod
    def define(k: KernelBuilder, out: Buffer, *parts: Buffer, axis: int) -> None:
        def place(x: Buffer, start: Dim) -> None:
            k.block(
                out,
                lambda *i: x[i],
                shape=x.shape,
                at=lambda *i: replaced(i, axis, i[axis] + start),
            )

        start: Dim = 0
        for part in parts:
            place(part, start)
            start += part.shape[axis]


@irdl_op_definition
class PadOp(TensorOp):
    """Pads with a scalar. A negative amount crops."""

    name = "relax.pad"
    before = prop_def(DimsAttr)
    after = prop_def(DimsAttr)

    @staticmethod
    def infer(x: Tensor, fill: Tensor, *, before: Sequence[Dim], after: Sequence[Dim]) -> Tensor:
        require(x.rank == len(before) == len(after), "needs two amounts for each axis")
        require(fill.rank == 0, "the fill value must be a scalar")
        shape = (a + n + b for a, n, b in zip(before, x.shape, after, strict=True))
        return Tensor(tuple(shape), same_dtype(x, fill))

    @staticmethod
    def define(
        k: KernelBuilder,
        out: Buffer,
        x: Buffer,
        fill: Buffer,
        *,
        before: Sequence[Dim],
        after: Sequence[Dim],
    ) -> None:
        k.block(
            out,
            lambda *i: padded_load(x, [n - a for n, a in zip(i, before, strict=True)], fill[()]),
        )


def wrapped_index(index: Expr, extent: Dim) -> Expr:
    """An index from data, with a negative one counted from the end."""
    index = expr.cast(index, "int64")
    return expr.select(index < 0, index + expr.index(extent), index)


@irdl_op_definition
class TakeOp(TensorOp):
    """Gathers along an axis. An index that is out of range is clamped; checks come before."""

    name = "relax.take"
    axis = prop_def(DimAttr)

    @staticmethod
    def infer(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
        require_axis(x, axis)
        require(indices.dtype in dtypes.INTEGERS, f"indices are {indices.dtype}, not integers")
        return x.with_shape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))

    @staticmethod
    def define(k: KernelBuilder, out: Buffer, x: Buffer, indices: Buffer, *, axis: int) -> None:
        end = axis + len(indices.shape)
        k.block(
            out,
            lambda *i: x[(*i[:axis], wrapped_index(indices[i[axis:end]], x.shape[axis]), *i[end:])],
        )


@irdl_op_definition
class ShapeTensorOp(TensorOp):
    """Symbolic integers as an int64 vector."""

    name = "relax.shape_tensor"
    values = prop_def(DimsAttr)

    @staticmethod
    def infer(*, values: Sequence[Dim]) -> Tensor:
        return Tensor((len(values),), "int64")

    @staticmethod
    def define(k: KernelBuilder, out: Buffer, *, values: Sequence[Dim]) -> None:
        def place(position: int, value: Dim) -> None:
            k.block(out, lambda: expr.index(value), shape=(), at=lambda: [position])

        for position, value in enumerate(values):
            place(position, value)
