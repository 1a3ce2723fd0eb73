"""Steps through a function in Python, and launches its kernels one at a time.

It stands in for the native host program: it takes the same arguments, and leaves the same results.
"""

import ctypes
import operator
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from tilewright import dtypes
from tilewright.runtime.cpu.context import Context
from tilewright.runtime.host.memory import view_at
from tilewright.runtime.native import abi
from tilewright.runtime.program import program as vm
from tilewright.runtime.tensors.buffers import Buffer

Observer: TypeAlias = Callable[[vm.Call, float, Sequence[Buffer], Mapping[str, int]], None]
"""Gets a call, its seconds, the tensors that it wrote and the registers, valid until it returns."""

_OPERATORS: dict[vm.Operator, Callable[[int, int], int]] = {
    "add": operator.add,
    "mul": operator.mul,
    "eq": lambda left, right: int(left == right),
    "floordiv": lambda left, right: left // max(right, 1),
    "min": min,
    "max": max,
}


def evaluate(expr: vm.Expr, registers: dict[str, int]) -> int:
    if isinstance(expr, str):
        return registers[expr]
    if not isinstance(expr, tuple):
        return expr
    name, left, right = expr
    exact = _OPERATORS[name](evaluate(left, registers), evaluate(right, registers))
    return max(-(2**63), min(exact, 2**63 - 1))


class Interpreter:
    def __init__(
        self, function: vm.Function, context: Context, observer: Observer | None = None
    ) -> None:
        self._function = function
        self._context = context
        self._observer = observer

    def run(self, _context: int, inputs: int, outputs: int) -> int:
        steps = self._function.prologue + self._function.body
        return _Frame(self._context, inputs, outputs, self._observer).status(steps)

    def shapes(self, _context: int, inputs: int, outputs: int) -> int:
        return _Frame(self._context, inputs, outputs, dry=True).status(self._function.prologue)


class _Stop(Exception):
    def __init__(self, status: int) -> None:
        self.status = status


def _tensor(table: int, index: int) -> abi.Tensor:
    return abi.Tensor.from_address(table + index * ctypes.sizeof(abi.Tensor))


def _int64(start: int, index: int) -> ctypes.c_int64:
    return ctypes.c_int64.from_address(start + 8 * index)


class _Frame:
    """One run. A `dry` one reports shapes and reserves nothing."""

    def __init__(
        self,
        context: Context,
        inputs: int,
        outputs: int,
        observer: Observer | None = None,
        *,
        dry: bool = False,
    ) -> None:
        self._context = context
        self._inputs = inputs
        self._outputs = outputs
        self._observer = observer
        self._dry = dry
        self._registers: dict[str, int] = {}

    def status(self, steps: Sequence[vm.Instruction]) -> int:
        try:
            self._block(steps)
        except _Stop as stop:
            return stop.status
        return abi.OK

    def _block(self, steps: Sequence[vm.Instruction]) -> None:
        for step in steps:
            self._step(step)

    def _step(self, step: vm.Instruction) -> None:
        registers = self._registers
        match step:
            case vm.Assign(register, value):
                registers[register] = self._value(value)
            case vm.ReadDim(register, index, axis):
                registers[register] = _int64(_tensor(self._inputs, index).shape, axis).value
            case vm.ReadElement(register, tensor, index):
                registers[register] = _int64(self._address(tensor), index).value
            case vm.Check(condition, error, values):
                if not self._value(condition):
                    raise self._failure(error, [self._value(value) for value in values])
            case vm.Reserve(register, slot, size, keep, error):
                registers[register] = self._reserve(slot, self._value(size), keep, error)
            case vm.Output():
                registers[step.register] = self._output(step)
            case vm.Copy(target, source, size):
                ctypes.memmove(self._address(target), self._address(source), self._value(size))
            case vm.Draw():
                self._draw(step)
            case vm.Call():
                self._call(step)
            case vm.If(condition, then, otherwise):
                self._block(then if self._value(condition) else otherwise)
            case vm.While(condition, body):
                while self._value(condition):
                    self._block(body)

    def _value(self, expr: vm.Expr) -> int:
        return evaluate(expr, self._registers)

    def _address(self, view: vm.View) -> int:
        base: int | None
        if view.space == "input":
            base = _tensor(self._inputs, int(view.base)).data
        elif view.space == "weight":
            base = self._context.weights.table[int(view.base)]
        else:
            base = self._value(view.base)
        return (base or 0) + self._value(view.offset)

    def _failure(self, error: int, values: Sequence[int]) -> _Stop:
        native = self._context.native
        native.error = error
        native.error_values[: len(values)] = values
        return _Stop(abi.FAILED)

    def _reserve(self, slot: int, size: int, keep: bool, error: int) -> int:
        if self._dry:
            return 0
        storage = ctypes.byref(self._context.storages[slot])
        if data := self._context.support.reserve(storage, size, keep):
            return data
        raise self._failure(error, [size])

    def _draw(self, step: vm.Draw) -> None:
        first = not self._context.storages[step.slot].data
        state = self._reserve(step.slot, vm.DRAW_BYTES, True, step.error)
        if first:
            _int64(state, 0).value = 0
        _int64(state, 1).value = secrets.randbits(63)
        ctypes.memmove(self._address(step.target), state, vm.DRAW_BYTES)
        _int64(state, 0).value += 1

    def _output(self, step: vm.Output) -> int:
        tensor = _tensor(self._outputs, step.index)
        for axis, size in enumerate(step.shape):
            _int64(tensor.shape, axis).value = self._value(size)
        if self._dry:
            return 0
        size = self._value(step.size)
        if not tensor.data:
            tensor.data = self._reserve(step.slot, size, False, step.error)
        elif not 0 <= size <= tensor.capacity:
            raise self._failure(step.error, [size])
        return tensor.data

    def _call(self, call: vm.Call) -> None:
        context = self._context
        kernel = context.code.program.kernels[call.kernel]
        values = [*map(self._address, call.tensors), *map(self._value, call.dims)]
        # Every argument is an offset from the frame's one slot, which holds 0.
        frame = ctypes.c_int64(0)
        args = (abi.Arg * len(values))(*((0, value) for value in values))
        code = context.code.address(kernel.symbol)
        native = abi.Call(code, ctypes.addressof(args), len(values), kernel.parallel)
        scratch = self._value(call.scratch)
        nanoseconds = ctypes.c_int64()
        context.native.times = ctypes.addressof(nanoseconds)
        try:
            status = context.support.launch(
                context.address, ctypes.byref(native), 1, ctypes.byref(frame), scratch
            )
        finally:
            context.native.times = None
        if status != abi.OK:
            raise _Stop(status)
        if self._observer is not None:
            written = [
                view_at(start, [*map(self._value, view.shape)], dtypes.to_numpy(view.dtype))
                for start, view, role in zip(values, call.tensors, kernel.roles)
                if role == "write"
            ]
            self._observer(call, nanoseconds.value * 1e-9, written, self._registers)
