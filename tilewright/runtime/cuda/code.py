"""A program's kernels, which are loaded on a GPU when they first run there, and its host code."""

import re
import threading
from dataclasses import dataclass, replace
from typing import Any

from tilewright.errors import Error
from tilewright.runtime.cpu.code import Code, Symbols
from tilewright.runtime.host.features import architecture, host_architecture
from tilewright.runtime.program import program as vm
from tilewright.runtime.program.artifact import Artifact
from tilewright.runtime.tensors.cuda.driver import Gpu, bindings, checked


def has_host_code(artifact: Artifact) -> bool:
    """Whether this machine can run the host program natively. If not, Python steps through it."""
    return bool(artifact.host) and architecture(artifact.machine.triple) == host_architecture()


@dataclass(frozen=True)
class Loaded:
    """The kernels on one GPU."""

    functions: dict[str, Any]
    """pycuda's function for each launch, by its symbol."""
    module: int
    """The driver's handle, or 0 if there are no kernels."""


class CudaCode:
    """Code without weights, so a module and its `remove_params()` can share it."""

    def __init__(self, artifact: Artifact, symbols: Symbols | None = None) -> None:
        """`symbols` stands for a library in which the host program is already linked."""
        self.program = artifact.program
        native = has_host_code(artifact)
        self.host = Code(replace(artifact, code=artifact.host), symbols) if native else None
        self._machine = artifact.machine
        self._cubin = artifact.code
        self._ptx = artifact.support
        self._loaded: dict[Gpu, Loaded] = {}
        self._lock = threading.Lock()

    def on(self, gpu: Gpu) -> Loaded:
        """Valid as long as this object lives."""
        with self._lock:
            if gpu not in self._loaded:
                self._loaded[gpu] = self._load(gpu)
            return self._loaded[gpu]

    def _load(self, gpu: Gpu) -> Loaded:
        image = self._image(gpu)
        launches = [launch for kernel in self.program.kernels for launch in kernel.launches()]
        if not launches:
            return Loaded({}, 0)
        with gpu:
            try:
                module = gpu.api.module_from_buffer(image)
            except gpu.api.MemoryError:
                raise
            except gpu.api.Error as error:
                raise self._refusal(gpu, image, error) from None
            # pycuda unloads a module with its last function, so those must go in the context too.
            functions: dict[str, Any] = {}
            gpu.own_for(self, (module, functions), lambda owned: owned[1].clear())
            functions.update({x.symbol: module.get_function(x.symbol) for x in launches})
            attribute = gpu.api.function_attribute.MAX_DYNAMIC_SHARED_SIZE_BYTES
            for symbol, _, size in (x for x in launches if x.shared_bytes):
                try:
                    functions[symbol].set_attribute(attribute, size)
                except gpu.api.LogicError:
                    raise Error(
                        f"a kernel needs {size} bytes of shared memory, which is more than {gpu} "
                        f"({gpu.name}) has; {_compile_for(gpu)}"
                    ) from None
            return Loaded(functions, self._handle(gpu, functions) if self.host else 0)

    def _handle(self, gpu: Gpu, functions: dict[str, Any]) -> int:
        """pycuda hides a module's handle. So one launch is captured, but not run, to ask it."""
        steps = (step for function in self.program.functions for step in vm.walk(function.body))
        call = next(step for step in steps if isinstance(step, vm.Call) and step.grids)
        symbol, threads, _ = self.program.kernels[call.kernel].launches()[0]
        arguments = bytes(8 * (len(call.tensors) + len(call.dims)))
        driver = bindings()
        with gpu.capture_stream() as stream:
            # Any other mode would forbid calls that a finalizer or another thread makes meanwhile.
            mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
            checked("begin a capture", driver.cuStreamBeginCapture(stream.handle, mode))
            try:
                functions[symbol]._launch_kernel((1,), (threads,), arguments, 0, stream)
            finally:  # Also after a failure, or the stream could never be used again.
                graph = checked("end a capture", driver.cuStreamEndCapture(stream.handle))
        try:
            (node,) = checked("list a graph", driver.cuGraphGetNodes(graph, 1))
            launch = checked("describe a launch", driver.cuGraphKernelNodeGetParams(node))
            return int(checked("find a kernel's module", driver.cuFuncGetModule(launch.func)))
        finally:
            driver.cuGraphDestroy(graph)

    def _image(self, gpu: Gpu) -> bytes:
        """The cubin for its own GPU generation, or else the PTX, which the driver compiles."""
        if match := re.fullmatch(r"sm_(\d+)(\d)([af]?)", self._machine.gpu):
            wanted, suffix = (int(match[1]), int(match[2])), match[3]
            later = gpu.capability > wanted and suffix != "a"
            if gpu.capability == wanted or (later and gpu.capability[0] == wanted[0]):
                return self._cubin
            if later and not suffix and self._ptx:
                return self._ptx.rstrip(b"\0") + b"\0"
        raise Error(
            f"the code was compiled for {self._machine.gpu}, but {gpu} ({gpu.name}) is "
            f"{_architecture(gpu)}; {_compile_for(gpu)}"
        )

    def _refusal(self, gpu: Gpu, image: bytes, error: Exception) -> Error:
        major, tens = divmod(gpu.api.get_driver_version(), 1000)
        minor = tens // 10
        release = image is not self._cubin and re.search(rb"release (\d+)\.(\d+)", image)
        if release and (wanted := (int(release[1]), int(release[2]))) > (major, minor):
            return Error(
                f"the driver must compile this {self._machine.gpu} code's PTX for {gpu} "
                f"({gpu.name}), but it is for CUDA {major}.{minor}, and the PTX is from CUDA "
                f"{wanted[0]}.{wanted[1]}; update the driver, or {_compile_for(gpu)}"
            )
        return Error(
            f"{gpu} ({gpu.name}) cannot load the code for {self._machine.gpu} ({error}); "
            "update the driver, or compile on this machine with the target 'cuda'"
        )


def _architecture(gpu: Gpu) -> str:
    return "sm_{}{}".format(*gpu.capability)


def _compile_for(gpu: Gpu) -> str:
    return f"compile it with the target 'cuda -arch={_architecture(gpu)}'"
