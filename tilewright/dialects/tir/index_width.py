"""Whether a GPU launch can do its index arithmetic in 32 bits, which is much faster than in 64.

Every term of an index counts, and not just the index itself. A transpose's offset may be
`8192 * i - 4194303 * (i // 512)`, which is small although both of its terms are huge.
"""

import math
from collections.abc import Iterator, Sequence

from tilewright.dialects import symbolic as sym
from tilewright.dialects.symbolic import Dim, Ranges
from tilewright.dialects.tir import expr, stmt
from tilewright.dialects.tir.stmt import For, Stmt, Store

# Half of an `int`'s range. The rest is for what generated code adds, such as a loop's last step.
_LIMIT = 1 << 30
# A `matrix` loop's variable becomes a sum of terms in the thread's lane, as large as `8 * lane`.
_LANE_TERMS = 8 * stmt.WARP


def _reach(loop: For) -> Dim:
    """All the lanes of a vector or a warp have an index, even those that are not active."""
    if loop.kind == "vectorized":
        return loop.lanes
    return loop.extent + _LANE_TERMS * (loop.kind == "matrix")


def _indices(body: Sequence[Stmt], ranges: Ranges) -> Iterator[tuple[Dim, Ranges]]:
    for x in body:
        dims = stmt.dims_of(x)
        for access in expr.loads(*stmt.values(x), *([x.target] if isinstance(x, Store) else [])):
            dims += [access.offset, *([access.buffer.size] if access.children else [])]
        yield from ((dim, ranges) for dim in dict.fromkeys(dims))
        own = {x.name: _reach(x)} if type(x) is For else {}
        for inner in stmt.bodies(x):
            yield from _indices(inner, {**ranges, **own})


class _Magnitudes:
    """Bounds on absolute values, as polynomials in the dimensions with positive coefficients."""

    def __init__(self) -> None:
        self.greatest: dict[tuple[sym.Atom, ...], int] = {}
        """The terms of a bound on everything that has been asked about."""

    def of(self, e: Dim, ranges: Ranges) -> Dim:
        bound = sym.total(
            abs(c) * sym.product(self._of_atom(atom, ranges) for atom in monomial)
            for monomial, c in sym.terms_of(sym.refold(e)).items()
        )
        for monomial, c in sym.terms_of(bound).items():
            self.greatest[monomial] = max(c, self.greatest.get(monomial, 0))
        return bound

    def _of_atom(self, atom: sym.Atom, ranges: Ranges) -> Dim:
        itself = sym.from_terms({(atom,): 1})
        operands = [self.of(x, ranges) for x in atom.args]
        low, high = sym.bounds(itself, ranges)
        if max(-low, high) < math.inf:
            return int(max(-low, high, 1))
        if atom.variables.isdisjoint(ranges):
            return itself if low >= 0 else sym.maximum(itself, 0) + sym.maximum(-itself, 0)
        if atom.kind == "var":
            return self.of(ranges[atom.name], ranges)
        if atom.kind == "floordiv":
            divisor = atom.args[1]
            is_plain = divisor == operands[1] and len(sym.terms_of(divisor)) == 1
            return operands[0] // divisor + 1 if is_plain else operands[0]
        return operands[1] if atom.kind == "mod" else sym.total(operands)


def _at_most(e: Dim, factors: Sequence[sym.Atom], limit: int) -> float:
    """A bound on an absolute value, if the product of `factors` is from 1 to `limit`."""

    def of_atom(atom: sym.Atom) -> float:
        if atom in factors or atom.kind == "var":
            return limit if atom in factors else math.inf
        a, b = (_at_most(x, factors, limit) for x in atom.args)
        by_number = atom.kind == "floordiv" and isinstance(atom.args[1], int)
        return a / b + 1 if by_number else max(a, b)

    def of_monomial(monomial: Sequence[sym.Atom]) -> float:
        rest = list(monomial)
        for factor in set(factors).intersection(monomial):
            rest.remove(factor)
        return math.prod(map(of_atom, rest)) * (limit if len(rest) < len(monomial) else 1)

    return sum(abs(c) * of_monomial(monomial) for monomial, c in sym.terms_of(e).items())


def _follows(condition: Dim, fact: Dim, facts: Sequence[Dim]) -> bool:
    if sym.nonnegative(condition - fact):
        return True
    # As in `1 <= batch * length <= 512`, which also bounds each of the two.
    limit = sym.constant_term(fact)
    match list(sym.terms_of(product := limit - fact).items()):
        case [(factors, scale)] if scale > 0 and product - 1 in facts:
            is_positive = all(sym.bounds(sym.from_terms({(x,): 1}))[0] >= 0 for x in factors)
            return is_positive and _at_most(_LIMIT - condition, factors, limit) <= _LIMIT
        case _:
            return False


def fits_32_bits(launch: For, facts: Sequence[Dim] = ()) -> Dim:
    """An expression of the dimensions. If it is at least 0, no index overflows an `int`.

    It is 0 if that follows from the `facts`, which are expressions known to be at least 0.
    """
    magnitudes = _Magnitudes()
    for index, ranges in _indices([launch], {}):
        magnitudes.of(index, ranges)
    condition = _LIMIT - sym.from_terms(magnitudes.greatest)
    holds = sym.nonnegative(condition) or any(_follows(condition, x, facts) for x in facts)
    return 0 if holds else condition
