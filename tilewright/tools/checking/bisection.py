"""Finds the node at which a model's results part from ONNX Runtime's.

An error may start small at a faulty node, and pass the tolerance only at a sound one that magnifies
it. So bisection finds every node at which the error jumps. ONNX Runtime then runs each of those on
Tilewright's inputs, which shows how much of the error is that node's own.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np
import onnx

from tilewright.compiler.driver import applying, collector_paused
from tilewright.compiler.pipeline import compile_model
from tilewright.compiler.tuning_log import Config
from tilewright.dtypes import Array
from tilewright.errors import Error
from tilewright.frontend import InputShapes
from tilewright.frontend.model.loading import Source
from tilewright.frontend.model.ordering import label, needed_nodes
from tilewright.frontend.signature import without_rank
from tilewright.runtime.module import Module
from tilewright.target import Target
from tilewright.tools.checking.cuts import as_tensor, crossing, make_inputs, model_of, with_one_rank
from tilewright.tools.checking.differences import Difference, differences
from tilewright.tools.checking.reference import output_types, reference_outputs

_Observed: TypeAlias = tuple[list[onnx.NodeProto], dict[str, object]]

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
        rankless = without_rank(source.model.graph, trial.input_shapes)
        ranks = {name: [None] * trial.feeds[name].ndim for name in rankless}
        self._shapes: InputShapes = {**ranks, **trial.input_shapes}
        self._found: dict[tuple[int, int], list[Difference]] = {}

    def _reference(self, count: int, names: Sequence[str], given: Mapping[str, Array]) -> _Observed:
        """The nodes that make tensors of the named values, and ONNX Runtime's tensors.

        It takes the `given` values in place of computing them.
        """
        nodes = self.nodes[:count]
        kinds = output_types(model_of(self.source, nodes, names)) if names else {}
        imports = self.source.model.opset_import
        opset = max((x.version for x in imports if x.domain in ("", "ai.onnx")), default=0)
        views = {name: as_tensor(name, kind, opset) for name, kind in kinds.items()}

        def run(views: Mapping[str, list[onnx.NodeProto]]) -> _Observed:
            added = [*nodes, *(node for view in views.values() for node in view)]
            outputs = [view[-1].output[0] if view else name for name, view in views.items()]
            make_inputs(cut := model_of(self.source, added, outputs), given)
            values = reference_outputs(cut, {**self.trial.feeds, **given}) if outputs else {}
            return added, {name: x for name, x in values.items() if isinstance(x, np.ndarray)}

        try:
            return run(views)
        except Error:  # An empty sequence, for example, cannot be joined.
            return run({name: view for name, view in views.items() if not view})

    def _outputs(
        self, nodes: Sequence[onnx.NodeProto], names: Sequence[str], level: int
    ) -> list[Array]:
        trial, cut = self.trial, model_of(self.source, nodes, names)
        # Bypass the compile cache, since these partial models will never be compiled again.
        with collector_paused(), applying(trial.records):
            artifact = compile_model(cut, trial.target, self._shapes, level)
        return Module.from_artifact(artifact).run(trial.feeds)

    def _run(self, count: int, level: int) -> tuple[dict[str, Array], dict[str, object]]:
        """The tensors at a cut, from Tilewright and from ONNX Runtime."""
        nodes, want = self._reference(count, crossing(self.source, self.nodes, count), {})
        if not want:
            return {}, {}
        try:
            got = self._outputs(nodes, list(want), level)
        except Error:  # Not every rank that is allowed inside a model is allowed for an output.
            added = [node for name in want for node in with_one_rank(name)]
            parts = self._outputs([*nodes, *added], [x.output[0] for x in added], level)
            got = [x.reshape(shape) for x, shape in zip(parts[::2], parts[1::2], strict=True)]
        return dict(zip(want, got, strict=True)), want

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
        earlier, live = (crossing(self.source, self.nodes, x) for x in (position, position + 1))
        results = [name for name in self.nodes[position].output if name in live]
        given = {name: before[name] for name in earlier if name in before}
        _, want = self._reference(position + 1, results, given)
        want = {name: x for name, x in want.items() if name in after}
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
