"""The instructions for one arithmetic node, on scalars or vectors."""

from collections.abc import Sequence

import numpy as np

from tilewright import dtypes
from tilewright.backends.llvm import types as t
from tilewright.backends.llvm.approximations import SINE_REACH
from tilewright.backends.llvm.builder import Builder, phi
from tilewright.backends.llvm.types import Value, constant, value_type
from tilewright.dialects.tir import Apply, Const
from tilewright.target import Target

_FLOAT_INSTRUCTIONS = {op: f"f{op} contract" for op in ("add", "sub", "mul", "div", "rem")}
_FLOAT_PREDICATES = {"eq": "oeq", "ne": "une", "lt": "olt", "le": "ole"}
_INTRINSICS = {
    "abs": "fabs",
    "fma": "fmuladd",
    **{op: op for op in ("sqrt", "floor", "ceil", "roundeven", "maxnum")},
}


def _saturated(b: Builder, x: Value, source: str, target: str) -> Value:
    """Clamps to an integer type's range. LLVM's saturating cast is not vectorized on x86."""
    limits = np.iinfo(target)
    low, high, zero = (constant(float(n), source, x.lanes) for n in (limits.min, limits.max, 0))
    if limits.min:
        x = b.select(b.compare("fcmp ord", x, x), x, zero)
    x = b.select(b.compare("fcmp ogt", x, low), x, low)
    return b.select(b.compare("fcmp olt", x, high), x, high)


def _from_bfloat16(b: Builder, x: Value, target: Target) -> Value:
    """A vector takes one shuffle. LLVM would widen and shift, which slows the FMAs around it."""
    lanes = x.lanes
    if lanes == 8 and "avx2" in target.features:
        twice = b.cast("bitcast", b.shuffle(x, x, tuple(range(8)) * 2), value_type("int8", 32))
        places = t.vector_of(tuple(y for n in range(8) for y in (-1, -1, 2 * n, 2 * n + 1)), "int8")
        bits = b.call("llvm.x86.avx2.pshuf.b", twice.type, twice, places)
    elif lanes == 16 and "avx512vbmi" in target.features:
        # The zeros come from the register's upper half. If LLVM saw the places, it would shuffle
        # words from two registers instead, which is three operations on Intel's CPUs.
        padded = b.shuffle(x, t.zeros(x.type), tuple(range(32)))
        places = t.vector_of(
            tuple(y for n in range(16) for y in (63, 63, 2 * n, 2 * n + 1)), "int8"
        )
        hidden = b.intrinsic(
            "arithmetic.fence", b.cast("bitcast", places, value_type("float32", 16))
        )
        operands = (b.cast("bitcast", y, places.type) for y in (padded, hidden))
        bits = b.call("llvm.x86.avx512.permvar.qi.512", places.type, *operands)
    elif lanes == 16 and "avx512f" in target.features:  # Here two operations are the fewest.
        bits = b.binary(
            "shl", b.cast("zext", x, value_type("int32", 16)), constant(16, "int32", 16)
        )
    elif lanes:
        bits = b.shuffle(x, t.zeros(x.type), tuple(y for n in range(lanes) for y in (lanes, n)))
    else:
        bits = b.binary("shl", b.cast("zext", x, t.I32), t.int32(16))
    return b.cast("bitcast", bits, value_type("float32", lanes))


def _cast(b: Builder, x: Value, source: str, target: str) -> Value:
    kind, signed = value_type(target, x.lanes), source in dtypes.SIGNED
    if source == "float16":
        return b.cast("fpext", b.cast("bitcast", x, t.vector_type(t.HALF, x.lanes)), kind)
    if target in ("float16", "bfloat16"):
        half = t.vector_type(t.HALF if target == "float16" else t.BFLOAT, x.lanes)
        return b.cast("bitcast", b.cast("fptrunc", x, half), kind)
    if source in dtypes.FLOATS and dtypes.itemsize(target) <= 2:
        wide = b.cast("fptosi", _saturated(b, x, source, target), value_type("int32", x.lanes))
        return b.cast("trunc", wide, kind)
    if source in dtypes.FLOATS and target not in dtypes.FLOATS:
        name = "fptosi.sat" if target in dtypes.SIGNED else "fptoui.sat"
        return b.intrinsic(name, x, result=kind, overloads=(kind, x.type))
    if target in dtypes.FLOATS and source not in dtypes.FLOATS:
        return b.cast("sitofp" if signed else "uitofp", x, kind)
    grows = source == "bool" or dtypes.itemsize(target) > dtypes.itemsize(source)
    if source in dtypes.FLOATS:
        return b.cast("fpext" if grows else "fptrunc", x, kind)
    return b.cast(("sext" if signed else "zext") if grows else "trunc", x, kind)


def _library_call(b: Builder, op: str, dtype: str, args: Sequence[Value]) -> Value:
    name, result = op + "f" * (dtype == "float32"), args[0]
    if not result.lanes:
        return b.call(name, value_type(dtype), *args)
    for lane in range(result.lanes):
        scalar = b.call(name, value_type(dtype), *(b.extract(x, lane) for x in args))
        result = b.insert(result, scalar, lane)
    return result


