"""Finds the input dimensions of one name that a model needs equal, and *ties* them.

ONNX Runtime lets such *namesakes* differ. So each gets a symbol of its own, as in `n` and `n~1`,
and a first import records where the model requires two to be equal. A second import then uses one
symbol for both, which spares broadcasts and copies. A tie that only a subgraph needs, such as one
branch of an `If`, holds only there. So a tie refuses no inputs that the model takes.
"""

from collections.abc import Generator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeAlias

from tilewright.dialects import relax
from tilewright.dialects import symbolic as sym
from tilewright.dialects.relax.structure import bare_symbols
from tilewright.dialects.symbolic import Dim
from tilewright.runtime.program.listing import as_declared

Place: TypeAlias = tuple[str, ...]
"""The subgraphs around a node, the outermost first."""
Substitution: TypeAlias = dict[str, Dim]


@dataclass
class Ties:
    tied: dict[Place, Substitution] = field(default_factory=dict[Place, Substitution])
    """For each place, the symbols that it replaces by a namesake, besides those around it."""
    place: Place = ()
    _gaps: dict[Place, list[Dim]] = field(default_factory=dict[Place, list[Dim]])
    """For each place, the differences that it requires to be 0."""

    @contextmanager
    def inside(self, name: str) -> Generator[Substitution]:
        """Yields the ties that begin in this subgraph."""
        outer, self.place = self.place, (*self.place, name)
        try:
            yield self.tied.get(self.place, {})
        finally:
            self.place = outer

    def require_equal(self, a: Dim, b: Dim) -> None:
        self._gaps.setdefault(self.place, []).append(a - b)

    def found(self, function: relax.FuncOp) -> dict[Place, Substitution]:
        """The ties among the function's inputs that follow from the requirements so far."""
        symbols = list(dict.fromkeys(bare_symbols(function.body.block.args)))
        tied: dict[Place, Substitution] = {}
        known: dict[Place, Substitution] = {}
        for place in sorted(self._gaps, key=len):
            around = max((x for x in known if x == place[: len(x)]), key=len, default=None)
            here = outer = {} if around is None else known[around]
            for gap in self._gaps[place]:
                if new := _tie(sym.substitute(gap, here), symbols):
                    here = {name: sym.substitute(dim, new) for name, dim in here.items()} | new
            known[place] = here
            if own := {name: dim for name, dim in here.items() if name not in outer}:
                tied[place] = own
        return tied


def _tie(gap: Dim, symbols: list[str]) -> Substitution:
    """Replaces the later of two namesakes in `symbols`, if only their equality makes `gap` 0."""
    if len(names := sym.variables(gap)) != 2 or not names.issubset(symbols):
        return {}
    a, b = sorted(names, key=symbols.index)
    step = sym.stride(gap, a)
    is_forced = isinstance(step, int) and gap == step * (sym.var(a) - sym.var(b))
    return {b: sym.var(a)} if is_forced and as_declared(a) == as_declared(b) else {}
