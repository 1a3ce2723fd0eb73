"""The instructions for one arithmetic node, on scalars or vectors."""

from collections.abc import Sequence

import numpy as np
from llvmlite import ir

from tilewright import dtypes
from tilewright.backends.llvm.approximations import SINE_REACH
from tilewright.backends.llvm.types import (
    I1,
    I32,
    Builder,
    call,
    constant,
    intrinsic,
    lanes_of,
    type_of,
    value_type,
    vector_of,
)
from tilewright.dialects.tir import Apply, Const
from tilewright.target import Target

_PREDICATES = {"eq": "==", "ne": "!=", "lt": "<", "le": "<="}
_INTRINSICS = {
    "abs": "fabs",
    "fma": "fmuladd",
    **{op: op for op in ("sqrt", "floor", "ceil", "roundeven", "maxnum")},
}
_CONTRACT = ("contract",)


def _saturated(b: Builder, x: ir.Value, source: str, target: str) -> ir.Value:
    """Clamps to an integer type's range. LLVM's saturating cast is not vectorized on x86."""
    limits, lanes = np.iinfo(target), lanes_of(x)
    low, high, zero = (constant(float(n), source, lanes) for n in (limits.min, limits.max, 0))
    if limits.min:
        x = b.select(b.fcmp_ordered("ord", x, x), x, zero)
    x = b.select(b.fcmp_ordered(">", x, low), x, low)
    return b.select(b.fcmp_ordered("<", x, high), x, high)


def _from_bfloat16(b: Builder, x: ir.Value, target: Target) -> ir.Value:
    """A vector takes one shuffle. LLVM would widen and shift, which slows the FMAs around it."""
    lanes = lanes_of(x)
    if lanes == 8 and "avx2" in target.features:
        twice = b.shuffle_vector(x, x, vector_of(tuple(range(8)) * 2))
        twice = b.bitcast(twice, value_type("int8", 32))
        places = vector_of(tuple(y for n in range(8) for y in (-1, -1, 2 * n, 2 * n + 1)), "int8")
        bits = call(b, "llvm.x86.avx2.pshuf.b", type_of(twice), twice, places)
    elif lanes:
        places = vector_of(tuple(y for n in range(lanes) for y in (lanes, n)))
        bits = b.shuffle_vector(x, constant(0, "int16", lanes), places)
    else:
        bits = b.shl(b.zext(x, I32), constant(16, "int32"))
    return b.bitcast(bits, value_type("float32", lanes))


def _cast(b: Builder, x: ir.Value, source: str, target: str) -> ir.Value:
    lanes = lanes_of(x)
    kind, signed = value_type(target, lanes), source in dtypes.SIGNED
    if "float16" in (source, target):
        half = ir.VectorType(ir.HalfType(), lanes) if lanes else ir.HalfType()
        return (
            b.fpext(b.bitcast(x, half), kind)
            if source == "float16"
            else b.bitcast(b.fptrunc(x, half), kind)
        )
    if source in dtypes.FLOATS and dtypes.itemsize(target) <= 2:
        return b.trunc(b.fptosi(_saturated(b, x, source, target), value_type("int32", lanes)), kind)
    if source in dtypes.FLOATS and target not in dtypes.FLOATS:
        name = "fptosi.sat" if target in dtypes.SIGNED else "fptoui.sat"
        return intrinsic(b, name, x, result=kind, overloads=(kind, type_of(x)))
    if target in dtypes.FLOATS and source not in dtypes.FLOATS:
        return b.sitofp(x, kind) if signed else b.uitofp(x, kind)
    grows = source == "bool" or dtypes.itemsize(target) > dtypes.itemsize(source)
    if source in dtypes.FLOATS:
        return b.fpext(x, kind) if grows else b.fptrunc(x, kind)
    return (b.sext(x, kind) if signed else b.zext(x, kind)) if grows else b.trunc(x, kind)


def _library_call(b: Builder, op: str, dtype: str, args: Sequence[ir.Value]) -> ir.Value:
    name, lanes = op + "f" * (dtype == "float32"), lanes_of(args[0])
    if not lanes:
        return call(b, name, value_type(dtype), *args)
    result = args[0]
    for lane in (ir.Constant(I32, n) for n in range(lanes)):
        scalar = call(b, name, value_type(dtype), *(b.extract_element(x, lane) for x in args))
        result = b.insert_element(result, scalar, lane)
    return result


def _near_or_far(b: Builder, op: str, x: ir.Value, near: ir.Value) -> ir.Value:
    """The approximation `near` of sin or cos. Lanes beyond `SINE_REACH` call the C library."""
    far = b.fcmp_ordered(">", intrinsic(b, "fabs", x), constant(SINE_REACH, "float32", lanes_of(x)))
    needed = intrinsic(b, "vector.reduce.or", far, result=I1) if lanes_of(x) else far
    before = b.block
    with b.if_then(needed, likely=False):
        exact, end = b.select(far, _library_call(b, op, "float32", [x]), near), b.block
    result = b.phi(type_of(x))
    result.add_incoming(near, before)
    result.add_incoming(exact, end)
    return result


