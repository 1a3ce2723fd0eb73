"""Memory and kernel launches on the CPU."""

import ctypes
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tilewright.dtypes import Array
from tilewright.errors import Error
from tilewright.runtime.cpu.code import Code, Support
from tilewright.runtime.execution.context import Context, Frame
from tilewright.runtime.host.memory import Recycler, view_at
from tilewright.runtime.host.threads import num_threads
from tilewright.runtime.native import abi
from tilewright.runtime.program import program as vm
from tilewright.runtime.tensors.device import CPU, Device
from tilewright.runtime.tensors.signature import Shape
from tilewright.runtime.tensors.weights import Weights

# Linux grants an untouched block without having the memory. From this size on, ask first.
_DOUBTFUL_SIZE = 256 << 20


class CpuContext(Context):
    """Wraps the `Context` structure that native code gets."""

    def __init__(
        self, code: Code, weights: Weights, device: Device = CPU, threads: int = 0
    ) -> None:
        super().__init__(code.program, weights, device)
        self.code = code
        self.support = code.support()
        self.storages = (abi.Storage * code.program.storages)()
        self.native = abi.Context(
            weights=ctypes.addressof(weights.table),
            storages=ctypes.addressof(self.storages),
            reserve=self.support.reserve_address,
            launch=self.support.launch_address,
            pool=self.support.pool(usual := num_threads()),
            threads=threads or usual,
        )
        self.address = ctypes.addressof(self.native)
        blocks = [*self.storages, self.native.scratch]
        # Not at exit: a daemon thread may still be in the middle of a run.
        weakref.finalize(self, _release, self.support, blocks).atexit = False

    def failure(self, status: int) -> Error:
        """The error for a status that native code returned."""
        if status == abi.NO_SCRATCH:
            return Error(
                f"cannot allocate scratch space for {self.native.threads} threads; use smaller "
                "inputs, or fewer threads with TILEWRIGHT_NUM_THREADS"
            )
        return Error(self.program.message(self.native.error, self.native.error_values))

    def weight_addresses(self) -> Any:
        return self.weights.table

    def reserve(self, step: vm.Reserve | vm.Output, size: int, *, keep: bool = False) -> int:
        if start := self.support.reserve(ctypes.byref(self.storages[step.slot]), size, keep):
            return start
        raise Error(self.program.message(step.error, [size]))

    def allocator(self, step: vm.Output, dtype: np.dtype[Any]) -> Callable[[Shape, int], Array]:
        recycler = Recycler()

        def allocate(shape: Shape, size: int) -> Array:
            try:
                if self.has_memory(size):
                    return recycler.empty(shape, dtype, size)
            except (MemoryError, OSError, ValueError):
                pass
            raise Error(self.program.message(step.error, [min(size, 2**63 - 1)]))

        return allocate

    def view(self, start: int, shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
        return view_at(start, shape, dtype)

    def copy(self, target: int, source: int, size: int) -> None:
        ctypes.memmove(target, source, size)

    def store(self, target: int, value: int) -> None:
        ctypes.c_int64.from_address(target).value = value

    def launcher(self, call: vm.Call) -> Callable[[Frame], float]:
        return partial(self._launch, call)

    def has_memory(self, size: int) -> bool:
        if size < _DOUBTFUL_SIZE:
            return True
        probe = ctypes.byref(abi.Storage())
        granted = self.support.reserve(probe, min(size, 2**63 - 1), 0)
        self.support.release(probe)
        return granted is not None

    def _launch(self, call: vm.Call, frame: Frame) -> float:
        kernel = self.program.kernels[call.kernel]
        values = [*map(frame.address, call.tensors), *map(frame.value, call.dims)]
        # The pool adds each argument's offset to a slot. Here there is one slot, which holds 0.
        slot, nanoseconds = ctypes.c_int64(0), ctypes.c_int64()
        args = (abi.Arg * len(values))(*((0, value) for value in values))
        code = self.code.address(kernel.symbol)
        native = abi.Call(code, ctypes.addressof(args), len(values), kernel.parallel)
        self.native.times = ctypes.addressof(nanoseconds)
        try:
            status = self.support.launch(
                self.address, ctypes.byref(native), 1, ctypes.byref(slot), frame.value(call.scratch)
            )
        finally:
            self.native.times = None
        if status != abi.OK:
            raise self.failure(status)
        return nanoseconds.value * 1e-9


def _release(support: Support, blocks: Sequence[abi.Storage]) -> None:
    for block in blocks:
        support.release(ctypes.byref(block))
