"""Steps through a function on the host, and queues its kernels on the GPU."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias, cast

from tilewright import dtypes
from tilewright.errors import Error
from tilewright.runtime.cuda.batch import Batch, Batched, Tables, mentioned, require
from tilewright.runtime.cuda.context import CudaContext
from tilewright.runtime.execution.interpreter import Observer, evaluate
from tilewright.runtime.host.interrupts import has_loop, postponing_ctrl_c
from tilewright.runtime.program import program as vm
from tilewright.runtime.tensors.cuda.array import DeviceArray
from tilewright.runtime.tensors.cuda.memory import OutOfMemory
from tilewright.runtime.tensors.signature import Shape

__all__ = ["CudaInterpreter", "Frame"]


class Frame:
    """One run. Addresses are the device's, and are aligned as kernels need."""

    def __init__(
        self,
        registers: dict[str, int],
        shapes: Sequence[Shape],
        inputs: Sequence[int] = (),
        weights: Sequence[int] = (),
        outputs: dict[int, tuple[int, int]] | None = None,
    ) -> None:
        self.registers = registers
        self.shapes = shapes
        self.tables: Tables = {"register": registers, "input": inputs, "weight": weights}
        self.outputs = outputs
        """The address and capacity of those that have memory. `None` asks only for shapes."""
        self.output_shapes: dict[int, Shape] = {}
        self.before_turn: Callable[[], None] = lambda: None

    def value(self, expr: vm.Expr) -> int:
        return evaluate(expr, self.registers)

    def address(self, view: vm.View) -> int:
        return self.tables[view.space][view.base] + self.value(view.offset)


@dataclass(frozen=True)
class _Read:
    """Elements of one tensor, which come back in one copy."""

    steps: list[vm.ReadElement]


@dataclass(frozen=True)
class _Observed:
    call: vm.Call
    batch: Batch


@dataclass(frozen=True)
class _If:
    condition: vm.Expr
    then: list[_Node]
    otherwise: list[_Node]


@dataclass(frozen=True)
class _While:
    condition: vm.Expr
    body: list[_Node]


_Node: TypeAlias = Batch | _Read | _Observed | _If | _While | vm.Instruction


