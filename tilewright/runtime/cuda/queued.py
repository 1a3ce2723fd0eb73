"""Runs that queue their work on the caller's stream, and return without waiting for it."""

import threading
import warnings
import weakref
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, TypeAlias, TypeVar

from tilewright.errors import Error
from tilewright.runtime.cuda.code import CudaCode
from tilewright.runtime.cuda.context import CudaContext
from tilewright.runtime.cuda.entry import CudaEntry
from tilewright.runtime.tensors.buffers import Buffer, device_of
from tilewright.runtime.tensors.cuda.array import DeviceArray
from tilewright.runtime.tensors.cuda.driver import Gpu, bindings, checked, open_gpu
from tilewright.runtime.tensors.device import CPU, Device, cuda
from tilewright.runtime.tensors.signature import Shape, Signature, borrowed
from tilewright.runtime.tensors.tensor import Tensor, own_array, shared_array
from tilewright.runtime.tensors.weights import Weights

T = TypeVar("T")
Empty: TypeAlias = Callable[[Shape, str], T]
"""Makes a tensor on the GPU from its shape and the name of its element type."""


def _on_stream(value: object, stream: int, what: str) -> object:
    """Has the value's library order its work before `stream`, and not before our own stream."""
    if not isinstance(value, Tensor) and (
        hasattr(value, "__dlpack__") or hasattr(value, "__cuda_array_interface__")
    ):
        value = Tensor(shared_array(value, what, stream))
    if isinstance(value, Tensor) and isinstance(array := own_array(value), DeviceArray):
        array.mark_shared()
    return value


class _QueuedEntry(CudaEntry):
    """Its outputs are the caller's, since only the caller's library knows when they are free."""

    def __init__(self, signature: Signature, context: CudaContext) -> None:
        super().__init__(signature, context)
        self._made: dict[int, Any] = {}

    def queue(self, arrays: Sequence[Buffer], empty: Empty[T]) -> list[T]:
        self._allocators = {n: partial(self._new, empty, n) for n in range(len(self._dtypes))}
        try:
            self.call(arrays)
            return [self._made[index] for index in self._allocators]
        finally:
            self._made, self._allocators = {}, {}

    def _new(self, empty: Empty[object], index: int, shape: Shape, _: int) -> Buffer:
        info = self.signature.function.outputs[index]
        self._made[index] = made = empty(shape, info.dtype)
        shared = _on_stream(made, self._context.stream, f"output '{info.name}'")
        array = borrowed(info, shared, "output", written=True, device=self._context.device)
        if array.shape != shape:
            raise Error(
                f"output '{info.name}' has the shape {list(shape)}, but `empty` returned a tensor "
                f"of {list(array.shape)}; use the shape that it is given"
            )
        return array


class _Lane:
    """A context, whose memory belongs to the stream that used it last until that work has run."""

    def __init__(self, context: CudaContext, capture: Hashable) -> None:
        self.context, self.host, self.capture = context, context.host(), capture
        self.host.whole.waits = 0
        self.entries: dict[Signature, _QueuedEntry] = {}
        self.lock = threading.Lock()
        driver = bindings()
        flags = driver.CUevent_flags.CU_EVENT_DISABLE_TIMING
        self.event = checked("make an event", driver.cuEventCreate(flags))
        context.gpu.own_for(self, self.event, driver.cuEventDestroy)
        if capture:
            context.keep_outgrown_blocks()

    def has_finished(self) -> bool:
        return not bindings().cuEventQuery(self.event)[0]

    def wait(self) -> None:
        with self.context.gpu, self.context.gpu.despite_captures():
            checked("wait for a queued run", bindings().cuEventSynchronize(self.event))

    def poll(self, *, blocking: bool) -> None:
        """Raises if a check has failed. Unless `blocking`, it skips a lane that is in use."""
        if self.lock.acquire(blocking):
            try:
                self.host.poll()
            except Error as error:
                raise Error(f"a run that was queued earlier failed: {error}") from None
            finally:
                self.lock.release()


def _finish(lanes: list[_Lane]) -> None:
    """When the module is dropped or the process ends, no later call can raise a failure."""
    for lane in lanes:
        try:
            lane.wait()
        except Error:  # After a fault or a fork, even the flag's memory may be gone.
            continue
        try:
            lane.poll(blocking=False)
        except Error as error:
            warnings.warn(f"{error}. That run's outputs mean nothing", RuntimeWarning, stacklevel=1)


class QueuedRuns:
    """Runs on different streams get different lanes, so that they can overlap.

    A capture gets a lane for good, since its graph may be replayed at any time, on any stream.
    """

    def __init__(self, code: CudaCode, weights: Weights) -> None:
        self._code, self._weights = code, weights
        self._lanes: list[_Lane] = []
        self._lock = threading.Lock()
        weakref.finalize(self, _finish, self._lanes)

    def enqueue(
        self, signature: Signature, values: Sequence[object], stream: int, empty: Empty[T]
    ) -> list[T]:
        self._weights.require_all()
        infos = signature.function.inputs
        shared = [_on_stream(x, stream, f"input '{info.name}'") for info, x in zip(infos, values)]
        arrays = signature.for_gpu(shared)
        if signature.others:
            signature = signature.for_shapes([array.shape for array in arrays])
        device = next((x for x in map(device_of, arrays) if x is not CPU), cuda(0))
        gpu, driver = open_gpu(device.index), bindings()
        with gpu:
            capture = _capture_on(stream)
            for lane in list(self._lanes):  # After a driver call, which fails in a forked child.
                lane.poll(blocking=False)
            if capture:
                _require_on(device, signature, arrays)
            with gpu.despite_captures() if capture else nullcontext():
                lane = self._lane(gpu, device, stream, capture)
                try:
                    if not capture:
                        checked("order a stream", driver.cuStreamWaitEvent(stream, lane.event, 0))
                    if signature not in lane.entries:
                        lane.entries[signature] = _QueuedEntry(signature, lane.context)
                    return lane.entries[signature].queue(arrays, empty)
                finally:
                    if not capture:
                        driver.cuEventRecord(lane.event, stream)
                    lane.lock.release()

    def synchronize(self) -> None:
        lanes = list(self._lanes)
        for lane in lanes:
            lane.wait()
        for lane in lanes:
            lane.poll(blocking=True)

    def _lane(self, gpu: Gpu, device: Device, stream: int, capture: Hashable) -> _Lane:
        """A locked lane. The stream's own comes first, then one whose work has finished."""
        with self._lock:
            lanes = [x for x in self._lanes if x.context.gpu is gpu and x.capture == capture]
            for lane in sorted(lanes, key=lambda lane: lane.context.stream != stream):
                own = lane.context.stream == stream
                if (own or (not capture and lane.has_finished())) and lane.lock.acquire(False):
                    break
            else:
                lane = _Lane(CudaContext(self._code, self._weights, device), capture)
                lane.lock.acquire()
                self._lanes.append(lane)
            lane.context.stream = lane.host.whole.stream = stream
            return lane


def _capture_on(stream: int) -> Hashable:
    """What identifies the capture that a stream is in, or `None`."""
    status, capturing, *identity = bindings().cuStreamGetCaptureInfo(stream)
    checked("use the stream", (status,))
    return (int(identity[0]),) if int(capturing) else None


def _require_on(device: Device, signature: Signature, arrays: Sequence[Buffer]) -> None:
    for info, array in zip(signature.function.inputs, arrays):
        if device_of(array) != device:
            raise Error(
                f"input '{info.name}' is on {device_of(array)}, from where a CUDA graph cannot "
                f"read it at each replay; move it to {device} before the capture"
            )
