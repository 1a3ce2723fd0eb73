"""Pieces of the formulas for an element that several families share."""

from tilewright import dtypes
from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir import Expr, expr


def real(dim: Dim, dtype: str) -> Expr:
    return expr.cast(expr.index(dim), dtype)


def clamped(x: Expr, low: expr.Operand, high: expr.Operand) -> Expr:
    return expr.apply("min", expr.apply("max", x, low), high)


def is_extreme(value: Expr, extreme: Expr) -> Expr:
    """Whether a value equals a maximum or minimum. Here NaN equals NaN."""
    same = expr.apply("eq", value, extreme)
    return same | expr.apply("ne", value, value) if value.dtype in dtypes.FLOATS else same
