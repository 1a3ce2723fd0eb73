"""Operators that ONNX defines by a function body, which is imported in the node's place."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import onnx
from onnx import helper

from tilewright import dtypes
from tilewright.dialects.relax import tensor_of
from tilewright.frontend.node import OPERATORS, Node, Value

EXPANDED = (
    "CausalConvWithState", "CenterCropPad", "GeGLU", "GroupedMatMul", "LinearAttention",
    "LogCumSumExp", "MeanVarianceNormalization", "NegativeLogLikelihoodLoss", "Pack", "Shrink",
    "SoftmaxCrossEntropyLoss", "SwiGLU", "Unpack",
)  # fmt: skip


def _type_of(x: Value | None) -> onnx.TypeProto:
    if x is None:
        return onnx.TypeProto()
    shape, dtype = tensor_of(x)
    code = helper.np_dtype_to_tensor_dtype(dtypes.to_numpy(dtype))
    return helper.make_tensor_type_proto(code, [d if isinstance(d, int) else None for d in shape])


def _body(n: Node, schema: Any, inputs: Sequence[Value | None]) -> onnx.FunctionProto:
    """The body for the model's opset, or else the oldest: it may need newer operators."""
    fixed = schema.has_function
    versions = (
        schema.function_opset_versions
        if fixed
        else schema.context_dependent_function_opset_versions
    )
    version = max((v for v in versions if v <= n.opset), default=min(versions))
    if fixed:
        return onnx.FunctionProto.FromString(schema.get_function_with_opset_version(version))
    types = [_type_of(x).SerializeToString() for x in inputs]
    data = schema.get_context_dependent_function_with_opset_version(
        version, n.proto.SerializeToString(), types
    )
    if not data:
        n.fail("its attributes do not suit its inputs, or need dimensions that are left open")
    return onnx.FunctionProto.FromString(data)


def _instantiate(
    graph: onnx.GraphProto,
    attributes: Mapping[str, onnx.AttributeProto],
    absent: set[str],
    name: str,
) -> None:
    """Give a body the caller's attributes and name, and leave out the inputs that it does."""
    for node in graph.node:
        node.name = name
        node.input[:] = ["" if x in absent else x for x in node.input]
        for attribute in list(node.attribute):
            if attribute.ref_attr_name in attributes:
                own = attribute.name
                attribute.CopyFrom(attributes[attribute.ref_attr_name])
                attribute.name = own
            elif attribute.ref_attr_name:
                node.attribute.remove(attribute)
            elif attribute.HasField("g"):
                _instantiate(attribute.g, attributes, absent, name)


def expand(n: Node, *inputs: Value | None) -> list[Value]:
    """The outputs of the node's function body."""
    if not onnx.defs.has(n.proto.op_type, n.opset):
        n.fail(f"the operator is newer than the model's opset, {n.opset}")
    schema: Any = onnx.defs.get_schema(n.proto.op_type, n.opset)
    inputs = (*inputs, *[None] * (len(n.proto.input) - len(inputs)))
    body = _body(n, schema, inputs)
    attributes = {k: x.default_value for k, x in schema.attributes.items() if x.default_value.type}
    attributes |= {x.name: x for x in n.proto.attribute}
    if missing := [k for k, x in schema.attributes.items() if x.required and k not in attributes]:
        n.fail(f"the attribute {missing[0]!r} is missing")

    scope = {name: x for name, x in zip(body.input, inputs, strict=False) if x}
    outputs = [own for own, given in zip(body.output, n.proto.output, strict=False) if given]
    graph = onnx.GraphProto(node=body.node, output=[onnx.ValueInfoProto(name=x) for x in outputs])
    name = f"{n.proto.name or n.proto.output[0]}/{n.proto.op_type}"
    _instantiate(graph, attributes, set(body.input) - set(scope), name)
    opset = max(x.version for x in body.opset_import if not x.domain)
    results = n.session.import_graph(replace(n.session, opset=opset), graph, n.block, scope)
    found = dict(zip(outputs, results, strict=True))
    # Nothing reads an output that the node leaves out, so any value can hold its place.
    return [found.get(own, results[0]) for own in body.output]


def _register(op_type: str) -> None:
    """The importer checks a node's inputs against its operator's signature, so give it one."""

    def convert(n: Node, *inputs: Value | None) -> list[Value]:
        return expand(n, *inputs)

    kind, optional = inspect.Parameter.POSITIONAL_ONLY, onnx.defs.OpSchema.FormalParameterOption
    parameters = [inspect.Parameter("n", kind)]
    for x in onnx.defs.get_schema(op_type).inputs:
        default = None if x.option == optional.Optional else inspect.Parameter.empty
        parameters.append(inspect.Parameter(x.name, kind, default=default))
    convert.__signature__ = inspect.Signature(parameters)  # pyright: ignore[reportFunctionMemberAccess]
    OPERATORS[op_type] = convert


for _op_type in EXPANDED:
    _register(_op_type)
