"""Checks of a user's plain arguments. Each takes the value, and its name for the error."""

import math
from numbers import Integral, Real
from typing import Any

from tilewright.errors import Error


def _wrong(name: str, wanted: str, value: object) -> Error:
    shown = repr(value) if isinstance(value, str | Real | None) else f"a {type(value).__name__}"
    return Error(f"{name} must be {wanted}, not {shown}")


def whole(value: object, name: str) -> int:
    if not isinstance(value, Integral):
        raise _wrong(name, "a whole number", value)
    return int(value)


def finite(value: object, name: str) -> float:
    if not isinstance(value, Real) or not math.isfinite(value):
        raise _wrong(name, "a finite number", value)
    return float(value)


def text(value: object, name: str) -> str:
    if not isinstance(value, str):
        raise _wrong(name, "a string", value)
    return value


def flag(value: Any, name: str) -> bool:
    try:
        return bool(value)
    except (RuntimeError, ValueError):  # An array or a tensor has no one truth value.
        raise _wrong(name, "True or False", value) from None
