"""What the loops and branches around some code have found to be at least 0.

A loop over whole tiles of a row, say, runs only while its tile ends inside the row. So of a window
that slides along that tile, only the loads that reach beyond it need a test.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache

from tilewright.dialects import symbolic as sym
from tilewright.dialects.symbolic import Dim


def _lone_atoms(e: Dim, kind: str) -> Iterator[tuple[sym.Atom, Dim]]:
    """Each way to write `e` as an atom of some kind, plus a rest."""
    for monomial, factor in sym.terms_of(e).items():
        if factor == 1 and len(monomial) == 1 and monomial[0].kind == kind:
            yield monomial[0], e - sym.from_terms({monomial: 1})


@lru_cache(maxsize=2048)
def _forms(condition: Dim) -> tuple[Dim, ...]:
    """A condition, and the same with a division undone: `n // 4 - i` is also `n - 4 * i`."""
    undone = (
        atom.args[0] + divisor * rest
        for atom, rest in _lone_atoms(condition, "floordiv")
        if isinstance(divisor := atom.args[1], int)
    )
    return condition, *undone


@lru_cache(maxsize=2048)
def _consequences(fact: Dim) -> tuple[Dim, ...]:
    """A fact in all its forms, and with either argument in the place of a minimum."""
    forms = _forms(fact)
    weaker = (
        arg + rest for form in forms for atom, rest in _lone_atoms(form, "min") for arg in atom.args
    )
    return *forms, *(form for x in weaker for form in _forms(x))


@dataclass(frozen=True)
class Facts:
    least: Mapping[Dim, int] = field(default_factory=dict[Dim, int])
    """Maps `e` to the least constant `c` for which `e + c >= 0` is known."""

    def including(self, facts: Iterable[Dim]) -> "Facts":
        least = dict(self.least)
        for fact in (x for given in facts for x in _consequences(given)):
            shift = sym.constant_term(fact)
            least[fact - shift] = min(shift, least.get(fact - shift, shift))
        return Facts(least)

    def imply(self, condition: Dim) -> bool:
        for form in _forms(condition):
            shift = sym.constant_term(form)
            if shift >= self.least.get(form - shift, shift + 1):
                return True
        return False
