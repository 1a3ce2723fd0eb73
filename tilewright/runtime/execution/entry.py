"""One function of a program, ready to be called in one context."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from tilewright import dtypes
from tilewright.runtime.execution.context import Context
from tilewright.runtime.execution.state import State
from tilewright.runtime.program import program as vm
from tilewright.runtime.tensors.buffers import Buffer, copy_into
from tilewright.runtime.tensors.signature import Shape, Signature

T = TypeVar("T")


class Entry(ABC):
    """A subclass runs the host program, either as native code or by stepping through it.

    `call` is a whole run. Its steps are public for executors, which keep tensors bound between
    runs: `bind_shapes`, then `bind_inputs` and `bind_output`, then `invoke`.
    """

    def __init__(self, signature: Signature, context: Context) -> None:
        self.signature = signature
        self.context = context
        function = signature.function
        early = {step.index for step in function.prologue if isinstance(step, vm.Output)}
        self.early_outputs = sorted(early)
        """The outputs whose shapes follow from the inputs' shapes."""
        self.late_outputs = [i for i in range(len(function.outputs)) if i not in early]
        """The outputs whose shapes depend on the data, as that of `NonZero` does."""
        self._dtypes = [dtypes.to_numpy(info.dtype) for info in function.outputs]
        steps = [s for s in vm.walk(function.prologue + function.body) if isinstance(s, vm.Output)]
        self.squeezed_outputs = {
            s.index for s in steps if s.shape != function.outputs[s.index].shape
        }
        """The outputs that lack some of their axes in some runs."""
        self._allocators = {s.index: context.allocator(s, self._dtypes[s.index]) for s in steps}
        self._input_shapes: list[Shape] | None = None
        self._planned: list[tuple[int, Shape, int]] = []

    def call(self, arrays: Sequence[Buffer]) -> list[Any]:
        """Run on arrays that the signature has checked. No later run changes the results."""
        self.bind_shapes([array.shape for array in arrays])
        self.bind_inputs(arrays)
        results: list[Buffer] = []
        for index, shape, size in self._planned:
            results.append(result := self._allocators[index](shape, size))
            self.bind_output(index, result)
        for index in self.late_outputs:
            self.bind_output(index, None)
        self.invoke()
        for index in self.late_outputs:
            results.insert(index, self.copy_output(index))
        return results

    def with_state(
        self, state: State, shapes: Sequence[Shape], run: Callable[[], T], *, commit: bool = True
    ) -> T:
        """Do `run`, which is a `call` or its steps, on a state. `shapes` are the inputs'."""

        def bound() -> T:
            self._input_shapes = None  # The state's shapes count too.
            self._bind_state(state)
            try:
                return run()
            finally:
                self._bind_state(None)

        return state.advance(shapes, bound, self.context.has_memory, commit=commit)

    def bind_shapes(self, shapes: list[Shape]) -> None:
        """Check the inputs' shapes, and work out the shapes of the early outputs."""
        if shapes == self._input_shapes:
            return
        self.signature.check_shapes(shapes)
        self._input_shapes = None
        self._run_prologue(shapes)
        self._planned = [self._measure(index) for index in self.early_outputs]
        self._input_shapes = shapes

    def new_output(self, index: int) -> Buffer:
        """An uninitialized array of the output's shape."""
        _, shape, size = self._measure(index)
        return self._allocators[index](shape, size)

    def copy_output(self, index: int) -> Buffer:
        """A copy of an output that the last run left in the context's storage."""
        result = self.new_output(index)
        copy_into(result, self.context.view(self._output_start(index), result.shape, result.dtype))
        return result

    @abstractmethod
    def like(self, signature: Signature) -> "Entry":
        """An entry of the same kind and context, for another function."""

    def time_calls(self, values: Sequence[object]) -> list[float] | None:
        """Run, and return each kernel call's seconds. `None` if only an observer can time them."""
        return None

    @abstractmethod
    def bind_inputs(self, arrays: Sequence[Any]) -> None: ...

    @abstractmethod
    def bind_output(self, index: int, array: Any) -> None:
        """With `None`, the next run puts the output in the context's storage."""

    @abstractmethod
    def invoke(self) -> None:
        """Run, and return when the device has finished."""

    @abstractmethod
    def output_shape(self, index: int) -> Shape:
        """Valid after `bind_shapes`, or for a late output after `invoke`."""

    @abstractmethod
    def _bind_state(self, state: State | None) -> None: ...

    @abstractmethod
    def _run_prologue(self, shapes: list[Shape]) -> None: ...

    @abstractmethod
    def _output_start(self, index: int) -> int: ...

    def _measure(self, index: int) -> tuple[int, Shape, int]:
        shape = self.output_shape(index)
        return index, shape, math.prod(shape) * self._dtypes[index].itemsize
