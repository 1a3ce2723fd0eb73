"""Names that are not UTF-8, as a tool writes them in a Windows code page.

Protobuf returns these as bytes. They become text with an escape for each byte that is not valid.
"""

from typing import Any

import onnx
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from tilewright.frontend.model.ordering import subgraphs


def _has_bytes(graph: onnx.GraphProto | onnx.FunctionProto) -> bool:
    names: list[str | bytes] = []
    if isinstance(graph, onnx.GraphProto):
        names += [x.name for x in (*graph.input, *graph.output, *graph.initializer)]
        names += [dim.dim_param for x in graph.input for dim in x.type.tensor_type.shape.dim]
    else:
        names += [graph.name, graph.domain, *graph.input, *graph.output]
    for node in graph.node:
        names += [node.name, node.op_type, node.domain, *node.input, *node.output]
        names += [attribute.name for attribute in node.attribute]
        if any(map(_has_bytes, subgraphs(node))):
            return True
    return bytes in set(map(type, names))


def _text(name: str | bytes) -> str:
    return name if isinstance(name, str) else name.decode(errors="backslashreplace")


def _decode(message: Any) -> None:
    for field in message.DESCRIPTOR.fields:
        if field.type == FieldDescriptor.TYPE_STRING:
            value = getattr(message, field.name)
            if isinstance(value, bytes):
                setattr(message, field.name, _text(value))
            elif not isinstance(value, str):
                value[:] = list(map(_text, value))
        elif field.type == FieldDescriptor.TYPE_MESSAGE and field.name != "external_data":
            value = getattr(message, field.name)
            if not isinstance(value, Message):
                for item in value:
                    _decode(item)
            elif message.HasField(field.name):
                _decode(value)


def with_text_names(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model itself, or a copy in which every name is text. File names keep their bytes."""
    if not any(map(_has_bytes, (model.graph, *model.functions))):
        return model
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    _decode(copy)
    return copy
