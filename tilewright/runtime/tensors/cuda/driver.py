"""The CUDA driver and its devices.

pycuda owns the context, memory and modules. cuda-bindings does what pycuda has no binding for.
Neither has type annotations, so their objects are `Any` here.
"""

import atexit
import contextlib
import ctypes
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Generator
from functools import cache
from types import TracebackType
from typing import Any

from tilewright.errors import Error
from tilewright.extras import import_extra

_NON_BLOCKING = 1  # CU_STREAM_NON_BLOCKING, which pycuda does not name.
_EXIT_PATIENCE_SECONDS = 10


def _import(module: str, package: str) -> Any:
    return import_extra(module, "cuda", f"running on a GPU needs {package}")


@cache
def pycuda() -> Any:
    """`pycuda.driver`, initialized."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise Error(
            f"there is no CUDA driver ({error}); install NVIDIA's driver, or use the target 'llvm'"
        ) from None
    api = _import("pycuda.driver", "pycuda")
    try:
        api.init()
    except api.Error as error:
        raise Error(
            f"the CUDA driver found no usable device ({error}); check nvidia-smi and "
            "CUDA_VISIBLE_DEVICES"
        ) from None
    return api


@cache
def bindings() -> Any:
    """`cuda.bindings.driver`. Its functions return a status first, for `checked`."""
    pycuda()
    return _import("cuda.bindings.driver", "cuda-bindings")


def checked(what: str, returned: tuple[Any, ...]) -> Any:
    """The result of a call through `bindings`, if it has one."""
    status, *results = returned
    if status != bindings().CUresult.CUDA_SUCCESS:
        raise Error(f"the CUDA driver could not {what}: {status.name}")
    return results[0] if results else None


def require_device(index: int) -> None:
    """Raises unless the GPU exists. It makes no context, which would take memory there."""
    count: int = pycuda().Device.count()
    if not 0 <= index < count:
        raise Error(
            f"the CUDA driver has no device {index}, since it sees {count}; check nvidia-smi and "
            "CUDA_VISIBLE_DEVICES"
        )


def architecture(index: int = 0) -> str:
    """A GPU's architecture, such as `sm_90`."""
    require_device(index)
    return "sm_{}{}".format(*pycuda().Device(index).compute_capability())


