"""Symbolic integers, as polynomials in canonical form, so that equal values compare equal.

The indeterminates are atoms: variables, and floor divisions, minima and maxima of polynomials.
There is no remainder atom. `a % b` is `a - b * (a // b)`, so an index that was taken apart by
division and put together again cancels by plain addition. `refold` finds the remainders again
for printing and for bounds.

A variable's name gives its kind: `%i` is a loop variable, `?v` is a signed value read from a
tensor, and anything else is a dimension. All but the signed ones are at least 0.
"""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Literal, TypeAlias, overload

from tilewright.dialects.symbolic import interning

Monomial: TypeAlias = "tuple[Atom, ...]"
AtomKind: TypeAlias = Literal["var", "floordiv", "mod", "min", "max"]

_PLAIN_NAME = re.compile(r"[%?]?[A-Za-z_][A-Za-z0-9_.]*")
_NO_NAMES, _NO_ATOMS = frozenset[str](), frozenset["Atom"]()
_ESCAPED = re.compile(r'[\x00-\x1f"\\]')
_REMEMBERED = 2048
"""How many results each function remembers. Layers repeat, and so does their arithmetic."""
_KEYWORDS = ("floordiv", "mod", "min", "max", "at")


class Atom(str):
    """A variable, or a division, minimum or maximum. As a `str` it hashes and sorts by its text."""

    kind: AtomKind
    name: str
    args: tuple[Dim, ...]
    variables: frozenset[str]


