"""Folds a constant scale for each channel, such as a batch norm's, into the weights before it."""

import numpy as np
from xdsl.ir import SSAValue

from tilewright.dialects import relax
from tilewright.dialects.relax import ELEMENTWISE, Builder, shape_of
from tilewright.passes.graph.fold_constants import FoldingBuilder
from tilewright.passes.graph.rewriting import TablePass, TablePattern, commuted, is_uniform


def _with_constant(value: SSAValue, name: str) -> tuple[SSAValue, SSAValue] | None:
    """`x` and `c` of `x name c`, where nothing else needs `x` and `c` is a finite constant."""
    for x, c in commuted(value, name):
        if x.type == value.type and x.has_one_use() and (array := relax.array_of(c)) is not None:
            return (x, c) if array.dtype == np.float32 and np.isfinite(array).all() else None
    return None


def _weighted(x: SSAValue) -> relax.ConvOp | relax.MatmulOp | None:
    op = x.owner
    if isinstance(op, relax.ConvOp | relax.MatmulOp) and relax.array_of(op.inputs[1]) is not None:
        return op if relax.dtype_of(op.inputs[1]) == relax.dtype_of(x) else None
    return None


def _scale(b: Builder, op: relax.TensorOp) -> SSAValue | None:
    if not (found := _with_constant(op.result, "mul")):
        return None
    x, scale = found
    x, bias = _with_constant(x, "add") or (x, None)
    if not (layer := _weighted(x)):
        return None
    weight = layer.inputs[1]
    first = isinstance(layer, relax.ConvOp) and layer.layout.data == "channels_first"
    channel = 1 - len(shape_of(x)) if first else -1
    if not is_uniform(scale, lambda axis: axis != channel):
        return None
    trailing = len(shape_of(weight)) - 1 if isinstance(layer, relax.ConvOp) else 0
    factors = b.reshape(scale, (relax.tensor_of(scale).size, *[1] * trailing))
    y = b.emit(type(layer), layer.inputs[0], b.apply("mul", weight, factors), **layer.options)
    return y if bias is None else b.apply("add", y, b.apply("mul", bias, scale))


def _two_biases(b: Builder, op: relax.TensorOp) -> SSAValue | None:
    outer = _with_constant(op.result, "add")
    inner = outer and _with_constant(outer[0], "add")
    if outer and inner and _weighted(inner[0]):
        return b.apply("add", inner[0], b.apply("add", inner[1], outer[1]))
    return None


class FoldScales(TablePass):
    """Folds batch norms and other constant scales into a convolution's or a product's weights."""

    name = "relax-fold-scales"
    pattern = TablePattern(
        [(ELEMENTWISE["mul"], _scale), (ELEMENTWISE["add"], _two_biases)], FoldingBuilder
    )
