"""Index arithmetic. Each part is computed once, outside every loop that it does not depend on."""

from collections.abc import Callable, Generator, Hashable, Iterable, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache, partial, reduce
from typing import NamedTuple

from tilewright.backends.llvm import types as t
from tilewright.backends.llvm.builder import Block, Builder
from tilewright.backends.llvm.facts import Facts
from tilewright.backends.llvm.induction import Induction
from tilewright.backends.llvm.types import Type, Value
from tilewright.dialects import symbolic as sym
from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir import expr

_LONG_SUM = 32

_Terms = tuple[tuple[int, sym.Monomial, int], ...]
"""For each term of a sum: the outermost level that can compute it, its atoms and its factor."""


@dataclass
class Level:
    """The body of a function, loop or branch. Inner levels can still hoist values into it."""

    builder: Builder
    facts: Facts
    known: dict[Hashable, Value] = field(default_factory=dict[Hashable, Value])
    induction: Induction | None = None
    """Moves the pointers, if this is the body of an innermost loop."""


class _Unrolled(NamedTuple):
    """An index as `rest + shift`, plus a constant step times each of some unrolled variables."""

    rest: Dim
    shift: int
    steps: tuple[tuple[str, int], ...]
    in_rest: tuple[str, ...]
    """The unrolled variables that `rest` still has, as `u` in `n * u` or in `(i + u) // n`."""


@lru_cache(maxsize=2048)
def _unrolled(e: sym.Sym, names: tuple[str, ...]) -> _Unrolled:
    terms = dict(e.terms)
    shift = terms.pop((), 0)
    alone = [m for m in terms if len(m) == 1 and m[0].name in names]
    steps = tuple((m[0].name, terms.pop(m)) for m in alone)
    rest = sym.from_terms(terms)
    return _Unrolled(rest, shift, steps, tuple(x for x in names if x in sym.variables(rest)))


@lru_cache(maxsize=2048)
def _substituted(e: Dim, names: tuple[str, ...], values: tuple[int, ...]) -> tuple[Dim, int]:
    e = sym.substitute(e, dict(zip(names, values, strict=True)))
    return e - (shift := sym.constant_term(e)), shift


@lru_cache(maxsize=2048)
def along(e: Dim, lane: str) -> tuple[Dim, Dim | None]:
    """`e` as `start + step * lane`. If it has no such form, `e` and None."""
    step = sym.stride(e, lane)
    return (e - step * sym.var(lane) if step else e), step


def _step(terms: _Terms, counter: str) -> Dim | None:
    """The factor of `counter`, which all the terms have, if their sum is a multiple of it."""
    return sym.stride(sym.from_terms({m: c for _, m, c in terms}), counter)


