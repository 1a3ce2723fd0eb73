"""Stream capture: many launches as one CUDA graph."""

from collections.abc import Callable
from typing import Any

from tilewright.runtime.tensors.cuda.driver import Gpu, bindings, checked


class Graph:
    """Replays launches with the grids and arguments of their capture. Use it in `with gpu:`."""

    def __init__(self, gpu: Gpu, launch_all: Callable[[Any], None]) -> None:
        """`launch_all` gets the stream to launch on. Nothing runs yet."""
        self._driver = driver = bindings()
        # Any other mode would forbid calls that a finalizer or another thread may make meanwhile.
        mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        graph = None
        try:
            with gpu.capture_stream() as stream:
                handle = driver.CUstream(stream.handle)
                checked("begin a capture", driver.cuStreamBeginCapture(handle, mode))
                try:
                    launch_all(stream)
                finally:  # Also after a failure, or the stream could never be used again.
                    status, graph = driver.cuStreamEndCapture(handle)
            checked("end a capture", (status,))
            self._graph = checked("instantiate a graph", driver.cuGraphInstantiate(graph, 0))
        finally:
            if graph is not None and int(graph):
                driver.cuGraphDestroy(graph)
        gpu.own_for(self, self._graph, driver.cuGraphExecDestroy)
        self._stream = driver.CUstream(gpu.stream.handle)

    def launch(self) -> None:
        checked("launch a graph", self._driver.cuGraphLaunch(self._graph, self._stream))
