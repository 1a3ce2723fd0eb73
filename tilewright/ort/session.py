"""`InferenceSession`, as ONNX Runtime has it, for programs that run without ONNX Runtime."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

from tilewright.compiler.driver import checked_shapes
from tilewright.dtypes import Array
from tilewright.errors import Error
from tilewright.onnx_files.inputs import DeclaredInput
from tilewright.ort.builds import Builds, Shapes, inputs_of
from tilewright.ort.options import SessionOptions
from tilewright.runtime.arguments import whole
from tilewright.runtime.files.paths import as_path, is_library
from tilewright.runtime.host.interrupts import stopped_by
from tilewright.runtime.load import load_module
from tilewright.runtime.module import Module
from tilewright.runtime.native.abi import MAX_THREADS
from tilewright.runtime.program.listing import as_declared, format_expr
from tilewright.runtime.program.program import Expr, Function, TensorInfo
from tilewright.runtime.tensors.device import enabled
from tilewright.runtime.tensors.weights import some_of

_Provider: TypeAlias = str | tuple[str, Mapping[str, Any]]

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_TARGETS = {_CUDA: "cuda", _CPU: "llvm"}
_TYPE_NAMES = {"float32": "float", "float64": "double"}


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


def get_device() -> str:
    return "GPU" if enabled("cuda") else "CPU"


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
            warnings.warn(f"the provider {name!r} is not available, and is skipped", stacklevel=4)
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


def _declared_arg(declared: DeclaredInput) -> NodeArg:
    """For an input that the first module does not take."""
    from onnx import TensorProto

    kind = f"tensor({TensorProto.DataType.Name(declared.element_type).lower()})"  # pyright: ignore
    return NodeArg(declared.name, kind, list(declared.shape))


def _overridden(declared: DeclaredInput, options: object) -> tuple[int | str | None, ...]:
    """An input's shape, with the sizes that the options give to its open dimensions."""
    if not isinstance(options, SessionOptions):
        return declared.shape
    return tuple(
        own
        if isinstance(own, int)
        else options.sizes_by_name.get(
            dim.name, options.sizes_by_denotation.get(dim.denotation.lower(), own)
        )
        for own, dim in zip(declared.shape, declared.dimensions or (), strict=True)
    )


def _check_terminate(run_options: object) -> None:
    if getattr(run_options, "terminate", False):
        raise Error("the run was stopped by RunOptions.terminate; set that to False to run again")


class InferenceSession:
    """Compiles a model, or loads a `.so` or `.tar`. `module` is the `tw.Module` behind it."""

    module: Module

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes,
        sess_options: object = None,
        providers: Sequence[_Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        *,
        input_shapes: Mapping[str, Sequence[int | str | None] | None] | None = None,
        **_: object,
    ) -> None:
        self._model, self._options = path_or_bytes, sess_options or SessionOptions()
        self._threads = whole(getattr(sess_options, "intra_op_num_threads", 0), "a thread count")
        if not 0 <= self._threads <= MAX_THREADS:
            raise Error(f"intra_op_num_threads is {self._threads}; use 0 to {MAX_THREADS}")
        is_path = isinstance(path_or_bytes, str | os.PathLike)
        self._loaded = is_path and is_library(as_path(path_or_bytes))
        if self._loaded and input_shapes:
            raise Error(f"{path_or_bytes!s} is compiled already; leave out input_shapes")
        self._declared = [] if self._loaded else inputs_of(path_or_bytes)
        given = checked_shapes(input_shapes)
        shapes: Shapes = {x.name: _overridden(x, sess_options) for x in self._declared}
        fixed = (x for x in self._declared if shapes[x.name] != x.shape and not x.has_default)
        self._shapes = {x.name: shapes[x.name] for x in fixed} | given
        self._default_shapes = {x.name: (shapes | given)[x.name] for x in self._defaults()}
        self._provider = ""
        self._use(providers, provider_options)

    def _defaults(self) -> list[DeclaredInput]:
        return [x for x in self._declared if x.has_default]

    def _use(
        self, providers: Sequence[_Provider] | None, options: Sequence[Mapping[str, Any]] | None
    ) -> None:
        if (provider := _choose_provider(providers, options)) == self._provider:
            return
        if self._loaded:
            self.module = module = self._load()
            self._run = module.run
        else:
            builds = Builds(
                self._model,
                self._declared,
                _TARGETS[provider],
                self._threads,
                self._shapes,
                self._default_shapes,
            )
            self.module, self._run = builds.first, builds.run
        self._provider = provider
        self._positions = {info.name: n for n, info in enumerate(self.module.outputs)}

    def _load(self) -> Module:
        module = load_module(as_path(self._model))
        module.runner.threads = self._threads
        names = {dim for info in module.inputs for dim in _node_arg(info).shape}
        if isinstance(self._options, SessionOptions) and (
            fixed := names & self._options.sizes_by_name.keys()
        ):
            raise Error(
                f"{self._model!s} is compiled already, so its dimension {min(map(str, fixed))!r} "
                "cannot be fixed; leave out the override, or open the ONNX model"
            )
        return module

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
        if run_options is None:
            outputs = self._run(input_feed)
        else:
            _check_terminate(run_options)
            with stopped_by(partial(_check_terminate, run_options)):
                outputs = self._run(input_feed)
        return [outputs[self._positions[x]] for x in output_names] if output_names else outputs

    def get_inputs(self) -> list[NodeArg]:
        compiled = {x.name: x for x in self._described(lambda function: function.inputs)}
        inputs: list[NodeArg] = []
        for declared in self._declared:
            arg = compiled.pop(declared.name, None)
            if not declared.has_default:
                arg = arg or _declared_arg(declared)
                kind = f"optional({arg.type})" if declared.is_optional else arg.type
                inputs.append(NodeArg(arg.name, kind, arg.shape))
        return [*inputs, *compiled.values()]

    def get_outputs(self) -> list[NodeArg]:
        return self._described(lambda function: function.outputs)

    def _described(self, tensors: Callable[[Function], Sequence[TensorInfo]]) -> list[NodeArg]:
        """As in ONNX Runtime, a tensor of unknown rank has the shape `[]`."""
        main = self.module.signature
        forms = zip(*(tensors(x.function) for x in (main, *main.others)), strict=True)
        return [
            _node_arg(
                x if all(len(y.shape) == len(x.shape) for y in rest) else replace(x, shape=())
            )
            for x, *rest in forms
        ]

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The initializers that a run may feed, since the model also lists them as inputs."""
        return list(map(_declared_arg, self._defaults()))

    def get_providers(self) -> list[str]:
        return [_CUDA if self.module.device.kind == "cuda" else _CPU]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {name: {"device_id": "0"} if name == _CUDA else {} for name in self.get_providers()}

    def set_providers(
        self,
        providers: Sequence[_Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        """Compiles the model again, if that moves it to another device."""
        self._use(providers, provider_options)

    def get_session_options(self) -> Any:
        return self._options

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
