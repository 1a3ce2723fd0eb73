"""Runs in parallel a nest of loops that stores at indices from data, with the same result.

Turns whose plain indices differ cannot meet. Of the turns that can, atomic operations first find
the first and the last that go to each place. Then only the last stores, if it just overwrites. If
the turns build on one another, as in a sum, the first one's thread runs them all in their order.
"""

import math
from collections.abc import Generator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from tilewright.dialects import symbolic as sym
from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir import Axis, Expr, For, Kernel, KernelBuilder, Stmt, Store, expr, stmt
from tilewright.dialects.tir.expr import Subscript
from tilewright.passes.schedule.kernels import rewrite_kernels

# One thread runs this many turns sooner than two more launches could start.
_FEW_TURNS = 16

_Point = Mapping[str, Dim]


def _point(axes: Sequence[Axis], flat: Dim, k: KernelBuilder) -> dict[str, Dim]:
    indices = sym.unflatten(flat, [axis.extent for axis in axes], k.ranges)
    return {axis.name: index for axis, index in zip(axes, indices, strict=True)}


def _count(axes: Sequence[Axis]) -> Dim:
    return sym.product(axis.extent for axis in axes)


@contextmanager
def _each(k: KernelBuilder, axes: Sequence[Axis]) -> Generator[dict[str, Dim]]:
    with k.loop("turn", _count(axes), "parallel") as turn:
        yield _point(axes, turn, k)


@dataclass(frozen=True)
class _Scatter:
    axes: tuple[Axis, ...]
    store: Store

    @staticmethod
    def match(x: Stmt) -> "_Scatter | None":
        axes: list[Axis] = []
        while isinstance(x, For) and x.kind == "serial" and len(x.body) == 1:
            axes.append(Axis(x.name, x.extent))
            x = x.body[0]
        if not (axes and isinstance(x, Store) and x.target.children and x.buffer.scope == "global"):
            return None
        plain = (i for i in x.indices if not isinstance(i, Expr))
        is_simple = all(isinstance(i, int) or sym.name_of(i) for i in plain)
        is_box = sym.variables(*(a.extent for a in axes)).isdisjoint(a.name for a in axes)
        own = all(y is x.target for y in stmt.reads([x]) if y.buffer == x.buffer)
        return _Scatter(tuple(axes), x) if is_simple and is_box and own else None

    @property
    def ordered(self) -> list[Axis]:
        """The axes along which two turns may go to the same place."""
        return [axis for axis in self.axes if axis.var not in expr.dims_of(self.store.target)]

    def run(self, k: KernelBuilder, at: _Point) -> None:
        k.body += stmt.rename([self.store], {}, at)

    def in_order(self, k: KernelBuilder) -> None:
        with (
            _each(k, [axis for axis in self.axes if axis not in self.ordered]) as at,
            k.loop("step", _count(self.ordered)) as step,
        ):
            self.run(k, at | _point(self.ordered, step, k))

    def by_claims(self, k: KernelBuilder) -> None:
        store, ordered = self.store, self.ordered
        # Turns that differ only along a slice go to the same place in it, so they share a claim.
        used = sym.variables(
            *(d for x in expr.walk(*store.target.children) for d in expr.dims_of(x))
        )
        claimed = [axis for axis in self.axes if axis in ordered or axis.name in used]
        kept = [
            n for n, i in enumerate(store.indices) if isinstance(i, Expr) or sym.name_of(i) in used
        ]

        def place(at: _Point) -> list[Subscript]:
            indices = (store.indices[n] for n in kept)
            return [
                expr.substitute(i, at) if isinstance(i, Expr) else sym.substitute(i, at)
                for i in indices
            ]

        def number(at: _Point) -> Dim:
            return sym.flatten([at[x.name] for x in ordered], [x.extent for x in ordered])

        builds = store.combiner or store.target in stmt.reads([store])
        shape = [store.buffer.shape[n] for n in kept]
        claims = {
            how: k.alloc("claims", "int64", shape) for how in ("max", "min")[: 1 + bool(builds)]
        }
        with _each(k, claimed) as at:
            for how, buffer in claims.items():
                k.store(buffer, place(at), expr.index(-1 if how == "max" else _count(ordered)))
        with _each(k, claimed) as at:
            for how, buffer in claims.items():
                k.store(buffer, place(at), expr.index(number(at)), how)
        last, owner = claims["max"], claims["min" if builds else "max"]
        with _each(k, self.axes) as at:
            own = expr.index(number(at))
            with k.when(expr.apply("eq", owner[place(at)], own)):
                self.run(k, at)
                if builds:
                    rest = _count(ordered) - 1 - number(at)
                    with k.when(own < last[place(at)]), k.loop("later", rest) as n:
                        later = at | _point(ordered, number(at) + 1 + n, k)
                        with k.when(expr.apply("eq", owner[place(later)], own)):
                            self.run(k, later)


def _in_parallel(kernel: Kernel) -> Kernel:
    k = KernelBuilder([*kernel.params, *stmt.allocations(kernel.body)])
    for x in kernel.body:
        if (scatter := _Scatter.match(x)) is None or _count(scatter.axes) == 0:
            k.body.append(x)
        elif math.prod(sym.bounds(axis.extent)[1] for axis in scatter.ordered) <= _FEW_TURNS:
            scatter.in_order(k)
        else:
            scatter.by_claims(k)
    return replace(kernel, body=tuple(k.body))


class ParallelScatter(ModulePass):
    """Shares among a GPU's threads the loops that store at indices from data."""

    name = "tir-parallel-scatter"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        rewrite_kernels(op, _in_parallel)
