"""All that a session can ask of the process that holds its modules and tensors."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tilewright.runtime import tensor_cache
from tilewright.runtime.execution.executor import Executor, Key
from tilewright.runtime.execution.functions import Function, FunctionSet
from tilewright.runtime.host.cpus import host_target
from tilewright.runtime.host.features import host_architecture
from tilewright.runtime.load import load_module
from tilewright.runtime.module import Module
from tilewright.runtime.registry import get_global_func
from tilewright.runtime.rpc.uploads import Uploads
from tilewright.runtime.tensors.cuda.driver import architecture
from tilewright.runtime.tensors.device import Device, usable
from tilewright.runtime.tensors.tensor import Tensor, empty, host_array, tensor
from tilewright.runtime.vm import VirtualMachine


class Service:
    def __init__(self, root: Path, upload_limit: int | None = None) -> None:
        self.uploads = uploads = Uploads(root, upload_limit)
        self.operations: dict[str, Function] = {
            "begin_upload": uploads.begin,
            "append_upload": uploads.append,
            "finish_upload": uploads.finish,
            "remove": uploads.remove,
            "load_module": self._load_module,
            "get_function": self._get_function,
            "target": _target,
            "exists": _exists,
            "tensor": tensor,
            "empty": empty,
            "numpy": _numpy,
            "copyfrom": _copyfrom,
            "call": _call,
            "run_executor": _run_executor,
            "time_evaluator": FunctionSet.time_evaluator,
            "inputs": _inputs,
            "outputs": _outputs,
            "run": Module.run,
            "get_source": Module.get_source,
            "virtual_machine": _virtual_machine,
            "as_text": VirtualMachine.as_text,
        }

    def _load_module(self, name: object) -> Module:
        return load_module(self.uploads.require(name))

    def _get_function(self, name: str) -> Function:
        function = get_global_func(name)
        return self._load_tensor_cache if function is tensor_cache.load else function

    def _load_tensor_cache(self, path: str, *device: Any, **more: Any) -> None:
        """A checkpoint is often too large to upload, so it may also be one of the server's own."""
        tensor_cache.load(self.uploads.find(path) or path, *device, **more)


def _target(device: Device) -> str:
    if usable(device).kind == "cpu":
        return host_target()
    return f"cuda -arch={architecture(device.index)} -host={host_architecture()}-linux-gnu"


def _exists(device: Device) -> bool:
    return device.exist


def _numpy(source: Tensor) -> object:
    return host_array(source, "the tensor")  # Sending it is the copy.


def _copyfrom(target: Tensor, source: object) -> None:
    target.copyfrom(source)


def _call(function: Function, arguments: Sequence[object], keywords: Mapping[str, object]) -> Any:
    return function(*arguments, **keywords)


def _run_executor(executor: Executor, outputs: Sequence[Key]) -> dict[Key, Tensor]:
    executor.run()
    return {key: executor.get_output(key) for key in outputs}


def _inputs(lib: Module) -> object:
    return lib.inputs


def _outputs(lib: Module) -> object:
    return lib.outputs


def _virtual_machine(lib: Module, device: Device | None, stepping: bool) -> VirtualMachine:
    return VirtualMachine(lib, device, stepping=stepping)
