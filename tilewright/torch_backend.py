"""`torch.compile(model, backend="tilewright")`, through the `torch_dynamo_backends` entry point.

Dynamo gives us a graph whose arguments are the inputs, the weights and the dynamic sizes. It reuses
that graph for every module of the same class, each with its own weights. Folding and packing need
the weights' values, so we compile when the graph is called, once for each set of weights. Every
call then checks that the weights which were compiled in have not changed. Dynamo makes further
graphs for other shapes, and these share the packed weights.
"""

import importlib
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright import progress
from tilewright.compiler import driver
from tilewright.compiler.torch_export import exporting, onnx_file
from tilewright.compiler.torch_views import Views
from tilewright.errors import Error
from tilewright.runtime.arguments import flag
from tilewright.runtime.cuda.torch_calls import call_on_gpu
from tilewright.runtime.module import Module
from tilewright.runtime.tensors.cuda.driver import architecture
from tilewright.tools.memory_digest import memory_digest
from tilewright.tools.shared_weights import with_shared_weights

__all__ = ["backend"]

torch: Any = importlib.import_module("torch")

_OPTIONS = ("freeze", "opt_level", "target", "tuning_log")
# After this many changes a weight becomes an input, so that it causes no more compiles.
_RESTLESS = 2


def backend(
    graph: Any,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., list[Any]]:
    """`mode` chooses among the settings of PyTorch's own compiler, and has no effect here."""
    return _Graph(graph, dict(options or {}))


def _recorded_writes(weight: Any) -> object:
    """A cheap stamp, which misses writes by `.data`, NumPy, fused optimizers and batch norms."""
    return weight.data_ptr(), weight._version


def _contents(weight: Any) -> object:
    if not _is_in_host_memory(weight):
        weight = torch.empty(weight.shape, dtype=weight.dtype, device="cpu").copy_(weight)
    shape, strides, size = weight.shape, weight.stride(), weight.nbytes
    if size and not weight.is_contiguous():
        size = (1 + sum((n - 1) * step for n, step in zip(shape, strides))) * weight.itemsize
    return shape, strides, weight.dtype, memory_digest(weight.data_ptr(), size)


def _is_in_host_memory(weight: Any) -> bool:
    """Only plain tensors count, since a subclass's `data_ptr` need not point at its elements."""
    return weight.is_cpu and type(weight) in (torch.Tensor, torch.nn.Parameter)


def _reads_once(user: Any) -> bool:
    """Whether a node reads no element of its weights twice: a lookup, or a product with one row.

    Packing gains little for such weights, so passing them as inputs is cheaper than checking them.
    """
    if user.target is not torch.nn.functional.linear:
        return user.target is torch.nn.functional.embedding
    rows = user.meta["example_value"].shape[:-1]
    return all(isinstance(size, int) and size == 1 for size in rows)


def _sets_a_layer(node: Any) -> bool:
    """Whether a node is a float that a layer takes, as a norm does its epsilon."""
    return isinstance(node.meta.get("example_value"), torch.SymFloat) and any(
        getattr(user.target, "__name__", "") in vars(torch.nn.functional) or _sets_a_layer(user)
        for user in node.users
    )


@dataclass(frozen=True)
class _Variant:
    """The graph compiled for one set of weights. An integer here is an argument's position."""

    lib: Module
    inputs: list[int]
    stamp: Callable[[Any], object]
    """Maps a weight to a value, such as a checksum, that changes when the weight does."""
    weights: dict[int, tuple[Callable[[], Any], object]]
    """For each weight that is compiled in, a weak reference and its stamp at that time."""
    numbers: dict[int, Any]
    sizes: list[tuple[int, int, int]]
    """The position, axis and size of each dimension that Dynamo left open and the export fixed."""

    def is_for(self, args: Sequence[Any]) -> bool:
        return (
            all(weight() is args[at] for at, (weight, _) in self.weights.items())
            and all(args[at] == number for at, number in self.numbers.items())
            and all(args[at].shape[axis] == size for at, axis, size in self.sizes)
        )

    def changed(self, args: Sequence[Any]) -> list[int]:
        return [at for at, (_, stamp) in self.weights.items() if self.stamp(args[at]) != stamp]

    @property
    def alive(self) -> bool:
        return all(weight() is not None for weight, _ in self.weights.values())


