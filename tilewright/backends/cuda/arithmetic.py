"""C's spelling of types, constants and arithmetic. `prelude.cuh` has the `tw_` functions."""

import math
from collections.abc import Sequence

import numpy as np

from tilewright import dtypes
from tilewright.dialects.tir import Apply, Const, expr

_INTEGERS = {"int8": "char", "int16": "short", "int32": "int", "int64": "long long"}
C_TYPES = {
    "bool": "bool",
    "float32": "float",
    "float64": "double",
    "float16": "__half",
    "bfloat16": "unsigned short",
    **_INTEGERS | {"int8": "signed char"},
    **{f"u{dtype}": f"unsigned {name}" for dtype, name in _INTEGERS.items()},
}
_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<="}
_LIBRARY = {"abs": "fabs", "maxnum": "fmax", "roundeven": "rint", "rem": "fmod"}
_WIDEN = {"float16": "__half2float", "bfloat16": "tw_from_bfloat16"}
_NARROW = {"float16": "__float2half_rn", "bfloat16": "tw_to_bfloat16"}


def constant(node: Const) -> str:
    value, dtype = node.value, node.dtype
    if dtype in expr.HALVES:
        return f"{_NARROW[dtype]}({constant(expr.const(value, 'float32'))})"
    if dtype in dtypes.FLOATS and not math.isfinite(value):
        bits = f"__uint_as_float({int(np.float32(value).view(np.uint32)):#x}u)"
        return bits if dtype == "float32" else f"(double){bits}"
    if dtype in dtypes.FLOATS:
        text = f"{np.float32(value)!s}f" if dtype == "float32" else repr(float(value))
    elif dtype == "bool":
        text = "true" if value else "false"
    elif dtype == "int32" and value > -(1 << 31):
        text = str(value)
    elif dtype == "int64" and value > -(1 << 63):
        text = f"{value}ll"
    else:
        text = f"({C_TYPES[dtype]}){int(value) % (1 << 8 * dtypes.itemsize(dtype))}ull"
    return f"({text})" if text.startswith("-") else text


def _cast(x: str, source: str, target: str) -> str:
    if source in _WIDEN or target in _NARROW:
        return f"{_WIDEN.get(source) or _NARROW[target]}({x})"
    if source in dtypes.FLOATS and target in dtypes.INTEGERS:
        limits = (constant(expr.identity(combiner, target)) for combiner in ("max", "min"))
        return f"tw_saturate<{C_TYPES[target]}>({x}, {', '.join(limits)})"
    return f"({C_TYPES[target]}){x}"


def _integer(op: str, dtype: str, args: Sequence[str]) -> str:
    kind = C_TYPES[dtype]
    # Signed overflow is undefined in C, and has to wrap here.
    bits = "unsigned long long" if dtypes.itemsize(dtype) == 8 else "unsigned"
    if op in ("add", "sub", "mul"):
        return f"({kind})(({bits}){args[0]} {_INFIX[op]} ({bits}){args[1]})"
    if op in ("and", "or", "xor"):
        return f"({kind})({args[0]} {_INFIX[op]} {args[1]})"
    if op == "abs":
        return f"({kind})({args[0]} < 0 ? 0 - ({bits}){args[0]} : ({bits}){args[0]})"
    return f"tw_{op}<{kind}>({', '.join(args)})"


def operation(op: str, dtype: str, args: Sequence[str]) -> str:
    """C for an operation. Operands and result can follow a cast with no more parentheses."""
    if dtype in expr.HALVES:
        wide = operation(op, "float32", [_cast(x, dtype, "float32") for x in args])
        return wide if op in _COMPARISONS else _cast(wide, "float32", dtype)
    if op in _COMPARISONS:
        return f"({args[0]} {_COMPARISONS[op]} {args[1]})"
    if dtype not in dtypes.FLOATS:
        return _integer(op, dtype, args)
    if op in _INFIX:
        return f"({args[0]} {_INFIX[op]} {args[1]})"
    if op == "neg":
        return f"(-{args[0]})"
    name = f"tw_{op}" if op in ("max", "min") else _LIBRARY.get(op, op) + "f" * (dtype == "float32")
    return f"{name}({', '.join(args)})"


def arithmetic(node: Apply, args: Sequence[str]) -> str:
    if node.op == "select":
        return f"({args[0]} ? {args[1]} : {args[2]})"
    if node.op == "bitcast":
        return f"tw_bitcast<{C_TYPES[node.dtype]}>({args[0]})"
    if node.op == "cast":
        return _cast(args[0], node.args[0].dtype, node.dtype)
    return operation(node.op, node.args[0].dtype, args)
