"""An entry whose host program is stepped through in Python."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

from tilewright.runtime.execution.context import Context, Frame
from tilewright.runtime.execution.entry import Entry
from tilewright.runtime.execution.state import State
from tilewright.runtime.execution.stepper import Observer, prepare
from tilewright.runtime.host.interrupts import has_loop, postponing_ctrl_c
from tilewright.runtime.program import program as vm
from tilewright.runtime.tensors.buffers import Buffer, copy_into, prefix, start_of
from tilewright.runtime.tensors.signature import Shape, Signature


class SteppedEntry(Entry):
    def __init__(
        self, signature: Signature, context: Context, observer: Observer | None = None
    ) -> None:
        super().__init__(signature, context)
        function, self._observer = signature.function, observer
        self._prologue = prepare(function.prologue, context, observer)
        self._body = prepare(function.body, context, observer)
        self._early = {s.register: s.index for s in function.prologue if isinstance(s, vm.Output)}
        self._has_loop = has_loop(function)
        self._after_prologue = Frame({}, ())
        self._state: State | None = None
        self._inputs: Sequence[Buffer] = ()
        self._outputs: dict[int, Buffer | None] = {}
        self._placed: dict[int, tuple[int, int]] = {}

    def like(self, signature: Signature) -> Entry:
        return SteppedEntry(signature, self.context, self._observer)

    def call(self, arrays: Sequence[Buffer]) -> list[Any]:
        try:
            return super().call(arrays)
        finally:  # An idle entry must not keep the caller's tensors alive.
            self._inputs, self._outputs = (), {}

    def bind_inputs(self, arrays: Sequence[Buffer]) -> None:
        self._inputs = arrays

    def bind_output(self, index: int, array: Buffer | None) -> None:
        self._outputs[index] = array

    def invoke(self) -> None:
        """A tensor that the context has to stage is copied there before the run, or back after."""
        context, bound = self.context, {n: x for n, x in self._outputs.items() if x is not None}
        with context.running():
            inputs = [context.staged(("input", n), x) for n, x in enumerate(self._inputs)]
            outputs = {n: context.staged(("output", n), x) for n, x in bound.items()}
            for staged, array in zip(inputs, self._inputs):
                if staged is not array:
                    copy_into(staged, array)
            self._run_body(inputs, outputs)
            for info, staged, array in zip(self.signature.function.inputs, inputs, self._inputs):
                if info.written and staged is not array:
                    copy_into(array, staged)
            for index, array in bound.items():
                if outputs[index] is not array:
                    shape = self.output_shape(index)
                    copy_into(prefix(array, shape), prefix(outputs[index], shape))

    def output_shape(self, index: int) -> Shape:
        return self._after_prologue.output_shapes[index]

    def _bind_state(self, state: State | None) -> None:
        self._state = state

    def _run_prologue(self, shapes: list[Shape]) -> None:
        self._after_prologue = Frame({}, [*shapes, *(self._state.shapes() if self._state else ())])
        self._prologue(self._after_prologue)

    def _run_body(self, inputs: Sequence[Buffer], outputs: dict[int, Buffer]) -> None:
        known = self._after_prologue
        self._placed = {n: (start_of(array), array.nbytes) for n, array in outputs.items()}
        registers = known.registers | {name: self._placed[n][0] for name, n in self._early.items()}
        weights = self.context.weight_addresses()
        starts = [*map(start_of, inputs), *(self._state.addresses() if self._state else ())]
        addresses = {"register": registers, "input": starts, "weight": weights}
        frame = Frame(registers, known.input_shapes, addresses, self._placed, known.output_shapes)
        frame.state = self._state
        # Ctrl-C waits for the start of a turn: within one, it could leave a CUDA context pushed.
        postponed = postponing_ctrl_c() if self._has_loop else nullcontext(frame.before_turn)
        with postponed as frame.before_turn:
            self._body(frame)

    def _output_start(self, index: int) -> int:
        return self._placed[index][0]
