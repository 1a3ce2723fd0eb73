"""A program's kernels, which are loaded on a GPU when they first run there."""

import re
import threading
from typing import Any

from tilewright.errors import Error
from tilewright.runtime.program import program as vm
from tilewright.runtime.program.artifact import Artifact
from tilewright.runtime.tensors.cuda.driver import Gpu


class CudaCode:
    """Kernels without weights, so a module and its `remove_params()` can share them."""

    def __init__(self, artifact: Artifact) -> None:
        self.program = artifact.program
        steps = (step for function in self.program.functions for step in vm.walk(function.body))
        self.data_registers = {s.register for s in steps if isinstance(s, vm.ReadElement)}
        """The registers whose values are read from tensors."""
        self._machine = artifact.machine
        self._cubin = artifact.code
        self._ptx = artifact.support
        self._functions: dict[Gpu, dict[str, Any]] = {}
        self._lock = threading.Lock()

    def functions(self, gpu: Gpu) -> dict[str, Any]:
        """pycuda's function for each launch, by its symbol. Valid as long as this object lives."""
        with self._lock:
            if gpu not in self._functions:
                self._functions[gpu] = self._load(gpu)
            return self._functions[gpu]

    def _load(self, gpu: Gpu) -> dict[str, Any]:
        image = self._image(gpu)
        launches = [launch for kernel in self.program.kernels for launch in kernel.launches()]
        if not launches:
            return {}
        with gpu:
            try:
                module = gpu.api.module_from_buffer(image)
            except gpu.api.MemoryError:
                raise
            except gpu.api.Error as error:
                raise Error(
                    f"{gpu} ({gpu.name}) cannot load the code for {self._machine.gpu} ({error}); "
                    "update the driver, or compile on this machine with the target 'cuda'"
                ) from None
            gpu.own_for(self, module)
            functions = {x.symbol: module.get_function(x.symbol) for x in launches}
            attribute = gpu.api.function_attribute.MAX_DYNAMIC_SHARED_SIZE_BYTES
            for launch in launches:
                if launch.shared_bytes:
                    functions[launch.symbol].set_attribute(attribute, launch.shared_bytes)
            return functions

    def _image(self, gpu: Gpu) -> bytes:
        """The cubin for its own GPU generation, or else the PTX, which the driver compiles."""
        if match := re.fullmatch(r"sm_(\d+)(\d)([af]?)", self._machine.gpu):
            wanted, suffix = (int(match[1]), int(match[2])), match[3]
            later = gpu.capability > wanted and suffix != "a"
            if gpu.capability == wanted or (later and gpu.capability[0] == wanted[0]):
                return self._cubin
            if later and not suffix and self._ptx:
                return self._ptx.rstrip(b"\0") + b"\0"
        own = "sm_{}{}".format(*gpu.capability)
        raise Error(
            f"the code was compiled for {self._machine.gpu}, but {gpu} ({gpu.name}) is {own}; "
            f"compile it with the target 'cuda -arch={own}'"
        )
