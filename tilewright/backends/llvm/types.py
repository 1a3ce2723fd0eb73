"""LLVM's types and constants as text, for tir's element types."""

import re
import struct
from functools import cache, lru_cache

import numpy as np

from tilewright import dtypes


class Type(str):
    """A type as the IR spells it."""

    suffix: str
    """How the name of an overloaded intrinsic spells it."""
    element: "Type"
    lanes: int = 0
    """0 for a scalar."""


def scalar_type(text: str, suffix: str = "") -> Type:
    kind = Type(text)
    kind.suffix, kind.element = suffix or text, kind
    return kind


@cache
def vector_type(element: Type, lanes: int) -> Type:
    """`lanes` of 0 means the scalar itself."""
    if not lanes:
        return element
    kind = Type(f"<{lanes} x {element}>")
    kind.suffix, kind.element, kind.lanes = f"v{lanes}{element.suffix}", element, lanes
    return kind


I1, I8, I32, I64, VOID = map(scalar_type, ("i1", "i8", "i32", "i64", "void"))
HALF, POINTER = scalar_type("half", "f16"), scalar_type("ptr", "p0")
BFLOAT = scalar_type("bfloat", "bf16")
_NAMED = {
    "bool": I1,
    "float32": scalar_type("float", "f32"),
    "float64": scalar_type("double", "f64"),
}


class Value:
    """An operand: a local, a global or a constant."""

    __slots__ = ("lanes", "name", "type", "typed")

    def __init__(self, kind: Type, name: str) -> None:
        self.type, self.name, self.lanes = kind, name, kind.lanes
        self.typed = f"{kind} {name}"

    @property
    def is_constant(self) -> bool:
        return self.name[0] != "%"


@lru_cache(maxsize=1024)
def identifier(text: str) -> str:
    """A name that LLVM and every linker accept, whatever the text has in it."""
    return re.sub(r"^(?=\d)|\W", "_", text, flags=re.ASCII)


@cache
def value_type(dtype: str, lanes: int = 0) -> Type:
    """16-bit floats are held as their bits. `lanes` of 0 means a scalar."""
    return vector_type(_NAMED.get(dtype) or scalar_type(f"i{8 * dtypes.itemsize(dtype)}"), lanes)


@cache
def memory_type(dtype: str, lanes: int = 0) -> Type:
    return value_type("uint8" if dtype == "bool" else dtype, lanes)


def constant(value: float, dtype: str, lanes: int = 0) -> Value:
    if dtype in ("float32", "float64"):  # Either is written as the bits of a float64.
        exact = struct.unpack("f", struct.pack("f", value))[0] if dtype == "float32" else value
        text = "0x" + struct.pack(">d", exact).hex()
    elif dtype in dtypes.FLOATS:
        text = str(np.array(value, dtypes.to_numpy(dtype)).view(np.uint16))
    else:
        text = str(int(value))
    return Value(value_type(dtype, lanes), f"splat ({value_type(dtype)} {text})" if lanes else text)


def zeros(kind: Type) -> Value:
    return Value(kind, "zeroinitializer")


def int32(value: int) -> Value:
    return Value(I32, str(value))


@lru_cache(maxsize=1024)
def int64(value: int) -> Value:
    return Value(I64, str(value))


@lru_cache(maxsize=1024)
def vector_of(values: tuple[int, ...], dtype: str = "int32") -> Value:
    kind = value_type(dtype, len(values))
    return Value(kind, f"<{', '.join(f'{kind.element} {x}' for x in values)}>")
