"""The standard `onnx.backend` interface, as a class and as the functions of this module."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, cast

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from tilewright.compiler import driver
from tilewright.dtypes import Array
from tilewright.errors import Error
from tilewright.runtime.module import Module
from tilewright.runtime.tensors.device import enabled

__all__ = [
    "Backend",
    "BackendRep",
    "is_compatible",
    "prepare",
    "run_model",
    "run_node",
    "supports_device",
]

_TARGETS = {"CPU": "llvm", "CPU:0": "llvm", "CUDA": "cuda", "CUDA:0": "cuda"}
_OPTIONS = ("target", "input_shapes", "opt_level")


def _by_name(names: Sequence[str], inputs: Any) -> Mapping[str, Any]:
    if isinstance(inputs, Mapping):
        return cast(Mapping[str, Any], inputs)
    listed = cast(Sequence[Any], inputs) if isinstance(inputs, list | tuple) else [inputs]
    if len(listed) != len(names):
        raise Error(f"expected the {len(names)} inputs {list(names)}, but got {len(listed)}")
    return dict(zip(names, listed, strict=True))


def _described(name: str, value: Any) -> onnx.ValueInfoProto:
    try:
        x = np.asarray(value)
        code = helper.np_dtype_to_tensor_dtype(x.dtype.newbyteorder("="))
    except ValueError as error:
        raise Error(f"input {name!r} is not an array of one of ONNX's types: {error}") from error
    return helper.make_tensor_value_info(name, code, x.shape)


class BackendRep(base.BackendRep):
    """A compiled model. `module` is what `tw.compile` gave."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self._outputs = base.namedtupledict("Outputs", [x.name for x in module.outputs])

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Array, ...]:
        """`inputs` is a list in the model's order, a dict or one array.

        The outputs can be indexed by position and by name.
        """
        names = [x.name for x in self.module.inputs]
        return self._outputs(*self.module.run(_by_name(names, inputs)))  # pyright: ignore


class Backend(base.Backend):
    """The keywords `target`, `input_shapes` and `opt_level` go to `tw.compile`.

    Others are ignored, since ONNX's test runner passes its tolerances the same way.
    """

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device in _TARGETS and enabled(_TARGETS[device])

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        """Whether the model compiles. The compile cache keeps the result for `prepare`."""
        try:
            cls.prepare(model, device, **kwargs)
        except Error:
            return False
        return True

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> BackendRep:
        if device not in _TARGETS:
            raise Error(f"the device {device!r} is not supported; it can be 'CPU' or 'CUDA'")
        options: dict[str, Any] = {"target": _TARGETS[device]}
        options |= {name: kwargs[name] for name in _OPTIONS if name in kwargs}
        return BackendRep(driver.compile(model, **options))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype[Any], tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Array, ...]:
        """Run one node at `opset_version`, by default the newest. Its outputs are inferred."""
        opset = kwargs.get("opset_version", onnx.defs.onnx_opset_version())
        if not (isinstance(cast(object, node), onnx.NodeProto) and isinstance(opset, Integral)):
            raise Error("run_node takes an onnx.NodeProto, and an integer for opset_version")
        given = _by_name(list(filter(None, node.input)), inputs)
        described = [_described(name, x) for name, x in given.items()]
        arrays = {name: np.asarray(x) for name, x in given.items()}
        outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
        versions = {node.domain: 1, "": int(opset)}
        model = helper.make_model(
            helper.make_graph([node], node.op_type, described, outputs),
            opset_imports=[helper.make_opsetid(*entry) for entry in versions.items()],
        )
        return cls.run_model(model, arrays, device, **kwargs)


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
