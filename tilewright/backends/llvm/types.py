"""LLVM types, constants and intrinsics for tir's element types."""

from ctypes import c_int32, c_int64, c_void_p
from functools import cache
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir

from tilewright import dtypes

Builder: TypeAlias = Any
"""llvmlite makes its builder's methods by decorating empty ones, which misleads type checkers."""

I1, I8, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 32, 64))
POINTER = ir.PointerType()
VOID = ir.VoidType()


def from_ctypes(kind: object) -> ir.Type:
    types: dict[object, ir.Type] = {None: VOID, c_int32: I32, c_int64: I64, c_void_p: POINTER}
    return types[kind]


def function_type(prototype: Any) -> ir.FunctionType:
    """The LLVM type of one of the function types in `runtime/native/abi.py`."""
    return ir.FunctionType(from_ctypes(prototype._restype_), map(from_ctypes, prototype._argtypes_))


def builder_at(block: ir.Block) -> Builder:
    return ir.IRBuilder(block)


def constant_global(module: ir.Module, name: str, value: ir.Value) -> ir.Value:
    variable: Any = ir.GlobalVariable(module, type_of(value), name)
    variable.initializer, variable.global_constant = value, True
    variable.linkage, variable.align, variable.type = "private", 64, POINTER
    return variable


@cache
def value_type(dtype: str, lanes: int = 0) -> ir.Type:
    """16-bit floats are held as their bits. `lanes` of 0 means a scalar."""
    if lanes:
        return ir.VectorType(value_type(dtype), lanes)
    kinds = {"bool": I1, "float32": ir.FloatType(), "float64": ir.DoubleType()}
    return kinds.get(dtype) or ir.IntType(8 * dtypes.itemsize(dtype))


def memory_type(dtype: str, lanes: int = 0) -> ir.Type:
    return value_type("uint8" if dtype == "bool" else dtype, lanes)


def lanes_of(value: ir.Value) -> int:
    return getattr(type_of(value), "count", 0)


def type_of(value: ir.Value) -> ir.Type:
    return value.type  # pyright: ignore[reportAttributeAccessIssue]


class _Literal(ir.Constant):
    def __init__(self, kind: ir.Type, text: str) -> None:
        self.type, self.constant = kind, text

    def _get_reference(self) -> str:
        return self.constant


def literal(kind: ir.Type, text: str) -> ir.Value:
    """A constant written as IR text. `ir.Constant` would repeat the text in each vector lane."""
    return _Literal(kind, text)


def typed(value: Any) -> str:
    """The IR text of a constant or a global with its type, such as `i64 3`."""
    return f"{POINTER if value.type.is_pointer else value.type} {value.get_reference()}"


def constant(value: float, dtype: str, lanes: int = 0) -> ir.Value:
    if dtype in ("float16", "bfloat16"):
        value = int(np.array(value, dtypes.to_numpy(dtype)).view(np.uint16))
    scalar = ir.Constant(value_type(dtype), value)
    return literal(value_type(dtype, lanes), f"splat ({scalar})") if lanes else scalar


@cache
def int64(value: int) -> ir.Value:
    return ir.Constant(I64, value)


@cache
def vector_of(values: tuple[int, ...], dtype: str = "int32") -> ir.Value:
    return ir.Constant(value_type(dtype, len(values)), list(values))


def broadcast(b: Builder, value: ir.Value, lanes: int) -> ir.Value:
    if not lanes or lanes_of(value):
        return value
    kind = ir.VectorType(type_of(value), lanes)
    if isinstance(value, ir.Constant):
        return literal(kind, f"splat ({typed(value)})")
    poison = literal(kind, "poison")
    first = b.insert_element(poison, value, ir.Constant(I32, 0))
    return b.shuffle_vector(first, poison, vector_of((0,) * lanes))


def _suffix(kind: ir.Type) -> str:
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{_suffix(kind.element)}"
    return kind.intrinsic_name  # pyright: ignore[reportAttributeAccessIssue]


def call(
    b: Builder, name: str, result: ir.Type, *args: ir.Value, fastmath: tuple[str, ...] = ()
) -> ir.Value:
    """Call an external function, which is declared from the arguments on first use."""
    function = b.module.globals.get(name)
    if function is None:
        function = ir.Function(b.module, ir.FunctionType(result, map(type_of, args)), name)
    return b.call(function, args, fastmath=fastmath)


def intrinsic(
    b: Builder,
    name: str,
    *args: ir.Value,
    result: ir.Type | None = None,
    overloads: tuple[ir.Type, ...] = (),
    fastmath: tuple[str, ...] = (),
) -> ir.Value:
    """By default the result has the first argument's type, and the name is overloaded on it."""
    full = ".".join(["llvm", name, *map(_suffix, overloads or [type_of(args[0])])])
    return call(b, full, result or type_of(args[0]), *args, fastmath=fastmath)


def stack_array(b: Builder, kind: ir.Type, count: int, name: str = "") -> ir.Value:
    array = b.alloca(ir.ArrayType(kind, count), name=name)
    array.align, array.type = 64, POINTER
    return array


def element_pointer(
    b: Builder, base: ir.Value, index: ir.Value | int, kind: ir.Type = I64
) -> ir.Value:
    if isinstance(index, int):
        return b.gep(base, [int64(index)], source_etype=kind) if index else base
    return b.gep(base, [index], source_etype=kind)


def floor_divide(b: Builder, a: ir.Value, divisor: ir.Value) -> ir.Value:
    """The divisor must be positive. For a negative `a`, the result is `~(~a // divisor)`."""
    sign = b.ashr(a, broadcast(b, int64(63), lanes_of(a)))
    return b.xor(b.udiv(b.xor(a, sign), divisor), sign)
