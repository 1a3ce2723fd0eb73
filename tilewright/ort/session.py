"""ONNX Runtime's names, so that a script switches with `from tilewright import ort`."""

from __future__ import annotations

import logging
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property, partial
from typing import Any, TypeAlias

from tilewright.compiler import driver
from tilewright.dtypes import Array
from tilewright.errors import Error
from tilewright.runtime.arguments import whole
from tilewright.runtime.files.paths import as_path, is_library
from tilewright.runtime.host.threads import limited_to
from tilewright.runtime.load import load_module
from tilewright.runtime.module import Module
from tilewright.runtime.native.abi import MAX_THREADS
from tilewright.runtime.program.listing import as_declared, format_expr
from tilewright.runtime.program.program import Expr, TensorInfo
from tilewright.runtime.tensors.device import enabled
from tilewright.runtime.tensors.weights import some_of

_Provider: TypeAlias = str | tuple[str, Mapping[str, Any]]

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_TARGETS = {_CUDA: "cuda", _CPU: "llvm"}
_TYPE_NAMES = {"float32": "float", "float64": "double"}


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class SessionOptions:
    """Only `intra_op_num_threads` has an effect. Any other attribute may be set, and has none."""

    intra_op_num_threads: int = 0

    def add_session_config_entry(self, key: str, value: str) -> None:
        """Has no effect, since the keys are ONNX Runtime's own."""


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


def get_available_providers() -> list[str]:
    return [name for name, target in _TARGETS.items() if enabled(target)]


def _choose_provider(
    providers: Sequence[_Provider] | None, options: Sequence[Mapping[str, Any]] | None
) -> str:
    """The first available provider. As in ONNX Runtime, the CPU is the last resort."""
    if isinstance(providers, str):
        raise Error(f"providers must be a list, as in [{providers!r}]")
    for position, provider in enumerate(providers or ()):
        beside = options[position] if options and position < len(options) else dict[str, Any]()
        name, settings = (provider, beside) if isinstance(provider, str) else provider
        if name not in _TARGETS or not enabled(_TARGETS[name]):
            warnings.warn(f"the provider {name!r} is not available, and is skipped", stacklevel=3)
        elif str(settings.get("device_id", 0)) != "0":
            raise Error("a session runs on the first GPU; choose that with CUDA_VISIBLE_DEVICES")
        else:
            return name
    return _CPU


def _node_arg(info: TensorInfo) -> NodeArg:
    def dimension(dim: Expr) -> int | str | None:
        if isinstance(dim, int):
            return dim
        return None if "?" in str(dim) else as_declared(format_expr(dim))

    kind = f"tensor({_TYPE_NAMES.get(info.dtype, info.dtype)})"
    return NodeArg(info.name, kind, list(map(dimension, info.shape)))


# The remedy in every error about dimensions that the compiler held equal.
_UNTIE = "compile with None for"


class InferenceSession:
    """Compiles a model, or loads a `.so` or `.tar`. `module` is the `tw.Module` behind it."""

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes,
        sess_options: object = None,
        providers: Sequence[_Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        *,
        input_shapes: Mapping[str, Sequence[int | str | None]] | None = None,
        **_: object,
    ) -> None:
        self._model = path_or_bytes
        threads = whole(getattr(sess_options, "intra_op_num_threads", 0), "a thread count")
        if not 0 <= threads <= MAX_THREADS:
            raise Error(f"intra_op_num_threads is {threads}; use 0 to {MAX_THREADS}")
        target = _TARGETS[_choose_provider(providers, provider_options)]
        if target == "llvm" and threads:
            target += f" -num-cores={threads}"
        self._compile = limited_to(threads)(partial(driver.compile, path_or_bytes, target))
        is_path = isinstance(path_or_bytes, str | os.PathLike)
        self._loaded = is_path and is_library(as_path(path_or_bytes))
        if is_path and self._loaded and not input_shapes:
            self.module = load_module(path_or_bytes)
        elif self._loaded:
            raise Error(f"{path_or_bytes!s} is compiled already; leave out input_shapes")
        else:
            self.module = self._compile(input_shapes, equal_by_name=False)
        self.module.runner.threads = threads
        self._positions = {info.name: n for n, info in enumerate(self.module.outputs)}

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: object = None,
    ) -> list[Array]:
        """The named outputs in that order, or with `None` all of them. All are computed."""
        if isinstance(output_names, str):
            raise Error(f"output_names must be a list, as in [{output_names!r}]")
        for name in output_names or ():
            if name not in self._positions:
                raise Error(f"there is no output {name!r}; use {some_of(list(self._positions))}")
        try:
            outputs = self.module.run(input_feed)
        except Error as error:
            if self._loaded or _UNTIE not in str(error):
                raise
            outputs = self._untied.run(input_feed)
        return [outputs[self._positions[x]] for x in output_names] if output_names else outputs

    def get_inputs(self) -> list[NodeArg]:
        return list(map(_node_arg, self.module.inputs))

    def get_outputs(self) -> list[NodeArg]:
        return list(map(_node_arg, self.module.outputs))

    def get_providers(self) -> list[str]:
        return [_CUDA if self.module.device.kind == "cuda" else _CPU]

    def get_modelmeta(self) -> ModelMetadata:
        if self._loaded:
            raise Error("a library does not keep the model's metadata; open the ONNX model for it")
        from tilewright.frontend.model.loading import load

        model = load(self._model).model
        return ModelMetadata(
            model.producer_name,
            model.graph.name,
            model.graph.doc_string,
            model.domain,
            model.doc_string,
            model.model_version,
            {entry.key: entry.value for entry in model.metadata_props},
        )

    @cached_property
    def _untied(self) -> Module:
        """The model with no two dimensions held equal, which may take far longer to compile."""
        logging.getLogger("tilewright.ort").warning(
            "compiling the model again, since its inputs differ in dimensions that it held equal; "
            "to compile it once, give those dimensions None in input_shapes"
        )
        shapes = {
            info.name: [dim if isinstance(dim, int) else None for dim in info.shape]
            for info in self.module.inputs
        }
        module = self._compile(shapes)
        module.runner.threads = self.module.runner.threads
        return module
