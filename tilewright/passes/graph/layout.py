"""Channels-last layout.

Each convolution and pooling is wrapped in transposes. A transpose then sinks through whatever
does not care about the order of axes, until it meets its inverse.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from xdsl.ir import SSAValue

from tilewright.dialects import relax
from tilewright.dialects import symbolic as sym
from tilewright.dialects.relax import Builder, shape_of
from tilewright.dialects.relax.movement import inverse
from tilewright.passes.graph.fold_constants import FoldingBuilder
from tilewright.passes.graph.rewriting import TablePass, TablePattern, producer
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
    """This leaves no transpose behind, or that one would sink in its turn, back and forth."""
    if (source := producer(x, relax.TransposeOp)) and source.perm.data == tuple(perm):
        return source.inputs[0]
    if relax.array_of(x) is not None:
        return b.transpose(x, inverse(perm))
    return b.reshape(x, [shape_of(x)[axis] for axis in inverse(perm)])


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
    inputs = [_undo(b, b.with_rank(x, rank), perm) if shape_of(x) else x for x in op.inputs]
    return b.transpose(b.emit(type(op), *inputs, **_permuted_options(op, perm)), perm)


def _sink_through_reshape(b: Builder, op: relax.ReshapeOp) -> SSAValue | None:
    """Axes that are merged must also be neighbours before the transpose."""
    if not (source := producer(op.inputs[0], relax.TransposeOp)):
        return None
    perm, shape = source.options["perm"], op.shape.data
    groups = sym.matching_axes(shape_of(source.result), shape)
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


_INDIFFERENT = (
    *(relax.ElementwiseOp, relax.ConcatOp, relax.PadOp, relax.SliceOp),
    *(relax.ReduceOp, relax.SoftmaxOp, relax.LogSoftmaxOp, relax.LayerNormOp, relax.RmsNormOp),
)


@dataclass(frozen=True)
class ChannelsLast(TablePass):
    """Puts convolutions and poolings in channels-last layout, and carries it between them."""

    name = "relax-channels-last"
    pattern = TablePattern(
        [
            (relax.WindowOp, _channels_last),
            *VIEW_REWRITES,
            (relax.ReshapeOp, _sink_through_reshape),
            *((kind, _sink_transpose) for kind in _INDIFFERENT),
        ],
        FoldingBuilder,
    )
