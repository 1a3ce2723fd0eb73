"""What follows from the ranges of variables: bounds, proofs and simpler expressions."""

import math
from collections.abc import Callable, Mapping
from functools import lru_cache
from operator import attrgetter
from types import MappingProxyType
from typing import TypeAlias

from tilewright.dialects.symbolic.polynomial import (
    Atom,
    Dim,
    Monomial,
    Sym,
    atoms,
    coefficient,
    compound,
    divide,
    from_terms,
    refold,
    terms_of,
    variables,
)
from tilewright.dialects.symbolic.samples import sample_points

Ranges: TypeAlias = Mapping[str, Dim]
"""The extent of each loop variable in scope, outermost first."""

NO_RANGES: Ranges = MappingProxyType({})

# A proof branches at each minimum or maximum, so its depth is limited.
_PROOF_DEPTH = 8
# Bounds branch in the same way. The length of a slice has one choice for each of its two ends.
_MOST_CHOICES = 2


_Loops: TypeAlias = tuple[tuple[str, Dim], ...]


def _bearing_on(names: frozenset[str], ranges: Ranges) -> _Loops:
    """The ranges that bound some variables, directly or not, as a key for the caches here."""
    if names.isdisjoint(ranges):
        return ()
    loops: list[tuple[str, Dim]] = []
    for loop in [*ranges.items()][::-1]:
        if loop[0] in names:
            loops.append(loop)
            if type(extent := loop[1]) is Sym:
                names |= extent.variables
    return tuple(loops[::-1])


def _times(a: float, b: float) -> float:
    return 0 if a == 0 or b == 0 else a * b


@lru_cache(maxsize=2048)
def _atom_bounds(atom: Atom, loops: _Loops) -> tuple[float, float]:
    ranges = dict(loops)
    if atom.kind == "var":
        if atom.name in ranges:
            return 0, max(bounds(ranges[atom.name], ranges)[1] - 1, 0)
        return -math.inf if atom.name.startswith("?") else 0, math.inf
    (a_low, a_high), (b_low, b_high) = (bounds(arg, ranges) for arg in atom.args)
    if atom.kind == "min":
        return min(a_low, b_low), min(a_high, b_high)
    if atom.kind == "max":
        return max(a_low, b_low), max(a_high, b_high)
    b_low, b_high = max(b_low, 1), max(b_high, 1)
    if atom.kind == "mod":
        return 0, min(b_high - 1, a_high if a_low >= 0 else math.inf)
    corners = [
        a if abs(a) == math.inf else a // b for a in (a_low, a_high) for b in (b_low, b_high)
    ]
    return min(corners), max(corners)


def bounds(e: Dim, ranges: Ranges = NO_RANGES) -> tuple[float, float]:
    """The least and greatest value that `e` may take. Either may be infinite."""
    return (e, e) if isinstance(e, int) else _bounds(e, _bearing_on(e.variables, ranges))


@lru_cache(maxsize=2048)
def _bounds(e: Sym, loops: _Loops) -> tuple[float, float]:
    low = high = 0
    for monomial, c in terms_of(refold(e)).items():
        least = most = c
        for atom in monomial:
            a, b = _atom_bounds(atom, loops)
            corners = _times(least, a), _times(least, b), _times(most, a), _times(most, b)
            least, most = min(corners), max(corners)
        low, high = low + least, high + most
    cases = None if high < math.inf else _by_cases(e, dict(loops))
    return (max(low, cases[0]), cases[1]) if cases else (low, high)


def _by_cases(e: Sym, ranges: Ranges) -> tuple[float, float] | None:
    """The bounds of a size in which a variable cancels: `n - max(n - 1, 0)` is `min(1, n)`."""
    choices = [atom for atom in e.atoms if atom.kind in ("min", "max")]
    if not 0 < len(choices) <= _MOST_CHOICES:
        return None
    if not isinstance(scale := coefficient(e, atom := min(choices)), int):
        return None
    if atom.variables.isdisjoint(variables(rest := e - scale * Sym({(atom,): 1}))):
        return None
    choose = max if (atom.kind == "max") == (scale > 0) else min
    lows, highs = zip(*(bounds(rest + scale * arg, ranges) for arg in atom.args))
    return choose(lows), choose(highs)


def _limits(atom: Atom, upper: bool, ranges: Ranges) -> tuple[list[Dim], bool]:
    """An atom's bounds, and whether a proof needs all (above `max(a, b)`) or one (below it)."""
    if atom.kind in ("min", "max"):
        return list(atom.args), (atom.kind == "max") == upper
    if atom.kind == "var":
        return ([ranges[atom.name] - 1 if upper else 0] if atom.name in ranges else []), False
    return ([atom.args[1] - 1 if upper else 0] if atom.kind == "mod" else []), False


def nonnegative(e: Dim, ranges: Ranges = NO_RANGES, depth: int = _PROOF_DEPTH) -> bool:
    """Whether `e >= 0` can be proved."""
    return (
        e >= 0 if isinstance(e, int) else _nonnegative(e, _bearing_on(e.variables, ranges), depth)
    )


@lru_cache(maxsize=2048)
def _nonnegative(e: Sym, loops: _Loops, depth: int) -> bool:
    # Most questions have the answer no, and an example finds that much sooner than a failed proof.
    if any(point.value(e) < 0 for point in sample_points(loops)):
        return False
    low, high = _bounds(e, loops)
    if low >= 0 or high < 0 or depth == 0:
        return low >= 0
    return _prove(refold(e), dict(loops), depth)


