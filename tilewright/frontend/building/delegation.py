"""One operator in terms of another."""

from typing import Any

import onnx
from onnx import helper

from tilewright.frontend.building.node import Node


def posing_as(n: Node, op_type: str, **attributes: Any) -> Node:
    """A node for another operator's function to work with. Its errors still name `n`."""
    proto = onnx.NodeProto(op_type=op_type, output=n.proto.output[:1])
    proto.attribute.extend(x for x in n.proto.attribute if x.name not in attributes)
    proto.attribute.extend(
        helper.make_attribute(name, value)
        for name, value in attributes.items()
        if value is not None
    )
    other = Node(n.session, proto, n.block, n.scope)
    other.label, other.location = n.label, n.location
    return other
