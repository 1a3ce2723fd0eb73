"""Computes only the rows that a slice keeps, such as the last token's in a language model."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from tilewright.dialects import relax, tir
from tilewright.dialects import symbolic as sym
from tilewright.dialects.attributes import within
from tilewright.dialects.relax import shape_of
from tilewright.dialects.relax.folding import kernel_behind
from tilewright.dialects.relax.tensor import replaced
from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir import Buffer, Kernel
from tilewright.passes.graph.rewriting import erase_dead, functions

_CHANNELS = 1
"""A convolution's axis, since this pass runs before the layout changes."""


@dataclass(frozen=True)
class _Rows:
    axis: int
    start: Dim
    count: Dim


def _rows_taken(op: Operation) -> _Rows | None:
    """What an operation takes, if it is a slice of consecutive rows along one axis."""
    if not isinstance(op, relax.SliceOp) or set(op.steps.data) != {1}:
        return None
    parts = enumerate(zip(op.starts.data, op.shape.data, shape_of(op.inputs[0]), strict=True))
    cut = [_Rows(axis, start, n) for axis, (start, n, whole) in parts if start != 0 or n != whole]
    return cut[0] if len(cut) == 1 else None


def _rows_needed(op: Operation) -> _Rows | None:
    """The rows that every user of the result takes, if those are at most half of them.

    Slicing an operand may cost a copy, which a smaller saving would not pay for.
    """
    (result,) = op.results
    users = [use.operation for use in result.uses]
    if not users or (rows := _rows_taken(users[0])) is None:
        return None
    agree = all(x.parent is op.parent and _rows_taken(x) == rows for x in users)
    few = 2 * sym.estimate(rows.count) <= sym.estimate(shape_of(result)[rows.axis])
    return rows if agree and (few or isinstance(op, relax.SliceOp)) else None


def _row_axes(kernel: Kernel, axis: int) -> dict[Buffer, int] | None:
    """The axis of each buffer that goes with this one of the result, if the kernel is row-wise.

    It is if each row of the result is computed in the same way, from that row of these buffers
    and from the whole of the others.
    """
    if not all(isinstance(x, tir.Block | tir.Alloc) for x in kernel.body):
        return None
    extent = kernel.params[-1].shape[axis]
    axes: dict[Buffer, int | None] = {kernel.params[-1]: axis}
    for block in reversed(kernel.blocks):
        store, row = block.store, None
        if (place := axes.get(store.buffer)) is not None:
            row = next((x for x in block.spatial if x.var is store.indices[place]), None)
            if row is None or row.extent != extent:
                return None
        for node in tir.expr.walk(store.value, store.target):
            dims = tir.expr.dims_of(node)
            uses = sum(row.name in sym.variables(dim) for dim in dims) if row else 0
            if isinstance(node, tir.Load):
                own = next((n for n, i in enumerate(node.indices) if row and i is row.var), None)
                if axes.setdefault(node.buffer, own) != own:
                    return None
                uses -= own is not None and node.buffer.shape[own] == extent
            if uses:
                return None
    return {buffer: place for buffer, place in axes.items() if place is not None}


def _with_rows(kernel: Kernel, axes: Mapping[Buffer, int], count: Dim) -> Kernel:
    buffers = {
        x: Buffer(x.name, x.dtype, replaced(x.shape, axis, count), x.scope)
        for x, axis in axes.items()
    }

    def shortened(stmt: tir.Stmt) -> tir.Stmt:
        if not isinstance(stmt, tir.Block) or (axis := axes.get(stmt.store.buffer)) is None:
            return stmt
        row = stmt.store.indices[axis]
        loops = (replace(x, extent=count) if x.var is row else x for x in stmt.axes)
        return replace(stmt, axes=tuple(loops))

    body = tir.stmt.rename([shortened(x) for x in kernel.body], buffers)
    return Kernel(kernel.name, tuple(buffers.get(x, x) for x in kernel.params), body)


def _push(
    op: relax.TensorOp | relax.CallTirOp,
    rows: _Rows,
    kernels: relax.KernelTable,
    constants: set[SSAValue],
) -> None:
    """Replace an operation and the slices of its result by the operation on slices, if possible."""
    if isinstance(op, relax.ConvOp) and op.groups.data != 1 and rows.axis == _CHANNELS:
        return  # Its number of groups would no longer suit its channels.
    slices = [use.operation for use in op.results[0].uses]
    first = slices[0]
    for other in slices[1:]:
        first = other if other.is_before_in_block(first) else first
    # The rows may be given by dimensions that are bound after the operation.
    insert = partial(Rewriter.insert_op, insertion_point=InsertPoint.before(first))
    b = relax.Builder(insert, op.location)
    if (inner := _rows_taken(op)) and inner.axis == rows.axis:
        value = b.slice(op.operands[0], rows.axis, inner.start + rows.start, rows.count)
    else:
        kernel = kernel_behind(op, kernels)
        if kernel is None or (axes := _row_axes(kernel, rows.axis)) is None:
            return
        places = [(x, axes.get(param)) for x, param in zip(op.operands, kernel.params)]
        # A weight stays whole, since other operations may share it and products match on it.
        if any(x in constants and axis is not None for x, axis in places):
            return
        # Padding an empty tensor reads nothing, so its kernel does not show which axes go together.
        if not {x.buffer for x in tir.stmt.reads(kernel.body)}.issuperset(kernel.params[:-1]):
            return
        operands = [x if at is None else b.slice(x, at, rows.start, rows.count) for x, at in places]
        if isinstance(op, relax.CallTirOp):
            call = b.add_op(kernels.call(_with_rows(kernel, axes, rows.count), operands))
            call.optional_rounding, value = op.optional_rounding, call.results[0]
        else:
            shape = {"shape": shape_of(first.results[0])} if "shape" in op.options else {}
            value = b.emit(type(op), *operands, **op.options | shape)
            if value.type != first.results[0].type:  # Its options set the number of rows.
                assert isinstance(value.owner, Operation)
                erase_dead(value.owner, Rewriter.erase_op)
                return
    for each in slices:
        Rewriter.replace_op(each, (), [value])
    Rewriter.erase_op(op)


def _constants(ops: list[Operation]) -> set[SSAValue]:
    found: set[SSAValue] = set()
    for op in ops:
        if isinstance(op, relax.ConstantOp) or (op.operands and found.issuperset(op.operands)):
            found.update(op.results)
    return found


class PushSlices(ModulePass):
    """Moves a slice before the row-wise operations that feed it, so they compute only its rows."""

    name = "relax-push-slices"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        with relax.KernelTable(op) as kernels:
            for function in functions(op):
                if not any(isinstance(x, relax.SliceOp) for x in within(function)):
                    continue
                relax.erase_unused(function)  # A dead user would keep all the rows.
                constants = _constants(ops := within(function))
                for each in reversed(ops):  # All its users have had their turn before it.
                    is_single = each.parent is not None and len(each.results) == 1
                    if (
                        is_single
                        and isinstance(each, relax.TensorOp | relax.CallTirOp)
                        and (rows := _rows_needed(each))
                    ):
                        _push(each, rows, kernels, constants)
