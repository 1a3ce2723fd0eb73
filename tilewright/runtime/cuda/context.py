"""Memory and copies on a GPU, and the launches of a program that Python steps through."""

import contextlib
from collections.abc import Callable, Generator, Hashable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tilewright.errors import Error
from tilewright.runtime.cuda.code import CudaCode
from tilewright.runtime.cuda.host import NativeHost
from tilewright.runtime.cuda.weights import upload_of
from tilewright.runtime.execution.context import Context, Frame
from tilewright.runtime.host.memory import address
from tilewright.runtime.program import program as vm
from tilewright.runtime.tensors.buffers import Buffer, copy_into, on_host
from tilewright.runtime.tensors.cuda.array import DeviceArray
from tilewright.runtime.tensors.cuda.driver import bindings, checked, open_gpu
from tilewright.runtime.tensors.cuda.memory import ALIGNMENT, Block, OutOfMemory
from tilewright.runtime.tensors.device import Device, usable
from tilewright.runtime.tensors.signature import Shape
from tilewright.runtime.tensors.weights import Weights


class CudaContext(Context):
    def __init__(self, code: CudaCode, weights: Weights, device: Device, _threads: int = 0) -> None:
        super().__init__(code.program, weights, device)
        self.gpu = open_gpu(usable(device).index)
        self.code = code
        self.stream: int = self.gpu.stream.handle
        """Where `transfer` queues its copies."""
        self._functions = code.on(self.gpu).functions
        self._upload = upload_of(weights, self.gpu)
        self._storages: dict[Hashable, Block] = {}
        self._kept: list[Block] | None = None
        self._host: NativeHost | None = None

    def host(self) -> NativeHost:
        """Only for code that has a native host program."""
        if self._host is None:
            assert self.code.host
            self._host = NativeHost(self.code, self.code.host, self.gpu)
        return self._host

    def keep_outgrown_blocks(self) -> None:
        """For a context whose copies a graph of the caller's will replay."""
        self._kept = []

    def transfer(self, target: Buffer, source: Buffer) -> None:
        """Copy to or from this GPU, in the stream's order. Only a copy from it may wait."""
        driver, gpu, size = bindings(), self.gpu, source.nbytes
        if not size:
            return
        if not isinstance(target, DeviceArray) or target.gpu is not gpu:
            checked("wait for a stream", driver.cuStreamSynchronize(self.stream))
            copy_into(target, source)
        elif isinstance(source, DeviceArray) and source.gpu is gpu:
            status = driver.cuMemcpyDtoDAsync(target.address, source.address, size, self.stream)
            checked(f"copy a tensor within {gpu}", status)
        else:  # The driver has read ordinary host memory by the time that it returns.
            array = np.ascontiguousarray(on_host(source), target.dtype)
            status = driver.cuMemcpyHtoDAsync(target.address, address(array), size, self.stream)
            checked(f"copy a tensor to {gpu}", status)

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
            zeroed = isinstance(step, vm.Reserve) and step.zeroed
            return self._grow(step.slot, size, keep=keep, zeroed=zeroed)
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
        return partial(self._launch, call)

    def _launch(self, call: vm.Call, frame: Frame) -> float:
        gpu, kernel = self.gpu, self.program.kernels[call.kernel]
        values = [*map(frame.address, call.tensors), *map(frame.value, call.dims)]
        arguments, grids = np.array(values, np.int64).data, [*map(frame.value, call.grids)]
        if (most := max(grids, default=0)) > gpu.max_blocks:
            raise Error(
                f"kernel '{kernel.name}' needs a grid of {most} blocks, but {gpu} allows "
                f"{gpu.max_blocks}; use smaller inputs"
            )

        def launch_all() -> None:
            for blocks, (symbol, threads, shared) in zip(grids, kernel.launches(), strict=True):
                if blocks > 0:  # pycuda's public wrappers want each argument's type.
                    launch = self._functions[symbol]._launch_kernel
                    launch((blocks,), (threads,), arguments, shared, gpu.stream)

        return gpu.seconds(launch_all)

    def _grow(self, slot: Hashable, size: int, *, keep: bool = False, zeroed: bool = False) -> int:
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
        if zeroed:
            self.gpu.api.memset_d8_async(grown.address, 0, grown.size, self.gpu.stream)
        if self._kept is not None:
            self._kept.append(grown)
        self._storages[slot] = grown
        return grown.address
