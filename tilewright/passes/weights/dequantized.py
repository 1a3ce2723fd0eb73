"""Keeps a weight packed if the model dequantizes it for a float product or a lookup.

Folding would run the dequantization's steps one by one, and store floats. It leaves alone a single
kernel that makes floats from bytes, so the steps become one. A product then reads the bytes
themselves (`low_bit.py`), and a lookup dequantizes only the rows that it finds.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from tilewright import dtypes
from tilewright.dialects import relax
from tilewright.dialects import symbolic as sym
from tilewright.dialects.attributes import within
from tilewright.dialects.relax import Builder, dtype_of, shape_of, tensor_of
from tilewright.dialects.relax.folding import kernel_behind
from tilewright.dialects.relax.tensor import replaced
from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir import Buffer, Expr, Kernel, KernelBuilder, Load, expr
from tilewright.passes.graph.merging import injective_block, only_moves, with_parameters
from tilewright.passes.graph.rewriting import Rewrite, TablePattern, apply_pattern, producer
from tilewright.passes.weights.block_weights import dequantization, match_weight
from tilewright.passes.weights.narrowing import LEAST_BYTES

# The most operations from a weight's bytes to its user: aligning its rows, unpacking, a reshape, a
# cast, the zero point, the scale, and a transpose or two.
_STEPS = 8


def _is_stored(x: SSAValue) -> bool:
    while view := producer(x, relax.ReshapeOp):
        x = view.inputs[0]
    return isinstance(x.owner, relax.ConstantOp)


def _is_pointwise_on_constants(x: SSAValue, kernels: relax.KernelTable, steps: int) -> bool:
    """Whether each element comes from single elements of constants, never rounded to 16 bits."""
    if _is_stored(x):
        return True
    if not steps or not isinstance(op := x.owner, Operation):
        return False
    if not all(_is_pointwise_on_constants(y, kernels, steps - 1) for y in op.operands):
        return False
    kernel = kernel_behind(op, kernels)
    block = injective_block(kernel) if kernel and not kernel.symbols else None
    if block is None or any(y.where or y.children for y in block.store.loads):
        return False
    return dtype_of(x) not in expr.HALVES or only_moves(block)


@dataclass
class _Weight:
    """A tensor as one expression of the constants that it is made from."""

    kernels: relax.KernelTable
    tensor: SSAValue
    sources: dict[SSAValue, Buffer]

    def _is_source(self, x: SSAValue) -> bool:
        """Whether `x` is stored, or is left for folding because it has fewer bytes than the weight
        has elements. So 4-bit zero points get a byte each, and a lookup can take any one of them.
        """
        is_small = sym.nonnegative(tensor_of(self.tensor).size - tensor_of(x).size - 1)
        return _is_stored(x) or (dtype_of(x) in dtypes.BYTES and is_small)

    def element(self, at: Sequence[Dim], x: SSAValue | None = None) -> Expr:
        x = x or self.tensor
        if self._is_source(x):
            if (number := relax.scalar_of(x)) is not None:
                return expr.const(number, dtype_of(x))
            buffer = Buffer(f"source{len(self.sources)}", dtype_of(x), shape_of(x))
            return Load(self.sources.setdefault(x, buffer), tuple(at), ())
        op = cast(Operation, x.owner)
        kernel = cast(Kernel, kernel_behind(op, self.kernels))
        (block,) = kernel.blocks
        given, wanted = dict(zip(kernel.params, op.operands)), Load(block.store.buffer, (*at,), ())
        value = expr.element_of(block.store.target, block.store.value, wanted, {})
        return expr.replace_loads(value, lambda y: self.element(expr.dims_of(y), given[y.buffer]))

    def call(self, b: Builder, shape: Sequence[Dim], inputs: dict[Buffer, SSAValue]) -> SSAValue:
        """One kernel that makes the tensor. `inputs` may have fewer or more rows than `sources`."""
        params = {x: replace(x, shape=shape_of(y)) for x, y in inputs.items()}

        def element(*at: Dim) -> Expr:
            return expr.replace_loads(
                self.element(at), lambda x: Load(params[x.buffer], x.indices, ())
            )

        k, out = KernelBuilder([*params.values()]), Buffer("out", "float32", tuple(shape))
        k.block(out, element)
        kernel = with_parameters("dequantize", [*params.values()], [out], k.body)
        return b.add_op(self.kernels.call(kernel, [*inputs.values()])).outputs[0]


def _weight(x: SSAValue, kernels: relax.KernelTable) -> _Weight | None:
    is_large = dtype_of(x) == "float32" and sym.smallest(tensor_of(x).nbytes) >= LEAST_BYTES
    if not is_large or _is_stored(x) or producer(x, relax.CallTirOp):
        return None
    return _Weight(kernels, x, {}) if _is_pointwise_on_constants(x, kernels, _STEPS) else None


def _product(
    kernels: relax.KernelTable, b: Builder, op: relax.MatmulOp | relax.ConvOp
) -> SSAValue | None:
    x, w = op.inputs
    term, column = sym.var("%k"), sym.var("%n")
    if isinstance(op, relax.MatmulOp):
        *others, depth, columns = shape_of(w)
        at = [*[0] * len(others), term, column]
    else:  # Only a convolution without a window is a product of matrices.
        columns, depth, *others = shape_of(w)
        at = [column, term, *[0] * len(others)]
        if op.groups.data != 1 or any(pad != 0 for pad in op.pads.data):
            return None
    if any(n != 1 for n in others) or 1 in (depth, columns) or not (weight := _weight(w, kernels)):
        return None
    # With more rows, activations outweigh the floats, and a product's tasks should be rows.
    rows = sym.smallest(tensor_of(op.result).size) // sym.smallest(columns)
    if rows > min(map(sym.smallest, (depth, columns))):
        return None
    if not match_weight(weight.element(at), depth, columns):
        return None
    floats = weight.call(b, shape_of(w), {buffer: y for y, buffer in weight.sources.items()})
    return b.emit(type(op), x, floats, **op.options)


def _sliced_by(value: Expr, index: Dim) -> dict[Buffer, int] | None:
    """The dimension of each buffer that is read at `index`. None if `index` has any other use."""
    loads, dims = expr.loads(value), [d for x in expr.walk(value) for d in expr.dims_of(x)]
    places = {x.buffer: expr.dims_of(x).index(index) for x in loads if index in expr.dims_of(x)}
    uses = sum(sym.variables(index) <= sym.variables(d) for d in dims)
    return places if uses == len(places) and len({x.buffer for x in loads}) == len(loads) else None


def _lookup(kernels: relax.KernelTable, b: Builder, op: relax.TakeOp) -> SSAValue | None:
    table, indices = op.inputs
    axis: int = op.options["axis"]
    if not (weight := _weight(table, kernels)):
        return None
    at = [sym.var(f"%i{n}") for n in range(len(shape_of(table)))]
    if not dequantization(value := weight.element(at)):
        return None
    if (places := _sliced_by(value, at[axis])) is None:
        return None
    # A negative index counts from the table's end, which a slice may have moved.
    if any(x.shape[place] != shape_of(table)[axis] for x, place in places.items()):
        return None
    flat = b.reshape(indices, [count := tensor_of(indices).size])
    inputs = {
        buffer: b.emit(relax.TakeOp, x, flat, axis=places[buffer]) if buffer in places else x
        for x, buffer in weight.sources.items()
    }
    rows = weight.call(b, replaced(shape_of(table), axis, count), inputs)
    return b.reshape(rows, shape_of(op.result))


class KeepWeightsPacked(ModulePass):
    """Makes one kernel of a weight's dequantization, so that folding does not store floats."""

    name = "relax-keep-weights-packed"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        constants = (x.result for x in within(op) if isinstance(x, relax.ConstantOp))
        if not any(dtype_of(x) in dtypes.BYTES for x in constants):
            return
        with relax.KernelTable(op) as kernels:
            table: list[tuple[type[Operation], Rewrite]] = [
                *((kind, partial(_product, kernels)) for kind in (relax.MatmulOp, relax.ConvOp)),
                (relax.TakeOp, partial(_lookup, kernels)),
            ]
            apply_pattern(op, TablePattern(table))
