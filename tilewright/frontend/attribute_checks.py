"""What holds for an attribute whichever of ONNX's operators has it: its type, and its range."""

from functools import cache
from typing import Any

import onnx

from tilewright.frontend.node import Node

# Runtimes differ on what another value of these means, so none is guessed at.
_FLAGS = (
    "align_corners", "allowzero", "antialias", "ceil_mode", "center_point_box", "count_include_pad",
    "exclude_outside", "exclusive", "fmod", "input_forget", "interleaved", "inverse", "is_causal",
    "keepdims", "largest", "layout", "noop_with_empty_axes", "onesided", "periodic", "reverse",
    "select_last_index", "sorted", "storage_order", "training_mode",
)  # fmt: skip
_LEAST = {
    **dict.fromkeys(("dilations", "group", "kernel_shape", "strides"), 1),
    **dict.fromkeys(("num_groups", "offset_group", "size"), 1),
    **dict.fromkeys(("kv_num_heads", "num_heads", "output_padding", "q_num_heads"), 0),
}


@cache
def _declared_types(name: str, opset: int) -> dict[str, Any]:
    if not onnx.defs.has(name, opset):
        return {}
    return {key: x.type for key, x in onnx.defs.get_schema(name, opset).attributes.items()}


def check_attributes(node: Node, operator_name: str) -> None:
    declared = _declared_types(operator_name, node.opset)
    for attribute in (x for x in node.proto.attribute if x.name in declared):
        name, is_integer = attribute.name, attribute.type == onnx.AttributeProto.INT
        if int(declared[name]) != attribute.type:
            wanted = declared[name].name
            node.fail(f"the attribute {name!r} has the wrong type; it must be {wanted}")
        if name in _FLAGS and is_integer and attribute.i not in (0, 1):
            node.fail(f"the attribute {name!r} is {attribute.i}, but must be 0 or 1")
        numbers = [attribute.i] if is_integer else attribute.ints
        if name in _LEAST and (least := min(numbers, default=1)) < _LEAST[name]:
            node.fail(f"the attribute {name!r} has {least}, but must be at least {_LEAST[name]}")
