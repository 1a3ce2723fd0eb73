"""Shapes of which only some elements come from data, as when constants are joined to a count."""

from collections.abc import Callable

import numpy as np
from xdsl.ir import SSAValue

from tilewright.dialects import relax
from tilewright.dialects import symbolic as sym
from tilewright.dialects.relax import tensor_of
from tilewright.dialects.relax.folding import SYMBOLIC_LIMIT, fold
from tilewright.dialects.symbolic import Dim
from tilewright.dtypes import Array

# How many operations back to look. PyTorch's exporter puts the amounts of a pad in order in seven.
_DEPTH = 8


def _is_shape_like(x: SSAValue) -> bool:
    tensor = tensor_of(x)
    small = not sym.variables(*tensor.shape) and sym.constant_term(tensor.size) <= SYMBOLIC_LIMIT
    return small and tensor.dtype in ("int64", "bool")


class PartlyKnown:
    """Evaluates small integer tensors, with a placeholder for each element that is data."""

    def __init__(self, value_of: Callable[[SSAValue], Array | None]) -> None:
        self._value_of = value_of
        self._arrays: dict[SSAValue, Array] = {}
        self._placeholders = set[str]()

    def elements(self, x: SSAValue) -> list[Dim | None]:
        """The elements of a tensor of known size. Those that data can change are None."""
        return [self._if_known(element) for element in self._flat(x)]

    def differences(self, x: SSAValue, y: SSAValue) -> list[Dim | None]:
        """The elements of `x - y`. They are known for `i + 1` and `i`, even if `i` is data."""
        return [self._if_known(a - b) for a, b in zip(self._flat(x), self._flat(y), strict=True)]

    def _if_known(self, dim: Dim) -> Dim | None:
        return None if sym.variables(dim) & self._placeholders else dim

    def _flat(self, x: SSAValue) -> list[Dim]:
        array = self._evaluate(x, _DEPTH if _is_shape_like(x) else 0)
        return [e if isinstance(e, sym.Sym) else int(e) for e in array.flat]

    def _evaluate(self, x: SSAValue, depth: int) -> Array:
        if x not in self._arrays:
            array, op = self._value_of(x), x.owner
            if (
                array is None
                and depth
                and isinstance(op, relax.TensorOp)
                and all(map(_is_shape_like, op.inputs))
                and (results := fold(op, [self._evaluate(y, depth - 1) for y in op.inputs], None))
            ):
                array = results[0]
            self._arrays[x] = self._unknown(x) if array is None else array
        return self._arrays[x]

    def _unknown(self, x: SSAValue) -> Array:
        array = np.empty(list(map(sym.constant_term, tensor_of(x).shape)), object)
        for index in np.ndindex(array.shape):
            self._placeholders.add(name := f"?unknown{len(self._placeholders)}")
            array[index] = sym.var(name)
        return array