def _near_or_far(b: Builder, op: str, x: Value, near: Value) -> Value:
    """The approximation `near` of sin or cos. Lanes beyond `SINE_REACH` call the C library."""
    far = b.compare("fcmp ogt", b.intrinsic("fabs", x), constant(SINE_REACH, "float32", x.lanes))
    needed = b.intrinsic("vector.reduce.or", far, result=t.I1) if x.lanes else far
    before = b.block
    with b.if_then(needed, rare=True):
        exact, end = b.select(far, _library_call(b, op, "float32", [x]), near), b.block
    return b.result(x.type, phi((near, before), (exact, end)))


def _float(b: Builder, node: Apply, args: Sequence[Value]) -> Value:
    op, x, y = node.op, args[0], args[-1]
    if op in _FLOAT_INSTRUCTIONS:
        return b.binary(_FLOAT_INSTRUCTIONS[op], x, y)
    if op in _FLOAT_PREDICATES:
        return b.compare(f"fcmp {_FLOAT_PREDICATES[op]}", x, y)
    if op in ("max", "min"):
        # The first select is one instruction, and keeps a NaN in `x`. The second keeps one in `y`.
        known = [isinstance(arg, Const) and arg.value == arg.value for arg in node.args]
        x, y = (y, x) if known[0] else (x, y)
        best = b.select(b.compare("fcmp ogt" if op == "max" else "fcmp olt", y, x), y, x)
        return best if any(known) else b.select(b.compare("fcmp uno", y, y), y, best)
    if op == "neg":
        return b.pure(x.type, f"fneg {x.typed}")
    if op in ("sin", "cos") and len(args) == 2:
        return _near_or_far(b, op, x, y)
    if op in _INTRINSICS:
        return b.intrinsic(_INTRINSICS[op], *args)
    return _library_call(b, op, node.dtype, args)


def _integer(b: Builder, op: str, dtype: str, args: Sequence[Value]) -> Value:
    x, y, signed = args[0], args[-1], dtype in dtypes.SIGNED
    sign = "s" if signed else "u"

    def number(value: int) -> Value:
        return constant(value, dtype, x.lanes)

    if op in ("eq", "ne", "lt", "le"):
        return b.compare(f"icmp {op if op in ('eq', 'ne') else sign + op}", x, y)
    if op in ("max", "min"):
        return b.intrinsic(sign + op, x, y)
    if op == "abs":
        return b.intrinsic("abs", x, constant(0, "bool"))
    if op in ("div", "rem"):
        # The instruction traps on a divisor of 0, and on the least integer divided by -1.
        zero, minus_one = (b.compare("icmp eq", y, number(n)) for n in (0, -1))
        safe = b.select(b.binary("or", zero, minus_one) if signed else zero, number(1), y)
        result = b.binary(sign + op, x, safe)
        if op == "div" and signed:
            result = b.select(minus_one, b.binary("sub", number(0), x), result)
        return b.select(zero, number(0), result)
    if op in ("shl", "shr"):
        last = number(8 * dtypes.itemsize(dtype) - 1)
        instruction = "shl" if op == "shl" else "ashr" if signed else "lshr"
        shifted = b.binary(instruction, x, b.intrinsic("umin", y, last))
        if instruction == "ashr":
            return shifted
        return b.select(b.compare("icmp ugt", y, last), number(0), shifted)
    return b.binary(op, x, y)


def emit_arithmetic(b: Builder, node: Apply, args: Sequence[Value], target: Target) -> Value:
    """`args` all have the same number of lanes."""
    source = node.args[0].dtype
    if node.op == "select":
        return b.select(*args)
    if node.op == "bitcast":
        return b.cast("bitcast", args[0], value_type(node.dtype, args[0].lanes))
    if node.op == "cast" and source == "bfloat16":
        return _from_bfloat16(b, args[0], target)
    if node.op == "cast":
        return _cast(b, args[0], source, node.dtype)
    return _float(b, node, args) if source in dtypes.FLOATS else _integer(b, node.op, source, args)


def emit_horizontal(b: Builder, combiner: str, dtype: str, vector: Value) -> Value:
    """Combine the lanes of a vector."""
    kind = value_type(dtype)
    if dtype not in dtypes.FLOATS:
        sign = "" if combiner in ("add", "mul") else "s" if dtype in dtypes.SIGNED else "u"
        return b.intrinsic(f"vector.reduce.{sign}{combiner}", vector, result=kind)
    if combiner in ("add", "mul"):
        name, start = f"vector.reduce.f{combiner}", -0.0 if combiner == "add" else 1.0
        operands = constant(start, dtype), vector
        return b.intrinsic(name, *operands, overloads=(vector.type,), flags="reassoc")
    name = {"max": "fmaximum", "min": "fminimum", "maxnum": "fmax"}[combiner]
    return b.intrinsic(f"vector.reduce.{name}", vector, result=kind)
