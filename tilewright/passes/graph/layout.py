"""Channels-last layout.

Each convolution and pooling is wrapped in transposes. A transpose then sinks through whatever
does not care about the order of axes, until it meets its inverse.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from tilewright.dialects import relax
from tilewright.dialects import symbolic as sym
from tilewright.dialects.relax import Builder, shape_of
from tilewright.dialects.relax.folding import kernel_behind
from tilewright.dialects.relax.movement import inverse
from tilewright.dialects.tir import Block, Kernel, Load, Store, expr, stmt
from tilewright.passes.graph.fold_constants import FoldingBuilder
from tilewright.passes.graph.merging import injective_block
from tilewright.passes.graph.rewriting import Rewrite, TablePattern, apply_pattern, producer
from tilewright.passes.graph.simplify import VIEW_REWRITES


def _channels_last(b: Builder, op: relax.WindowOp) -> SSAValue | None:
    if op.layout.data == "channels_last":
        return None
    x, *rest = op.inputs
    perm = (0, *range(2, len(shape_of(x))), 1)
    y = b.emit(type(op), b.transpose(x, perm), *rest, **op.options | {"layout": "channels_last"})
    return b.transpose(y, inverse(perm))


def _is_free(x: SSAValue, perm: Sequence[int]) -> bool:
    """Whether undoing `perm` on a value will cost nothing when the model runs."""
    if (source := producer(x, relax.TransposeOp)) and source.perm.data == tuple(perm):
        return True
    return relax.array_of(x) is not None or sum(dim != 1 for dim in shape_of(x)) <= 1


def _undo(b: Builder, x: SSAValue, perm: Sequence[int]) -> SSAValue:
    """Undo `perm` without making a new transpose, which would sink again and never settle."""
    if (source := producer(x, relax.TransposeOp)) and source.perm.data == tuple(perm):
        return source.inputs[0]
    shape = (1,) * (len(perm) - len(shape_of(x))) + shape_of(x)
    if sum(dim != 1 for dim in shape) <= 1:
        return b.reshape(x, [shape[axis] for axis in inverse(perm)])
    return b.transpose(b.reshape(x, shape), inverse(perm))


def _permuted_options(op: relax.TensorOp, perm: Sequence[int]) -> dict[str, Any]:
    options = op.options
    for name, value in options.items():
        if name == "axis":
            options[name] = perm[value]
        elif name == "axes":
            options[name] = sorted(map(perm.__getitem__, value))
        elif name in ("starts", "steps", "shape", "before", "after"):
            options[name] = [value[axis] for axis in inverse(perm)]
    return options


def _sink_transpose(b: Builder, op: relax.TensorOp) -> SSAValue | None:
    rank = len(shape_of(op.result))
    sources = (producer(x, relax.TransposeOp) for x in op.inputs if len(shape_of(x)) == rank)
    if not (source := next(filter(None, sources), None)):
        return None
    perm: tuple[int, ...] = source.options["perm"]
    if not all(_is_free(x, perm) for x in op.inputs):
        return None
    inputs = [_undo(b, x, perm) if shape_of(x) else x for x in op.inputs]
    return b.transpose(b.emit(type(op), *inputs, **_permuted_options(op, perm)), perm)


def _sink_through_reshape(b: Builder, op: relax.ReshapeOp) -> SSAValue | None:
    """Move a transpose past a reshape, if the axes that the reshape merges were neighbours."""
    if not (source := producer(op.inputs[0], relax.TransposeOp)):
        return None
    perm, shape = source.options["perm"], op.shape.data
    groups = sym.matching_axes(shape_of(source.result), shape)
    if len(groups) > 1 and not groups[-1][0]:  # New last axes stay behind the one before them.
        (mine, its), _ = groups[-2:]
        groups[-2:] = [(mine, range(its.start, len(shape)))]
    origins = [
        [perm[axis] for axis in mine if shape_of(source.result)[axis] != 1] for mine, _ in groups
    ]
    moving = [axis for axis, dim in enumerate(shape_of(source.inputs[0])) if dim != 1]
    # A group of unit axes can go anywhere, so it stays where it is.
    movable = iter(sorted((n for n, axes in enumerate(origins) if axes), key=origins.__getitem__))
    order = [next(movable) if axes else n for n, axes in enumerate(origins)]
    if [axis for n in order for axis in origins[n]] != moving:
        return None
    axes = [axis for n in order for axis in groups[n][1]]
    return b.transpose(b.reshape(source.inputs[0], [shape[axis] for axis in axes]), inverse(axes))


def _sink_through_kernel(kernels: relax.KernelTable, b: Builder, op: Operation) -> SSAValue | None:
    """A kernel that treats all channels alike, as a resize does, can have them last as well."""
    source = producer(op.operands[0], relax.TransposeOp) if op.operands else None
    kernel = source and len(op.results) == 1 and kernel_behind(op, kernels)
    if not source or not kernel or not (block := injective_block(kernel)):
        return None
    order, (x, *others, out) = inverse(source.options["perm"]), kernel.params
    if len(out.shape) != len(order) or order[-1] == len(order) - 1:
        return None
    channel = block.store.indices[order[-1]]
    if channel == 0 or any(
        y.indices[order[-1]] != channel for y in stmt.reads([block]) if y.buffer == x
    ):
        return None

    def moved(load: Load) -> Load:
        if load.buffer not in (x, out):
            return load
        buffer = replace(load.buffer, shape=tuple(load.buffer.shape[axis] for axis in order))
        return Load(buffer, tuple(load.indices[axis] for axis in order), load.where)

    target, first = moved(block.store.target), moved(Load(x, x.shape, ())).buffer
    axes = tuple(axis for index in target.indices for axis in block.axes if axis.var == index)
    store = Store(target.buffer, target.indices, expr.replace_loads(block.store.value, moved))
    new = Kernel(kernel.name, (first, *others, target.buffer), (Block(block.name, axes, store),))
    (result,) = b.add_op(kernels.call(new, [source.inputs[0], *op.operands[1:]])).outputs
    return b.transpose(result, source.options["perm"])


_INDIFFERENT = (
    *(relax.ElementwiseOp, relax.BroadcastToOp, relax.ConcatOp, relax.PadOp, relax.SliceOp),
    *(relax.ReduceOp, relax.SoftmaxOp, relax.LogSoftmaxOp, relax.LayerNormOp, relax.RmsNormOp),
)


class ChannelsLast(ModulePass):
    """Puts convolutions and poolings in channels-last layout, and carries it between them."""

    name = "relax-channels-last"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        with relax.KernelTable(op) as kernels:
            through_kernel = partial(_sink_through_kernel, kernels)
            table: list[tuple[type[Operation], Rewrite]] = [
                (relax.WindowOp, _channels_last),
                *VIEW_REWRITES,
                (relax.ReshapeOp, _sink_through_reshape),
                *((kind, _sink_transpose) for kind in _INDIFFERENT),
                *((kind, through_kernel) for kind in (relax.TakeOp, relax.CallTirOp)),
            ]
            apply_pattern(op, TablePattern(table, FoldingBuilder))
