"""Finds the parts of a protobuf message without parsing them, or copying any."""

import mmap
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

Data: TypeAlias = bytes | mmap.mmap

_VARINT, _DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


class Field(NamedTuple):
    number: int
    tag: int
    """Where it begins. Its contents lie from `start` to `end`."""
    start: int
    end: int


def fields(data: Data, at: int, end: int, *, integers: bool = False) -> Iterator[Field]:
    """The length-delimited fields of a message, and with `integers` those for `integer` too.

    Raises `ValueError` if it is not a message.
    """
    while at < end:
        key, start = _varint(data, tag := at, end)
        number, wire_type = divmod(key, 8)
        if wire_type == _VARINT:
            _, at = _varint(data, start, end)
        elif wire_type == _DELIMITED:
            size, start = _varint(data, start, end)
            at = start + size
        elif wire_type in _FIXED_SIZES:
            at = start + _FIXED_SIZES[wire_type]
        if not number or not tag < at <= end:
            raise ValueError("not a protobuf message")
        if wire_type == _DELIMITED or (integers and wire_type == _VARINT):
            yield Field(number, tag, start, at)


def integer(data: Data, field: Field) -> int:
    value, _ = _varint(data, field.start, field.end)
    return value - (value >> 63 << 64)


def _varint(data: Data, at: int, end: int) -> tuple[int, int]:
    if at < end and (value := data[at]) < 0x80:
        return value, at + 1
    value = 0
    for index in range(at, min(at + 10, end)):
        value |= (data[index] & 0x7F) << 7 * (index - at)
        if data[index] < 0x80:
            return value, index + 1
    raise ValueError("not a protobuf message")
