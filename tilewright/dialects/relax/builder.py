"""Building graphs, for the importer and for rewrites."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from xdsl.dialects.builtin import UNKNOWN_LOC, LocationAttr
from xdsl.ir import Operation, SSAValue

from tilewright import dtypes
from tilewright.dialects.relax.constants import ConstantOp
from tilewright.dialects.relax.elementwise import ELEMENTWISE, CastOp
from tilewright.dialects.relax.movement import ReshapeOp, SliceOp, TransposeOp
from tilewright.dialects.relax.tensor import TensorOp, dtype_of, replaced, shape_of
from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir import expr

_Op = TypeVar("_Op", bound=Operation)


class Builder:
    """Creates operations with their types inferred, and leaves out those that would do nothing."""

    def __init__(
        self, insert: Callable[[Operation], object], location: LocationAttr = UNKNOWN_LOC
    ) -> None:
        self.insert = insert
        self.location = location

    def add_op(self, op: _Op) -> _Op:
        op.location = self.location
        self.insert(op)
        return op

    def emit(self, kind: type[TensorOp], *operands: SSAValue, **options: Any) -> SSAValue:
        return self.add_op(kind.of(*operands, **options)).result

    def scalar(self, value: float, dtype: str) -> SSAValue:
        array = np.array(expr.const(value, dtype).value, dtypes.to_numpy(dtype))
        return self.add_op(ConstantOp.of(array)).result

    def apply(self, name: str, *operands: SSAValue | float) -> SSAValue:
        """An elementwise operation. Python numbers take the type of the last tensor."""
        dtype = [dtype_of(x) for x in operands if isinstance(x, SSAValue)][-1]
        values = (x if isinstance(x, SSAValue) else self.scalar(x, dtype) for x in operands)
        return self.emit(ELEMENTWISE[name], *values)

    def cast(self, x: SSAValue, dtype: str) -> SSAValue:
        return x if dtype_of(x) == dtype else self.emit(CastOp, x, dtype=dtype)

    def reshape(self, x: SSAValue, shape: Sequence[Dim]) -> SSAValue:
        return x if shape_of(x) == tuple(shape) else self.emit(ReshapeOp, x, shape=tuple(shape))

    def with_rank(self, x: SSAValue, rank: int) -> SSAValue:
        """`x` with leading axes of extent 1 added."""
        return self.reshape(x, (1,) * (rank - len(shape_of(x))) + shape_of(x))

    def transpose(self, x: SSAValue, perm: Sequence[int]) -> SSAValue:
        same = list(perm) == list(range(len(shape_of(x))))
        return x if same else self.emit(TransposeOp, x, perm=tuple(perm))

    def slice(self, x: SSAValue, axis: int, start: Dim, count: Dim) -> SSAValue:
        shape = shape_of(x)
        starts = replaced([0] * len(shape), axis, start)
        return self.emit(
            SliceOp, x, starts=starts, steps=(1,) * len(shape), shape=replaced(shape, axis, count)
        )
