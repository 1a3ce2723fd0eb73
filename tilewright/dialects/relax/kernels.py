"""A graph's kernels: the definitions of its operations, and the `tir.func`s that it calls."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from types import MappingProxyType
from typing import Any, Self, TypeAlias

from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.ir import Attribute, Data, SSAValue

from tilewright.dialects import symbolic as sym
from tilewright.dialects import tir
from tilewright.dialects.attributes import DimAttr, DimsAttr, within
from tilewright.dialects.relax.structure import CallTirOp, Function, mentioned_symbols
from tilewright.dialects.relax.tensor import Tensor, TensorOp, TensorType, tensor_of, type_of
from tilewright.dialects.tir import Buffer, Kernel
from tilewright.runtime.program.listing import as_declared

Binding: TypeAlias = Mapping[str, sym.Dim]
"""The caller's dimension for each of a kernel's. Those that are left out keep their names."""
SAME_NAMES: Binding = MappingProxyType({})


def parameter_names(inputs: int, outputs: int) -> list[str]:
    """Buffers are named by position, so that kernels which do the same come out equal."""
    return [f"in{n}" for n in range(inputs)] + [f"out{n or ''}" for n in range(outputs)]


def parameters(inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> tuple[Buffer, ...]:
    names = parameter_names(len(inputs), len(outputs))
    return tuple(
        Buffer(n, t.dtype, t.shape) for n, t in zip(names, [*inputs, *outputs], strict=True)
    )


def define_kernel(
    name: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor], define: Callable[..., None]
) -> Kernel:
    """A kernel from `define(builder, *outputs, *inputs)`."""
    params = parameters(inputs, outputs)
    builder = tir.KernelBuilder(params)
    define(builder, *params[len(inputs) :], *params[: len(inputs)])
    return Kernel(name, params, tuple(builder.body))


@lru_cache(maxsize=1024)
def _definition(
    kind: type[TensorOp], tensors: tuple[Tensor, ...], properties: tuple[tuple[str, Data[Any]], ...]
) -> Kernel:
    options = {name: value.data for name, value in properties}
    name = kind.name.removeprefix("relax.")
    if combiner := options.get("combiner"):
        name = f"{'sum' if combiner == 'add' else combiner}_{name}"
    return define_kernel(
        name, tensors[:-1], tensors[-1:], lambda *args: kind.define(*args, **options)
    )


def definition_of(op: TensorOp) -> Kernel:
    tensors = tuple(map(tensor_of, (*op.operands, op.result)))
    return _definition(type(op), tensors, tuple(op.properties.items()))


def renumbered_definition(op: TensorOp) -> tuple[Kernel, Binding]:
    """As `KernelTable.renumbered`, for an operation that is not a call yet."""
    tensors = tuple(map(tensor_of, (*op.operands, op.result)))
    names = sym.variables(*[dim for x in tensors for dim in x.shape])
    if not renumbering(names)[0]:
        return _definition(type(op), tensors, tuple(op.properties.items())), SAME_NAMES
    new, old = renumbering(names | mentioned_symbols(op))
    properties = tuple((name, substituted(x, new)) for name, x in op.properties.items())
    return _definition(type(op), tuple(x.substitute(new) for x in tensors), properties), old


def substituted(attribute: Attribute, dims: Binding) -> Any:
    """A property or a type, with some dimensions replaced."""
    if isinstance(attribute, DimAttr):
        return DimAttr(sym.substitute(attribute.data, dims))
    if isinstance(attribute, DimsAttr):
        return DimsAttr(tuple(sym.substitute(dim, dims) for dim in attribute.data))
    if isinstance(attribute, TensorType):
        return TensorType(attribute.data.substitute(dims))
    return attribute


class KernelTable:
    """A module's kernels as trees, for the length of one pass.

    Kernels that are equal after `renumbering` are kept once. On leaving the `with`, those that are
    now called are written to the module, and those that lost their last call are erased.
    """

    def __init__(self, module: ModuleOp) -> None:
        self._module = module
        self._funcs = {op.sym_name.data: op for op in module.ops if isinstance(op, tir.FuncOp)}
        self._kernels: dict[str, Kernel] = {}
        self._by_content: dict[Kernel, Kernel] = {}
        self._names = self._symbols()
        self._called = {call.callee.data for call in self.calls()}

    def _symbols(self) -> tir.Names:
        functions = (op for op in self._module.ops if isinstance(op, tir.FuncOp | Function))
        return tir.Names(function.sym_name.data for function in functions)

    def calls(self) -> list[CallTirOp]:
        graphs = (op for op in self._module.ops if isinstance(op, Function))
        return [op for graph in graphs for op in within(graph) if isinstance(op, CallTirOp)]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if error is not None:
            return
        calls, block = self.calls(), self._module.body.block
        for name in self._called - {call.callee.data for call in calls}:
            block.erase_op(self._funcs.pop(name))
        # Name the new kernels after erasing, so that one which replaces `add_1` can be `add_1`.
        names = self._symbols()
        first = next((op for op in block.ops if isinstance(op, Function)), None)
        for call in calls:
            if first and (name := call.callee.data) not in self._funcs:
                kernel = self._kernels[name].named(names.fresh(stem(name), "_"))
                self._funcs[name] = tir.write_kernel(kernel, as_tree=tir.keeps_trees(self._module))
                block.insert_op_before(self._funcs[name], first)
            call.callee = self._funcs[call.callee.data].sym_name

    def add(self, kernel: Kernel) -> Kernel:
        if (named := self._by_content.get(content := kernel.named(""))) is None:
            named = kernel.named(self._names.fresh(stem(kernel.name), "_"))
            self._by_content[content] = self._kernels[named.name] = named
        return named

    def callee_of(self, call: CallTirOp) -> Kernel:
        """The kernel that a call names, in terms of its own dimensions."""
        if (name := call.callee.data) not in self._kernels:
            self._kernels[name] = tir.read_kernel(self._funcs[name])
        return self._kernels[name]

    def kernel_of(self, call: CallTirOp) -> Kernel:
        """What a call runs, in terms of the caller's dimensions."""
        kernel, dims = self.callee_of(call), call.dims.data
        return _bound(kernel, dims) if dims else kernel

    def renumbered(self, *calls: CallTirOp) -> tuple[list[Kernel], Binding]:
        """What calls run, in dimensions that are the same in every layer, and what those stand for.

        A pass that looks only at the kernels can then do its work once for all layers.
        """
        callees, given = list(map(self.callee_of, calls)), [call.dims.data for call in calls]
        if not any(given):
            return callees, SAME_NAMES
        given = [dims or tuple(map(sym.var, k.symbols)) for dims, k in zip(given, callees)]
        new, old = renumbering(sym.variables(*(dim for dims in given for dim in dims)))
        given = [tuple(sym.substitute(dim, new) for dim in dims) for dims in given]
        return list(map(_bound, callees, given)), old

    def call(
        self, kernel: Kernel, operands: Sequence[SSAValue], binding: Binding = SAME_NAMES
    ) -> CallTirOp:
        """A call of `kernel`, whose parameters after the operands become results."""
        outputs = [p.substitute(binding) if binding else p for p in kernel.params[len(operands) :]]
        results = [type_of(Tensor(p.shape, p.dtype)) for p in outputs]
        callee, dims = self._target(kernel, binding)
        return CallTirOp.make(operands, results, callee=callee, dims=dims)

    def redirect(self, call: CallTirOp, kernel: Kernel, binding: Binding = SAME_NAMES) -> None:
        """Make a call run another kernel with the same parameters."""
        callee, dims = self._target(kernel, binding)
        call.callee, call.dims = StringAttr(callee), DimsAttr(dims)

    def _target(self, kernel: Kernel, binding: Binding) -> tuple[str, tuple[sym.Dim, ...]]:
        """The callee and the `dims` of a call."""
        new, old = renumbering(frozenset(kernel.symbols))
        if new:
            kernel = _bound(kernel, arguments(kernel, new))
            binding = {**binding, **{name: sym.substitute(x, binding) for name, x in old.items()}}
        return self.add(kernel).name, arguments(kernel, binding) if binding else ()


