"""Decides which input dimensions of one name to hold equal, or *tie*, when not all need be.

ONNX Runtime lets such *namesakes* differ. So each gets a symbol of its own, as in `n` and `n~1`,
and a first import records where the model compares them. A second import then uses one symbol for
those that are tied, which lets the layers of a model share their kernels. A tie that only a
subgraph needs, such as one branch of an `If`, holds only there.

A tie that the model does not force refuses some valid inputs. So it is made only in a model with
layers, whose costly kernels would otherwise each be compiled for dimensions of their own.
"""

from collections import Counter
from collections.abc import Generator, Iterable, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeAlias

from xdsl.ir import Operation, SSAValue

from tilewright.dialects import relax
from tilewright.dialects import symbolic as sym
from tilewright.dialects.relax import Tensor
from tilewright.dialects.relax.structure import bare_symbols
from tilewright.dialects.symbolic import Dim
from tilewright.runtime.program.listing import as_declared

Place: TypeAlias = tuple[str, ...]
"""The subgraphs around a node, the outermost first."""
Substitution: TypeAlias = dict[str, Dim]

# A broadcast of namesakes makes a new dimension, and so new kernels. Most models make a few, but
# some make more in every layer, which multiplies their compile time.
_MOST_BROADCASTS = 8
# The operations whose kernels take long to compile.
_COSTLY = (relax.MatmulOp, relax.ConvOp, relax.AttentionOp, relax.CallTirOp)
# Fewer copies of those than this are no sign of layers. Whisper's smallest decoder has this many.
_FEWEST_LAYERS = 4


def with_ties(tensor: Tensor, tied: Substitution) -> Tensor:
    return tensor.with_shape([sym.substitute(dim, tied) for dim in tensor.shape])


def _dimensions(op: Operation) -> frozenset[str]:
    return sym.variables(*(dim for x in (*op.operands, *op.results) for dim in relax.shape_of(x)))


def _are_layers(causes: Iterable[frozenset[object]]) -> bool:
    """`causes` has, for each costly operation, what would give it dimensions of its own."""
    return len(set(filter(None, causes))) >= _FEWEST_LAYERS


def shares_in_vain(function: relax.FuncOp) -> bool:
    """Whether inputs share dimensions as a key-value cache does, but no layers read them."""
    inputs = function.body.block.args
    uses = Counter(bare_symbols(inputs))
    caches = [x for x in inputs if any(uses[name] > 1 for name in bare_symbols([x]))]
    origins: dict[SSAValue, frozenset[object]] = {x: frozenset([x]) for x in caches}
    causes: list[frozenset[object]] = []

    def visit(op: Operation) -> frozenset[object]:
        found = frozenset[object]().union(*(origins.get(x, ()) for x in op.operands))
        for block in (block for region in op.regions for block in region.blocks):
            origins.update((x, found) for x in block.args if x not in origins)
            found = found.union(*map(visit, block.ops))
        origins.update(dict.fromkeys(op.results, found))
        if isinstance(op, _COSTLY):
            causes.append(found)
        return found

    if caches:
        visit(function)
    return bool(caches) and not _are_layers(causes)


@dataclass(frozen=True)
class _Comparison:
    place: Place
    a: Dim
    b: Dim
    broadcast: Dim | None
    """The result, if the two are broadcast. Otherwise they must be equal."""


@dataclass
class Ties:
    tied: dict[Place, Substitution] = field(default_factory=dict[Place, Substitution])
    """For each place, the symbols that it replaces by a namesake, besides those around it."""
    place: Place = ()
    _comparisons: list[_Comparison] = field(default_factory=list[_Comparison])

    @contextmanager
    def inside(self, name: str) -> Generator[Substitution]:
        """Yields the ties that begin in this subgraph."""
        outer, self.place = self.place, (*self.place, name)
        try:
            yield self.tied.get(self.place, {})
        finally:
            self.place = outer

    def compare(self, a: Dim, b: Dim, broadcast: Dim | None = None) -> None:
        self._comparisons.append(_Comparison(self.place, a, b, broadcast))

    def chosen(self, function: relax.FuncOp) -> "Ties":
        """The ties among the function's inputs that the comparisons so far call for.

        Namesakes that the model needs equal are tied, which refuses no run but one with an odd
        empty part in a `Concat`. Those that it broadcasts are tied only if there are too many such
        broadcasts, in several layers.
        """
        symbols = list(dict.fromkeys(bare_symbols(function.body.block.args)))
        exact, assumed = (_Solution(symbols, self._comparisons, x) for x in (False, True))
        avoided = sym.variables(*(assumed.avoided - exact.avoided))
        costly = (op for op in function.walk() if isinstance(op, _COSTLY))
        pays = len(avoided) > _MOST_BROADCASTS and _are_layers(
            avoided & _dimensions(op) for op in costly
        )
        return Ties(assumed.tied if pays else exact.tied)


class _Solution:
    """The ties for each place, found by going through the comparisons in order.

    It always ties namesakes that must be equal. With `tie_broadcasts` it also ties those that are
    only broadcast, and so refuses inputs in which one of them is 1.
    """

    def __init__(
        self, symbols: Sequence[str], comparisons: Sequence[_Comparison], tie_broadcasts: bool
    ) -> None:
        self._order = {name: position for position, name in enumerate(symbols)}
        self._all_tied: Substitution = {name: sym.var(as_declared(name)) for name in symbols}
        self._tie_broadcasts = tie_broadcasts
        self.tied: dict[Place, Substitution] = {}
        self.avoided: set[Dim] = set()
        """The new dimensions of broadcasts that the ties make needless."""
        known: dict[Place, Substitution] = {}
        for place in sorted({x.place for x in comparisons}, key=len):
            around = max((x for x in known if x == place[: len(x)]), key=len, default=None)
            outer = {} if around is None else known[around]
            known[place] = dict(outer)
            for comparison in (x for x in comparisons if x.place == place):
                self._learn(comparison, known[place])
            own = {x: y for x, y in known[place].items() if x in self._order and x not in outer}
            self.tied |= {place: own} if own else {}

    def _learn(self, comparison: _Comparison, known: Substitution) -> None:
        """Adds to `known` the ties that would settle one comparison, if they are allowed."""
        gap = sym.substitute(comparison.a - comparison.b, known)
        names = sorted(sym.variables(gap) & self._order.keys(), key=self._order.__getitem__)
        if gap != 0 and sym.substitute(gap, self._all_tied) != 0:
            return
        is_forced = (
            comparison.broadcast is None
            and len(names) == 2
            and gap == (sym.stride(gap, names[0]) or 0) * (sym.var(names[0]) - sym.var(names[1]))
        )
        if gap != 0 and not is_forced and not self._tie_broadcasts:
            return
        first: Substitution = {}
        new = {name: first.setdefault(as_declared(name), sym.var(name)) for name in names}
        new = {name: dim for name, dim in new.items() if dim != sym.var(name)}
        known |= {name: sym.substitute(dim, new) for name, dim in known.items()} | new
        result = comparison.broadcast
        if result is not None and result not in (comparison.a, comparison.b):
            known[str(sym.name_of(result))] = sym.substitute(comparison.a, known)
            self.avoided.add(result)
