"""Local identities: operations that do nothing, and pairs that are one."""

from xdsl.ir import SSAValue

from tilewright.dialects import relax
from tilewright.dialects import symbolic as sym
from tilewright.dialects.relax import ELEMENTWISE, Builder, shape_of
from tilewright.dialects.tir.expr import HALVES
from tilewright.passes.graph.rewriting import (
    TablePass,
    TablePattern,
    commuted,
    producer,
    scalar_operand,
)


def _same_type(b: Builder, op: relax.TensorOp) -> SSAValue | None:
    return op.inputs[0] if op.inputs[0].type == op.result.type else None


def _whole_slice(b: Builder, op: relax.SliceOp) -> SSAValue | None:
    return _same_type(b, op) if set(op.steps.data) <= {1} and set(op.starts.data) <= {0} else None


def _no_padding(b: Builder, op: relax.PadOp) -> SSAValue | None:
    return op.inputs[0] if {*op.before.data, *op.after.data} <= {0} else None


def _empty_parts(b: Builder, op: relax.ConcatOp) -> SSAValue | None:
    parts = [x for x in op.inputs if shape_of(x)[op.options["axis"]] != 0] or [op.inputs[0]]
    if len(parts) == 1:
        return parts[0]
    return b.emit(relax.ConcatOp, *parts, **op.options) if len(parts) < len(op.inputs) else None


def _two_reshapes(b: Builder, op: relax.ReshapeOp) -> SSAValue | None:
    inner = producer(op.inputs[0], relax.ReshapeOp)
    if inner and relax.tensor_of(inner.inputs[0]).size == relax.tensor_of(op.result).size:
        return b.reshape(inner.inputs[0], op.shape.data)
    return None


def _two_transposes(b: Builder, op: relax.TransposeOp) -> SSAValue | None:
    perm: tuple[int, ...] = op.options["perm"]
    if inner := producer(op.inputs[0], relax.TransposeOp):
        return b.transpose(inner.inputs[0], [inner.options["perm"][axis] for axis in perm])
    return op.inputs[0] if list(perm) == sorted(perm) else None


def _flattened_softmax(b: Builder, op: relax.ReshapeOp) -> SSAValue | None:
    """ONNX's version converter flattens the rows of a softmax, and restores them afterwards."""
    softmax = producer(op.inputs[0], relax.SoftmaxOp)
    flat = producer(softmax.inputs[0], relax.ReshapeOp) if softmax else None
    if not (softmax and flat and softmax.result.has_one_use()):
        return None
    x, shape = flat.inputs[0], shape_of(op.result)
    same_rows = shape_of(flat.result)[softmax.options["axis"] :] == shape[-1:]
    if x.type != op.result.type or not same_rows:
        return None
    return b.emit(relax.SoftmaxOp, x, axis=len(shape) - 1)


def _take_constant(b: Builder, op: relax.TakeOp) -> SSAValue | None:
    """One known index is a slice, which fuses more freely."""
    axis: int = op.options["axis"]
    x, index = op.inputs[0], relax.scalar_of(op.inputs[1])
    if index is None or not isinstance(n := shape_of(x)[axis], int):
        return None
    return (
        b.reshape(b.slice(x, axis, index % n, 1), shape_of(op.result)) if -n <= index < n else None
    )


def _times_one(b: Builder, op: relax.TensorOp) -> SSAValue | None:
    found = scalar_operand(op.result, op.name.removeprefix("relax."))
    return found[0] if found and found[1] == 1 else None


def _plus_zero(b: Builder, op: relax.TensorOp) -> SSAValue | None:
    for x, c in commuted(op.result, "add"):
        zeros = relax.array_of(c) if x.type == op.result.type else None
        if zeros is not None and zeros.size and zeros.flat[0] == 0 and not zeros.any():
            return x
    return None


def _decided_choice(b: Builder, op: relax.WhereOp) -> SSAValue | None:
    flags = relax.array_of(op.inputs[0])
    if flags is None or flags.any() != flags.all():
        return None
    chosen = op.inputs[1 if flags.any() else 2]
    return chosen if chosen.type == op.result.type else None


