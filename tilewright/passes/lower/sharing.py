"""One kernel for all those that differ only in what their dimensions are called."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, replace

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.passes import ModulePass

from tilewright.dialects import relax
from tilewright.dialects import symbolic as sym
from tilewright.dialects.attributes import DimsAttr
from tilewright.dialects.relax.kernels import bind, stem
from tilewright.dialects.tir import Kernel


def _outline(kernel: Kernel) -> Hashable:
    """What kernels must have in common for a closer look to be worth its time."""
    shapes = (tuple(d if isinstance(d, int) else None for d in x.shape) for x in kernel.params)
    return stem(kernel.name), len(kernel.symbols), *shapes


def _symbols(kernel: Kernel) -> list[str]:
    """A kernel's dimensions, in the order in which its parameters' shapes mention them."""
    met = (x for param in kernel.params for d in param.shape for x in sorted(sym.variables(d)))
    return list(dict.fromkeys([*met, *kernel.symbols]))


def _twins(kernels: list[Kernel]) -> dict[str, tuple[Kernel, dict[str, str]]]:
    """For each kernel that is like an earlier one: that one, and its own names for its symbols."""
    firsts: dict[Kernel, Kernel] = {}
    twins: dict[str, tuple[Kernel, dict[str, str]]] = {}
    for kernel in kernels:
        numbered = {name: sym.var(f"d{n}") for n, name in enumerate(_symbols(kernel))}
        first = firsts.setdefault(replace(bind(kernel, numbered), name=""), kernel)
        if first is not kernel:
            twins[kernel.name] = first, dict(zip(_symbols(first), numbered, strict=True))
    return twins


@dataclass(frozen=True)
class ShareKernels(ModulePass):
    """Makes calls share a kernel if theirs differ only in the names of dimensions."""

    name = "tir-share-kernels"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        with relax.KernelTable(op) as kernels:
            calls = [call for call in kernels.calls() if not call.dims.data]
            groups = defaultdict[Hashable, list[Kernel]](list)
            for kernel in dict.fromkeys(map(kernels.kernel_of, calls)):
                groups[_outline(kernel)] += [kernel] if kernel.symbols else []
            twins = {k: v for x in groups.values() if len(x) > 1 for k, v in _twins(x).items()}
            for call in (call for call in calls if call.callee.data in twins):
                first, names = twins[call.callee.data]
                call.callee = StringAttr(first.name)
                call.dims = DimsAttr(tuple(sym.var(names[x]) for x in first.symbols))