class Gpu:
    """A device, with its primary context and the one stream that all of our work goes to.

    Driver calls belong inside `with gpu:`, which makes the context current on this thread and
    turns pycuda's exceptions into `Error`. Afterwards the thread's own context is current again.
    """

    def __init__(self, index: int) -> None:
        require_device(index)
        self.api = pycuda()
        self.index = index
        self._inside: list[None] = []  # One item for each `with`. Its methods are atomic.
        self._closing = False
        self._owned: dict[int, list[Any]] = {}
        self._garbage: deque[int] = deque()
        self._exclusive = threading.Lock()
        self._near_captures: list[None] = []  # One item for each `despite_captures`.
        try:
            device = self.api.Device(index)
            self.name: str = device.name()
            self.capability: tuple[int, int] = device.compute_capability()
            self.total_memory: int = device.total_memory()
            self.max_blocks: int = device.get_attribute(self.api.device_attribute.MAX_GRID_DIM_X)
            self._context = device.retain_primary_context()
        except self.api.Error as error:
            raise Error(f"cannot open {self} ({error}); check nvidia-smi") from None
        with self:
            # A blocking stream: it and the default stream, which PyTorch uses, wait for each other.
            self.stream = self.api.Stream()
            self._capture_stream = self.api.Stream(_NON_BLOCKING)
        # pycuda can destroy an object only on the context's first thread, and at exit other
        # libraries may be using the context still. So this object is leaked on purpose.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        atexit.register(self._close)

    def __str__(self) -> str:
        return f"cuda:{self.index}"

    @property
    def simulated(self) -> bool:
        """Whether a stand-in driver runs the kernels on the CPU."""
        return "simulat" in self.name.lower()

    def __enter__(self) -> None:
        self._inside.append(None)
        try:
            if self._closing and threading.current_thread().daemon:
                raise SystemExit  # It ends the thread quietly.
            self._context.push()
        except BaseException as error:
            self._inside.pop()
            self._translate(error)
            raise

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        try:
            self._context.pop()
        finally:
            self._inside.pop()
        if error is not None:
            self._translate(error)

    def synchronize(self) -> None:
        with self:
            self.stream.synchronize()

    def wait_for_all_streams(self) -> bool:
        """Returns False at once if we know of a capture, since the wait would end it."""
        if self._near_captures or not self._exclusive.acquire(blocking=False):
            return False
        try:
            with self:
                self.api.Context.synchronize()
        finally:
            self._exclusive.release()
            self.discard()
        return True

    def seconds(self, work: Callable[[], object]) -> float:
        """The time between events in the stream before and after `work`."""
        with self:
            start, end = self.api.Event(), self.api.Event()
            try:
                start.record(self.stream)
                work()
                end.record(self.stream)
                end.synchronize()
                return end.time_since(start) * 1e-3
            finally:
                del start, end  # While the context is current, even if a traceback keeps the frame.

    def own(self, resource: Any, destroy: Callable[[Any], object] | None = None) -> int:
        """Keep a driver object until `discard` gets the result. pycuda's free themselves."""
        entry = [resource, destroy]
        self._owned[id(entry)] = entry
        return id(entry)

    def own_for(
        self, user: object, resource: Any, destroy: Callable[[Any], object] | None = None
    ) -> None:
        """Keep a driver object as long as `user` lives."""
        weakref.finalize(user, self.discard, self.own(resource, destroy)).atexit = False

    def discard(self, *keys: int) -> None:
        """Destroy objects, or have that done after a capture. Any finalizer may call this."""
        self._garbage.extend(keys)
        while self._garbage and not self._closing and self._exclusive.acquire(blocking=False):
            try:
                # After a fault or a fork the driver refuses everything, and nothing can be freed.
                with contextlib.suppress(Error):
                    self._destroy([self._garbage.popleft() for _ in range(len(self._garbage))])
            finally:
                self._exclusive.release()

    @contextlib.contextmanager
    def capture_stream(self) -> Generator[Any]:
        """The stream to capture on. Freeing waits meanwhile, since it would break the capture."""
        try:
            with self._exclusive:
                yield self._capture_stream
        finally:
            self.discard()

    @contextlib.contextmanager
    def despite_captures(self) -> Generator[None]:
        """Lets this thread allocate, free and wait, which would otherwise end a user's capture."""
        driver = bindings()
        exchange = driver.cuThreadExchangeStreamCaptureMode
        relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        usual = checked("set the rules for captures", exchange(relaxed))
        self._near_captures.append(None)
        try:
            yield
        finally:
            self._near_captures.pop()
            exchange(usual)

    def _destroy(self, keys: list[int]) -> None:
        with self, self.despite_captures():
            self.stream.synchronize()
            for key in keys:
                resource, destroy = self._owned.pop(key)
                if destroy is not None:
                    destroy(resource)
                del resource

    def _translate(self, error: BaseException) -> None:
        if isinstance(error, self.api.MemoryError):
            raise Error(f"{self} is out of memory ({error}); free some of it") from None
        if isinstance(error, self.api.Error):
            raise Error(
                f"{self} failed ({error}); after a fault in a kernel, or in a forked child, only a "
                "new process can use it"
            ) from None

    def _close(self) -> None:
        """At exit, wait for threads to leave the context. pycuda aborts if it is still pushed."""
        self._closing = True
        deadline = time.monotonic() + _EXIT_PATIENCE_SECONDS
        while self._inside and time.monotonic() < deadline:
            time.sleep(0.001)


_gpus: dict[int, Gpu] = {}
_opening = threading.Lock()


def open_gpu(index: int) -> Gpu:
    """A process has one `Gpu` for each device."""
    if index not in _gpus:
        with _opening:
            if index not in _gpus:
                _gpus[index] = Gpu(index)
    return _gpus[index]
