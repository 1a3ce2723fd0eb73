"""How large a model may be. docs/models.md states these limits."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import onnx

from tilewright.dialects.symbolic import Dim
from tilewright.errors import Error
from tilewright.frontend.model.ordering import label, subgraphs

MOST_NODES = 1_000_000
MOST_DEPTH = 30
"""How deep subgraphs and function calls may nest. Protobuf cannot read much deeper subgraphs."""
MOST_AXES = 32
MOST_ELEMENTS = 1 << 48


class _Size(NamedTuple):
    nodes: int
    depth: int


def check_graph(model: onnx.ModelProto, name: str) -> None:
    """Refuse a model that is too large with its functions inlined, without inlining them."""
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}
    called: dict[tuple[str, str, str], _Size | None] = {}

    def too_deep(node: onnx.NodeProto) -> Error:
        return Error(
            f"{name} nests subgraphs and functions more than {MOST_DEPTH} deep, at {label(node)}"
        )

    def inside(node: onnx.NodeProto, level: int) -> list[_Size]:
        graphs, key = subgraphs(node), (node.domain, node.op_type, node.overload)
        if level == MOST_DEPTH and (graphs or key in functions):
            raise too_deep(node)
        sizes = [measure(graph.node, level + 1) for graph in graphs]
        if key not in functions:
            return sizes
        if key not in called:
            called[key] = None
            called[key] = measure(functions[key].node, level + 1)
        if (size := called[key]) is None:
            raise Error(f"the function {node.op_type!r} of {name} calls itself")
        if level + size.depth >= MOST_DEPTH:
            raise too_deep(node)
        return [*sizes, size]

    def measure(nodes: Iterable[onnx.NodeProto], level: int) -> _Size:
        count = depth = 0
        for node in nodes:
            count += 1
            for size in inside(node, level):
                count, depth = count + size.nodes, max(depth, size.depth + 1)
            if count > MOST_NODES:
                raise Error(
                    f"{name} has more than {MOST_NODES:,} nodes, with its functions inlined; "
                    "split it, or export repeated steps as a Loop"
                )
        return _Size(count, depth)

    measure(model.graph.node, 0)


def check_shape(shape: tuple[Dim, ...], owner: str) -> None:
    """Within these limits, no offset or size in bytes overflows at compile time."""
    if len(shape) > MOST_AXES:
        raise Error(f"{owner} has {len(shape)} axes, but at most {MOST_AXES} are supported")
    fixed = [dim for dim in shape if isinstance(dim, int)]
    if min(fixed, default=0) < 0:
        raise Error(f"{owner} has a negative dimension in its shape {list(shape)}")
    if math.prod(filter(None, fixed)) > MOST_ELEMENTS:
        raise Error(f"{owner} has the shape {list(shape)}, which is more than 2^48 elements")
