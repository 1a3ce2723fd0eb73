"""Finds the tensors that a loop need not carry from turn to turn.

tf2onnx and Paddle2ONNX pass a loop's weights through it as state, and count its turns in a tensor.
"""

from functools import partial

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from tilewright.dialects import relax
from tilewright.dialects.attributes import within
from tilewright.dialects.relax.structure import yielded
from tilewright.passes.graph.rewriting import commuted, erase_dead, functions


def loops(function: relax.FuncOp) -> list[relax.LoopOp]:
    """Every loop, before any that it is in."""
    return [op for op in reversed(within(function)) if isinstance(op, relax.LoopOp)]


def _counts_turns(first: SSAValue, now: SSAValue, following: SSAValue) -> bool:
    """Whether a carried integer starts at 0 and goes up by 1."""
    if relax.dtype_of(now) not in ("int32", "int64") or relax.tensor_of(now).size != 1:
        return False
    steps = (relax.scalar_of(step) for x, step in commuted(following, "add") if x is now)
    return relax.scalar_of(first) == 0 and 1 in steps


def _index_like(loop: relax.LoopOp, x: SSAValue) -> SSAValue:
    start = InsertPoint.at_start(loop.body.block)
    b = relax.Builder(partial(Rewriter.insert_op, insertion_point=start), loop.location)
    index = b.emit(relax.ShapeTensorOp, values=[loop.index.data])
    return b.cast(b.reshape(index, relax.shape_of(x)), relax.dtype_of(x))


def _stop_carrying(loop: relax.LoopOp, dropped: set[int]) -> None:
    body, end = loop.body.block, loop.body.block.last_op
    assert end is not None

    def kept(values: tuple[SSAValue, ...]) -> list[SSAValue]:
        return [x for place, x in enumerate(values) if place not in dropped]

    end.operands = kept(tuple(end.operands))
    for place in sorted(dropped, reverse=True):
        body.erase_arg(body.args[place])
    results = kept(tuple(loop.outputs))
    new = relax.LoopOp.make(
        kept(tuple(loop.inputs)),
        [x.type for x in results],
        regions=[loop.detach_region(0)],
        **loop.options,
    )
    new.location = loop.location
    Rewriter.insert_op(new, InsertPoint.before(loop))
    for old, result in zip(results, new.outputs, strict=True):
        old.replace_all_uses_with(result)
    Rewriter.erase_op(loop)


def _simplify(loop: relax.LoopOp) -> None:
    body, dropped = loop.body.block, set[int]()
    for place, (first, now, last) in enumerate(zip(loop.inputs, body.args, loop.outputs)):
        following = yielded(body)[place]
        if not first.type == now.type == following.type == last.type:
            continue  # It binds dimensions.
        if following in (now, first):
            now.replace_all_uses_with(first)
            last.replace_all_uses_with(first)
        elif _counts_turns(first, now, following):
            now.replace_all_uses_with(_index_like(loop, now))
        if not (now.uses or last.uses):
            dropped.add(place)
    if dropped:
        _stop_carrying(loop, dropped)
        for op in reversed(list(body.ops)):
            erase_dead(op, Rewriter.erase_op)


class SimplifyLoopState(ModulePass):
    """Has a loop read unchanging tensors from outside, and a count of its turns from its index."""

    name = "relax-simplify-loop-state"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        with relax.KernelTable(op):  # It erases the kernels that only dead state needed.
            for loop in [loop for function in functions(op) for loop in loops(function)]:
                if not loop.states.data:
                    _simplify(loop)
