"""The host program: it binds and checks shapes, places tensors in memory, and calls kernels.

Tensors here are memory, which kernels write in place. Dimensions are registers, which `vm.let`
may set again, so branches and loops hand results on through dimensions and storage slots. A
`vm.func` binds the dimensions of its arguments, and checks those that repeat.
"""

from abc import ABC
from typing import ClassVar

from xdsl.dialects.builtin import StringAttr
from xdsl.ir import Dialect, ParametrizedAttribute, TypeAttribute
from xdsl.irdl import (
    irdl_attr_definition,
    irdl_op_definition,
    operand_def,
    prop_def,
    region_def,
    result_def,
    traits_def,
    var_operand_def,
)
from xdsl.traits import IsTerminator, NoTerminator

from tilewright.dialects import symbolic as sym
from tilewright.dialects.attributes import DimAttr, DimsAttr, PlainOp
from tilewright.dialects.relax import structure
from tilewright.dialects.relax.constants import Constant
from tilewright.dialects.relax.tensor import TensorType, dtype_of, require


@irdl_attr_definition
class StorageType(ParametrizedAttribute, TypeAttribute):
    name = "vm.storage"


@irdl_op_definition
class FuncOp(structure.Function):
    name = "vm.func"

    def verify_(self) -> None:
        structure.Function.verify_(self)
        known = set(structure.bare_symbols(self.body.block.args))
        known.update(name for op in self.walk() for name in structure.bound_symbols(op))
        unknown = {name for op in self.walk() for name in structure.mentioned_symbols(op)} - known
        require(not unknown, f"nothing binds the dimension {min(unknown, default='')}")
        for op in self.walk():
            if isinstance(op, StateOp):
                there = op.index.data in range(len(self.states.data))
                require(there, f"there is no state {op.index.data}")
            if isinstance(op, MakeRoomOp):
                room = self.state_rooms[sym.constant_term(op.index.data)]
                require(room != 0 and op.symbols.data == (room,), "must bind its state's room")

    @property
    def results_named(self) -> int:
        return len(self.returned) + len(self.states.data)


@irdl_op_definition
class ReturnOp(PlainOp):
    """Its operands are the `vm.alloc_output` tensors, in order."""

    name = "vm.return"
    values = var_operand_def(TensorType)
    traits = traits_def(IsTerminator())

    def verify_(self) -> None:
        for index, value in enumerate(self.values):
            placed = isinstance(value.owner, AllocOutputOp) and value.owner.index.data == index
            require(placed, f"result {index} must come from vm.alloc_output with that index")


@irdl_op_definition
class ConstantOp(Constant):
    name = "vm.constant"


@irdl_op_definition
class MatchCastOp(structure.MatchCast):
    name = "vm.match_cast"


@irdl_op_definition
class LetOp(structure.Let):
    name = "vm.let"


@irdl_op_definition
class CheckOp(structure.Check):
    name = "vm.check"


@irdl_op_definition
class AllocTensorOp(PlainOp):
    """A tensor that has no place yet. `vm-plan-memory` gives it one."""

    name = "vm.alloc_tensor"
    result = result_def(TensorType)


@irdl_op_definition
class AllocOutputOp(PlainOp):
    """The memory that the caller gave for one of the function's results."""

    name = "vm.alloc_output"
    index = prop_def(DimAttr)
    result = result_def(TensorType)

    def verify_(self) -> None:
        returned = any(isinstance(use.operation, ReturnOp) for use in self.result.uses)
        require(returned, "an output must be returned")


class StateOp(PlainOp, ABC):
    """Every path through a function has a `vm.next_state` or a `vm.keep_state` for each state."""

    index = prop_def(DimAttr)


@irdl_op_definition
class NextStateOp(StateOp):
    """Memory for a state's next value, apart from its present one."""

    name = "vm.next_state"
    result = result_def(TensorType)


