"""The messages between a client and its worker: a header, and then one or more packed values.

A packed value is JSON and then the bytes of its arrays. In the JSON, every list starts with a tag
that says what it stands for. Reading makes only the types that are named here. All else stays in
the worker, and crosses as a reference.
"""

import dataclasses
import json
import os
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias, cast

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import Array
from tilewright.errors import Error
from tilewright.runtime.execution.debug import Step
from tilewright.runtime.execution.timeline import Argument, TimedCall, Timeline
from tilewright.runtime.execution.timing import BenchmarkResult, Latencies
from tilewright.runtime.host.memory import aligned_empty
from tilewright.runtime.program.program import TensorInfo

HEADER = struct.Struct("<QQd")
"""The bytes that follow, how many values they are, and the seconds that a reply may take, or 0."""

_JSON_SIZE = struct.Struct("<Q")
_ENCODER = json.JSONEncoder(separators=(",", ":"), check_circular=False)
_DECODER = json.JSONDecoder()

CHUNK = 1 << 20
"""The most that travels in one gRPC message, and so the most that a server holds for a client."""

_RECORDS = {
    kind.__name__: kind
    for kind in (Argument, BenchmarkResult, Latencies, Step, TensorInfo, TimedCall, Timeline)
}

Piece: TypeAlias = bytes | memoryview
Packed: TypeAlias = Sequence[Piece]


def pack(value: object, refer: Callable[[Any], object]) -> Packed:
    """A value, in pieces that share the arrays' memory.

    `refer` gets whatever is not plain data. It returns a `Reference` or plain data, or raises.
    """
    packer = _Packer(refer)
    try:
        tree = packer.encode(value)
    except RecursionError:
        raise Error("cannot send a value that contains itself or is nested this deeply") from None
    text = _ENCODER.encode([tree, packer.types]).encode()
    return [_JSON_SIZE.pack(len(text)) + text, *packer.data]


def message(values: Sequence[Packed], seconds: float = 0) -> list[Piece]:
    pieces = [piece for value in values for piece in value]
    return [HEADER.pack(sum(map(len, pieces)), len(values), seconds), *pieces]


def unpack(fill: Callable[[memoryview], object], resolve: Callable[..., object]) -> list[Any]:
    """A message's values. `fill` fills a buffer or raises; `resolve` gets a reference's items."""
    _, count, _ = HEADER.unpack(_read(fill, HEADER.size))
    return [_unpack_value(fill, resolve) for _ in range(count)]


def _read(fill: Callable[[memoryview], object], size: int) -> bytearray:
    data = bytearray(size)
    fill(memoryview(data))
    return data


def _unpack_value(fill: Callable[[memoryview], object], resolve: Callable[..., object]) -> Any:
    (size,) = _JSON_SIZE.unpack(_read(fill, _JSON_SIZE.size))
    (tree, types), _ = _DECODER.raw_decode(_read(fill, size).decode())
    arrays: list[Array] = []
    for dtype, shape in types:
        if dtype not in dtypes.ALL:  # An array of objects would be filled with wild pointers.
            raise ValueError(f"a message cannot hold {dtype!r}")
        arrays.append(aligned_empty(shape, dtypes.to_numpy(dtype), shared=False))
        fill(_bytes_of(arrays[-1]))
    return _decode(tree, arrays, resolve)


def chunks(pieces: Sequence[Piece]) -> Iterator[bytes]:
    """The same bytes, in as few runs of at most `CHUNK` as there can be."""
    parts: list[memoryview] = []
    room = CHUNK
    for piece in map(memoryview, pieces):
        while len(piece) >= room:
            yield b"".join([*parts, piece[:room]])
            parts, piece, room = [], piece[room:], CHUNK
        parts.append(piece)
        room -= len(piece)
    if room < CHUNK:
        yield b"".join(parts)


class Reference:
    """Plain data that the other end's `resolve` turns into an object."""

    def __init__(self, *items: object) -> None:
        self.items = items


class _Packer:
    def __init__(self, refer: Callable[[Any], object]) -> None:
        self._refer = refer
        self.types: list[tuple[str, tuple[int, ...]]] = []
        self.data: list[memoryview] = []

    def encode(self, value: object) -> object:
        match value:
            case np.generic() if not isinstance(value, str | bytes):
                return self._array("scalar", np.asarray(cast(object, value)))
            case None | int() | float() | str():
                return value
            case tuple():
                return ["tuple", *map(self.encode, cast("Sequence[object]", value))]
            case list():
                return ["list", *map(self.encode, cast("Sequence[object]", value))]
            case Reference():
                return ["reference", *map(self.encode, value.items)]
            case np.ndarray():
                return self._array("array", cast(Array, value))
            case Mapping():
                items = cast("Mapping[object, object]", value).items()
                return ["dict", *(self.encode(part) for item in items for part in item)]
            case bytes() | bytearray() | memoryview():
                return self._array("bytes", np.frombuffer(bytes(cast(bytes, value)), np.uint8))
            case os.PathLike():
                return os.fsdecode(cast("os.PathLike[str]", value))
            case _ if _RECORDS.get(name := type(value).__name__) is type(value):
                fields = [getattr(value, f.name) for f in dataclasses.fields(_RECORDS[name])]
                if isinstance(value, TimedCall) and value.busiest is None:
                    fields.pop()  # A client that did not ask for this field may not know it.
                return ["record", name, *map(self.encode, fields)]
            case _:
                return self.encode(self._refer(value))

    def _array(self, tag: str, array: Array) -> object:
        dtype = dtypes.from_numpy(array.dtype)
        if dtype not in dtypes.ALL:
            raise Error(
                f"cannot send an array of {array.dtype}; convert it to one of "
                f"{', '.join(dtypes.ALL)}"
            )
        if array.size:
            self.data.append(_bytes_of(np.asarray(array, dtypes.to_numpy(dtype), order="C")))
        self.types.append((dtype, array.shape))
        return [tag, len(self.types) - 1]


def _decode(tree: Any, arrays: Sequence[Array], resolve: Callable[..., object]) -> Any:
    if type(tree) is not list:
        return tree
    tag, *rest = cast("list[Any]", tree)
    items = [_decode(item, arrays, resolve) for item in rest]
    match tag:
        case "tuple":
            return tuple(items)
        case "list":
            return items
        case "reference":
            return resolve(*items)
        case "array":
            return arrays[int(items[0])]
        case "scalar":
            return arrays[int(items[0])][()]
        case "bytes":
            return arrays[int(items[0])].tobytes()
        case "dict":
            return dict(zip(items[::2], items[1::2], strict=True))
        case "record":
            return _RECORDS[items[0]](*items[1:])
        case _:
            raise ValueError(f"a message cannot hold {tag!r}")


def _bytes_of(array: Array) -> memoryview:
    """By way of uint8, since bfloat16 lacks the buffer protocol."""
    return array.reshape(-1).view(np.uint8).data
