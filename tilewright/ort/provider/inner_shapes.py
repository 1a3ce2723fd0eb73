"""Which sizes of a graph's inner values a part may be compiled for.

ONNX Runtime checks a model's inputs against their declared shapes, but not its inner values. Their
`value_info` is often stale, as when the batch was opened after the export. A part that meets
another size must be compiled again, so it relies only on those that follow from the inputs.
"""

from collections.abc import Mapping, Sequence

import onnx

from tilewright.frontend.model.ordering import subgraphs


def opened(value: onnx.ValueInfoProto) -> onnx.ValueInfoProto:
    """A copy that has only the element type and the rank."""
    copy = onnx.ValueInfoProto(name=value.name, type=value.type)
    for dim in copy.type.tensor_type.shape.dim:
        dim.Clear()
    return copy


def _can_infer(node: onnx.NodeProto, domains: set[str]) -> bool:
    """With `ceil_mode`, ONNX counts a last window that begins in the padding, and no runtime does.

    A node that a provider has compiled is of a domain that the model does not import.
    """
    rounds_up = any(x.name == "ceil_mode" and x.i for x in node.attribute)
    return node.domain in domains and not rounds_up


def derived_values(
    model: onnx.ModelProto, compiled: Mapping[str, Sequence[object]]
) -> dict[str, onnx.ValueInfoProto]:
    """The result of each node, with the sizes that ONNX's shape inference finds for itself.

    It also starts from the shapes of the parts' results in `compiled`, since it knows none of
    ONNX Runtime's own operators.
    """
    bare = onnx.ModelProto()
    bare.CopyFrom(model)
    made = {name for node in model.graph.node for name in node.output}
    values = [x for x in (*bare.graph.value_info, *bare.graph.output) if x.name in made]
    nodes, domains = list(bare.graph.node), {x.domain for x in model.opset_import}
    for node in nodes:
        for body in subgraphs(node):
            values += [*body.input, *body.output]
            nodes += body.node
        if not _can_infer(node, domains):
            node.domain, node.op_type = "", "Unknown"
    for value in values:
        value.CopyFrom(opened(value))
        dims, sizes = value.type.tensor_type.shape.dim, compiled.get(value.name, ())
        for dim, size in zip(dims, sizes):
            if isinstance(size, int) and len(dims) == len(sizes):
                dim.dim_value = size
    graph = onnx.shape_inference.infer_shapes(bare, data_prop=True).graph
    return {value.name: value for value in (*graph.value_info, *graph.output)}


def trusted(declared: onnx.ValueInfoProto, derived: onnx.ValueInfoProto) -> onnx.ValueInfoProto:
    """The declared value, with every size opened that was not also derived."""
    value = onnx.ValueInfoProto(name=declared.name, type=declared.type)
    for dim, other in zip(value.type.tensor_type.shape.dim, derived.type.tensor_type.shape.dim):
        if dim != other:
            dim.Clear()
    return value
