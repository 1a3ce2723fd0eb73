"""Index arithmetic. Each part is computed once, outside every loop that it does not depend on."""

from collections.abc import Callable, Generator, Hashable, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache, reduce

from llvmlite import ir

from tilewright.backends.llvm.types import (
    I32,
    Builder,
    broadcast,
    builder_at,
    constant,
    element_pointer,
    floor_divide,
    int64,
    intrinsic,
    memory_type,
    vector_of,
)
from tilewright.dialects import symbolic as sym
from tilewright.dialects.symbolic import Dim

_NO_WRAP = ("nsw",)
_LONG_SUM = 32


@dataclass
class Level:
    """The body of a function, loop or branch. Inner levels can still hoist values into it."""

    builder: Builder
    known: dict[Hashable, ir.Value] = field(default_factory=dict)


@lru_cache(maxsize=1 << 14)
def _fixed(e: Dim, values: tuple[tuple[str, int], ...]) -> Dim:
    return sym.substitute(e, dict(values))


class Indices:
    def __init__(self, builder: Builder, symbols: Mapping[str, ir.Value]) -> None:
        self.levels = [Level(builder)]
        self.variables = {name: (0, value) for name, value in symbols.items()}
        self.ranges: dict[str, Dim] = {}
        self.unrolled: dict[str, int] = {}
        """The present value of each unrolled loop's variable."""

    @property
    def builder(self) -> Builder:
        return self.levels[-1].builder

    @contextmanager
    def nested(self, block: ir.Block) -> Generator[Builder]:
        self.levels.append(Level(builder_at(block)))
        yield self.builder
        self.levels.pop()

    def bind(self, name: str, value: ir.Value) -> None:
        self.variables[name] = len(self.levels) - 1, value

    def fixed(self, e: Dim) -> Dim:
        """`e` with the unrolled loops' variables replaced by their present values."""
        if isinstance(e, int):
            return e
        values = tuple(item for item in self.unrolled.items() if item[0] in e.variables)
        return _fixed(e, values) if values else e

    def _depth(self, names: frozenset[str]) -> int:
        return max([self.variables[name][0] for name in names]) if names else 0

    def once(
        self, key: Hashable, names: frozenset[str], make: Callable[[Builder], ir.Value]
    ) -> ir.Value:
        """Calls `make` once for each key, at the outermost level that has all of `names`."""
        level = self.levels[self._depth(names)]
        if key not in level.known:
            level.known[key] = make(level.builder)
        return level.known[key]

    def _combine(
        self, b: Builder, atom: sym.Atom, args: Sequence[ir.Value], lanes: int = 0
    ) -> ir.Value:
        x, y = args
        if atom.kind != "floordiv":
            return intrinsic(b, f"s{atom.kind}", x, y)
        if not isinstance(atom.args[1], int):
            y = intrinsic(b, "smax", y, constant(1, "int64", lanes))
        return b.udiv(x, y) if sym.bounds(atom.args[0])[0] >= 0 else floor_divide(b, x, y)

    def _atom(self, atom: sym.Atom) -> ir.Value:
        if atom.kind == "var":
            return self.variables[atom.name][1]
        return self.once(
            atom, atom.variables, lambda b: self._combine(b, atom, [*map(self.scalar, atom.args)])
        )

    def scalar(self, e: Dim) -> ir.Value:
        """Outer variables come first: in `8 * i + j`, `8 * i` is computed outside `j`'s loop."""
        if isinstance(e, int):
            return int64(e)
        return self.once(e, e.variables, lambda b: self._polynomial(b, e))

    def _polynomial(self, b: Builder, e: sym.Sym) -> ir.Value:
        def depth(atom: sym.Atom) -> int:
            return self._depth(atom.variables)

        order = sorted(e.terms, key=lambda m: (max(map(depth, m), default=-1), m))
        last = order[-1]
        if len(order) > 1:
            # A long sum is halved, since a term at a time would exhaust Python's stack.
            tail = order[len(order) // 2 :] if len(order) > _LONG_SUM else [last]
            term = sym.from_terms({m: e.terms[m] for m in tail})
            return b.add(self.scalar(e - term), self.scalar(term), flags=_NO_WRAP)
        *rest, atom = sorted(last, key=depth)
        factor = sym.from_terms({tuple(sorted(rest)): e.terms[last]})
        return (
            self._atom(atom)
            if factor == 1
            else b.mul(self.scalar(factor), self._atom(atom), flags=_NO_WRAP)
        )

    def vector(self, e: Dim, lane: str, lanes: int) -> ir.Value:
        """`e` for each value of the variable `lane`."""

        def atom(b: Builder, a: sym.Atom) -> ir.Value:
            if lane not in a.variables:
                return broadcast(b, self._atom(a), lanes)
            if a.kind == "var":
                return vector_of(tuple(range(lanes)), "int64")
            return self._combine(b, a, [self.vector(arg, lane, lanes) for arg in a.args], lanes)

        def make(b: Builder) -> ir.Value:
            moving = {
                m: c for m, c in sym.terms_of(e).items() if any(lane in a.variables for a in m)
            }
            terms = (
                reduce(b.mul, [atom(b, a) for a in m], constant(c, "int64", lanes))
                for m, c in moving.items()
            )
            return reduce(
                b.add, terms, broadcast(b, self.scalar(e - sym.from_terms(moving)), lanes)
            )

        return self.once((e, lane, lanes), sym.variables(e) - {lane}, make)

    def holds(self, condition: Dim, lane: str = "", lanes: int = 0) -> ir.Value:
        """Whether `condition >= 0`: one bit, or one for each lane if it depends on `lane`."""
        names, step = sym.variables(condition), sym.stride(condition, lane)

        def make(b: Builder) -> ir.Value:
            if step == 0:
                return b.icmp_signed(">=", self.scalar(condition), int64(0))
            if not isinstance(step, int) or abs(step) * lanes >= 1 << 30:
                return b.icmp_signed(
                    ">=", self.vector(condition, lane, lanes), constant(0, "int64", lanes)
                )
            # Comparing in 32 bits takes one register, where 64 would take two.
            first = self.scalar(condition - step * sym.var(lane))
            first = intrinsic(
                b, "smin", intrinsic(b, "smax", first, int64(-1 << 30)), int64(1 << 30)
            )
            floors = vector_of(tuple(-step * n for n in range(lanes)))
            return b.icmp_signed(">=", broadcast(b, b.trunc(first, I32), lanes), floors)

        return self.once(("holds", condition, lane, lanes), names - {lane}, make)

    def address(self, base: ir.Value, dtype: str, offset: Dim) -> ir.Value:
        """The offset's constant is added last, so `x[i]` and `x[i + 1]` share `x + i`."""
        shift, kind = sym.constant_term(offset), memory_type(dtype)
        if isinstance(rest := offset - shift, sym.Sym):
            depth = self._depth(rest.variables)
            inner = sym.from_terms(
                {
                    m: c
                    for m, c in rest.terms.items()
                    if any(self._depth(a.variables) == depth for a in m)
                }
            )
            start = base
            base = self.once(
                (id(base), rest),
                rest.variables,
                lambda b: element_pointer(
                    b, self.address(start, dtype, rest - inner), self.scalar(inner), kind
                ),
            )
            return element_pointer(self.builder, base, shift, kind)
        return self.once(
            (id(base), shift), frozenset(), lambda b: element_pointer(b, base, shift, kind)
        )