@lru_cache(maxsize=1024)
def renumbering(names: frozenset[str]) -> tuple[Binding, Binding]:
    """Numbers namesakes from the start, so that `n~7` and `n~9` are `n` and `n~1`. And the inverse.

    Where each layer has dimensions of its own, that makes the kernels of all layers equal.
    """
    fresh = tir.Names().fresh
    pairs = [(x, fresh(as_declared(x), "~")) for x in sorted(names, key=lambda x: (len(x), x))]
    changed = [(old, new) for old, new in pairs if old != new]
    return {a: sym.var(b) for a, b in changed}, {b: sym.var(a) for a, b in changed}


def arguments(kernel: Kernel, binding: Binding) -> tuple[sym.Dim, ...]:
    """The `dims` of a call."""
    return tuple(binding.get(name, sym.var(name)) for name in kernel.symbols)


@lru_cache(maxsize=1024)
def _bound(kernel: Kernel, dims: tuple[sym.Dim, ...]) -> Kernel:
    pairs = zip(kernel.symbols, dims, strict=True)
    changed = {name: dim for name, dim in pairs if dim is not sym.var(name)}
    return bind(kernel, changed) if changed else kernel


def bind(kernel: Kernel, dims: Binding) -> Kernel:
    params = tuple(param.substitute(dims) for param in kernel.params)
    return Kernel(kernel.name, params, tir.stmt.rename(kernel.body, {}, dims))


def stem(name: str) -> str:
    """A kernel's name without the number that makes it unique."""
    head, _, tail = name.rpartition("_")
    return head if head and tail.isdigit() else name
