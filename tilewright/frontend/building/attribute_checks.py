"""What holds for an attribute whichever operator has it: its name, its type and its range."""

from collections import Counter
from collections.abc import Collection
from difflib import get_close_matches

import onnx

from tilewright.frontend.building.node import Node
from tilewright.frontend.building.schemas import attribute_types

# These attributes must be 0 or 1. Runtimes disagree on what another value means.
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
# ONNX lets these have any attribute, and ONNX Runtime reads nothing but the value of a Constant.
_OPEN = ("LayerNormalization", "SimplifiedLayerNormalization", "Constant")


def check_names(node: Node, known: Collection[str], owner: str, is_open: bool = False) -> None:
    """Refuse unknown attributes, or with `is_open` only those that look like misspellings."""
    names = [x.name for x in node.proto.attribute]
    if len(set(names)) < len(names):
        repeated = next(name for name, count in Counter(names).items() if count > 1)
        node.fail(f"it has the attribute {repeated!r} more than once; keep one")
    for name in (x for x in names if x not in known):
        # ONNX keeps names that begin with two underscores for tools' own notes.
        if not name.startswith("__") and (not is_open or get_close_matches(name.lower(), known)):
            others = ", ".join(sorted(known)) or "none"
            node.fail(f"{owner} has no attribute {name!r} (it has {others}); rename or remove it")


def check_attributes(node: Node, operator_name: str) -> None:
    if not node.proto.attribute or (declared := attribute_types(operator_name, node.opset)) is None:
        return
    if operator_name == "Constant":  # ONNX Runtime takes every form of value at every opset.
        declared = attribute_types(operator_name, onnx.defs.onnx_opset_version()) or declared
    if "." in operator_name:
        check_names(node, declared, operator_name)
    elif node.opset <= onnx.defs.onnx_opset_version():  # An older onnx lacks the newest attributes.
        owner = f"{operator_name} at opset {node.opset}"
        check_names(node, declared, owner, operator_name in _OPEN)
    for attribute in (x for x in node.proto.attribute if x.name in declared):
        name, is_integer = attribute.name, attribute.type == onnx.AttributeProto.INT
        if onnx.AttributeProto.AttributeType.Name(attribute.type) != declared[name]:
            node.fail(f"the attribute {name!r} has the wrong type; it must be {declared[name]}")
        if name in _FLAGS and is_integer and attribute.i not in (0, 1):
            node.fail(f"the attribute {name!r} is {attribute.i}, but must be 0 or 1")
        numbers = [attribute.i] if is_integer else attribute.ints
        if name in _LEAST and (least := min(numbers, default=1)) < _LEAST[name]:
            node.fail(f"the attribute {name!r} has {least}, but must be at least {_LEAST[name]}")
