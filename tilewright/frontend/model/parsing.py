"""Parses a model, and leaves its large initializers where they lie in the file.

Protobuf would copy each when it parses, and again when the bytes are asked for. So they become
external data instead, whose file is the model's own.
"""

from collections.abc import Iterator

import onnx
from google.protobuf.message import Message

from tilewright.onnx_files.wire_format import Data, Field, fields
from tilewright.runtime.host.mapped_files import release_file_pages

OWN_FILE = "."
"""The location that stands for the model's own bytes."""

_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9
_LARGE = 1 << 16


def _merge_around(message: Message, data: Data, whole: Field, number: int) -> Iterator[Field]:
    """Parse into `message`, but yield the large fields that have this number instead."""
    at = whole.start
    for field in fields(data, whole.start, whole.end):
        if field.number == number and field.end - field.start >= _LARGE:
            message.MergeFromString(data[at : field.tag])
            yield field
            at = field.end
    message.MergeFromString(data[at : whole.end])


def parse(data: Data) -> onnx.ModelProto:
    """Raises `ValueError` or `DecodeError` for anything but a whole message."""
    model = onnx.ModelProto()
    for graph in _merge_around(model, data, Field(0, 0, 0, len(data)), _GRAPH):
        for initializer in _merge_around(model.graph, data, graph, _INITIALIZER):
            tensor = model.graph.initializer.add()
            raw = list(_merge_around(tensor, data, initializer, _RAW_DATA))
            if raw and tensor.data_location != onnx.TensorProto.EXTERNAL:
                tensor.data_location = onnx.TensorProto.EXTERNAL
                tensor.external_data.add(key="location", value=OWN_FILE)
                tensor.external_data.add(key="offset", value=str(raw[-1].start))
                tensor.external_data.add(key="length", value=str(raw[-1].end - raw[-1].start))
            release_file_pages(data)
    release_file_pages(data)
    return model
