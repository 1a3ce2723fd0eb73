"""Uses what a graph's checks guarantee about its dimensions."""

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from tilewright.dialects import relax
from tilewright.dialects import symbolic as sym
from tilewright.dialects.relax.structure import bound_symbols, mentioned_symbols
from tilewright.dialects.symbolic import Dim
from tilewright.passes.graph.cleanup import retype
from tilewright.passes.graph.rewriting import functions


def _difference(condition: Dim) -> Dim | None:
    """`a - b`, if the condition is that `a` equals `b`."""
    clamps = (x for outer in sym.atoms(condition) for arg in outer.args for x in sym.atoms(arg))
    candidates = (clamp.args[0] - 1 for clamp in clamps if clamp.kind == "max")
    return next((x for x in candidates if sym.equal(x, 0) == condition), None)


def _equalities(function: relax.FuncOp) -> dict[str, Dim]:
    """Each dimension of a `relax.let` that has to equal something known before it."""
    ops = list(function.body.ops)
    born = {name: position for position, op in enumerate(ops) for name in bound_symbols(op)}
    found: dict[str, Dim] = {}
    for op in ops:
        if isinstance(op, relax.CheckOp) and (gap := _difference(op.condition.data)) is not None:
            names = sym.variables(gap := sym.substitute(gap, found))
            youngest = max(names & born.keys(), key=born.__getitem__, default="")
            others = (born.get(name, -1) for name in names - {youngest})
            if (
                youngest
                and isinstance(ops[born[youngest]], relax.LetOp)
                and max(others, default=-1) < born[youngest]
            ):
                step = sym.stride(gap, youngest)
                if step in (1, -1) and sym.nonnegative(value := sym.var(youngest) - gap * step):
                    new = {youngest: value}
                    found = {name: sym.substitute(e, new) for name, e in found.items()} | new
    return found


class UnifyDims(ModulePass):
    """Replaces a dimension by one that a check makes it equal, which turns broadcasts into nothing.

    That is sound before the check too, since `vm-plan-memory` moves it up to the dimension's `let`.
    """

    name = "relax-unify-dims"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        with relax.KernelTable(op) as kernels:
            for function in functions(op):
                dims = _equalities(function)
                for inner in list(function.body.walk()) if dims else ():
                    names_them = isinstance(inner, relax.LetOp | relax.CheckOp)
                    uses = (
                        inner.regions
                        or isinstance(inner, relax.CallTirOp)
                        or mentioned_symbols(inner) & dims.keys()
                    )
                    if uses and not names_them:
                        retype(inner, dims, kernels)
