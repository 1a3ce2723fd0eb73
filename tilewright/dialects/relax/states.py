"""States that are appended to in place.

Such a state's memory has spare positions along its growing axis: `room` of them in all, where the
function's `rooms` give that name. Each of the state's values in a run, from the argument to the
result, is the first positions of that one memory. So kernels take it through `relax.with_room`.
A tensor that a `relax.loop` carries can have a room in the same way.
"""

from collections.abc import Sequence
from typing import NamedTuple

from xdsl.ir import Block, SSAValue
from xdsl.irdl import irdl_op_definition, operand_def, prop_def, result_def, traits_def
from xdsl.traits import Pure

from tilewright.dialects import symbolic as sym
from tilewright.dialects.attributes import DimAttr, PlainOp
from tilewright.dialects.relax.structure import CallTirOp, FuncOp, IfOp, LoopOp, yielded
from tilewright.dialects.relax.tensor import TensorType, dtype_of, require
from tilewright.dialects.symbolic import Dim


@irdl_op_definition
class WithRoomOp(PlainOp):
    """The memory that a value of a state is in. Its spare positions may hold anything."""

    name = "relax.with_room"
    source = operand_def(TensorType)
    result = result_def(TensorType)
    traits = traits_def(Pure())

    def verify_(self) -> None:
        require(dtype_of(self.source) == dtype_of(self.result), "cannot change the element type")


@irdl_op_definition
class AppendOp(PlainOp):
    """A state's next value: `written` from position `start` to `end`, and elsewhere `past`.

    The kernel that makes `written` stores only those positions, and does so in the state's memory.
    It finds the values of `past` there. If it overwrites any, nothing may read `past` afterwards.
    """

    name = "relax.append"
    past = operand_def(TensorType)
    written = operand_def(TensorType)
    start = prop_def(DimAttr)
    end = prop_def(DimAttr)
    result = result_def(TensorType)

    def verify_(self) -> None:
        own = isinstance(self.written.owner, CallTirOp) and self.written.has_one_use()
        require(own, "needs a result of relax.call_tir that nothing else uses")


class Home(NamedTuple):
    """Memory with spare positions."""

    first: SSAValue
    """The argument of the function or of the loop's body that it starts with."""
    axis: int
    room: Dim
    state: int | None
    """`None` if it is a loop's."""


def _homes(op: FuncOp | LoopOp, arguments: Sequence[SSAValue]) -> dict[SSAValue, Home]:
    each = enumerate(zip(arguments, op.states.data, op.rooms.data))
    return {
        x: Home(x, sym.constant_term(axis), room, index if isinstance(op, FuncOp) else None)
        for index, (x, axis, room) in each
        if room != 0
    }


def residents(function: FuncOp) -> dict[SSAValue, Home]:
    """The values that are in memory with spare positions."""
    found = _homes(function, function.state_arguments)

    def pass_on(sources: tuple[SSAValue, ...], targets: tuple[SSAValue, ...]) -> None:
        found.update({b: found[a] for a, b in zip(sources, targets) if a in found})

    def visit(block: Block) -> None:
        for op in block.ops:
            if isinstance(op, AppendOp):
                pass_on((op.past,), (op.result,))
            elif isinstance(op, LoopOp):
                pass_on(op.inputs, op.body.block.args)
                found.update(_homes(op, op.body.block.args))
                pass_on(op.body.block.args, op.outputs)
            for region in op.regions:
                visit(region.block)
            if isinstance(op, IfOp):
                pass_on(yielded(op.then.block), op.outputs)

    visit(function.body.block)
    return found
