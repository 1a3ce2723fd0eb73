"""Shapes of which only some elements come from data, as when constants are joined to a count."""

import numpy as np

from tilewright.dialects import relax
from tilewright.dialects import symbolic as sym
from tilewright.dialects.relax import tensor_of
from tilewright.dialects.relax.folding import SYMBOLIC_LIMIT, fold
from tilewright.dialects.symbolic import Dim
from tilewright.dtypes import Array
from tilewright.frontend.building.node import Node, Value

# How many operations back to look. Exporters rewrite a shape in two or three.
_DEPTH = 4


def _is_shape_like(x: Value) -> bool:
    tensor = tensor_of(x)
    small = not sym.variables(*tensor.shape) and sym.constant_term(tensor.size) <= SYMBOLIC_LIMIT
    return small and tensor.dtype in ("int64", "bool")


def finer_dims(n: Node, x: Value) -> list[Dim]:
    """As `Node.dims`, but an element that data cannot change stays known."""
    dims, unknown = n.dims(x), set[str]()

    def evaluate(y: Value, depth: int) -> Array:
        if (array := n.session.value_of(y)) is not None:
            return array
        op = y.owner
        if (
            depth
            and isinstance(op, relax.TensorOp)
            and all(map(_is_shape_like, op.inputs))
            and (results := fold(op, [evaluate(z, depth - 1) for z in op.inputs], None))
        ):
            return results[0]
        array = np.empty(list(map(sym.constant_term, tensor_of(y).shape)), object)
        for index in np.ndindex(array.shape):
            unknown.add(name := n.session.symbols.fresh("?unknown"))
            array[index] = sym.var(name)
        return array

    if not _is_shape_like(x):
        return dims
    found = [e if isinstance(e, sym.Sym) else int(e) for e in evaluate(x, _DEPTH).flat]
    return [d if sym.variables(e) & unknown else e for d, e in zip(dims, found, strict=True)]