def _small_power(b: Builder, op: relax.TensorOp) -> SSAValue | None:
    match scalar_operand(op.result, "pow"):
        case (x, 2):
            return b.apply("mul", x, x)
        case (x, 3) if relax.dtype_of(x) not in HALVES:
            return b.apply("mul", b.apply("mul", x, x), x)
        case _:
            return None


def _tiled_matrices(b: Builder, op: relax.MatmulOp) -> SSAValue | None:
    """A product broadcasts matrices that were tiled for each sample, as DeBERTa's positions are."""
    left, right = op.inputs
    turned = producer(right, relax.TransposeOp)
    merged = producer(turned.inputs[0] if turned else right, relax.ReshapeOp)
    tiled = producer(merged.inputs[0], relax.BroadcastToOp) if merged else None
    if not (merged and tiled) or (turned and turned.perm.data != (0, 2, 1)):
        return None
    source, shape, rows = relax.tensor_of(tiled.inputs[0]), merged.shape.data, shape_of(left)
    if (len(shape), len(rows), rows[0]) != (3, 3, shape[0]) or not tiled.shape.data:
        return None
    samples, *each = tiled.shape.data
    if source.shape not in ((1, *each), tuple(each)) or not sym.nonnegative(source.size - 1):
        return None
    heads = sym.exact_quotient(source.size, sym.product(shape[1:]))
    if heads is None or samples * heads != shape[0]:
        return None
    right = b.reshape(tiled.inputs[0], (heads, *shape[1:]))
    right = b.transpose(right, (0, 2, 1)) if turned else right
    left = b.reshape(left, (samples, heads, *rows[1:]))
    return b.reshape(b.emit(relax.MatmulOp, left, right, **op.options), shape_of(op.result))


def _padded_conv(b: Builder, op: relax.ConvOp) -> SSAValue | None:
    if not (pad := producer(op.inputs[0], relax.PadOp)) or relax.scalar_of(pad.inputs[1]) != 0:
        return None
    before, after = op.window.split(pad.before.data), op.window.split(pad.after.data)
    amounts = [*before[2], *after[2]]
    if {*before[:2], *after[:2]} != {0} or not all(map(sym.nonnegative, amounts)):
        return None
    pads = [a + b for a, b in zip(op.pads.data, amounts, strict=True)]
    return b.emit(relax.ConvOp, pad.inputs[0], op.inputs[1], **op.options | {"pads": pads})


def _overhanging_window(b: Builder, op: relax.PoolOp) -> SSAValue | None:
    """Some models ask for a global pooling by a window that is far larger than the input."""
    extents, results = (op.window.split(shape_of(x))[2] for x in (op.inputs[0], op.result))
    size, pads = list(op.size.data), list(op.pads.data)
    for axis, dilation in enumerate(op.dilations.data):
        useful = sym.ceildiv(pads[axis] + extents[axis], dilation)
        if (
            results[axis] == 1
            and isinstance(excess := size[axis] - useful, int)
            and excess > 0
            and useful != 0
        ):
            size[axis], pads[axis + len(size)] = useful, pads[axis + len(size)] - excess * dilation
    if tuple(size) == op.size.data:
        return None
    return b.emit(relax.PoolOp, *op.inputs, **op.options | {"size": size, "pads": pads})


VIEW_REWRITES = [
    (relax.ReshapeOp, _same_type),
    (relax.ReshapeOp, _two_reshapes),
    (relax.TransposeOp, _two_transposes),
]


class Simplify(TablePass):
    """Removes operations that do nothing, and merges pairs that are one."""

    name = "relax-simplify"
    pattern = TablePattern(
        [
            *VIEW_REWRITES,
            (relax.ReshapeOp, _flattened_softmax),
            (relax.BroadcastToOp, _same_type),
            (relax.CastOp, _same_type),
            (relax.SliceOp, _whole_slice),
            (relax.PadOp, _no_padding),
            (relax.ConcatOp, _empty_parts),
            (relax.WhereOp, _decided_choice),
            (relax.TakeOp, _take_constant),
            (relax.MatmulOp, _tiled_matrices),
            (relax.ConvOp, _padded_conv),
            (relax.PoolOp, _overhanging_window),
            *((ELEMENTWISE[name], _times_one) for name in ("mul", "div", "pow")),
            (ELEMENTWISE["add"], _plus_zero),
            (ELEMENTWISE["pow"], _small_power),
        ]
    )
