"""Dataclasses to JSON and back.

Reading follows the classes' annotations, so a file can only ever yield the types that the caller
asked for, and a new field needs no code here.
"""

import dataclasses
import json
import operator
from collections.abc import Callable
from functools import cache
from types import UnionType
from typing import Any, Literal, TypeVar, cast, get_args, get_origin, get_type_hints

from tilewright.runtime.program.program import ADDED_LATER, Instruction, Operator

T = TypeVar("T")
_Reader = Callable[[Any], Any]

_TAG = "op"
_OPERATORS = get_args(Operator)


def dumps(value: object) -> bytes:
    return json.dumps(value, default=_encode, separators=(",", ":"), check_circular=False).encode()


def loads(kind: type[T], text: bytes) -> T:
    """Raises `ValueError` unless `text` is a well-typed `kind`."""
    try:
        return _reader(kind)(json.loads(text))
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _encode(value: Any) -> object:
    if not dataclasses.is_dataclass(value):
        return operator.index(value)  # One of NumPy's integers.
    fields = {name: getattr(value, name) for name in value.__dataclass_fields__}
    for name, default in _optional_fields(type(value)):
        if fields[name] == default:
            del fields[name]
    return {_TAG: type(value).__name__, **fields} if isinstance(value, Instruction) else fields


@cache
def _optional_fields(kind: Any) -> list[tuple[str, object]]:
    return [
        (x.name, x.default) for x in dataclasses.fields(kind) if dict(x.metadata) == ADDED_LATER
    ]


class _Expr:
    """Stands for `program.Expr` in annotations, since `typing` cannot resolve its recursion."""


def _expected(what: str, value: object) -> ValueError:
    return ValueError(f"expected {what}, not {repr(value)[:60]}")


@cache
def _reader(hint: Any) -> _Reader:
    origin, arguments = get_origin(hint), get_args(hint)
    if hint is _Expr:
        return _read_expr
    if hint == Instruction:
        classes = {kind.__name__: kind for kind in arguments}
        return lambda value: _read_instruction(classes, value)
    if origin is tuple:
        read_item = _reader(arguments[0])
        return lambda value: tuple(map(read_item, _read_scalar((list,), value)))
    if origin is Literal:
        return lambda value: _read_choice(arguments, value)
    if origin is UnionType:
        return lambda value: _read_scalar(arguments, value)
    if hint in (int, str, bool):
        return lambda value: _read_scalar((hint,), value)
    return lambda value: _read_record(hint, value)


def _read_scalar(kinds: tuple[type, ...], value: Any) -> Any:
    if type(value) not in kinds:
        raise _expected(" or ".join(kind.__name__ for kind in kinds), value)
    if type(value) is int and not -(2**63) <= value < 2**63:
        raise _expected("a 64-bit integer", value)
    return value


def _read_choice(choices: tuple[str, ...], value: Any) -> Any:
    if value not in choices:
        raise _expected(f"one of {', '.join(choices)}", value)
    return value


def _read_expr(value: Any) -> Any:
    """Most of a program with open dimensions is these, so a valid one makes no other call."""
    if type(value) is list:
        items = cast("list[Any]", value)
        if len(items) != 3:
            raise _expected("an operator and two operands", items)
        name, left, right = items
        name = name if name in _OPERATORS else _read_choice(_OPERATORS, name)
        return name, _read_expr(left), _read_expr(right)
    if type(value) is str or (type(value) is int and -(2**63) <= value < 2**63):
        return value
    return _read_scalar((int, str), value)


def _read_instruction(classes: dict[str, type], value: Any) -> Any:
    fields = dict(_read_scalar((dict,), value))
    return _read_record(classes[_read_choice(tuple(classes), fields.pop(_TAG, None))], fields)


@cache
def _field_readers(kind: type) -> dict[str, _Reader]:
    hints = get_type_hints(kind, localns={"Expr": _Expr})
    return {name: _reader(hint) for name, hint in hints.items()}


def _read_record(kind: type, value: Any) -> Any:
    readers = _field_readers(kind)
    fields: dict[str, Any] = {}
    for name, item in _read_scalar((dict,), value).items():
        if name not in readers:
            raise ValueError(f"{kind.__name__} has no field {name!r}")
        try:
            fields[name] = readers[name](item)
        except ValueError as error:
            raise ValueError(f"{kind.__name__}.{name}: {error}") from None
    try:
        return kind(**fields)  # A field that an older release did not write takes its default.
    except TypeError as error:
        raise ValueError(str(error)) from None
