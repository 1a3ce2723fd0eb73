"""Which sizes of a graph's inner values a part may be compiled for.

ONNX Runtime checks a model's inputs against their declared shapes, but not its inner values. Their
`value_info` is often stale, as when the batch was opened after the export. A part cannot be given
back once it meets another size, so it relies only on those that follow from the inputs.
"""

import onnx

from tilewright.frontend.model.ordering import subgraphs


def opened(value: onnx.ValueInfoProto) -> onnx.ValueInfoProto:
    """A copy that has only the element type and the rank."""
    copy = onnx.ValueInfoProto(name=value.name, type=value.type)
    for dim in copy.type.tensor_type.shape.dim:
        dim.Clear()
    return copy


def derived_values(model: onnx.ModelProto) -> dict[str, onnx.ValueInfoProto]:
    """The result of each node, with the sizes that ONNX's shape inference finds for itself."""
    bare = onnx.ModelProto()
    bare.CopyFrom(model)
    made = {name for node in model.graph.node for name in node.output}
    values = [x for x in (*bare.graph.value_info, *bare.graph.output) if x.name in made]
    bodies = [body for node in bare.graph.node for body in subgraphs(node)]
    for body in bodies:
        values += [*body.input, *body.output]
        bodies += [inner for node in body.node for inner in subgraphs(node)]
    for value in values:
        value.CopyFrom(opened(value))
    graph = onnx.shape_inference.infer_shapes(bare, data_prop=True).graph
    return {value.name: value for value in (*graph.value_info, *graph.output)}


def trusted(declared: onnx.ValueInfoProto, derived: onnx.ValueInfoProto) -> onnx.ValueInfoProto:
    """The declared value, with every size opened that was not also derived."""
    value = onnx.ValueInfoProto(name=declared.name, type=declared.type)
    for dim, other in zip(value.type.tensor_type.shape.dim, derived.type.tensor_type.shape.dim):
        if dim != other:
            dim.Clear()
    return value
