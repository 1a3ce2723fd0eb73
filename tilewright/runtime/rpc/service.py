"""All that a session can ask of the process that holds its modules and tensors."""

from collections.abc import Mapping, Sequence
from functools import partial
from operator import attrgetter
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
            "exists": attrgetter("exist"),
            "tensor": tensor,
            "empty": empty,
            "numpy": partial(host_array, what="the tensor"),  # Sending it is the copy.
            "copyfrom": _copyfrom,
            "call": _call,
            "run_executor": _run_executor,
            "time_evaluator": FunctionSet.time_evaluator,
            "module_target": attrgetter("target"),
            "inputs": attrgetter("inputs"),
            "outputs": attrgetter("outputs"),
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
        """`path` names an upload or, as checkpoints are often large, a folder on the server."""
        tensor_cache.load(self.uploads.find(path) or path, *device, **more)


def _target(device: Device) -> str:
    if usable(device).kind == "cpu":
        return host_target()
    return f"cuda -arch={architecture(device.index)} -host={host_architecture()}-linux-gnu"


def _copyfrom(target: Tensor, source: object) -> None:
    target.copyfrom(source)


def _call(function: Function, arguments: Sequence[object], keywords: Mapping[str, object]) -> Any:
    return function(*arguments, **keywords)


def _run_executor(executor: Executor, outputs: Sequence[Key]) -> dict[Key, Tensor]:
    executor.run()
    return {key: executor.get_output(key) for key in outputs}


def _virtual_machine(lib: Module, device: Device | None, stepping: bool) -> VirtualMachine:
    return VirtualMachine(lib, device, stepping=stepping)
