"""Tilewright compiles ONNX models to native code. docs/python-api.md describes these names."""

import importlib
from typing import TYPE_CHECKING

from tilewright.errors import Error
from tilewright.runtime import tensor_cache
from tilewright.runtime.detach import detach_params
from tilewright.runtime.execution.graph_module import CudaGraphModule, DebugGraphModule, GraphModule
from tilewright.runtime.execution.state import State
from tilewright.runtime.host.threads import num_threads
from tilewright.runtime.load import load_module
from tilewright.runtime.module import Module
from tilewright.runtime.params import load_param_dict, save_param_dict
from tilewright.runtime.registry import get_global_func, register_func
from tilewright.runtime.tensors.device import Device, cpu, cuda, device, enabled
from tilewright.runtime.tensors.tensor import Tensor, empty, from_dlpack, tensor
from tilewright.runtime.vm import VirtualMachine

if TYPE_CHECKING:
    from tilewright import llm, ort, rpc
    from tilewright.compiler.driver import build, compile
    from tilewright.custom_operators import register_operator
    from tilewright.ort import InferenceSession
    from tilewright.tools.tuning import tune

__all__ = [
    "CudaGraphModule",
    "DebugGraphModule",
    "Device",
    "Error",
    "GraphModule",
    "InferenceSession",
    "Module",
    "State",
    "Tensor",
    "VirtualMachine",
    "build",
    "compile",
    "cpu",
    "cuda",
    "detach_params",
    "device",
    "empty",
    "enabled",
    "from_dlpack",
    "get_global_func",
    "llm",
    "load_module",
    "load_param_dict",
    "num_threads",
    "ort",
    "register_func",
    "register_operator",
    "rpc",
    "save_param_dict",
    "tensor",
    "tensor_cache",
    "tune",
]

_IMPORTED_LATE = {
    "InferenceSession": "ort",
    "build": "compiler.driver",
    "compile": "compiler.driver",
    "register_operator": "custom_operators",
    "tune": "tools.tuning",
}


def __getattr__(name: str) -> object:
    """Imports the compiler on first use, so that a deployed process never loads xDSL or ONNX."""
    if name in ("llm", "ort", "rpc"):
        return importlib.import_module(f"tilewright.{name}")
    if name in _IMPORTED_LATE:
        return getattr(importlib.import_module(f"tilewright.{_IMPORTED_LATE[name]}"), name)
    raise AttributeError(f"module 'tilewright' has no attribute '{name}'")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
