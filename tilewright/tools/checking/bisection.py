"""Finds the node at which a model's results part from ONNX Runtime's.

An error may start small at a faulty node, and pass the tolerance only at a sound one that magnifies
it. So bisection finds every node at which the error jumps. ONNX Runtime then runs each of those on
Tilewright's inputs, which shows how much of the error is that node's own.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tilewright.compiler.driver import applying, collector_paused
from tilewright.compiler.pipeline import compile_model
from tilewright.compiler.tuning_log import Config
from tilewright.dtypes import Array
from tilewright.frontend import InputShapes
from tilewright.frontend.model.loading import Source
from tilewright.frontend.model.ordering import label, needed_nodes
from tilewright.runtime.module import Module
from tilewright.target import Target
from tilewright.tools.checking.cuts import crossing, make_inputs, model_of
from tilewright.tools.checking.differences import Difference, differences
from tilewright.tools.checking.reference import reference_outputs

_JUMP = 10  # The factor by which the error must grow at one node.
_ROUNDING = 1e-7  # About one rounding in float32. Growth up to this is no jump.


@dataclass(frozen=True)
class Jump:
    node: str
    """The node's label, as in error messages and profiles."""
    position: int
    """How many nodes run before it."""
    nodes: int
    differences: tuple[Difference, ...]
    """The values that disagree once it has run, or whose error has jumped."""
    error_before: float
    """The greatest error of the values before it."""
    error_after: float
    own_error: float
    """The error of its results if ONNX Runtime's node is given Tilewright's inputs."""
    opt_level: int | None = None
    """The lowest level that has the jump. Only the jump that is blamed has one."""

    @property
    def only_magnifies(self) -> bool:
        return self.own_error * _JUMP < self.error_after


@dataclass(frozen=True)
class Trial:
    """How to compile, run and compare."""

    target: Target
    input_shapes: InputShapes
    opt_level: int
    records: Mapping[str, Sequence[Config]]
    """The tuning log's choices for each kernel."""
    feeds: Mapping[str, Array]
    tolerance: float


class _Search:
    """A cut is named by the number of nodes before it."""

    def __init__(self, source: Source, trial: Trial, show: Callable[[str], None]) -> None:
        self.source, self.trial, self.show = source, trial, show
        self.nodes = needed_nodes(source.model.graph)
        self._found: dict[tuple[int, int], list[Difference]] = {}

    def _reference(self, cut: Source, feeds: Mapping[str, Array]) -> dict[str, object]:
        values = reference_outputs(cut, feeds) if cut.model.graph.output else {}
        return {name: x for name, x in values.items() if isinstance(x, np.ndarray)}

    def _run(self, count: int, level: int) -> tuple[dict[str, Array], dict[str, object]]:
        """The tensors at a cut, from Tilewright and from ONNX Runtime."""
        trial, nodes = self.trial, self.nodes[:count]
        names = crossing(self.source, self.nodes, count)
        if not (want := self._reference(model_of(self.source, nodes, names), trial.feeds)):
            return {}, {}
        cut = model_of(self.source, nodes, want)
        # Bypass the compile cache, since these partial models will never be compiled again.
        with collector_paused(), applying(trial.records):
            artifact = compile_model(cut, trial.target, trial.input_shapes, level)
        return dict(zip(want, Module.from_artifact(artifact).run(trial.feeds))), want

    def at(self, count: int, level: int | None = None) -> list[Difference]:
        key = count, self.trial.opt_level if level is None else level
        if key not in self._found:
            self._found[key] = differences(*self._run(*key), self.trial.tolerance)
        return self._found[key]

    def agrees(self, count: int) -> bool:
        return all(x.agrees for x in self.at(count))

    def jumps(self, first: int, last: int) -> Iterator[int]:
        """The nodes between two cuts at which the error jumps, or passes the tolerance."""
        before, after = (_error(self.at(count)) for count in (first, last))
        passes = self.agrees(first) and not self.agrees(last)
        if not passes and after <= _JUMP * max(before, _ROUNDING):
            return
        if last - first == 1:
            yield first
            return
        self.show(f"the error grows in nodes {first + 1} to {last} of {len(self.nodes)}")
        yield from self.jumps(first, middle := (first + last) // 2)
        yield from self.jumps(middle, last)

    def _own_error(self, position: int) -> float:
        before, after = (self._run(x, self.trial.opt_level)[0] for x in (position, position + 1))
        results = [name for name in self.nodes[position].output if name in after]
        cut = model_of(self.source, self.nodes[: position + 1], results)
        make_inputs(cut, before)
        want = self._reference(cut, {**self.trial.feeds, **before})
        return _error(differences(after, want, self.trial.tolerance))

    def describe(self, position: int) -> Jump:
        self.show(f"looking at {(node := label(self.nodes[position]))}")
        before, after = _error(self.at(position)), _error(found := self.at(position + 1))
        bar = _halfway(before, after)
        worse = tuple(x for x in found if _error([x]) >= bar or not x.agrees)
        # If the inputs were exact, all of the error is the node's own.
        own = self._own_error(position) if before else after
        return Jump(node, position, len(self.nodes), worse, before, after, own)

    def lowest_level(self, jump: Jump) -> int:
        bar = _halfway(jump.error_before, jump.error_after)
        for level in range(self.trial.opt_level):
            self.show(f"trying opt_level {level}")
            if _error(self.at(jump.position + 1, level)) >= bar:
                return level
        return self.trial.opt_level


def _error(found: Sequence[Difference]) -> float:
    """The greatest error. A mismatch that has no measure counts as 1."""
    return max((1.0 if x.unmeasured else x.error or 0.0 for x in found), default=0.0)


def _halfway(before: float, after: float) -> float:
    """The error that is halfway through a jump, on a logarithmic scale."""
    return min(after, math.sqrt(max(before, _ROUNDING) * after))


def find_jumps(
    source: Source, trial: Trial, show: Callable[[str], None] = lambda _: None
) -> list[Jump]:
    """The jumps, from the greatest own error down. There are none if the whole model agrees.

    `show` is called with progress messages.
    """
    search = _Search(source, trial, show)
    if search.agrees(end := len(search.nodes)):
        return []
    blamed, *others = sorted(map(search.describe, search.jumps(0, end)), key=lambda x: -x.own_error)
    return [replace(blamed, opt_level=search.lowest_level(blamed)), *others]
