"""Has kernels append to a state where it is, in place of copying it into a longer tensor.

It follows a state back from the function's result to its argument, through branches, loops and
kernels that begin by copying it. Those kernels lose the copy, and all that read the state get a
buffer with spare positions. Their loops stay as they were. Any other state is left to be swapped.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from tilewright.dialects import relax, tir
from tilewright.dialects import symbolic as sym
from tilewright.dialects.attributes import DimsAttr, within
from tilewright.dialects.relax import shape_of, tensor_of
from tilewright.dialects.relax.states import residents
from tilewright.dialects.relax.structure import NO_AXIS, all_symbols, yielded
from tilewright.dialects.relax.tensor import replaced, type_of
from tilewright.dialects.symbolic import Dim
from tilewright.passes.algorithms.spare_room import Appending, appending, with_room
from tilewright.passes.graph.rewriting import functions, producer


class _Step(NamedTuple):
    """An operation after which a state has its next value. A `relax.yield` starts it afresh."""

    op: Operation
    before: SSAValue
    position: int
    """Of the operand or result that is the state."""
    kernel: Appending | None = None


def _viewed(value: SSAValue) -> SSAValue:
    return _viewed(view.source) if (view := producer(value, relax.ViewOp)) else value


def _axis_in_view(source: SSAValue, axis: int, view: SSAValue) -> int | None:
    """Where an axis is in a view, if that only regroups the axes before it and those after it."""

    def parts(shape: Sequence[Dim], at: int) -> tuple[Dim, ...]:
        return sym.product(shape[:at]), shape[at], sym.product(shape[at + 1 :])

    wanted, shape = parts(shape_of(source), axis), shape_of(view)
    return next((at for at in range(len(shape)) if parts(shape, at) == wanted), None)


@dataclass
class _History:
    """The values that one state has in a run, and the steps from each to the next."""

    kernels: relax.KernelTable
    argument: SSAValue
    axis: int
    steps: list[_Step] = field(default_factory=list[_Step])
    values: set[SSAValue] = field(default_factory=set[SSAValue])
    links: set[tuple[Operation, int]] = field(default_factory=set[tuple[Operation, int]])
    """The operands that hand a value on."""

    def fits(self, value: SSAValue) -> bool:
        one, other = (replaced(shape_of(x), self.axis, 0) for x in (value, self.argument))
        return one == other

    def follow(self, block: Block, position: int) -> SSAValue | None:
        """Goes back from what a block yields, to the value that the state had before the block."""
        value: SSAValue | None = yielded(block)[position]
        assert block.last_op is not None
        self.links.add((block.last_op, position))
        while value is not None and isinstance(op := value.owner, Operation) and op.parent is block:
            self.values.add(value)
            value = self._before(op, op.results.index(value))
        self.values.update([value] if value else [])
        return value

    def _before(self, op: Operation, position: int) -> SSAValue | None:
        if isinstance(op, relax.IfOp):
            return self._before_branch(op, position)
        if isinstance(op, relax.LoopOp) and position < len(op.inputs):
            if self.follow(op.body.block, position) is not op.body.block.args[position]:
                return None
            self.links.add((op, position))
            self.steps.append(_Step(op, op.inputs[position], position))
            return op.inputs[position]
        if not isinstance(op, relax.CallTirOp) or len(op.outputs) != 1:
            return None
        if (found := appending(self.kernels.kernel_of(op), self.axis)) is None:
            return None
        self.steps.append(_Step(op, before := op.inputs[found.past], found.past, found))
        # Through another operand, the kernel could read what it has overwritten.
        return before if sum(_viewed(x) is before for x in op.inputs) == 1 else None

    def _before_branch(self, op: relax.IfOp, position: int) -> SSAValue | None:
        """One branch may ignore the state, as a decoder's first step does. Its value is copied."""
        trials = [_History(self.kernels, self.argument, self.axis) for _ in op.regions]
        starts = [x.follow(region.block, position) for x, region in zip(trials, op.regions)]
        found = {x for x in starts if x is not None}
        if len(found := set(filter(self._is_of_state, found)) if len(found) > 1 else found) != 1:
            return None
        before = found.pop()
        for trial, start, region in zip(trials, starts, op.regions, strict=True):
            if start is before:
                self.steps += trial.steps
                self.values |= trial.values
                self.links |= trial.links
            elif (end := region.block.last_op) and self.fits(end.operands[position]):
                self.steps.append(_Step(end, before, position))
            else:
                return None
        self.steps.append(_Step(op, before, position))
        return before

    def _is_of_state(self, value: SSAValue | None) -> bool:
        trial = _History(self.kernels, self.argument, self.axis)
        while value is not None and value is not self.argument:
            if isinstance(owner := value.owner, Operation):
                value = trial._before(owner, owner.results.index(value))
            else:
                loop = owner.parent_op()
                value = (
                    loop.inputs[owner.args.index(value)] if isinstance(loop, relax.LoopOp) else None
                )
        return value is not None

    def readers(self, value: SSAValue, axis: int) -> Iterator[tuple[Operation, int, int | None]]:
        """The operands that read a value, through views too, and where they have the axis."""
        for use in value.uses:
            op = use.operation
            if isinstance(op, relax.ViewOp):
                inner = _axis_in_view(value, axis, op.result)
                yield from [(op, 0, None)] if inner is None else self.readers(op.result, inner)
            elif (op, use.index) not in self.links:
                yield op, use.index, axis if isinstance(op, relax.CallTirOp) else None

    def _is_read_too_late(self, step: _Step) -> bool:
        """Whether a step's old value is read once the step has begun to overwrite it."""
        assert step.op.parent is not None
        for reader, _, _ in self.readers(step.before, self.axis):
            if (outer := step.op.parent.find_ancestor_op_in_block(reader)) is step.op:
                if isinstance(step.op, relax.LoopOp):
                    return True
            elif outer is not None and step.op.is_before_in_block(outer):
                return True
        return False

    def can_be_in_place(self) -> bool:
        writes = [x for x in self.steps if not x.op.regions]
        only_adds = all(
            x.kernel and x.kernel.start == shape_of(x.before)[self.axis] for x in writes
        )
        axes = (axis for x in self.values for _, _, axis in self.readers(x, self.axis))
        return (
            bool(writes)
            and None not in axes
            and (only_adds or not any(map(self._is_read_too_late, self.steps)))
        )


