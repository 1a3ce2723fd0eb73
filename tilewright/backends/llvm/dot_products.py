"""The integer instructions that add a few products to each 32-bit lane.

Each equals `sums[lane] += a[0] * b[lane, 0] + a[1] * b[lane, 1] + ...`, with int8 for `b`, and is
used wherever a vectorized loop's store has exactly that form.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from tilewright.backends.llvm import types as t
from tilewright.backends.llvm.builder import Builder
from tilewright.backends.llvm.types import Value
from tilewright.dialects import symbolic as sym
from tilewright.dialects.tir import Expr, Load, expr
from tilewright.target import DotProduct, Target

_PMADDWD = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}
_PMADDUBSW = {4: "ssse3.pmadd.ub.sw.128", 8: "avx2.pmadd.ub.sw", 16: "avx512.pmaddubs.w.512"}


@dataclass(frozen=True)
class Match:
    instruction: DotProduct
    a: Load
    b: Load
    """The first element of each operand."""


@lru_cache(maxsize=256)
def match(sums: Load, value: Expr, lane: str, target: Target) -> Match | None:
    """How an instruction can add `value` to int32 sums, if one can."""
    loads = expr.loads(value)
    for dot in target.dot_products:
        if len(loads) != 2 * dot.terms or any(x.where or x.children for x in loads):
            continue
        (a, b), pairs = loads[:2], list(zip(loads[::2], loads[1::2], strict=True))
        steps = [sym.stride(x.offset, lane) for x in (sums, a, b)]
        consecutive = all(
            x.buffer == first.buffer and x.offset == first.offset + n
            for n, pair in enumerate(pairs)
            for x, first in zip(pair, (a, b), strict=True)
        )
        if (a.dtype, b.dtype) == (dot.dtype, "int8") and consecutive and steps == [1, 0, dot.terms]:
            products = [expr.product(x, y, "int32") for x, y in pairs]
            if value is expr.total(products, dot.saturates):
                return Match(dot, a, b)
    return None


def _half(b: Builder, x: Value, index: int) -> Value:
    size = x.lanes // 2
    return b.shuffle(x, x, tuple(range(index * size, (index + 1) * size)))


def emit(b: Builder, dot: DotProduct, operands: Sequence[Value], target: Target) -> Value:
    """The operands are the sums, `a` repeated as one 32-bit word in each lane, and `b`'s bytes."""
    sums, words, weights = operands
    lanes, wide = sums.lanes, sums.type
    if lanes > (16 if "avx512bw" in target.features else 8 if "avx2" in target.features else 4):
        low, high = (emit(b, dot, [_half(b, x, n) for x in operands], target) for n in range(2))
        return b.shuffle(low, high, tuple(range(lanes)))
    a = b.cast("bitcast", words, t.value_type(dot.dtype, weights.lanes))
    shorts = t.value_type("int16", 2 * lanes)
    if dot.saturates:
        pairs = b.call(f"llvm.x86.{_PMADDUBSW[lanes]}", shorts, a, weights)
        ones = t.constant(1, "int16", 2 * lanes)
        return b.binary("add", sums, b.call(f"llvm.x86.{_PMADDWD[lanes]}", wide, pairs, ones))
    if dot.dtype == "int16":
        widened = b.cast("sext", weights, shorts)
        return b.binary("add", sums, b.call(f"llvm.x86.{_PMADDWD[lanes]}", wide, a, widened))
    if dot.dtype == "uint8":
        return b.call(f"llvm.x86.avx512.vpdpbusd.{32 * lanes}", wide, sums, a, weights)
    return b.call("llvm.aarch64.neon.sdot.v4i32.v16i8", wide, sums, a, weights)
