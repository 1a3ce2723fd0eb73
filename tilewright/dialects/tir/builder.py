"""Writing the loop-level definition of an operator."""

from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TypeAlias

from tilewright.dialects import symbolic as sym
from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir import expr
from tilewright.dialects.tir.expr import Buffer, Expr, Scope, Subscript
from tilewright.dialects.tir.stmt import Alloc, Axis, Block, For, If, LoopKind, Stmt, Store

Element: TypeAlias = Callable[..., Expr]
"""An element's value, from one index for each spatial axis and then for each reduction axis."""


class Names:
    """Hands out names that differ from all those before."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)
        self._counts: dict[str, int] = {}

    def fresh(self, stem: str, separator: str = "") -> str:
        name = stem
        while name in self._taken:
            self._counts[stem] = count = self._counts.get(stem, 0) + 1
            name = f"{stem}{separator}{count}"
        self._taken.add(name)
        return name

    def taken(self) -> frozenset[str]:
        return frozenset(self._taken)


class KernelBuilder:
    def __init__(self, params: Sequence[Buffer]) -> None:
        self.body: list[Stmt] = []
        self._scope: Scope = "global"
        self._names = Names(param.name for param in params)
        self.ranges: dict[str, Dim] = {}

    def alloc(
        self,
        name: str,
        dtype: str,
        shape: Sequence[Dim],
        scope: Scope | None = None,
        in_memory: bool = False,
    ) -> Buffer:
        buffer = Buffer(self._names.fresh(name), dtype, tuple(shape), scope or self._scope)
        self.body.append(Alloc(buffer, in_memory))
        return buffer

    def block(
        self,
        out: Buffer,
        element: Element,
        *,
        over: Sequence[Dim] = (),
        combiner: str | None = None,
        shape: Sequence[Dim] | None = None,
        at: Callable[..., Sequence[Subscript]] | None = None,
    ) -> None:
        """Add a block that fills `out`. With `shape` and `at`, point `i` writes `out[at(*i)]`.

        With `over`, each element is a reduction over those extents, by default a sum.
        """
        shape = out.shape if shape is None else shape
        axes = [Axis(f"%i{n}", extent) for n, extent in enumerate(shape)]
        axes += [Axis(f"%k{n}", extent, reduce=True) for n, extent in enumerate(over)]
        point = [0 if axis.extent == 1 else axis.var for axis in axes]
        axes = [axis for axis in axes if axis.extent != 1]
        ranges = self.ranges | {axis.name: axis.extent for axis in axes}
        same = {name: sym.var(name) for name in ranges}
        value = expr.substitute(expr.cast(element(*point), out.dtype), same, ranges)
        indices = at(*point[: len(shape)]) if at else point[: len(shape)]
        combiner = (combiner or "add") if any(axis.reduce for axis in axes) else None
        self.body.append(Block(out.name, tuple(axes), Store(out, tuple(indices), value, combiner)))

    def stores(self, shape: Sequence[Dim], store: Callable[..., Store]) -> None:
        """Add a block from a function that returns the whole `Store` for a point."""
        sample = store(*(sym.var(f"%i{n}") for n in range(len(shape))))
        self.block(
            sample.buffer,
            lambda *i: store(*i).value,
            shape=shape,
            at=lambda *i: store(*i).indices,
        )

    def compute(
        self,
        name: str,
        shape: Sequence[Dim],
        element: Element,
        *,
        over: Sequence[Dim] = (),
        combiner: str | None = None,
    ) -> Buffer:
        """A new buffer that is filled as by `block`."""
        sample = element(*(sym.var(f"%i{n}") for n in range(len(shape) + len(over))))
        buffer = self.alloc(name, sample.dtype, shape)
        self.block(buffer, element, over=over, combiner=combiner)
        return buffer

    def reduce(self, out: Buffer, element: Element, **options: Any) -> None:
        """Add a reduction. If `out` is a 16-bit float, the running total is kept in float32."""
        if out.dtype in expr.HALVES:
            wide = self.alloc("wide", "float32", out.shape)
            self.block(wide, element, **options)
            self.block(out, lambda *i: wide[i])
        else:
            self.block(out, element, **options)

    def store(
        self, out: Buffer, indices: Sequence[Subscript], value: Expr, combiner: str | None = None
    ) -> None:
        self.body.append(Store(out, tuple(indices), expr.cast(value, out.dtype), combiner))

    @contextmanager
    def _nested(self) -> Generator[list[Stmt]]:
        outer, self.body = self.body, []
        yield self.body
        self.body = outer

    @contextmanager
    def loop(
        self, name: str, extent: Dim, kind: LoopKind = "serial", lanes: int = 0
    ) -> Generator[Dim]:
        """A loop whose order matters, or one that an algorithm wants around its blocks."""
        name = self._names.fresh(f"%{name}")
        self.ranges[name] = extent
        outer = self._scope
        self._scope = (
            "shared" if kind == "blocks" or (outer == "shared" and kind == "serial") else "local"
        )
        with self._nested() as body:
            yield sym.var(name)
        del self.ranges[name]
        self._scope = outer
        self.body.append(For(name, extent, kind, tuple(body), lanes))

    @contextmanager
    def loops(self, shape: Sequence[Dim]) -> Generator[list[Dim]]:
        """Every point of a shape, in row-major order."""
        with ExitStack() as nest:
            yield [0 if n == 1 else nest.enter_context(self.loop("at", n)) for n in shape]

    @contextmanager
    def when(self, condition: Expr) -> Generator[None]:
        with self._nested() as body:
            yield
        if not isinstance(condition, expr.Const):
            self.body.append(If(condition, tuple(body)))
        elif condition.value:
            self.body += body
