"""Float32 functions and 16-bit conversions as plain arithmetic, which vectorizes on any target.

The coefficients are minimax fits in relative error, lowest power first. `tests/backends` measures
the error of each function over the whole range of float32.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial

from tilewright.dialects.tir import Apply, Expr, expr
from tilewright.dialects.tir.expr import apply, bitcast, cast, clamp, select

# exp(r) for |r| <= ln(2) / 2.
_EXP = (1.0, 0.999999707, 0.499991483, 0.166676376, 0.0418980983, 0.00829028357)
# f(x) / x as a ratio of polynomials in x * x, up to where f rounds to 1.
_ERF = (
    (1.12837911, 0.189667955, 0.0526682362, 0.00373839564, 0.000285063463, 2.06646632e-06),
    (1, 0.50142163, 0.113819428, 0.0149143757, 0.00115738844, 3.82700127e-05),
)
_TANH = (
    (1, 0.134004667, 0.00351874414, 2.09938371e-05, 1.38976404e-08),
    (1, 0.467337877, 0.0259648934, 0.000332364812, 7.99653037e-07),
)
# ln(2) in two parts. The first has so few bits that its multiples are exact.
_LN2 = (355 / 512, math.log(2) - 355 / 512)
# π in two such parts, for float64. The second includes the rounding error of `math.pi`.
_PI = (3373259426 / 2**30, math.pi - 3373259426 / 2**30 + math.sin(math.pi))
# Beyond this magnitude, sin and cos call the C library.
SINE_REACH = 2.0**17


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    result: Expr = expr.const(coefficients[-1], x.dtype)
    for c in reversed(coefficients[:-1]):
        result = apply("fma", result, x, c)
    return result


def _exp(x: Expr) -> Expr:
    """`2 ** n * exp(r)`, where `x` is `n * ln(2) + r`. Results below 1.7e-38 become 0."""
    # Adding this rounds to an integer, and leaves the biased exponent n - 1 in the lowest bits.
    rounder = 1.5 * 2**23 + 126
    # At the upper limit `scale` is infinite. Relying on the last product to overflow would fail
    # when LLVM fuses it into an FMA, which does not round the product.
    x = clamp(x, -87.4, 89.5)
    shifted = apply("fma", x, 1 / math.log(2), rounder)
    n = shifted - rounder
    r = apply("fma", n, -_LN2[1], apply("fma", n, -_LN2[0], x))
    scale = bitcast(apply("shl", bitcast(shifted, "int32"), 23), "float32")
    return _polynomial(r, [2 * c for c in _EXP]) * scale


def _odd_ratio(x: Expr, limit: float, fit: tuple[Sequence[float], Sequence[float]]) -> Expr:
    """An odd function that levels off at exactly 1."""
    square = x * x
    ratio = clamp(x * _polynomial(square, fit[0]) / _polynomial(square, fit[1]), -1, 1)
    return select(square >= limit * limit, clamp(x, -1, 1), ratio)


def _log(x: Expr) -> Expr:
    """`n * ln(2) + 2 * atanh(s)`, where `x` is `2 ** n * (1 + s) / (1 - s)` for a small `s`."""
    subnormal, root = x < 2.0**-126, 0x3F3504F3  # The bits of the square root of a half.
    bits = bitcast(select(subnormal, x * 2.0**23, x), "int32") - root
    n = cast(apply("shr", bits, 23), "float32") - select(subnormal, expr.const(23, "float32"), 0)
    m = bitcast((bits & 0x7FFFFF) + root, "float32")
    s = (m - 1) / (m + 1)
    rest = apply("fma", s * s * s, _polynomial(s * s, [2 / k for k in (3, 5, 7, 9)]), n * _LN2[1])
    y = apply("fma", n, _LN2[0], s + s + rest)
    beyond = select(apply("eq", x, 0), -math.inf, select(x < 0, math.nan, x))
    return select((x > 0) & (x < math.inf), y, beyond)


def _log1p(x: Expr) -> Expr:
    """`log(1 + x)`, plus a correction for the rounding error of `1 + x`."""
    rounded = 1 + x
    y = _log(rounded)
    corrected = select((x > -1) & (x < 1), y + (x - (rounded - 1)) / rounded, y)
    return select(apply("eq", rounded, 1), x, corrected)


def _sine(op: str, x: Expr) -> Expr:
    """A polynomial in the distance to the function's nearest zero, which is found in float64.

    That is accurate up to `SINE_REACH`. The result is `op(x, approximation)`, so that
    `arithmetic.py` can call the C library for a larger `x`.
    """
    wide, rounder, shift = cast(x, "float64"), 1.5 * 2**23, 0.5 * (op == "cos")
    shifted = (x * (1 / math.pi) + shift if shift else x * (1 / math.pi)) + rounder
    turns = cast(shifted - rounder - shift, "float64")
    r = cast(wide - turns * _PI[0] - turns * _PI[1], "float32")
    taylor = [(-1) ** n / math.factorial(2 * n + 1) for n in range(7)]
    sign = apply("shl", bitcast(shifted, "int32"), 31)
    near = bitcast(r * _polynomial(r * r, taylor), "int32")
    return Apply(op, "float32", (x, bitcast(apply("xor", near, sign), "float32")))


def _bits(x: Expr) -> Expr:
    return cast(bitcast(x, "uint16"), "uint32") if x.dtype in expr.HALVES else bitcast(x, "uint32")


def _round_off(bits: Expr, count: int) -> Expr:
    """Drop the lowest bits, rounding to nearest and ties to even."""
    return apply("shr", bits + ((1 << count - 1) - 1) + (apply("shr", bits, count) & 1), count)


def _to_bfloat16(x: Expr) -> Expr:
    bits = select(apply("ne", x, x), 0x7FC0, _round_off(_bits(x), 16))
    return bitcast(cast(bits, "uint16"), "bfloat16")


def _from_float16(x: Expr) -> Expr:
    magnitude = apply("shl", _bits(x) & 0x7FFF, 13)
    # Multiplying moves the exponent to its new bias, and normalizes a subnormal as well.
    finite = _bits(bitcast(magnitude, "float32") * 2.0**112)
    bits = select(magnitude >= 0x7C00 << 13, magnitude | 0x7F800000, finite)
    return bitcast(bits | apply("shl", _bits(x) & 0x8000, 16), "float32")


def _to_float16(x: Expr) -> Expr:
    size = apply("abs", x)
    normal = apply("min", _round_off(_bits(size) - (112 << 23), 13), 0x7C00)
    # Adding 0.5 rounds to a multiple of 2 ** -24, which is the spacing of subnormal float16s.
    subnormal = _bits(size + 0.5) - 0x3F000000
    bits = select(apply("ne", x, x), 0x7E00, select(size < 2.0**-14, subnormal, normal))
    return bitcast(cast(bits | (apply("shr", _bits(x), 16) & 0x8000), "uint16"), "float16")


_FUNCTIONS: dict[str, Callable[[Expr], Expr]] = {
    "exp": _exp,
    "log": _log,
    "log1p": _log1p,
    **{op: partial(_sine, op) for op in ("sin", "cos")},
    "erf": lambda x: _odd_ratio(x, 3.9, _ERF),
    "tanh": lambda x: _odd_ratio(x, 8.7, _TANH),
}
_CONVERSIONS: dict[tuple[str, str], Callable[[Expr], Expr]] = {
    ("float32", "bfloat16"): _to_bfloat16,
    ("float16", "float32"): _from_float16,
    ("float32", "float16"): _to_float16,
}


@lru_cache(maxsize=1024)
def expand(root: Expr, native_halves: tuple[str, ...]) -> Expr:
    """Replaces the functions and conversions that have no instruction with plain arithmetic."""
    done: dict[Expr, Expr] = {}
    for node in expr.walk(root):
        done[node] = node
        if isinstance(node, Apply):
            args = tuple(done[arg] for arg in node.args)
            source, done[node] = args[0].dtype, Apply(node.op, node.dtype, args)
            if node.op == "cast":
                native = source in native_halves or node.dtype in native_halves
                if (source, node.dtype) in _CONVERSIONS and not native:
                    done[node] = _CONVERSIONS[source, node.dtype](args[0])
            elif source in expr.HALVES and node.op != "bitcast":
                wide = apply(node.op, *map(expr.widen, node.args))
                done[node] = expand(cast(wide, node.dtype), native_halves)
            elif source == "float32" and node.op in _FUNCTIONS:
                done[node] = _FUNCTIONS[node.op](args[0])
    return done[root]
