"""An entry whose host program is native code, so that a run is one call."""

import ctypes
import itertools
from collections.abc import Sequence
from typing import Any, Protocol, cast

from tilewright.errors import Error
from tilewright.runtime.cpu.code import Code
from tilewright.runtime.cpu.context import CpuContext
from tilewright.runtime.execution.context import Context
from tilewright.runtime.execution.entry import Entry
from tilewright.runtime.execution.state import State
from tilewright.runtime.host.interrupts import SignalPoll, has_loop, may_be_stopped
from tilewright.runtime.host.memory import address
from tilewright.runtime.native import abi
from tilewright.runtime.program import program as vm
from tilewright.runtime.tensors.signature import Shape, Signature


class Host(Protocol):
    """The code of a host program, and the `Context` structure that it runs in."""

    code: Code
    native: abi.Context
    address: int

    def failure(self, status: int) -> Error: ...


class NativeEntry(Entry):
    """Holds the function's tables of `abi.Tensor`, and rewrites only what has changed."""

    def __init__(self, signature: Signature, context: Context, host: Host) -> None:
        super().__init__(signature, context)
        function = signature.function
        self._native, self._failure = host.native, host.failure
        self._run = abi.Entry(host.code.address(function.symbol))
        self._infer = abi.Entry(host.code.address(function.shapes_symbol))
        self._poll = SignalPoll() if has_loop(function) else None

        # A `Tensor` is three words: data, shape and capacity. Plain words are quicker to write.
        # A state is passed as the data of one more input.
        extra = (vm.TensorInfo("", "", ()),) if function.states else ()
        tensors = function.inputs + extra + function.outputs
        starts = [0, *itertools.accumulate(len(info.shape) for info in tensors)]
        self._dims = (ctypes.c_int64 * starts[-1])()
        self._words = (ctypes.c_int64 * (3 * len(tensors)))()
        self._words[1::3] = [ctypes.addressof(self._dims) + 8 * start for start in starts[:-1]]
        count = len(function.inputs)
        self._state_word, self._first_output = 3 * count, 3 * (count + len(extra))
        self._input_dims = slice(0, starts[count])
        self._input_data = slice(0, self._state_word, 3)
        self._output_dims = [slice(*x) for x in itertools.pairwise(starts[count + len(extra) :])]
        inputs = ctypes.addressof(self._words)
        self._arguments = (host.address, inputs, inputs + 8 * self._first_output)

    def like(self, signature: Signature) -> Entry:
        return new_entry(signature, cast(CpuContext, self.context))

    def bind_inputs(self, arrays: Sequence[Any]) -> None:
        self._words[self._input_data] = [*map(address, arrays)]

    def bind_output(self, index: int, array: Any) -> None:
        if array is None:
            self._point_output(index, 0, 0)
        else:
            self._point_output(index, address(array), array.nbytes)

    def invoke(self) -> None:
        if poll := self._poll:
            if poll.raised:  # A poll that has stopped one run cannot be used again.
                poll = self._poll = SignalPoll()
            self._native.should_stop = poll.address
            self._native.error = abi.STOPPABLE if may_be_stopped() else 0
        if status := self._run(*self._arguments):
            raise poll.raised if poll and poll.raised else self._failure(status)

    def output_shape(self, index: int) -> Shape:
        return vm.present(self._dims[self._output_dims[index]])

    def time_calls(self, values: Sequence[object]) -> list[float] | None:
        """A loop could make more calls than there is room for, so then the answer is `None`."""
        if self._poll:
            return None
        most = sum(isinstance(step, vm.Call) for step in vm.walk(self.signature.function.body))
        nanoseconds = (ctypes.c_int64 * most)()
        self._native.times = start = ctypes.addressof(nanoseconds)
        try:
            self.call(self.signature.for_cpu(values))
            return [x * 1e-9 for x in nanoseconds[: (self._native.times - start) // 8]]
        finally:
            self._native.times = None

    def _bind_state(self, state: State | None) -> None:
        self._words[self._state_word] = state.address if state else 0

    def _point_output(self, index: int, start: int, capacity: int) -> None:
        word = self._first_output + 3 * index
        self._words[word], self._words[word + 2] = start, capacity

    def _run_prologue(self, shapes: list[Shape]) -> None:
        self._dims[self._input_dims] = [size for shape in shapes for size in shape]
        if status := self._infer(*self._arguments):
            raise self._failure(status)

    def _output_start(self, index: int) -> int:
        return self._words[self._first_output + 3 * index]


def new_entry(signature: Signature, context: CpuContext) -> NativeEntry:
    return NativeEntry(signature, context, context)