def _float(b: Builder, node: Apply, args: Sequence[ir.Value]) -> ir.Value:
    op, x, y = node.op, args[0], args[-1]
    if op in ("add", "sub", "mul", "div", "rem"):
        return getattr(b, f"f{op}")(x, y, flags=_CONTRACT)
    if op in _PREDICATES:
        return (b.fcmp_unordered if op == "ne" else b.fcmp_ordered)(_PREDICATES[op], x, y)
    if op in ("max", "min"):
        # The first select is one instruction, and keeps a NaN in `x`. The second keeps one in `y`.
        known = [isinstance(arg, Const) and arg.value == arg.value for arg in node.args]
        x, y = (y, x) if known[0] else (x, y)
        best = b.select(b.fcmp_ordered(">" if op == "max" else "<", y, x), y, x)
        return best if any(known) else b.select(b.fcmp_unordered("uno", y, y), y, best)
    if op == "neg":
        return b.fneg(x)
    if op in ("sin", "cos") and len(args) == 2:
        return _near_or_far(b, op, x, y)
    if op in _INTRINSICS:
        return intrinsic(b, _INTRINSICS[op], *args)
    return _library_call(b, op, node.dtype, args)


def _integer(b: Builder, op: str, dtype: str, args: Sequence[ir.Value]) -> ir.Value:
    x, y, signed = args[0], args[-1], dtype in dtypes.SIGNED
    sign = "s" if signed else "u"

    def number(value: int) -> ir.Value:
        return constant(value, dtype, lanes_of(x))

    if op in _PREDICATES:
        return (b.icmp_signed if signed else b.icmp_unsigned)(_PREDICATES[op], x, y)
    if op in ("max", "min"):
        return intrinsic(b, sign + op, x, y)
    if op == "abs":
        return intrinsic(b, "abs", x, ir.Constant(I1, 0))
    if op in ("div", "rem"):
        # The instruction traps on a divisor of 0, and on the least integer divided by -1.
        zero, minus_one = (b.icmp_signed("==", y, number(n)) for n in (0, -1))
        safe = b.select(b.or_(zero, minus_one) if signed else zero, number(1), y)
        result = getattr(b, sign + op)(x, safe)
        if op == "div" and signed:
            result = b.select(minus_one, b.sub(number(0), x), result)
        return b.select(zero, number(0), result)
    if op in ("shl", "shr"):
        last = number(8 * dtypes.itemsize(dtype) - 1)
        shifted = (b.shl if op == "shl" else b.ashr if signed else b.lshr)(
            x, intrinsic(b, "umin", y, last)
        )
        return (
            shifted
            if op == "shr" and signed
            else b.select(b.icmp_unsigned(">", y, last), number(0), shifted)
        )
    return getattr(b, {"and": "and_", "or": "or_"}.get(op, op))(x, y)


def emit_arithmetic(b: Builder, node: Apply, args: Sequence[ir.Value], target: Target) -> ir.Value:
    """`args` all have the same number of lanes."""
    source = node.args[0].dtype
    if node.op == "select":
        return b.select(*args)
    if node.op == "bitcast":
        return b.bitcast(args[0], value_type(node.dtype, lanes_of(args[0])))
    if node.op == "cast" and source == "bfloat16":
        return _from_bfloat16(b, args[0], target)
    if node.op == "cast":
        return _cast(b, args[0], source, node.dtype)
    return _float(b, node, args) if source in dtypes.FLOATS else _integer(b, node.op, source, args)


def emit_horizontal(b: Builder, combiner: str, dtype: str, vector: ir.Value) -> ir.Value:
    """Combine the lanes of a vector."""
    kind = value_type(dtype)
    if dtype not in dtypes.FLOATS:
        sign = "" if combiner in ("add", "mul") else "s" if dtype in dtypes.SIGNED else "u"
        return intrinsic(b, f"vector.reduce.{sign}{combiner}", vector, result=kind)
    if combiner in ("add", "mul"):
        start, overloads = constant(-0.0 if combiner == "add" else 1.0, dtype), (type_of(vector),)
        return intrinsic(
            b,
            f"vector.reduce.f{combiner}",
            start,
            vector,
            overloads=overloads,
            fastmath=("reassoc",),
        )
    name = {"max": "fmaximum", "min": "fminimum", "maxnum": "fmax"}[combiner]
    return intrinsic(b, f"vector.reduce.{name}", vector, result=kind)