@irdl_op_definition
class KeepStateOp(StateOp):
    """A state's next value is where its present one is, and has this shape."""

    name = "vm.keep_state"
    shape = prop_def(DimsAttr)


@irdl_op_definition
class MakeRoomOp(StateOp, structure.Resizing):
    """Comes before a write to the positions from `start` to `end` of a state that has a room.

    It serves all the states with that room. Their memory grows if it must, and what will be
    overwritten is saved, in case the run fails.
    """

    name = "vm.make_room"
    start = prop_def(DimAttr)
    end = prop_def(DimAttr)


@irdl_op_definition
class ViewStateOp(StateOp):
    """A state's present memory, wherever that is when a kernel is given it."""

    name = "vm.view_state"
    result = result_def(TensorType)


@irdl_op_definition
class AllocStorageOp(PlainOp):
    """Grows a numbered slot of memory to `size` bytes. It keeps its contents only with `keep`.

    With `zeroed`, the slot is filled with zeros whenever it grows. Only a GPU's program has that.
    """

    name = "vm.alloc_storage"
    slot = prop_def(DimAttr)
    size = prop_def(DimAttr)
    keep = prop_def(DimAttr, default_value=DimAttr(0))
    zeroed = prop_def(DimAttr, default_value=DimAttr(0))
    result = result_def(StorageType)

    def verify_(self) -> None:
        require(self.slot.data in range(1 << 20), "a slot is a small whole number")


@irdl_op_definition
class ViewStorageOp(PlainOp):
    """The tensor that starts `offset` bytes into some storage."""

    name = "vm.view_storage"
    storage = operand_def(StorageType)
    offset = prop_def(DimAttr, default_value=DimAttr(0))
    result = result_def(TensorType)


@irdl_op_definition
class ReshapeTensorOp(PlainOp):
    """The same memory under another shape."""

    name = "vm.reshape_tensor"
    source = operand_def(TensorType)
    result = result_def(TensorType)

    def verify_(self) -> None:
        structure.verify_view(self.source, self.result)


@irdl_op_definition
class CallOp(PlainOp):
    """Runs a kernel. `dims` is as for `relax.call_tir`."""

    name = "vm.call"
    SYMBOL: ClassVar = "callee"
    callee = prop_def(StringAttr)
    dims = prop_def(DimsAttr, default_value=DimsAttr(()))
    tensors = var_operand_def(TensorType)

    def verify_(self) -> None:
        structure.verify_kernel_call(self, self.callee.data, self.dims.data, self.tensors)


@irdl_op_definition
class CopyOp(PlainOp):
    name = "vm.copy"
    source = operand_def(TensorType)
    target = operand_def(TensorType)

    def verify_(self) -> None:
        same = dtype_of(self.source) == dtype_of(self.target)
        require(same, "a copy cannot change the element type")


@irdl_op_definition
class DrawOp(PlainOp):
    """Fills a tensor with the result of a `relax.draw`."""

    name = "vm.draw"
    target = operand_def(TensorType(structure.DRAWN))


@irdl_op_definition
class IfOp(PlainOp):
    name = "vm.if"
    condition = prop_def(DimAttr)
    then = region_def("single_block")
    otherwise = region_def("single_block")
    traits = traits_def(NoTerminator())


@irdl_op_definition
class WhileOp(PlainOp):
    name = "vm.while"
    condition = prop_def(DimAttr)
    body = region_def("single_block")
    traits = traits_def(NoTerminator())


VM = Dialect(
    "vm",
    [
        *(FuncOp, ReturnOp, ConstantOp, MatchCastOp, LetOp, CheckOp, CallOp, CopyOp, IfOp, WhileOp),
        *(AllocTensorOp, AllocOutputOp, AllocStorageOp, ViewStorageOp, ReshapeTensorOp, DrawOp),
        *(NextStateOp, KeepStateOp, MakeRoomOp, ViewStateOp),
    ],
    [StorageType],
)
