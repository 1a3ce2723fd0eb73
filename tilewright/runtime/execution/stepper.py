"""Steps through a host program in Python, on any device.

A host program usually runs as native code. Stepping serves the debug executor, profiling,
`VirtualMachine(stepping=True)`, and a GPU's files that have no host code for this machine.
"""

import secrets
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import TypeAlias, cast

import numpy as np

from tilewright import dtypes
from tilewright.errors import Error
from tilewright.runtime.execution.context import Action, Context, Frame
from tilewright.runtime.program import program as vm
from tilewright.runtime.tensors.buffers import Buffer, on_host

Observer: TypeAlias = Callable[[vm.Call, float, Sequence[Buffer], Mapping[str, int]], None]
"""Gets a call, its seconds, the tensors that it wrote and the registers, valid until it returns."""


def prepare(steps: Sequence[vm.Instruction], context: Context, observer: Observer | None) -> Action:
    """The steps as one function of a frame."""
    block = partial(prepare, context=context, observer=observer)

    def action(step: vm.Instruction) -> Action:
        match step:
            case vm.If(condition, then, otherwise):
                return partial(_branch, condition, block(then), block(otherwise))
            case vm.While(condition, body):
                return partial(_loop, condition, block(body))
            case vm.Call():
                launch = context.launcher(step)
                return partial(_observe, context, step, launch, observer) if observer else launch
            case _:
                return partial(_step, context, step)

    actions: list[Action] = []
    for tensor, group in groupby(steps, lambda x: isinstance(x, vm.ReadElement) and x.tensor):
        if not tensor:
            actions += map(action, group)
        else:
            actions.append(partial(_read, context, cast(list[vm.ReadElement], list(group))))
    return partial(_sequence, actions)


def _sequence(actions: Sequence[Action], frame: Frame) -> None:
    for action in actions:
        action(frame)


def _branch(condition: vm.Expr, then: Action, otherwise: Action, frame: Frame) -> None:
    (then if frame.value(condition) else otherwise)(frame)


def _loop(condition: vm.Expr, body: Action, frame: Frame) -> None:
    while frame.value(condition):
        frame.before_turn()
        body(frame)


def _step(context: Context, step: vm.Instruction, frame: Frame) -> None:
    registers = frame.registers
    match step:
        case vm.Reserve(register, _, size, keep):
            registers[register] = context.reserve(step, frame.value(size), keep=keep)
        case vm.Check():
            context.program.require(step, registers)
        case vm.Copy(target, source, size):
            context.copy(frame.address(target), frame.address(source), frame.value(size))
        case vm.Draw(target):
            context.store(frame.address(target), context.draws)
            context.store(frame.address(target) + 8, secrets.randbits(63))
            context.draws += 1
        case vm.Output(register):
            registers[register] = _output(context, step, frame)
        case vm.NextState() | vm.KeepState() | vm.MakeRoom():
            _step_state(context, step, frame)
        case vm.Assign(register, value):
            registers[register] = frame.value(value)
        case vm.ReadDim(register, index, axis):
            registers[register] = frame.input_shapes[index][axis]
        case _:
            raise AssertionError(f"{step} was not prepared")


def _output(context: Context, step: vm.Output, frame: Frame) -> int:
    frame.output_shapes[step.index] = vm.present([*map(frame.value, step.shape)])
    if frame.outputs is None:
        return 0
    size = frame.value(step.size)
    if step.index not in frame.outputs:
        frame.outputs[step.index] = context.reserve(step, size), size
    start, capacity = frame.outputs[step.index]
    if not 0 <= size <= capacity:
        raise Error(context.program.message(step.error, [size]))
    return start


def _step_state(
    context: Context, step: vm.NextState | vm.KeepState | vm.MakeRoom, frame: Frame
) -> None:
    state, index = frame.state, step.index
    assert state is not None
    if isinstance(step, vm.KeepState):
        state.set_next(index, state.held(index).data, [*map(frame.value, step.shape)])
    elif isinstance(step, vm.NextState):
        size, spare = frame.value(step.size), state.spare(index)
        if not (spare.data and 0 <= size <= spare.capacity) and not state.make_room(index, 0, size):
            raise Error(context.program.message(step.error, [size]))
        frame.registers[step.register] = start = state.spare(index).data
        state.set_next(index, start, [*map(frame.value, step.shape)])
    else:
        if not state.make_room(index, frame.value(step.kept), length := frame.value(step.length)):
            raise Error(context.program.message(step.error, [length]))
        frame.registers[state.function.states[index].room] = state.held(index).room
        frame.addresses["input"][len(state.function.inputs) :] = state.addresses()


def _read(context: Context, steps: Sequence[vm.ReadElement], frame: Frame) -> None:
    """Read several elements of one tensor together, since each copy from a GPU waits for it."""
    start, count = frame.address(steps[0].tensor), max(step.index for step in steps) + 1
    elements = on_host(context.view(start, [count], np.dtype(np.int64)))
    for step in steps:
        frame.registers[step.register] = int(elements[step.index])


def _observe(
    context: Context,
    call: vm.Call,
    launch: Callable[[Frame], float],
    observer: Observer,
    frame: Frame,
) -> None:
    seconds = launch(frame)
    written = [
        context.view(frame.address(x), [*map(frame.value, x.shape)], dtypes.to_numpy(x.dtype))
        for x, role in zip(call.tensors, context.program.kernels[call.kernel].roles)
        if role == "write"
    ]
    observer(call, seconds, written, frame.registers)
