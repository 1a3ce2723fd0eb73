"""An entry whose host program is native code that launches on a GPU, so that a run is one call."""

from collections.abc import Sequence
from typing import Any

from tilewright.runtime.cpu.entry import NativeEntry
from tilewright.runtime.cuda.context import CudaContext
from tilewright.runtime.execution.entry import Entry
from tilewright.runtime.execution.stepped_entry import SteppedEntry
from tilewright.runtime.tensors.buffers import Buffer, prefix
from tilewright.runtime.tensors.cuda.array import DeviceArray
from tilewright.runtime.tensors.signature import Signature


class CudaEntry(NativeEntry):
    """A tensor that kernels cannot use in place is copied before the run, or back after it."""

    def __init__(self, signature: Signature, context: CudaContext) -> None:
        self._context, self._host = context, context.host()
        super().__init__(signature, context, self._host)
        # Each pair is a tensor and the room for its copy.
        self._staged_inputs: dict[int, tuple[Buffer, DeviceArray]] = {}
        self._staged_outputs: dict[int, tuple[Buffer, DeviceArray]] = {}

    def like(self, signature: Signature) -> Entry:
        return CudaEntry(signature, self._context)

    def call(self, arrays: Sequence[Buffer]) -> list[Any]:
        try:
            return super().call(arrays)
        finally:  # An idle entry must not keep the caller's tensors alive.
            self._staged_inputs, self._staged_outputs = {}, {}

    def bind_inputs(self, arrays: Sequence[Any]) -> None:
        placed = [self._context.staged(("input", n), x) for n, x in enumerate(arrays)]
        self._staged_inputs = {n: x for n, x in enumerate(zip(arrays, placed)) if x[0] is not x[1]}
        self._words[self._input_data] = [array.address for array in placed]

    def bind_output(self, index: int, array: Any) -> None:
        self._staged_outputs.pop(index, None)
        if array is None:
            return self._point_output(index, 0, 0)
        if (placed := self._context.staged(("output", index), array)) is not array:
            self._staged_outputs[index] = array, placed
        return self._point_output(index, placed.address, placed.nbytes)

    def invoke(self) -> None:
        context, host, inputs = self._context, self._host, self.signature.function.inputs
        with context.gpu:
            host.use_weights(context.weight_addresses())
            for array, room in self._staged_inputs.values():
                context.transfer(room, array)
            try:
                super().invoke()
            finally:
                if host.raised:
                    raise host.raised.pop() from None
            results = [pair for n, pair in self._staged_inputs.items() if inputs[n].written]
            for index, (array, room) in self._staged_outputs.items():
                shape = self.output_shape(index)
                results.append((prefix(array, shape), room.prefix(shape)))
            self._deliver(results)

    def copy_output(self, index: int) -> Buffer:
        result, context = self.new_output(index), self._context
        with context.gpu:
            source = context.view(self._output_start(index), result.shape, result.dtype)
            self._deliver([(result, source)])
        return result

    def time_calls(self, values: Sequence[object]) -> None:
        """Kernels are timed by stepping, between events."""

    def _deliver(self, copies: Sequence[tuple[Buffer, DeviceArray]]) -> None:
        for target, source in copies:
            self._context.transfer(target, source)
        if copies and self._host.whole.waits:
            self._context.gpu.stream.synchronize()


def new_entry(signature: Signature, context: CudaContext) -> Entry:
    return (CudaEntry if context.code.host else SteppedEntry)(signature, context)
