"""Finds the first node whose results differ from ONNX Runtime's.

Making every value an output would stop all fusion, and so might hide the fault. So the graph is cut
after some node, and only the values that cross the cut are outputs. Bisection finds the node before
which they agree and after which they do not.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from tilewright.compiler.driver import applying, collector_paused
from tilewright.compiler.pipeline import compile_model
from tilewright.compiler.tuning_log import Config
from tilewright.dtypes import Array
from tilewright.frontend import InputShapes
from tilewright.frontend.model.loading import Source
from tilewright.frontend.model.ordering import label, needed_nodes, reads
from tilewright.runtime.module import Module
from tilewright.target import Target
from tilewright.tools.checking.differences import Difference, differences
from tilewright.tools.checking.reference import reference_outputs


@dataclass(frozen=True)
class Divergence:
    node: str
    """The node's label, as in error messages and profiles."""
    position: int
    """How many nodes run before it."""
    nodes: int
    differences: tuple[Difference, ...]
    """The values that disagree once it has run."""
    error_before: float
    """The greatest error of the values before it, which tells a slow drift from a jump."""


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


def _cut(source: Source, nodes: Sequence[onnx.NodeProto], count: int) -> Source:
    """A model of the first `count` nodes. Its outputs are the values that the rest would read."""
    needed = {name for node in nodes[count:] for name in reads(node)}
    needed.update(output.name for output in source.model.graph.output)
    made = (name for node in nodes[:count] if node.op_type != "Constant" for name in node.output)
    model = onnx.ModelProto()
    model.CopyFrom(source.model)
    del model.graph.node[:], model.graph.output[:], model.graph.value_info[:]
    model.graph.node.extend(nodes[:count])
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in made if name in needed)
    return Source(model, source.path)


def _compare(cut: Source, trial: Trial) -> list[Difference]:
    graph = cut.model.graph
    values = reference_outputs(cut, trial.feeds) if graph.output else {}
    want: dict[str, object] = {x: values[x] for x in values if isinstance(values[x], np.ndarray)}
    if not want:
        return []
    del graph.output[:]
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in want)
    # Bypass the compile cache, since these partial models will never be compiled again.
    with collector_paused(), applying(trial.records):
        artifact = compile_model(cut, trial.target, trial.input_shapes, trial.opt_level)
    got = Module.from_artifact(artifact).run(trial.feeds)
    return differences(dict(zip(want, got)), want, trial.tolerance)


def first_divergence(
    source: Source, trial: Trial, show: Callable[[str], None] = lambda _: None
) -> Divergence | None:
    """`None` if the whole model agrees. `show` is called with progress messages."""
    nodes = needed_nodes(source.model.graph)
    good, bad = 0, len(nodes)
    before: list[Difference] = []
    after: list[Difference] | None = None
    while bad - good > 1:
        show(f"the first difference is in one of {bad - good} nodes")
        middle = (good + bad) // 2
        found = _compare(_cut(source, nodes, middle), trial)
        if all(x.agrees for x in found):
            good, before = middle, found
        else:
            bad, after = middle, found
    after = after or _compare(_cut(source, nodes, bad), trial)
    if not (wrong := tuple(x for x in after if not x.agrees)):
        return None
    drift = max((x.error or 0.0 for x in before), default=0.0)
    return Divergence(label(nodes[good]), good, len(nodes), wrong, drift)
