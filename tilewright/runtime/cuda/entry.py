"""One function of a CUDA program, ready to be called in one context."""

from collections.abc import Sequence

from tilewright import dtypes
from tilewright.runtime.cuda.context import CudaContext
from tilewright.runtime.cuda.interpreter import CudaInterpreter, Frame
from tilewright.runtime.execution.interpreter import Observer
from tilewright.runtime.program import program as vm
from tilewright.runtime.tensors.buffers import Buffer, copy_into
from tilewright.runtime.tensors.cuda.array import DeviceArray
from tilewright.runtime.tensors.cuda.memory import ALIGNMENT
from tilewright.runtime.tensors.signature import Shape, Signature

__all__ = ["CudaEntry"]


class CudaEntry:
    """The GPU's counterpart of `Entry`, with the same steps.

    A tensor that kernels cannot use where it is, on another device or off a 16-byte boundary, is
    staged: copied to the context's storage before each run, or back after it.
    """

    def __init__(
        self, signature: Signature, context: CudaContext, observer: Observer | None = None
    ) -> None:
        self.context = context
        self._signature = signature
        self._function = function = signature.function
        self._interpreter = CudaInterpreter(function, context, observer)
        self._dtypes = [dtypes.to_numpy(info.dtype) for info in function.outputs]
        self._early = {s.index: s for s in vm.walk(function.prologue) if isinstance(s, vm.Output)}
        self.early_outputs = sorted(self._early)
        self.late_outputs = [i for i in range(len(function.outputs)) if i not in self._early]
        self._after_prologue: Frame | None = None
        self._inputs: Sequence[Buffer] = ()
        self._outputs: dict[int, DeviceArray] = {}
        self._output_shapes: dict[int, Shape] = {}
        self._placed: dict[int, tuple[int, int]] = {}

    def call(self, arrays: Sequence[Buffer]) -> list[DeviceArray]:
        """Run on arrays that the signature has passed. No later run changes the results."""
        try:
            self.bind_shapes([array.shape for array in arrays])
            self.bind_inputs(arrays)
            self._outputs = {index: self.new_output(index) for index in self.early_outputs}
            self.invoke()
            self._outputs |= {index: self.copy_output(index) for index in self.late_outputs}
            return [self._outputs[index] for index in range(len(self._dtypes))]
        finally:
            self._inputs, self._outputs = (), {}

    def bind_shapes(self, shapes: list[Shape]) -> None:
        if self._after_prologue is None or shapes != self._after_prologue.shapes:
            self._signature.check_shapes(shapes)
            frame = Frame({}, shapes)
            self._interpreter.run_prologue(frame)
            self._after_prologue = frame
            self._output_shapes.update(frame.output_shapes)

    def bind_inputs(self, arrays: Sequence[Buffer]) -> None:
        self._inputs = arrays

    def bind_output(self, index: int, array: DeviceArray | None) -> None:
        if array is None:
            self._outputs.pop(index, None)
        else:
            self._outputs[index] = array

    def invoke(self) -> None:
        """Returns when the GPU has finished, even on an error: callers may then free anything."""
        context, known = self.context, self._after_prologue
        assert known is not None
        with context.gpu:
            weights = context.weights.addresses()
            inputs = [self._staged("input", n, array) for n, array in enumerate(self._inputs)]
            outputs = {n: self._staged("output", n, array) for n, array in self._outputs.items()}
            for staged, array in zip(inputs, self._inputs):
                if staged is not array:
                    staged.copy_from(array)
            self._placed = {n: (array.address, array.nbytes) for n, array in outputs.items()}
            starts = {step.register: outputs[n].address for n, step in self._early.items()}
            addresses = [array.address for array in inputs]
            frame = Frame(known.registers | starts, known.shapes, addresses, weights, self._placed)
            try:
                self._interpreter.run_body(frame)
            finally:
                context.gpu.stream.synchronize()
            self._output_shapes.update(frame.output_shapes)
            for info, staged, array in zip(self._function.inputs, inputs, self._inputs):
                if info.written and staged is not array:
                    copy_into(array, staged)
            for index, array in self._outputs.items():
                if outputs[index] is not array:
                    shape = self._output_shapes[index]
                    array.prefix(shape).copy_from(outputs[index].prefix(shape))

    def output_shape(self, index: int) -> Shape:
        return self._output_shapes[index]

    def new_output(self, index: int) -> DeviceArray:
        return DeviceArray.empty(self.context.gpu, self.output_shape(index), self._dtypes[index])

    def copy_output(self, index: int) -> DeviceArray:
        result = self.new_output(index)
        start = self._placed[index][0]
        return result.copy_from(DeviceArray(result.gpu, start, result.shape, result.dtype, None))

    def _staged(self, role: str, index: int, array: Buffer) -> DeviceArray:
        gpu = self.context.gpu
        if isinstance(array, DeviceArray) and array.gpu is gpu and array.address % ALIGNMENT == 0:
            return array
        start = self.context.reserve((role, index), array.nbytes)
        return DeviceArray(gpu, start, array.shape, array.dtype.newbyteorder("="), None)