class Indices:
    """Emits indices. Pass one through `fixed` first if it may have an unrolled loop's variable."""

    def __init__(self, builder: Builder, symbols: Mapping[str, Value]) -> None:
        self.builder = builder
        self.levels = [Level(builder, Facts())]
        self.variables = {name: (0, value) for name, value in symbols.items()}
        self.ranges: dict[str, Dim] = {}
        self.unrolled: dict[str, int] = {}
        """The present value of each unrolled loop's variable."""

    @contextmanager
    def nested(self, block: Block, facts: Iterable[Dim] = ()) -> Generator[Builder]:
        outer, self.builder = self.levels[-1], Builder(self.builder.function, block)
        self.levels.append(Level(self.builder, outer.facts.including(facts)))
        yield self.builder
        self.levels.pop()
        self.builder = outer.builder

    def inherit(self, outer: "Indices") -> None:
        """Takes over what is known at the place in another function that calls this one."""
        self.ranges, self.unrolled = dict(outer.ranges), dict(outer.unrolled)
        self.levels[0].facts = outer.levels[-1].facts

    def bind(self, name: str, value: Value) -> None:
        self.variables[name] = len(self.levels) - 1, value

    def parts(self, e: Dim) -> tuple[Dim, int]:
        """`e` at the unrolled variables' present values, as its constant term and the rest.

        The turns of an unrolled loop mostly differ in that term, and share all work on the rest.
        """
        if isinstance(e, int):
            return 0, e
        values = self.unrolled
        rest, shift, steps, in_rest = _unrolled(e, tuple(values))
        for name, step in steps:
            shift += step * values[name]
        if not in_rest:
            return rest, shift
        rest, more = _substituted(rest, in_rest, tuple([values[name] for name in in_rest]))
        return rest, shift + more

    def fixed(self, e: Dim) -> Dim:
        """`e` with the unrolled loops' variables replaced by their present values."""
        if isinstance(e, int) or e.variables.isdisjoint(self.unrolled):
            return e
        rest, shift = self.parts(e)
        return rest + shift

    def undecided(self, conditions: Sequence[Dim]) -> tuple[Dim, ...] | None:
        """The conditions that may or may not hold here, or None if one of them cannot."""
        facts = self.levels[-1].facts
        open_ones = [c for c in map(self.fixed, conditions) if not facts.imply(c)]
        return expr.undecided(open_ones, self.ranges)

    def _depth(self, names: Iterable[str]) -> int:
        return max([self.variables[name][0] for name in names], default=0)

    def once(self, key: Hashable, names: frozenset[str], make: Callable[[Builder], Value]) -> Value:
        """Calls `make` once for each key, at the outermost level that has all of `names`."""
        if (value := (here := self.levels[-1].known).get(key)) is None:
            level = self.levels[self._depth(names)]
            if (value := level.known.get(key)) is None:
                value = level.known[key] = make(level.builder)
            here[key] = value
        return value

    def _combine(self, b: Builder, atom: sym.Atom, args: Sequence[Value]) -> Value:
        (x, y), divisor = args, atom.args[1]
        if atom.kind != "floordiv":
            return b.intrinsic(f"s{atom.kind}", x, y)
        if not isinstance(divisor, int):
            y = b.intrinsic("smax", y, t.constant(1, "int64", y.lanes))
        is_natural = sym.bounds(atom.args[0])[0] >= 0
        if isinstance(divisor, int) and divisor.bit_count() == 1:
            bits = t.constant(divisor.bit_length() - 1, "int64", x.lanes)
            return b.binary("lshr" if is_natural else "ashr", x, bits)
        return b.binary("udiv", x, y) if is_natural else b.floor_divide(x, y)

    def _atom(self, atom: sym.Atom) -> Value:
        if atom.kind == "var":
            return self.variables[atom.name][1]
        return self.once(
            atom, atom.variables, lambda b: self._combine(b, atom, [*map(self.scalar, atom.args)])
        )

    def _terms(self, e: sym.Sym) -> _Terms:
        """All but the constant term, those with the outermost variables first."""
        found = [(self._monomial_depth(m), m, c) for m, c in e.terms.items() if m]
        return tuple(sorted(found))

    def _monomial_depth(self, monomial: sym.Monomial) -> int:
        variables = self.variables
        return max([variables[name][0] for atom in monomial for name in atom.variables])

    def scalar(self, e: Dim) -> Value:
        """Outer variables come first: in `8 * i + j`, `8 * i` is computed outside `j`'s loop.

        `e` must have no unrolled variable.
        """
        if isinstance(e, int):
            return t.int64(e)
        if (value := (here := self.levels[-1].known).get(e)) is None:
            value = here[e] = self._sum(self._terms(e), e.terms.get((), 0))
        return value

    def _sum(self, terms: _Terms, shift: int = 0) -> Value:
        level = self.levels[terms[-1][0]]
        if (value := level.known.get((terms, shift))) is not None:
            return value
        b = level.builder
        if shift:  # It is added last, so `i + j` and `i + j + 1` share a sum.
            value = b.binary("add nsw", self._sum(terms), t.int64(shift))
        elif len(terms) == 1:
            value = self._product(*terms[0][1:], b)
        else:  # A long sum is halved, since a term at a time would exhaust Python's stack.
            cut = len(terms) // 2 if len(terms) > _LONG_SUM else -1
            value = b.binary("add nsw", self._sum(terms[:cut]), self._sum(terms[cut:]))
        level.known[terms, shift] = value
        return value

    def _product(self, monomial: sym.Monomial, c: int, b: Builder) -> Value:
        if len(monomial) == 1:
            x = self._atom(monomial[0])
            return x if c == 1 else b.binary("mul nsw", x, t.int64(c))
        *rest, atom = sorted(monomial, key=lambda a: self._depth(a.variables))
        factor = self._monomial_depth(others := tuple(sorted(rest))), others, c
        return b.binary("mul nsw", self._atom(atom), self._sum((factor,)))

    def vector(self, e: Dim, lane: str, lanes: int) -> Value:
        """`e` for each value of the variable `lane`. It must have no unrolled variable."""

        def atom(b: Builder, a: sym.Atom) -> Value:
            if lane not in a.variables:
                return b.broadcast(self._atom(a), lanes)
            if a.kind == "var":
                return t.vector_of(tuple(range(lanes)), "int64")
            return self._combine(b, a, [self.vector(arg, lane, lanes) for arg in a.args])

        def make(b: Builder) -> Value:
            add, mul = (partial(b.binary, op) for op in ("add", "mul"))
            moving = {
                m: c for m, c in sym.terms_of(e).items() if any(lane in a.variables for a in m)
            }
            terms = (
                reduce(mul, [atom(b, a) for a in m], t.constant(c, "int64", lanes))
                for m, c in sorted(moving.items())
            )
            return reduce(add, terms, b.broadcast(self.scalar(e - sym.from_terms(moving)), lanes))

        return self.once((e, lane, lanes), sym.variables(e) - {lane}, make)

    def holds(self, condition: Dim, lane: str = "", lanes: int = 0) -> Value:
        """Whether `condition >= 0`: one bit, or one for each lane if it depends on `lane`.

        The condition must have no unrolled variable.
        """

        def make(b: Builder) -> Value:
            first, step = along(condition, lane)
            if step == 0:
                shift = sym.constant_term(condition)
                return b.compare("icmp sge", self.scalar(condition - shift), t.int64(-shift))
            if not isinstance(step, int) or abs(step) * lanes >= 1 << 30:
                each = self.vector(condition, lane, lanes)
                return b.compare("icmp sge", each, t.zeros(each.type))
            # Comparing in 32 bits takes one register, where 64 would take two.
            clamped = b.intrinsic("smax", self.scalar(first), t.int64(-1 << 30))
            clamped = b.cast("trunc", b.intrinsic("smin", clamped, t.int64(1 << 30)), t.I32)
            floors = t.vector_of(tuple(-step * n for n in range(lanes)))
            return b.compare("icmp sge", b.broadcast(clamped, lanes), floors)

        key = ("holds", condition, lane, lanes)
        known = self.levels[-1].known.get(key)
        return known or self.once(key, sym.variables(condition) - {lane}, make)

    def address(self, base: Value, kind: Type, rest: Dim, shift: int = 0) -> Value:
        """Takes an offset's `parts`. The constant comes last, so `x[i + 1]` shares `x + i`."""
        if isinstance(rest, int):
            return self.levels[0].builder.element_pointer(base, rest + shift, kind)
        if (start := (here := self.levels[-1].known).get(key := (base, rest))) is None:
            start = here[key] = self._pointer(base, kind, self._terms(rest))
        return self.builder.element_pointer(start, shift, kind)

    def _pointer(self, base: Value, kind: Type, terms: _Terms) -> Value:
        """Adds the terms that change in the innermost loop to a pointer that has the others."""
        if not terms:
            return base
        level = self.levels[deepest := terms[-1][0]]
        if (pointer := level.known.get(key := (base, terms))) is None:
            outer = sum([term[0] < deepest for term in terms])
            start, moving = self._pointer(base, kind, terms[:outer]), terms[outer:]
            if level.induction and (step := _step(moving, level.induction.name)) is not None:
                pointer = level.induction.pointer(start, kind, self.scalar(step))
            else:
                pointer = level.builder.element_pointer(start, self._sum(moving), kind)
            level.known[key] = pointer
        return pointer
