"""Which `arith` or `math` operation stands for each kind of expression node."""

from collections.abc import Sequence
from typing import Any, cast

from xdsl.dialects import arith, math
from xdsl.dialects.builtin import FloatAttr, IntegerAttr
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.irdl import irdl_op_definition, traits_def
from xdsl.traits import Pure
from xdsl.utils.exceptions import VerifyException

from tilewright import dtypes
from tilewright.dialects.tir import expr
from tilewright.dialects.tir.expr import FLOAT_FUNCTIONS, Apply, Const, Expr
from tilewright.dialects.tir.ops import VALUE_TYPES

# Each operator's name in `arith` or `math`, for floats, signed integers and unsigned integers.
_SPELLINGS: dict[str, tuple[str | None, str | None, str | None]] = {
    **{op: (f"{op}f", f"{op}i", f"{op}i") for op in ("add", "sub", "mul")},
    **{op: (None, f"{op}i", f"{op}i") for op in ("and", "or", "xor", "shl")},
    **{op: (op, None, None) for op in (*FLOAT_FUNCTIONS, "fma")},
    "div": ("divf", "divsi", "divui"),
    "rem": ("remf", "remsi", "remui"),
    "shr": (None, "shrsi", "shrui"),
    "max": ("maximumf", "maxsi", "maxui"),
    "min": ("minimumf", "minsi", "minui"),
    "maxnum": ("maxnumf", None, None),
    "abs": ("absf", "absi", None),
    "neg": ("negf", None, None),
    "pow": ("powf", None, None),
}
_PREDICATES = {
    "eq": ("oeq", "eq", "eq"),
    "ne": ("une", "ne", "ne"),
    "lt": ("olt", "slt", "ult"),
    "le": ("ole", "sle", "ule"),
}
_MIRRORED = {"ogt": "olt", "oge": "ole", "sgt": "slt", "sge": "sle", "ugt": "ult", "uge": "ule"}


@irdl_op_definition
class RemfOp(arith.FloatingPointLikeBinaryOperation):
    """C's `fmod`, which xDSL's `arith` lacks."""

    name = "tir.remf"
    traits = traits_def(Pure())


_CLASSES: dict[str, Any] = {
    op.name.partition(".")[2]: op for op in (*arith.Arith.operations, *math.Math.operations, RemfOp)
}
_DTYPES = {VALUE_TYPES[dtype]: dtype for dtype in dtypes.ALL if dtype not in dtypes.UNSIGNED}


def _kind(dtype: str) -> int:
    return 0 if dtype in dtypes.FLOATS else 1 if dtype in dtypes.SIGNED else 2


def supports(op: str, dtype: str) -> bool:
    return op not in _SPELLINGS or _SPELLINGS[op][_kind(dtype)] is not None


def _cast_spelling(source: str, target: str) -> str | None:
    if (source in dtypes.FLOATS) != (target in dtypes.FLOATS):
        sign = "si" if source in dtypes.SIGNED or target in dtypes.SIGNED else "ui"
        return f"fpto{sign}" if source in dtypes.FLOATS else f"{sign}tofp"
    if VALUE_TYPES[source] == VALUE_TYPES[target]:
        return None
    if source == "bool" or dtypes.itemsize(source) < dtypes.itemsize(target):
        return ("extf", "extsi", "extui")[_kind(source)]
    return "truncf" if source in dtypes.FLOATS else "trunci"


def write_constant(node: Const) -> Operation:
    kind: Any = VALUE_TYPES[node.dtype]
    if node.dtype in dtypes.FLOATS:
        return arith.ConstantOp(FloatAttr(float(node.value), kind))
    return arith.ConstantOp(IntegerAttr(int(node.value), kind, truncate_bits=True))


def write_arithmetic(node: Apply, args: Sequence[SSAValue]) -> Operation | None:
    """The operation for a node, or None for a change of sign alone, which needs none."""
    source = node.args[0].dtype
    if node.op in _PREDICATES:
        compare = arith.CmpfOp if source in dtypes.FLOATS else arith.CmpiOp
        return compare(args[0], args[1], _PREDICATES[node.op][_kind(source)])
    if node.op in ("cast", "bitcast"):
        name = _cast_spelling(source, node.dtype) if node.op == "cast" else "bitcast"
        return _CLASSES[name](args[0], VALUE_TYPES[node.dtype]) if name else None
    if node.op == "select":
        return arith.SelectOp(*args)
    name = _SPELLINGS[node.op][_kind(source)]
    assert name is not None, f"{node.op} is not defined for {source}"
    return _CLASSES[name](*args)


def dtype_of(kind: Attribute) -> str:
    if kind not in _DTYPES:
        raise VerifyException(f"a kernel cannot compute with values of type {kind}")
    return _DTYPES[kind]


def _with_sign(dtype: str, unsigned: bool) -> str:
    if dtype not in dtypes.INTEGERS:
        return dtype
    return ("u" if unsigned else "") + dtype.removeprefix("u")


def _lookup(table: dict[str, Any], spelling: str, args: Sequence[Expr]) -> Expr | None:
    for op, spellings in table.items():
        if spelling in spellings:
            dtype = args[0].dtype
            if spellings[1] != spellings[2]:
                dtype = _with_sign(dtype, spelling == spellings[2])
            if not supports(op, dtype):
                return None
            return expr.apply(op, *(expr.cast(arg, dtype) for arg in args))
    return None


def read_arithmetic(op: Operation, args: Sequence[Expr]) -> Expr:
    name = op.name.partition(".")[2]
    if _CLASSES.get(name) is not type(op) or len(op.results) != 1 or len(args) != len(op.operands):
        raise VerifyException(f"a kernel cannot contain {op.name}")
    dtype = dtype_of(op.results[0].type)
    result: Expr | None
    if isinstance(op, arith.ConstantOp):
        result = expr.const(cast(Any, op.value).value.data, dtype)
    elif isinstance(op, arith.SelectOp):
        result = expr.select(args[0], args[1], expr.cast(args[2], args[1].dtype))
    elif isinstance(op, arith.CmpfOp | arith.CmpiOp):
        floats = isinstance(op, arith.CmpfOp)
        names = arith.CMPF_COMPARISON_OPERATIONS if floats else arith.CMPI_COMPARISON_OPERATIONS
        name = names[op.predicate.value.data]
        args = args[::-1] if name in _MIRRORED else args
        result = _lookup(_PREDICATES, _MIRRORED.get(name, name), args)
    elif name == "bitcast":
        result = expr.bitcast(args[0], dtype)
    elif name.startswith(("ext", "fpto")) or name.endswith(("tofp", "truncf", "trunci")):
        source = expr.cast(args[0], _with_sign(args[0].dtype, "ui" in name))
        if dtype == "bool":
            source = expr.cast(source, "int64") & 1
        elif source.dtype == "bool" and "si" in name:
            source = -expr.cast(source, "int8")
        result = expr.cast(source, _with_sign(dtype, name == "fptoui"))
    else:
        result = _lookup(_SPELLINGS, name, args)
    if result is None:
        raise VerifyException(f"a kernel cannot contain {op.name} ({name})")
    return result