class Sym:
    """A polynomial that is not a constant. Constants are plain `int`s.

    Equal polynomials are one object.
    """

    __slots__ = ("__weakref__", "atoms", "terms", "variables")

    terms: Mapping[Monomial, int]
    """The coefficients, none of which is 0, in the order of their monomials."""
    atoms: tuple[Atom, ...]
    variables: frozenset[str]

    def __new__(cls, terms: Mapping[Monomial, int]) -> Sym:
        monomials, atoms, names = _skeleton(*terms)
        key = (monomials, *map(terms.__getitem__, monomials))
        if (known := interning.find(key)) is not None:
            return known
        new = object.__new__(Sym)
        # A NumPy integer equals an `int`, and would otherwise reach all who ask for this value.
        new.terms = dict(zip(monomials, [operator.index(terms[m]) for m in monomials]))
        new.atoms, new.variables = atoms, names
        return interning.enter(key, new)

    def __reduce__(self) -> tuple[object, ...]:
        return Sym, (self.terms,)

    def __add__(self, other: Dim) -> Dim:
        return _plus(self, other, 1) if other else self

    __radd__ = __add__

    def __neg__(self) -> Dim:
        return _times(self, -1)

    def __sub__(self, other: Dim) -> Dim:
        return _plus(self, other, -1) if other else self

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __mul__(self, other: Dim) -> Dim:
        return self if other == 1 else _times(self, other)

    __rmul__ = __mul__

    def __floordiv__(self, other: Dim) -> Dim:
        return _floordiv(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _floordiv(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - other * (self // other)

    def __rmod__(self, other: Dim) -> Dim:
        return other - self * (other // self)

    def __repr__(self) -> str:
        return _text(refold(self))


Dim: TypeAlias = int | Sym


@lru_cache(maxsize=_REMEMBERED)
def _skeleton(
    *monomials: Monomial,
) -> tuple[tuple[Monomial, ...], tuple[Atom, ...], frozenset[str]]:
    """Some monomials in order, their atoms and their variables, which polynomials share."""
    found = tuple(sorted(_NO_ATOMS.union(*monomials)))
    return tuple(sorted(monomials)), found, _NO_NAMES.union(*[atom.variables for atom in found])


@lru_cache(maxsize=_REMEMBERED)
def _plus(a: Sym, b: Dim, sign: int) -> Dim:
    terms = dict(a.terms)
    for monomial, c in terms_of(b).items():
        terms[monomial] = terms.get(monomial, 0) + sign * c
    return from_terms(terms)


@lru_cache(maxsize=_REMEMBERED)
def _times(a: Sym, b: Dim) -> Dim:
    if not isinstance(b, Sym):
        return Sym({m: c * b for m, c in a.terms.items()}) if b else 0
    terms: dict[Monomial, int] = {}
    for left, x in a.terms.items():
        for right, y in b.terms.items():
            monomial = tuple(sorted(left + right)) if right else left
            terms[monomial] = terms.get(monomial, 0) + x * y
    return from_terms(terms)


def terms_of(e: Dim) -> Mapping[Monomial, int]:
    return e.terms if isinstance(e, Sym) else {(): e} if e else {}


def from_terms(terms: Mapping[Monomial, int]) -> Dim:
    if 0 in terms.values():
        terms = {monomial: c for monomial, c in terms.items() if c}
    return Sym(terms) if any(terms) else terms.get((), 0)


def total(parts: Iterable[Dim]) -> Dim:
    terms: dict[Monomial, int] = {}
    for part in parts:
        for monomial, c in terms_of(part).items():
            terms[monomial] = terms.get(monomial, 0) + c
    return from_terms(terms)


def product(factors: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for factor in factors:
        result = result * factor
    return result


@overload
def ceildiv(a: int, b: int) -> int: ...
@overload
def ceildiv(a: Dim, b: Dim) -> Dim: ...
def ceildiv(a: Dim, b: Dim) -> Dim:
    return (a + b - 1) // b


def even_step(extent: int, most: int) -> int:
    """The least step that covers an extent in as few steps as `most` does: 5 for 10 and 8."""
    return ceildiv(extent, ceildiv(extent, most))


def variables(*exprs: Dim) -> frozenset[str]:
    if len(exprs) == 1 and type(only := exprs[0]) is Sym:
        return only.variables
    return _NO_NAMES.union(*[e.variables for e in exprs if isinstance(e, Sym)])


def quoted(text: str) -> str:
    """A string literal in which letters of any script stay readable."""
    return '"' + _ESCAPED.sub(lambda character: f"\\{ord(character[0]):02X}", text) + '"'


@lru_cache(maxsize=4096)
def var(name: str) -> Sym:
    plain = _PLAIN_NAME.fullmatch(name) and name not in _KEYWORDS
    atom = Atom(name if plain else quoted(name))
    atom.kind, atom.name, atom.args, atom.variables = "var", name, (), frozenset([name])
    return Sym({(atom,): 1})


@lru_cache(maxsize=_REMEMBERED)
def compound(kind: AtomKind, a: Dim, b: Dim) -> Sym:
    """An atom of two operands, with nothing simplified."""
    if kind in ("min", "max"):
        a, b = sorted((a, b), key=lambda e: (isinstance(e, int), str(e)))
        atom = Atom(f"{kind}({a}, {b})")
    else:
        left, right = (str(e) if isinstance(e, int) or as_atom(e) else f"({e})" for e in (a, b))
        atom = Atom(f"({left} {kind} {right})")
    atom.kind, atom.name, atom.args, atom.variables = kind, "", (a, b), variables(a, b)
    return Sym({(atom,): 1})


def as_atom(e: Dim) -> Atom | None:
    if isinstance(e, Sym) and len(e.terms) == 1:
        ((monomial, c),) = e.terms.items()
        if c == 1 and len(monomial) == 1:
            return monomial[0]
    return None


def name_of(e: Dim) -> str | None:
    """The name of `e`, if it is a bare variable."""
    atom = as_atom(e)
    return atom.name if atom is not None and atom.kind == "var" else None


def atoms(e: Dim) -> tuple[Atom, ...]:
    return e.atoms if isinstance(e, Sym) else ()


@lru_cache(maxsize=_REMEMBERED)
def length(e: Dim) -> int:
    """How many atoms it takes to write `e` out."""
    return sum(1 + sum(map(length, atom.args)) for monomial in terms_of(e) for atom in monomial)


def constant_term(e: Dim) -> int:
    return terms_of(e).get((), 0)


def _without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    rest = list(monomial)
    for atom in factors:
        if atom not in rest:
            return None
        rest.remove(atom)
    return tuple(rest)


@lru_cache(maxsize=_REMEMBERED)
def coefficient(e: Dim, atom: Atom) -> Dim:
    """The sum of the terms that have `atom` as a factor, divided by it."""
    places = ((m, m.index(atom), c) for m, c in terms_of(e).items() if atom in m)
    return from_terms({m[:at] + m[at + 1 :]: c for m, at, c in places})


@lru_cache(maxsize=_REMEMBERED)
def stride(e: Dim, name: str) -> Dim | None:
    """How much `e` grows for each step of a variable, or None if that is not uniform."""
    if isinstance(e, int) or name not in e.variables:
        return 0
    (variable,) = var(name).atoms
    if any(name in atom.variables and atom != variable for atom in e.atoms):
        return None
    return None if name in variables(step := coefficient(e, variable)) else step


@lru_cache(maxsize=_REMEMBERED)
def divide(a: Dim, b: Dim) -> tuple[Dim, Dim]:
    """`q` and `r` with `a == q * b + r`, where `r` keeps the terms that `b` does not divide."""
    if isinstance(b, int):
        quotient = from_terms({m: c // b for m, c in terms_of(a).items() if c % b == 0})
        return quotient, a - quotient * b
    lead, scale = max(terms_of(b).items(), key=lambda term: (len(term[0]), term[0]))
    quotient: Dim = 0
    for monomial in sorted(terms_of(a), key=lambda m: (len(m), m), reverse=True):
        c, rest = terms_of(a).get(monomial, 0), _without(monomial, lead)
        if c and rest is not None and c % scale == 0:
            part = from_terms({rest: c // scale})
            if terms_of(multiple := part * b).keys() <= terms_of(a).keys():
                quotient, a = quotient + part, a - multiple
    return quotient, a


@lru_cache(maxsize=_REMEMBERED)
def exact_quotient(a: Dim, b: Dim) -> Dim | None:
    if b == 0:
        return None
    quotient, rest = divide(a, b)
    return quotient if rest == 0 else None


@lru_cache(maxsize=_REMEMBERED)
def _floordiv(a: Dim, b: Dim) -> Dim:
    if isinstance(b, int) and b < 0:
        return -a // -b
    if b in (0, 1):  # Only empty tensors divide by 0, and then no one reads the answer.
        return a
    quotient, rest = divide(a, b)
    if isinstance(b, int):
        carry = constant_term(rest) // b
        quotient, rest = quotient + carry, rest - carry * b
        if isinstance(rest, int):
            return quotient
        common = math.gcd(b, *(c for monomial, c in rest.terms.items() if monomial))
        rest, b = from_terms({m: c // common for m, c in rest.terms.items()}), b // common
    elif rest == 0:
        return quotient
    offset = constant_term(rest)
    if (inner := as_atom(rest - offset)) is not None and inner.kind == "floordiv":
        numerator, divisor = inner.args
        return quotient + (numerator + offset * divisor) // (divisor * b)
    return quotient + compound("floordiv", rest, b)


@lru_cache(maxsize=_REMEMBERED)
def refold(e: Dim) -> Dim:
    """`e` with each `a - b * (a // b)` in it written as one `mod` atom."""
    divisions = [atom for atom in atoms(e) if atom.kind == "floordiv"]
    for atom in divisions:
        numerator, divisor = atom.args
        readings = [(numerator, divisor)]
        for other in divisions:  # `f // (k * j)` is also `(f // k) // j`.
            same = other != atom and other.args[0] == numerator
            if same and (ratio := exact_quotient(divisor, other.args[1])) is not None:
                readings.insert(0, (Sym({(other,): 1}), ratio))
        for a, b in readings:
            scale = exact_quotient(-coefficient(e, atom), b)
            if scale is not None and all(
                terms_of(e).get(m) == c for m, c in terms_of(scale * a).items() if m
            ):
                return refold(e + scale * (compound("mod", a, b) - a + b * Sym({(atom,): 1})))
    return e


def sides(e: Dim) -> tuple[Dim, Dim]:
    """`e >= 0` as it is written: `left >= right`, with the negative terms moved to the right."""
    e = refold(e)
    left = from_terms({monomial: c for monomial, c in terms_of(e).items() if c > 0})
    return left, left - e


@lru_cache(maxsize=_REMEMBERED)
def _text(e: Dim) -> str:
    text = ""
    for monomial, c in sorted(terms_of(e).items(), key=lambda t: (not t[0], t[1] < 0, t[0])):
        factors = [*monomial, *([str(abs(c))] if abs(c) != 1 or not monomial else [])]
        sign = (" - " if c < 0 else " + ") if text else ("-" if c < 0 else "")
        text += sign + " * ".join(factors)
    return text or "0"
