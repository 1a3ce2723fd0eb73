"""The integer instructions that add a few products to each 32-bit lane.

Each equals `sums[lane] += a[0] * b[lane, 0] + a[1] * b[lane, 1] + ...`, with int8 for `b`, and is
used wherever a vectorized loop's store has exactly that form.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from llvmlite import ir

from tilewright.backends.llvm import types as t
from tilewright.dialects import symbolic as sym
from tilewright.dialects.tir import Load, Store, expr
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
def match(store: Store, lane: str, target: Target) -> Match | None:
    if store.combiner != "add" or store.buffer.dtype != "int32":
        return None
    loads = expr.loads(store.value)
    for dot in target.dot_products:
        if len(loads) != 2 * dot.terms or any(x.where or x.children for x in loads):
            continue
        (a, b), pairs = loads[:2], list(zip(loads[::2], loads[1::2], strict=True))
        steps = [sym.stride(x.offset, lane) for x in (store.target, a, b)]
        consecutive = all(
            x.buffer == first.buffer and x.offset == first.offset + n
            for n, pair in enumerate(pairs)
            for x, first in zip(pair, (a, b), strict=True)
        )
        if (a.dtype, b.dtype) == (dot.dtype, "int8") and consecutive and steps == [1, 0, dot.terms]:
            products = [expr.product(x, y, "int32") for x, y in pairs]
            if store.value is expr.total(products, dot.saturates):
                return Match(dot, a, b)
    return None


def _half(b: t.Builder, x: ir.Value, index: int) -> ir.Value:
    size = t.lanes_of(x) // 2
    return b.shuffle_vector(x, x, t.vector_of(tuple(range(index * size, (index + 1) * size))))


def emit(b: t.Builder, dot: DotProduct, operands: Sequence[ir.Value], target: Target) -> ir.Value:
    """The operands are the sums, `a` repeated as one 32-bit word in each lane, and `b`'s bytes."""
    sums, words, weights = operands
    lanes = t.lanes_of(sums)
    if lanes > (16 if "avx512bw" in target.features else 8 if "avx2" in target.features else 4):
        halves = [emit(b, dot, [_half(b, x, n) for x in operands], target) for n in range(2)]
        return b.shuffle_vector(*halves, t.vector_of(tuple(range(lanes))))
    a, wide = b.bitcast(words, t.value_type(dot.dtype, t.lanes_of(weights))), t.type_of(sums)
    shorts = t.value_type("int16", 2 * lanes)
    if dot.saturates:
        pairs = t.call(b, f"llvm.x86.{_PMADDUBSW[lanes]}", shorts, a, weights)
        ones = t.constant(1, "int16", 2 * lanes)
        return b.add(sums, t.call(b, f"llvm.x86.{_PMADDWD[lanes]}", wide, pairs, ones))
    if dot.dtype == "int16":
        return b.add(
            sums, t.call(b, f"llvm.x86.{_PMADDWD[lanes]}", wide, a, b.sext(weights, shorts))
        )
    if dot.dtype == "uint8":
        return t.call(b, f"llvm.x86.avx512.vpdpbusd.{32 * lanes}", wide, sums, a, weights)
    return t.call(b, "llvm.aarch64.neon.sdot.v4i32.v16i8", wide, sums, a, weights)
