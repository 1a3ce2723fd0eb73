"""One function of a program, ready to be called in one context."""

import ctypes
import itertools
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from tilewright import dtypes
from tilewright.dtypes import Array
from tilewright.runtime.cpu.context import Context
from tilewright.runtime.execution.interpreter import Interpreter
from tilewright.runtime.host.interrupts import SignalPoll, has_loop, on_main_thread
from tilewright.runtime.host.memory import Recycler, address, view_at
from tilewright.runtime.native import abi
from tilewright.runtime.program import program as vm
from tilewright.runtime.tensors.signature import Shape, Signature

_Host: TypeAlias = Callable[[int, int, int], int]

# The system grants an untouched block without having the memory. Above this size, ask first.
_DOUBTFUL_SIZE = 256 << 20


class Entry:
    """Holds the function's tables of `Tensor` structures, and rewrites only what has changed.

    `call` is a whole run. Its steps are public for executors, which keep tensors bound between
    runs: `bind_shapes`, then `bind_inputs` and `bind_output`, then `invoke`.
    """

    def __init__(
        self, signature: Signature, context: Context, interpreter: Interpreter | None = None
    ) -> None:
        function = signature.function
        self._signature = signature
        self._context = context
        self._run: _Host
        self._infer: _Host
        if interpreter is None:
            self._run = abi.Entry(context.code.address(function.symbol))
            self._infer = abi.Entry(context.code.address(function.shapes_symbol))
        else:
            self._run, self._infer = interpreter.run, interpreter.shapes
        self._poll = SignalPoll() if interpreter is None and has_loop(function) else None

        # A `Tensor` is three words: data, shape and capacity. Plain words are quicker to write.
        tensors = function.inputs + function.outputs
        starts = [0, *itertools.accumulate(len(info.shape) for info in tensors)]
        self._dims = (ctypes.c_int64 * starts[-1])()
        self._words = (ctypes.c_int64 * (3 * len(tensors)))()
        self._words[1::3] = [ctypes.addressof(self._dims) + 8 * start for start in starts[:-1]]
        count = len(function.inputs)
        self._first_output = 3 * count
        self._input_dims = slice(0, starts[count])
        self._input_data = slice(0, self._first_output, 3)
        self._output_dims = [slice(*ends) for ends in itertools.pairwise(starts[count:])]
        inputs = ctypes.addressof(self._words)
        self._arguments = (context.address, inputs, inputs + 8 * self._first_output)

        self._dtypes = [dtypes.to_numpy(info.dtype) for info in function.outputs]
        self._recyclers = [Recycler() for _ in function.outputs]
        early = {step.index for step in vm.walk(function.prologue) if isinstance(step, vm.Output)}
        self.early_outputs = sorted(early)
        """The outputs whose shapes follow from those of the inputs."""
        self.late_outputs = [i for i in range(len(function.outputs)) if i not in early]
        """The outputs whose shapes depend on the data."""
        self._input_shapes: list[Shape] | None = None
        self._planned: list[tuple[int, Shape, int]] = []

    def call(self, arrays: Sequence[Array]) -> list[Array]:
        """Run on arrays that the signature has passed. No later run changes the results."""
        self.bind_shapes([array.shape for array in arrays])
        self.bind_inputs(arrays)
        words, first = self._words, self._first_output
        results: list[Array] = []
        for index, shape, size in self._planned:
            result = self._allocate(index, shape, size)
            words[first + 3 * index] = address(result)
            words[first + 3 * index + 2] = size
            results.append(result)
        for index in self.late_outputs:
            self.bind_output(index, None)
        self.invoke()
        for index in self.late_outputs:
            results.insert(index, self.copy_output(index))
        return results

    def bind_shapes(self, shapes: list[Shape]) -> None:
        """Check the inputs' shapes, and work out those of the outputs that follow from them."""
        if shapes == self._input_shapes:
            return
        self._signature.check_shapes(shapes)
        self._input_shapes = None
        self._dims[self._input_dims] = [size for shape in shapes for size in shape]
        if status := self._infer(*self._arguments):
            raise self._context.failure(status)
        self._planned = [self._measure(index) for index in self.early_outputs]
        self._input_shapes = shapes

    def bind_inputs(self, arrays: Sequence[Array]) -> None:
        self._words[self._input_data] = [address(array) for array in arrays]

    def bind_output(self, index: int, array: Array | None) -> None:
        """With `None`, the next run puts the output in the context's storage."""
        word = self._first_output + 3 * index
        self._words[word] = 0 if array is None else address(array)
        self._words[word + 2] = 0 if array is None else array.nbytes

    def invoke(self) -> None:
        if poll := self._poll:
            if poll.raised:  # It serves until it has stopped a run.
                poll = self._poll = SignalPoll()
            native = self._context.native
            native.should_stop = poll.address
            native.error = abi.STOPPABLE if on_main_thread() else 0
        if status := self._run(*self._arguments):
            raise poll.raised if poll and poll.raised else self._context.failure(status)

    def output_shape(self, index: int) -> Shape:
        """Valid after `bind_shapes`, or for a late output after `invoke`."""
        return tuple(self._dims[self._output_dims[index]])

    def new_output(self, index: int) -> Array:
        """An uninitialized array of the output's shape."""
        return self._allocate(*self._measure(index))

    def copy_output(self, index: int) -> Array:
        """The output of the last run, moved out of the context's storage."""
        result = self.new_output(index)
        data = self._words[self._first_output + 3 * index]
        result[...] = view_at(data, result.shape, result.dtype)
        return result

    def _measure(self, index: int) -> tuple[int, Shape, int]:
        shape = self.output_shape(index)
        return index, shape, math.prod(shape) * self._dtypes[index].itemsize

    def _allocate(self, index: int, shape: Shape, size: int) -> Array:
        try:
            if size >= _DOUBTFUL_SIZE and not self._context.can_allocate(size):
                raise MemoryError
            return self._recyclers[index].empty(shape, self._dtypes[index], size)
        except (MemoryError, OSError, ValueError):
            function = self._signature.function
            steps = vm.walk(function.prologue + function.body)
            error = next(s.error for s in steps if isinstance(s, vm.Output) and s.index == index)
            raise self._context.error(error, [min(size, 2**63 - 1)]) from None
