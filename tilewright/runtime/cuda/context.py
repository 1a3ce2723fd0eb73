"""Memory and kernel launches on a GPU. Copies and launches are queued on its stream."""

import contextlib
from collections.abc import Callable, Generator, Hashable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tilewright.runtime.cuda.batch import Batch, Kernels, in_batches
from tilewright.runtime.cuda.code import CudaCode
from tilewright.runtime.cuda.weights import upload_of
from tilewright.runtime.execution.context import Action, Context, Frame
from tilewright.runtime.program import program as vm
from tilewright.runtime.tensors.buffers import Buffer
from tilewright.runtime.tensors.cuda.array import DeviceArray
from tilewright.runtime.tensors.cuda.driver import open_gpu
from tilewright.runtime.tensors.cuda.memory import ALIGNMENT, Block, OutOfMemory
from tilewright.runtime.tensors.device import Device, usable
from tilewright.runtime.tensors.signature import Shape
from tilewright.runtime.tensors.weights import Weights


class CudaContext(Context):
    def __init__(self, code: CudaCode, weights: Weights, device: Device, _threads: int = 0) -> None:
        super().__init__(code.program, weights, device)
        self.gpu = open_gpu(usable(device).index)
        self.kernels = Kernels(code, self.gpu, code.functions(self.gpu))
        self._upload = upload_of(weights, self.gpu)
        self._storages: dict[Hashable, Block] = {}

    @contextlib.contextmanager
    def running(self) -> Generator[None]:
        with self.gpu:
            try:
                yield
            finally:
                self.gpu.stream.synchronize()

    def weight_addresses(self) -> list[int]:
        return self._upload.addresses(self.weights)

    def reserve(self, step: vm.Reserve | vm.Output, size: int, *, keep: bool = False) -> int:
        try:
            old = self._storages.get(step.slot)
            fits = old is not None and size <= old.size
            del old
            start = self._grow(step.slot, size, keep=keep)
            if isinstance(step, vm.Reserve) and step.zeroed and not fits:
                size = self._storages[step.slot].size
                self.gpu.api.memset_d8_async(start, 0, size, self.gpu.stream)
            return start
        except OutOfMemory:
            message = self.program.message(step.error, [size])
            raise OutOfMemory(f"{self.gpu} is out of memory: {message}") from None

    def staged(self, key: Hashable, array: Buffer) -> DeviceArray:
        """Kernels can use only memory that is on this GPU and starts on a 16-byte boundary."""
        gpu = self.gpu
        if isinstance(array, DeviceArray) and array.gpu is gpu and array.address % ALIGNMENT == 0:
            return array
        return self.view(self._grow(key, array.nbytes), array.shape, array.dtype.newbyteorder("="))

    def allocator(
        self, step: vm.Output, dtype: np.dtype[Any]
    ) -> Callable[[Shape, int], DeviceArray]:
        return lambda shape, _: DeviceArray.empty(self.gpu, shape, dtype)

    def view(self, start: int, shape: Sequence[int], dtype: np.dtype[Any]) -> DeviceArray:
        return DeviceArray(self.gpu, start, tuple(shape), dtype)

    def copy(self, target: int, source: int, size: int) -> None:
        if size > 0 and target != source:
            self.gpu.api.memcpy_dtod_async(target, source, size, self.gpu.stream)

    def store(self, target: int, value: int) -> None:
        """Two fills, since a queued copy would need its host memory to be kept alive."""
        self.gpu.api.memset_d32_async(target, value & 0xFFFFFFFF, 1, self.gpu.stream)
        self.gpu.api.memset_d32_async(target + 4, value >> 32, 1, self.gpu.stream)

    def launcher(self, call: vm.Call) -> Callable[[Frame], float]:
        batch = Batch([call], self.kernels, in_loop=False)
        return lambda frame: self.gpu.seconds(partial(batch.run, frame))

    def batched(
        self, steps: Sequence[vm.Instruction], *, in_loop: bool
    ) -> Sequence[vm.Instruction | Action]:
        return in_batches(steps, self.kernels, in_loop=in_loop)

    def _grow(self, slot: Hashable, size: int, *, keep: bool = False) -> int:
        block = self._storages.get(slot)
        if block is not None and 0 <= size <= block.size:
            return block.address
        # What has grown once tends to grow again, with a sequence or with each turn of a loop.
        ample = size if block is None or size < 0 else size + size // 4
        if block is not None and not keep:
            block = None
            del self._storages[slot]  # Free the old block first, so that both need not fit.
        grown = None
        if ample > size:
            with contextlib.suppress(OutOfMemory):
                grown = Block(self.gpu, ample)
        grown = grown or Block(self.gpu, size)
        if block is not None:
            self.copy(grown.address, block.address, block.size)
        self._storages[slot] = grown
        return grown.address