@lru_cache(maxsize=64)
def _copying(tensor: relax.Tensor, axis: int) -> Appending:
    def define(k: tir.KernelBuilder, out: tir.Buffer, x: tir.Buffer) -> None:
        k.block(out, lambda *i: x[i])

    return Appending(
        relax.define_kernel("copy", [tensor], [tensor], define), 0, 0, tensor.shape[axis]
    )


@dataclass
class _Rewrite:
    history: _History
    room: Dim

    def _roomy(self, value: SSAValue, axis: int) -> relax.TensorType:
        return type_of(tensor_of(value).with_shape(replaced(shape_of(value), axis, self.room)))

    def _give_room(self, call: relax.CallTirOp, position: int, axis: int) -> None:
        kernels = self.history.kernels
        kernels.redirect(call, with_room(kernels.kernel_of(call), position, axis, self.room))

    def read(self, value: SSAValue, call: relax.CallTirOp, position: int, axis: int) -> None:
        memory = relax.WithRoomOp.make([value], [self._roomy(call.inputs[position], axis)])
        Rewriter.insert_op(memory, InsertPoint.before(call))
        call.operands[position] = memory.result
        self._give_room(call, position, axis)

    def write(self, call: relax.CallTirOp, past: SSAValue, found: Appending) -> relax.AppendOp:
        axis, (old,) = self.history.axis, call.outputs
        self.history.kernels.redirect(call, found.kernel)
        self._give_room(call, len(call.inputs), axis)
        append = relax.AppendOp.make([past, old], [old.type], start=found.start, end=found.end)
        append.location = call.location
        old.replace_uses_with_if(append.result, lambda use: use.operation is not append)
        Rewriter.insert_op(append, InsertPoint.after(call))
        Rewriter.replace_value_with_new_type(old, self._roomy(old, axis))
        return append

    def run(self) -> None:
        history, newer = self.history, dict[SSAValue, SSAValue]()
        for step in reversed(history.steps):  # In the order of the run.
            op, past = step.op, newer.get(step.before, step.before)
            if isinstance(op, relax.CallTirOp) and step.kernel:
                old = op.outputs[0]
                newer[old] = self.write(op, past, step.kernel).result
            elif not op.regions:
                found = _copying(tensor_of(value := op.operands[step.position]), history.axis)
                call = history.kernels.call(found.kernel, [value])
                Rewriter.insert_op(call, InsertPoint.before(op))
                op.operands[step.position] = call.outputs[0]
                self.write(call, past, found)
        for value in (newer.get(x, x) for x in history.values):
            for reader, position, axis in list(history.readers(value, history.axis)):
                if isinstance(reader, relax.CallTirOp) and axis is not None:
                    self.read(value, reader, position, axis)


