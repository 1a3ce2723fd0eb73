"""One kernel for all those that differ only in names of dimensions, or in a few numbers.

The layers of a quantized model are such kernels: each has its own scales and zero points.
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from tilewright.dialects import relax
from tilewright.dialects import symbolic as sym
from tilewright.dialects.relax.kernels import bind, stem
from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir import Apply, Const, Expr, Kernel, Names, expr, stmt

# These are as fast on an argument as on a constant. An integer division or a clamp is not.
_INDIFFERENT = {"float32": ("add", "sub", "mul", "div"), "int32": ("add", "sub", "mul")}


def _outline(kernel: Kernel) -> Hashable:
    """What kernels must have in common for a closer look to be worth its time."""
    shapes = (tuple(d if isinstance(d, int) else None for d in x.shape) for x in kernel.params)
    return stem(kernel.name), len(kernel.symbols), *shapes


def _symbols(kernel: Kernel) -> list[str]:
    """A kernel's dimensions, in the order in which its parameters' shapes mention them."""
    met = (x for param in kernel.params for d in param.shape for x in sorted(sym.variables(d)))
    return list(dict.fromkeys([*met, *kernel.symbols]))


def _numbers(kernel: Kernel) -> list[Const]:
    """The constants that could as well be arguments, in the order of their first use."""
    if stmt.launches(kernel):  # On a GPU, a float's bits could overflow a 32-bit argument.
        return []
    roots = [value for x in stmt.walk(kernel.body) for value in stmt.values(x)]
    nodes, fixed = expr.walk(*roots), set(roots)
    for node in nodes:
        if not (isinstance(node, Apply) and node.op in _INDIFFERENT.get(node.dtype, ())):
            fixed.update(node.children)
    return [node for node in nodes if isinstance(node, Const) and node not in fixed]


def _bits(number: Const) -> int:
    return int(np.array(number.value, number.dtype).view(np.uint32))


def _with_arguments(kernel: Kernel, names: Mapping[Const, str]) -> Kernel:
    """The kernel with some constants taken from new dimensions, which hold their bits."""
    new: dict[Expr, Expr] = {
        number: expr.bitcast(expr.cast(expr.index(sym.var(name)), "uint32"), number.dtype)
        for number, name in names.items()
    }
    body = stmt.map_values(kernel.body, lambda x, _: expr.replace_nodes(x, new)) if new else None
    return replace(kernel, body=body or kernel.body)


def _pattern(kernel: Kernel) -> Hashable:
    """It is equal for the kernels that can be one."""
    renamed = bind(kernel, {name: sym.var(f"d{n}") for n, name in enumerate(_symbols(kernel))})
    general = _with_arguments(renamed, {x: f"c{n}" for n, x in enumerate(_numbers(renamed))})
    return general.params, general.body


def _shared(twins: Sequence[Kernel]) -> tuple[Kernel, list[tuple[Dim, ...]]]:
    """One kernel, and the dimensions with which it does what each of the twins does."""
    first, names = twins[0], Names(twins[0].symbols)
    columns = [x for x in zip(*map(_numbers, twins), strict=True) if len(set(x)) > 1]
    varying = {names.fresh("bits"): column for column in columns}
    kernel = _with_arguments(first, {column[0]: name for name, column in varying.items()})
    calls: list[tuple[Dim, ...]] = []
    for n, twin in enumerate(twins):
        given: dict[str, Dim] = {name: _bits(column[n]) for name, column in varying.items()}
        given |= zip(_symbols(first), map(sym.var, _symbols(twin)), strict=True)
        calls.append(tuple(given[name] for name in kernel.symbols))
    return kernel, calls


def _grouped(kernels: Sequence[Kernel], keys: Sequence[Hashable]) -> list[list[Kernel]]:
    """The groups of two or more kernels with equal keys."""
    groups = defaultdict[Hashable, list[Kernel]](list)
    for kernel, key in zip(kernels, keys, strict=True):
        groups[key].append(kernel)
    return [group for group in groups.values() if len(group) > 1]


def likely_unchanged(kernels: Sequence[Kernel]) -> set[Kernel]:
    """A quick guess at those that `ShareKernels` keeps as they are, given in the order of calls."""
    kept = set(kernels)
    for alike in _grouped(kernels, [*map(_outline, kernels)]):
        same_numbers = len({tuple(_numbers(kernel)) for kernel in alike}) == 1
        kept -= set(alike[1:] if same_numbers else alike)
    return kept


class ShareKernels(ModulePass):
    """Makes one kernel of those that differ only in names of dimensions, or in scalar factors."""

    name = "tir-share-kernels"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        with relax.KernelTable(op) as kernels:
            calls = defaultdict[Kernel, list[relax.CallTirOp]](list)
            for call in kernels.calls():
                calls[kernels.callee_of(call)].append(call)
            for alike in _grouped([*calls], [*map(_outline, calls)]):
                for twins in _grouped(alike, [*map(_pattern, alike)]):
                    shared, arguments = _shared(twins)
                    for twin, dims in zip(twins, arguments, strict=True):
                        for call in calls[twin]:
                            given = dict(zip(twin.symbols, call.dims.data))
                            own = (sym.substitute(dim, given) for dim in dims)
                            kernels.redirect(call, shared, dict(zip(shared.symbols, own)))