class _Graph:
    def __init__(self, graph: Any, options: dict[str, Any]) -> None:
        self._graph, self._options = graph, options
        self._held = (*graph.parameters(), *graph.buffers())
        """Weights that Dynamo put in the graph itself. They can only be compiled in."""
        self._variants: list[_Variant] = []
        self._changes, self._lock = Counter[int](), threading.Lock()
        nodes = graph.graph.find_nodes(op="placeholder")
        examples = [node.meta["example_value"] for node in nodes]
        self._weights = [
            at
            for at, node in enumerate(nodes)
            if isinstance(examples[at], torch.nn.Parameter)
            or node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
        ]
        self._read_once = {at for at in self._weights if all(map(_reads_once, nodes[at].users))}
        self._open = {
            (at, axis): str(size)
            for at, example in enumerate(examples)
            for axis, size in enumerate(getattr(example, "shape", ()))
            if isinstance(size, torch.SymInt)
        }
        places = {size: place for place, size in self._open.items()}
        self._sizes = {
            at: places[str(example)]
            for at, example in enumerate(examples)
            if isinstance(example, torch.SymInt) and str(example) in places
        }
        """For each integer argument that is a tensor's size, that tensor's position and axis."""
        self._settings = {
            at
            for at, node in enumerate(nodes)
            if node.meta["grapharg"].pass_arg_as_tensor and any(map(_sets_a_layer, node.users))
        }
        """Python floats that Dynamo passes as tensors, but that can only be compiled in."""
        self._views = Views(graph)
        (results,) = graph.graph.output_node().args
        values = [getattr(node, "meta", {}).get("example_value") for node in results]
        self._is_tensor = [isinstance(value, torch.Tensor) for value in values]
        self._has_gradient = torch.is_grad_enabled() and any(
            getattr(value, "requires_grad", False) for value in values
        )

    def __call__(self, *args: Any) -> list[Any]:
        if self._settings:  # A NumPy scalar has the `item` method that the graph calls.
            args = tuple(
                np.float64(x.item()) if at in self._settings else x for at, x in enumerate(args)
            )
        with self._lock:
            variant = self._variant(args)
        tensors = _call(variant.lib, [args[at] for at in variant.inputs])
        results = [x if is_tensor else x.item() for x, is_tensor in zip(tensors, self._is_tensor)]
        return self._views.restore(args, results)

    def _variant(self, args: Sequence[Any]) -> _Variant:
        known = (*args, *self._held)
        found = next((x for x in self._variants if x.is_for(known)), None)
        changed = found.changed(known) if found else []
        if found and not changed:
            return found
        self._changes.update(changed)
        self._variants = [x for x in self._variants if x is not found and x.alive]
        self._variants.append(self._compile(args))
        return self._variants[-1]

    @progress.working("compiling a PyTorch graph")
    @driver.collector_paused()
    def _compile(self, args: Sequence[Any]) -> _Variant:
        options = dict(self._options)
        if unknown := [name for name in options if name not in _OPTIONS]:
            raise Error(f"there is no option {unknown[0]!r}; use {', '.join(_OPTIONS)}")
        if self._has_gradient:
            raise Error(
                "Tilewright computes no gradients; call the model under torch.no_grad() or "
                "torch.inference_mode()"
            )
        tensors = [at for at, x in enumerate(args) if isinstance(x, torch.Tensor)]
        freeze = options.pop("freeze", None)
        frozen = [at for at in self._weights if self._changes[at] < _RESTLESS]
        stamp = _contents
        if freeze is None:
            # To check a weight on a GPU, every call would have to wait for the GPU.
            frozen = [at for at in frozen if _is_in_host_memory(args[at])]
            frozen = [at for at in frozen if at not in self._read_once]
        elif flag(freeze, "freeze"):
            # A tensor that was made in inference mode has no count of writes.
            frozen = [at for at in frozen if not args[at].is_inference()]
            stamp = _contents if any(x.is_inference() for x in self._held) else _recorded_writes
        else:
            frozen = []
        watched = {at: args[at] for at in frozen} | dict(enumerate(self._held, len(args)))
        # Stamp them before the export, so that the next call finds a write during the compile.
        weights = {at: (weakref.ref(x), stamp(x)) for at, x in watched.items()}
        inputs = [at for at in tensors if at not in frozen]
        if "target" not in options:
            gpus = [args[at].device.index for at in tensors if args[at].is_cuda]
            options["target"] = f"cuda -arch={architecture(gpus[0])}" if gpus else "llvm"
        with onnx_file(self._export(args, inputs, frozen)) as path:
            lib = with_shared_weights(driver.compile(path, **options))
        shapes = {at: info.shape for at, info in zip(inputs, lib.inputs, strict=True)}
        sizes = ((at, axis, shapes[at][axis]) for at, axis in self._open if at in shapes)
        return _Variant(
            lib,
            inputs,
            stamp,
            weights,
            {at: x for at, x in enumerate(args) if at not in tensors and at not in self._sizes},
            [(at, axis, size) for at, axis, size in sizes if isinstance(size, int)],
        )

    def _export(self, args: Sequence[Any], inputs: list[int], frozen: list[int]) -> Any:
        """Exports the graph with the `frozen` weights bound, so that it takes only `inputs`."""
        graph, sizes = self._graph, self._sizes
        names = [str(node.target) for node in graph.graph.find_nodes(op="placeholder")]

        class Bound(torch.nn.Module):
            def forward(self: Any, *tensors: Any) -> list[Any]:
                given = {at: getattr(self, names[at]) for at in frozen} | dict(zip(inputs, tensors))
                values = [given.get(at, x) for at, x in enumerate(args)]
                for at, (owner, axis) in sizes.items():
                    values[at] = values[owner].shape[axis]
                return [_as_tensor(x) for x in graph(*values)]

        progress.step("tracing")
        module: Any = Bound()
        for at in frozen:
            module.register_buffer(names[at], args[at].detach())
        examples = tuple(args[at].detach() for at in inputs)
        shapes = [
            {axis: torch.export.Dim.AUTO for owner, axis in self._open if owner == at}
            for at in inputs
        ]
        dynamic = (tuple(shapes),) if any(shapes) else None
        with exporting():
            return torch.export.export(module, examples, dynamic_shapes=dynamic)


def _call(lib: Module, tensors: Sequence[Any]) -> list[Any]:
    if lib.device.kind == "cuda" and any(x.is_cuda for x in tensors):
        return call_on_gpu(torch, lib.enqueue, [x.name for x in lib.inputs], tensors)
    return [*map(torch.from_dlpack, lib["main"](*(x.detach() for x in tensors)))]


def _as_tensor(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value
    if isinstance(value, bool | torch.SymBool):
        return torch.scalar_tensor(value, dtype=torch.bool)
    whole = isinstance(value, int | torch.SymInt)
    return torch.scalar_tensor(value, dtype=torch.int64 if whole else torch.float64)