class AppendInPlace(ModulePass):
    """Gives spare room to each state that only grows, so that kernels write just the new part."""

    name = "tir-append-in-place"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        with relax.KernelTable(op) as kernels:
            for function in (x for x in functions(op) if x.states.data and not x.rooms.data):
                names, rooms = tir.Names(all_symbols(function)), list[Dim]()
                by_length: dict[Dim, Dim] = {}
                first = len(function.returned) - len(function.states.data)
                for n, (x, axis) in enumerate(zip(function.state_arguments, function.states.data)):
                    history = _History(kernels, x, axis := sym.constant_term(axis))
                    grows = axis != NO_AXIS and history.follow(function.body.block, first + n) is x
                    if not grows or not history.can_be_in_place():
                        rooms.append(0)
                        continue
                    if (length := shape_of(x)[axis]) not in by_length:
                        by_length[length] = sym.var(names.fresh("room"))
                    rooms.append(by_length[length])
                    _Rewrite(history, by_length[length]).run()
                if by_length:
                    function.rooms = DimsAttr(tuple(rooms))
                    relax.erase_unused(function)


def _append_to_carried(
    loop: relax.LoopOp, position: int, kernels: relax.KernelTable, names: tir.Names
) -> tuple[int, Dim]:
    """The axis and the room of a carried tensor. After the loop, it is copied without the room."""
    argument, result = loop.body.block.args[position], loop.outputs[position]
    dims = zip(shape_of(argument), shape_of(yielded(loop.body.block)[position]))
    for axis in (axis for axis, (before, after) in enumerate(dims) if before != after):
        history = _History(kernels, argument, axis)
        if history.follow(loop.body.block, position) is argument and history.can_be_in_place():
            copy = kernels.call(_copying(tensor_of(result), axis).kernel, [result])
            copy.location = loop.location
            result.replace_uses_with_if(
                copy.outputs[0], lambda use, op=copy: use.operation is not op
            )
            Rewriter.insert_op(copy, InsertPoint.after(loop))
            history.values.add(result)
            _Rewrite(history, room := sym.var(names.fresh("room"))).run()
            return axis, room
    return NO_AXIS, 0


class AppendInLoops(ModulePass):
    """Gives spare room to a tensor that grows in a loop, so that a turn writes only its part."""

    name = "tir-append-in-loops"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        graphs = {f: [x for x in within(f) if isinstance(x, relax.LoopOp)] for f in functions(op)}
        if not any(graphs.values()):
            return
        with relax.KernelTable(op) as kernels:
            for function, loops in graphs.items():
                names = tir.Names(all_symbols(function))
                for loop in (x for x in loops if not x.rooms.data):
                    placed = residents(function)
                    found = [
                        (NO_AXIS, 0) if x in placed else _append_to_carried(loop, n, kernels, names)
                        for n, x in enumerate(loop.inputs)
                    ]
                    if any(room != 0 for _, room in found):
                        loop.states, loop.rooms = (DimsAttr(x) for x in zip(*found))
                relax.erase_unused(function)
