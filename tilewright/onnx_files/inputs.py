"""The inputs that a model declares, read without importing onnx."""

from collections import defaultdict
from typing import NamedTuple

from tilewright.onnx_files.wire_format import Data, Field, fields, integer

# The numbers of onnx.proto's fields, by message.
_IR_VERSION, _GRAPH = 1, 7  # ModelProto
_INITIALIZER, _INPUT, _SPARSE_INITIALIZER = 5, 11, 15  # GraphProto
_VALUES = 1  # SparseTensorProto
_TENSOR_NAME = 8  # TensorProto
_NAME, _TYPE = 1, 2  # ValueInfoProto
_TENSOR_TYPE, _OPTIONAL_TYPE = 1, 9  # TypeProto
_ELEMENT_TYPE, _SHAPE = 1, 2  # TypeProto.Tensor, and the first also TypeProto.Optional
_DIMENSION = 1  # TensorShapeProto
_SIZE, _DIMENSION_NAME, _DENOTATION = 1, 2, 3  # TensorShapeProto.Dimension

FIRST_IR_WITH_DEFAULTS = 4
"""Before this IR version, every initializer had to be listed as an input, and none can be fed."""

NOT_NAMES = ("", "?", "None", "-1")
"""Exporters write these to mean that a dimension is open, not that it equals another."""


class Dimension(NamedTuple):
    size: int | None
    name: str
    denotation: str


class DeclaredInput(NamedTuple):
    name: str
    element_type: int
    """One of `onnx.TensorProto`'s codes, or 0 if the input is not a tensor."""
    dimensions: tuple[Dimension, ...] | None
    """`None` if it declares no rank."""
    is_optional: bool
    has_default: bool
    """Whether an initializer gives its value in the runs that do not feed it."""

    @property
    def shape(self) -> tuple[int | str | None, ...]:
        return tuple(
            (None if name in NOT_NAMES else name) if size is None else size
            for size, name, _ in self.dimensions or ()
        )


class _Message:
    def __init__(self, data: Data, start: int, end: int) -> None:
        self._data = data
        self._fields = defaultdict[int, list[Field]](list)
        for field in fields(data, start, end, integers=True):
            self._fields[field.number].append(field)

    def all(self, number: int) -> list["_Message"]:
        return [_Message(self._data, x.start, x.end) for x in self._fields[number]]

    def one(self, number: int) -> "_Message":
        return self.all(number)[-1] if self.has(number) else _Message(self._data, 0, 0)

    def has(self, number: int) -> bool:
        return bool(self._fields[number])

    def integer(self, number: int, default: int) -> int:
        return integer(self._data, self._fields[number][-1]) if self.has(number) else default

    def text(self, number: int) -> str:
        parts = (self._data[x.start : x.end] for x in self._fields[number][-1:])
        return b"".join(parts).decode(errors="backslashreplace")


def _dimension(dim: _Message) -> Dimension:
    size = dim.integer(_SIZE, -1)
    return Dimension(size if size >= 0 else None, dim.text(_DIMENSION_NAME), dim.text(_DENOTATION))


def declared_inputs(data: Data) -> list[DeclaredInput]:
    """The inputs that can be fed. Raises `ValueError` if the data is not a protobuf message."""
    model = _Message(data, 0, len(data))
    graph = model.one(_GRAPH)
    tensors = graph.all(_INITIALIZER) + [x.one(_VALUES) for x in graph.all(_SPARSE_INITIALIZER)]
    initializers = {x.text(_TENSOR_NAME) for x in tensors}
    allows_defaults = model.integer(_IR_VERSION, 0) >= FIRST_IR_WITH_DEFAULTS
    inputs: list[DeclaredInput] = []
    for value in graph.all(_INPUT):
        name, kind = value.text(_NAME), value.one(_TYPE)
        if is_optional := kind.has(_OPTIONAL_TYPE):
            kind = kind.one(_OPTIONAL_TYPE).one(_ELEMENT_TYPE)
        tensor = kind.one(_TENSOR_TYPE)
        dims = tuple(map(_dimension, tensor.one(_SHAPE).all(_DIMENSION)))
        if allows_defaults or name not in initializers:
            code, known = tensor.integer(_ELEMENT_TYPE, 0), dims if tensor.has(_SHAPE) else None
            inputs.append(DeclaredInput(name, code, known, is_optional, name in initializers))
    return inputs
