"""A context's native side: the `twi_gpu_context` in which the compiled host program runs."""

import ctypes
from collections.abc import Generator
from typing import Any

from tilewright.errors import Error
from tilewright.runtime.cpu.code import Code
from tilewright.runtime.cuda.code import CudaCode
from tilewright.runtime.native import abi
from tilewright.runtime.tensors.cuda.driver import Gpu
from tilewright.runtime.tensors.cuda.memory import Block, OutOfMemory


def _serve_memory(gpu: Gpu, raised: list[BaseException]) -> Generator[None, int]:
    """A `twi_gpu_memory` whose blocks are pycuda's. They are freed with the generator.

    ctypes discards exceptions from a callback, so it must catch them. A plain function could be
    interrupted before its `try`, but a generator resumes inside the `try`.
    """
    blocks: dict[int, Block] = {}
    while True:
        try:
            while True:
                request = abi.Storage.from_address((yield))
                if request.data:
                    del blocks[request.data]
                else:
                    block = Block(gpu, request.capacity)
                    blocks[block.address], request.data = block, block.address
                    del block
        except GeneratorExit:
            return
        except OutOfMemory:
            pass  # The entry fails with a message that names the node, unless less will do.
        except BaseException as error:
            raised.append(error)


class NativeHost:
    def __init__(self, code: CudaCode, host: Code, gpu: Gpu) -> None:
        self.code, self._gpu, self._program = host, gpu, code.program
        self.raised: list[BaseException] = []
        """What the allocator has caught during a run, such as Ctrl-C."""
        requests = _serve_memory(gpu, self.raised)
        next(requests)
        self._memory = abi.GpuMemory(requests.send)
        self._storages = (abi.Storage * code.program.storages)()
        self._weights = (ctypes.c_void_p * len(code.program.weights))()
        self._addresses: list[int] = []
        self.whole = whole = abi.GpuContext(
            memory=ctypes.cast(self._memory, ctypes.c_void_p), stream=gpu.stream.handle, waits=1
        )
        self.native: abi.Context = whole.host
        self.native.weights = ctypes.addressof(self._weights)
        self.native.storages = ctypes.addressof(self._storages)
        self.address = ctypes.addressof(whole)
        self._poll = abi.GpuPoll(host.address("tw_gpu_poll"))
        module = code.on(gpu).module
        gpu.own_for(self, (whole, abi.GpuClose(host.address("tw_gpu_close")), code), _close)
        with gpu:
            if status := abi.GpuOpen(host.address("tw_gpu_open"))(self.address, module):
                raise self.failure(status)

    def use_weights(self, addresses: list[int]) -> None:
        if addresses is not self._addresses:
            self._weights[: len(addresses)] = self._addresses = addresses

    def poll(self) -> None:
        """Raise if a check has failed on the device, in a run that did not wait for it."""
        if status := self._poll(self.address):
            raise self.failure(status)

    def failure(self, status: int) -> Error:
        if status == abi.GPU_FAILED:
            reason = ctypes.string_at(self.whole.message).decode(errors="replace")
            return Error(f"{self._gpu} failed: {reason}")
        message = self._program.message(self.native.error, self.native.error_values)
        if self.native.error in self._program.allocation_errors():
            return OutOfMemory(f"{self._gpu} is out of memory: {message}")
        return Error(message)


def _close(owned: tuple[abi.GpuContext, Any, CudaCode]) -> None:
    whole, close, _ = owned
    whole.memory = None  # The allocator has gone, and its blocks with it.
    close(ctypes.addressof(whole))