class CudaInterpreter:
    """Calls go in batches, which end where the host needs a result, memory or a decision."""

    def __init__(
        self, function: vm.Function, context: CudaContext, observer: Observer | None = None
    ) -> None:
        self._context = context
        self._observer = observer
        reads = (step for step in vm.walk(function.body) if isinstance(step, vm.ReadElement))
        self._from_data = {step.register for step in reads}
        self._prologue = self._prepare(function.prologue)
        self._body = self._prepare(function.body)
        self._has_loop = has_loop(function)

    def run_prologue(self, frame: Frame) -> None:
        self._block(self._prologue, frame)

    def run_body(self, frame: Frame) -> None:
        """Call it inside `with gpu:`. The last kernels may still be running when it returns."""
        if not self._has_loop:
            self._block(self._body, frame)
            return
        # In the middle of a turn, Ctrl-C could come between pushing the context and popping it.
        with postponing_ctrl_c() as frame.before_turn:
            self._block(self._body, frame)

    def _kind(self, step: vm.Instruction) -> object:
        """Neighbours of one kind make one step."""
        if isinstance(step, vm.ReadElement):
            return step.tensor
        if isinstance(step, vm.Check):
            # The index that a Gather checks is new at every run, and must not be a batch's key.
            alone = not self._from_data.isdisjoint(mentioned(step.condition, *step.values))
        else:
            alone = not isinstance(step, vm.Assign | vm.Call)
        return None if alone or self._observer is not None else Batch

    def _prepare(self, steps: Sequence[vm.Instruction], *, in_loop: bool = False) -> list[_Node]:
        nodes: list[_Node] = []
        for kind, group in itertools.groupby(steps, self._kind):
            if kind is Batch:
                nodes.append(
                    Batch(cast(list[Batched], list(group)), self._context, in_loop=in_loop)
                )
            elif kind is not None:
                nodes.append(_Read(cast(list[vm.ReadElement], list(group))))
            else:
                nodes += [self._prepare_one(step, in_loop=in_loop) for step in group]
        return nodes

    def _prepare_one(self, step: vm.Instruction, *, in_loop: bool) -> _Node:
        prepare = partial(self._prepare, in_loop=in_loop)
        match step:
            case vm.If(condition, then, otherwise):
                return _If(condition, prepare(then), prepare(otherwise))
            case vm.While(condition, body):
                return _While(condition, prepare(body, in_loop=True))
            case vm.Call():
                return _Observed(step, Batch([step], self._context, in_loop=in_loop))
            case _:
                return step

    def _block(self, nodes: Sequence[_Node], frame: Frame) -> None:
        context, registers = self._context, frame.registers
        for node in nodes:
            match node:
                case Batch():
                    node.run(registers, frame.tables)
                case vm.Reserve(register, _, size, keep):
                    registers[register] = self._reserve(node, frame.value(size), keep=keep)
                case _Read(steps):
                    self._read(steps, frame)
                case vm.Check():
                    require(context.program, node, registers)
                case vm.Copy(target, source, size):
                    context.copy(frame.address(target), frame.address(source), frame.value(size))
                case vm.Draw(target):
                    context.draw(frame.address(target))
                case vm.Output(register):
                    registers[register] = self._output(node, frame)
                case vm.Assign(register, value):
                    registers[register] = frame.value(value)
                case vm.ReadDim(register, index, axis):
                    registers[register] = frame.shapes[index][axis]
                case _If(condition, then, otherwise):
                    self._block(then if frame.value(condition) else otherwise, frame)
                case _While(condition, body):
                    while frame.value(condition):
                        frame.before_turn()
                        self._block(body, frame)
                case _Observed(call, batch):
                    self._observe(call, batch, frame)
                case _:
                    raise AssertionError(f"{node} was not prepared")

    def _reserve(self, step: vm.Reserve | vm.Output, size: int, *, keep: bool = False) -> int:
        context = self._context
        try:
            return context.reserve(step.slot, size, keep=keep)
        except OutOfMemory:
            message = context.program.message(step.error, [size])
            raise OutOfMemory(f"{context.gpu} is out of memory: {message}") from None

    def _output(self, step: vm.Output, frame: Frame) -> int:
        frame.output_shapes[step.index] = tuple(map(frame.value, step.shape))
        if frame.outputs is None:
            return 0
        size = frame.value(step.size)
        if step.index not in frame.outputs:
            frame.outputs[step.index] = self._reserve(step, size), size
        start, capacity = frame.outputs[step.index]
        if not 0 <= size <= capacity:
            raise Error(self._context.program.message(step.error, [size]))
        return start

    def _read(self, steps: Sequence[vm.ReadElement], frame: Frame) -> None:
        count = max(step.index for step in steps) + 1
        elements = self._view(frame, steps[0].tensor).prefix([count]).numpy()
        for step in steps:
            frame.registers[step.register] = int(elements[step.index])

    def _view(self, frame: Frame, view: vm.View) -> DeviceArray:
        shape, dtype = [*map(frame.value, view.shape)], dtypes.to_numpy(view.dtype)
        return DeviceArray(self._context.gpu, frame.address(view), shape, dtype, None)

    def _observe(self, call: vm.Call, batch: Batch, frame: Frame) -> None:
        assert self._observer is not None
        seconds = self._context.gpu.seconds(partial(batch.run, frame.registers, frame.tables))
        roles = self._context.program.kernels[call.kernel].roles
        written = [view for view, role in zip(call.tensors, roles) if role == "write"]
        self._observer(
            call, seconds, [self._view(frame, view) for view in written], frame.registers
        )