def negative(e: Dim, ranges: Ranges = NO_RANGES) -> bool:
    """Whether the bounds of `e` lie below 0."""
    return e < 0 if isinstance(e, int) else _negative(e, _bearing_on(e.variables, ranges))


@lru_cache(maxsize=2048)
def _negative(e: Sym, loops: _Loops) -> bool:
    return all(point.value(e) < 0 for point in sample_points(loops)) and _bounds(e, loops)[1] < 0


def _prove(e: Dim, ranges: Ranges, depth: int) -> bool:
    # An inner loop's extent may mention outer variables, so it has to be eliminated before them.
    order = {name: position for position, name in enumerate(ranges)}

    def turn(atom: Atom) -> tuple[int, bool]:
        # Split into cases before choosing a bound, so that each case can choose its own.
        splits = _limits(atom, bounds(coefficient(e, atom), ranges)[1] <= 0, ranges)[1]
        return -order.get(atom.name, len(order)), not splits

    for atom in sorted(atoms(e), key=turn):
        scale, itself = coefficient(e, atom), Sym({(atom,): 1})
        least, most = bounds(scale, ranges)
        if least < 0 < most or atom in atoms(scale):
            continue
        if atom.kind == "floordiv" and isinstance(b := atom.args[1], int):
            bound = atom.args[0] - (0 if most <= 0 else b - 1)
            return nonnegative((e - scale * itself) * b + scale * bound, ranges, depth - 1)
        limits, every = _limits(atom, most <= 0, ranges)
        if limits:
            proofs = (nonnegative(e + scale * (x - itself), ranges, depth - 1) for x in limits)
            return all(proofs) if every else any(proofs)
    return False


def minimum(a: Dim, b: Dim, ranges: Ranges = NO_RANGES) -> Dim:
    if nonnegative(b - a, ranges):
        return a
    return b if nonnegative(a - b, ranges) else compound("min", a, b)


def maximum(a: Dim, b: Dim, ranges: Ranges = NO_RANGES) -> Dim:
    if nonnegative(a - b, ranges):
        return a
    return b if nonnegative(b - a, ranges) else compound("max", a, b)


def clamp(e: Dim, low: Dim, high: Dim) -> Dim:
    return minimum(maximum(e, low), high)


@lru_cache(maxsize=4096)
def at_least(a: Dim, b: Dim) -> Dim:
    """1 if `a >= b`, else 0. Truth values are such integers throughout."""
    return clamp(a - b + 1, 0, 1)


def equal(a: Dim, b: Dim) -> Dim:
    return at_least(a, b) * at_least(b, a)


def select(condition: Dim, a: Dim, b: Dim) -> Dim:
    return b + condition * (a - b)


def floordiv(a: Dim, b: Dim, ranges: Ranges) -> Dim:
    """`a // b`, simplified by the ranges: `(4 * i + j) // 4` is `i` if `j < 4`."""
    if isinstance(a, int) and isinstance(b, int):
        return a // b if b else a
    return _floordiv(a, b, _bearing_on(variables(a, b), ranges)) if b else a


@lru_cache(maxsize=2048)
def _floordiv(a: Dim, b: Dim, loops: _Loops) -> Dim:
    (quotient, rest), ranges = divide(a, b), dict(loops)
    if nonnegative(rest, ranges) and nonnegative(b - 1 - rest, ranges):
        return quotient
    if isinstance(b, int):
        for unit in sorted({math.gcd(c, b) for c in terms_of(rest).values()} - {1}, reverse=True):
            coarse, fine = divide(rest, unit)
            if nonnegative(fine, ranges) and nonnegative(unit - 1 - fine, ranges):
                return quotient + floordiv(coarse, b // unit, ranges)
    return a // b


_OPERANDS = attrgetter("args")
_REBUILD: dict[str, Callable[[Dim, Dim, Ranges], Dim]] = {
    "floordiv": floordiv,
    "mod": lambda a, b, ranges: a - b * floordiv(a, b, ranges),
    "min": minimum,
    "max": maximum,
}


def substitute(e: Dim, values: Mapping[str, Dim], ranges: Ranges = NO_RANGES) -> Dim:
    """`e` with variables replaced all at once, and what they touch simplified."""
    if isinstance(e, int) or e.variables.isdisjoint(values):
        return e
    pairs = tuple([(name, values[name]) for name in e.variables if name in values])
    if not (ranges and any(map(_OPERANDS, e.atoms))):  # Then there is nothing to simplify.
        return _substitute(e, pairs, ())
    names = variables(e, *[value for _, value in pairs])
    return _substitute(e, pairs, _bearing_on(names, ranges))


@lru_cache(maxsize=2048)
def _substitute(e: Sym, pairs: tuple[tuple[str, Dim], ...], loops: _Loops) -> Dim:
    values, ranges = dict(pairs), dict(loops)
    changed: dict[Atom, Dim] = {}
    for atom in e.atoms:
        if atom.name in values:
            changed[atom] = values[atom.name]
        elif not atom.variables.isdisjoint(values):
            a, b = atom.args
            operands = substitute(a, values, ranges), substitute(b, values, ranges)
            changed[atom] = _REBUILD[atom.kind](*operands, ranges)
    terms: dict[Monomial, int] = {}
    for monomial, c in e.terms.items():
        kept, factor = (), 1
        for atom in monomial:
            if atom in changed:
                factor *= changed[atom]
            else:
                kept += (atom,)
        for new, scale in terms_of(factor).items():
            key = tuple(sorted(kept + new)) if kept and new else kept or new
            terms[key] = terms.get(key, 0) + c * scale
    return from_terms(terms)
