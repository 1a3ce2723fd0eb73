"""Example values for the variables in scope. If `e` is negative at one, `e >= 0` has no proof."""

from functools import lru_cache

from tilewright.dialects.symbolic.polynomial import Atom, Dim

# Each point's value for every open dimension, and whether its loops are at their last turn. The
# large size is a prime, so that tiles leave a remainder.
_POINTS = ((1, False), (10007, True), (10007, False))


class Point(dict[Atom, int]):
    """The value of each atom, which is computed when it is first needed."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.loops: dict[str, int] = {}

    def __missing__(self, atom: Atom) -> int:
        if atom.kind == "var":
            value = self.loops.get(atom.name, self.size)
        else:
            a, b = map(self.value, atom.args)
            if atom.kind in ("min", "max"):
                value = min(a, b) if atom.kind == "min" else max(a, b)
            else:
                value = a // max(b, 1) if atom.kind == "floordiv" else a % max(b, 1)
        self[atom] = value
        return value

    def value(self, e: Dim) -> int:
        if isinstance(e, int):
            return e
        total = 0
        for monomial, term in e.terms.items():
            for atom in monomial:
                term *= self[atom]
            total += term
        return total


@lru_cache(maxsize=2048)
def sample_points(loops: tuple[tuple[str, Dim], ...]) -> tuple[Point, ...]:
    """Points inside all the loops, which are given by name and extent, outermost first."""
    points: list[Point] = []
    for size, at_end in _POINTS:
        point = Point(size)
        for name, extent in loops:
            if (turns := point.value(extent)) < 1:
                break
            point.loops[name] = turns - 1 if at_end else 0
        else:
            points.append(point)
    return tuple(points)
