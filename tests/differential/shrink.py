"""Cuts a failing graph down to a few nodes that still fail."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import onnx

from tests.differential.graph import Graph, Value


def _cut(graph: Graph, at: Value) -> Graph:
    """With an input in the place of a node's results. The answers after it stay right."""
    new: dict[Value, Value] = {}
    for x in graph.values():
        if x.node is not None and x.node.name == at.node.name:
            new[x] = Value(x.name, x.arrays)
        else:
            new[x] = replace(x, operands=[new[y] for y in x.operands])
    return replace(graph, outputs=[new[x] for x in graph.outputs])


def _smaller(graph: Graph) -> Iterator[Graph]:
    results = [x for x in graph.values() if x.node is not None]
    for x in results:
        if list(graph.outputs) != [x]:
            yield replace(graph, outputs=[x])
    for x in graph.outputs if len(graph.outputs) > 2 else ():
        yield replace(graph, outputs=[y for y in graph.outputs if y is not x])
    for x in reversed(results):
        if x not in graph.outputs:
            yield _cut(graph, x)


def shrink(graph: Graph, fails: Callable[[Graph], object]) -> Graph:
    while smaller := next(filter(fails, _smaller(graph)), None):
        graph = smaller
    return graph


def listing(graph: Graph) -> str:
    """The inputs, constants and nodes. An open dimension shows its size in each feed."""
    lines = [str(graph.settings)]
    for x in graph.values():
        if x.node is not None:
            origin = onnx.printer.to_text(x.node).partition(" = ")[2].strip()
        else:
            few = x.arrays[0].size <= 8 and (x.constant or not x.is_float)
            shown = [a.tolist() for a in x.arrays[: 1 if x.constant else None]] if few else []
            origin = " ".join(["constant" if x.constant else "input", *map(str, shown)])
        lines.append(f"{x.name}: {x.dtype}{x.shape} = {origin}")
    return "\n".join([*lines, "return " + ", ".join(x.name for x in graph.outputs)])
