"""Which nodes of a graph matter, and in which order they can run."""

from collections.abc import Iterator

import onnx

from tilewright.errors import Error


def name_of(node: onnx.NodeProto) -> str:
    return node.name or next(iter(node.output), "")


def label(node: onnx.NodeProto) -> str:
    """How messages refer to a node."""
    return f"{node.op_type} node {name_of(node)!r}"


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def initializer_names(graph: onnx.GraphProto) -> set[str]:
    sparse = (tensor.values for tensor in graph.sparse_initializer)
    return {tensor.name for tensor in (*graph.initializer, *sparse)}


def reads(node: onnx.NodeProto) -> Iterator[str]:
    """A node's inputs, and the names from outside that its subgraphs use."""
    yield from filter(None, node.input)
    for graph in subgraphs(node):
        own = initializer_names(graph) | {x.name for x in graph.input}
        own.update(x for n in graph.node for x in n.output)
        used = [
            *(name for inner in graph.node for name in reads(inner)),
            *(x.name for x in graph.output),
        ]
        yield from (name for name in used if name not in own)


def needed_nodes(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """The nodes that the outputs depend on, in the file's order as far as that is valid."""
    nodes = list(graph.node)
    makers: dict[str, int] = {}
    given = initializer_names(graph) | {x.name for x in graph.input}
    for position, node in enumerate(nodes):
        for name in filter(None, node.output):
            if name in given:
                raise Error(f"{label(node)} produces {name!r}, which is an input or an initializer")
            if makers.get(name) == position:
                raise Error(f"{label(node)} produces {name!r} twice")
            if makers.setdefault(name, position) != position:
                raise Error(f"{label(node)} and {label(nodes[makers[name]])} both produce {name!r}")
    sources = [[makers[name] for name in reads(node) if name in makers] for node in nodes]
    needed, pending = set[int](), [makers[x.name] for x in graph.output if x.name in makers]
    while pending:
        if (position := pending.pop()) not in needed:
            needed.add(position)
            pending += sources[position]

    order: dict[int, None] = {}
    for root in sorted(needed):
        path = {root: iter(sources[root])}
        while path:
            position = next(reversed(path))
            source = next((x for x in path[position] if x not in order), None)
            if source is None:
                order[path.popitem()[0]] = None
            elif source in path:
                raise Error(f"the graph has a cycle through {label(nodes[source])}")
            else:
                path[source] = iter(sources[source])
    return [nodes[position] for position in order]
