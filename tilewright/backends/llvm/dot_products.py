"""The integer instructions that add a few products to each 32-bit lane.

Each equals `sums[lane] += a[0] * b[lane, 0] + a[1] * b[lane, 1] + ...`, with int8 for `b`, and is
used wherever a vectorized loop's store has exactly that form. So is `expr.byte_products`, in which
`a` is int8 and each lane of `b` is a word of four bytes.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial, reduce
from itertools import cycle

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
    steps: tuple[tuple[Load, Load], ...]
    """For each use of the instruction, the first element of `a` and of `b`."""


def _match_words(sums: Load, value: Expr, lane: str, dot: DotProduct) -> Match | None:
    loads = expr.loads(value)
    scalars, words = ([x for x in loads if x.dtype == dtype] for dtype in ("int8", "int32"))
    if dot.terms != 4 or not words or len(scalars) != 4 * len(words):
        return None
    scalars.sort(key=lambda x: sym.constant_term(x.offset))
    a = scalars[0]
    consecutive = all(
        (x.buffer, x.offset) == (a.buffer, a.offset + n) for n, x in enumerate(scalars)
    )
    dense = all(sym.stride(x.offset, lane) == 1 for x in (sums, *words))
    if not consecutive or not dense or sym.stride(a.offset, lane) != 0:
        return None
    fits = value is expr.byte_products(scalars, words, dot.dtype == "int8", dot.saturates)
    return Match(dot, tuple(zip(scalars[::4], words, strict=True))) if fits else None


@lru_cache(maxsize=256)
def match(sums: Load, value: Expr, lane: str, target: Target) -> Match | None:
    """How an instruction can add `value` to int32 sums, if one can."""
    loads = expr.loads(value)
    if any(x.where or x.children for x in loads):
        return None
    for dot in target.dot_products:
        if found := _match_words(sums, value, lane, dot):
            return found
        if len(loads) != 2 * dot.terms:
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
                return Match(dot, ((a, b),))
    return None


def _half(b: Builder, x: Value, index: int) -> Value:
    size = x.lanes // 2
    return b.shuffle(x, x, tuple(range(index * size, (index + 1) * size)))


def emit(b: Builder, dot: DotProduct, operands: Sequence[Value], target: Target) -> Value:
    """The operands are the sums, and then a factor of `dot.dtype` and one of int8 for each step."""
    sums, *factors = operands
    lanes, wide = sums.lanes, sums.type
    if lanes > (16 if "avx512bw" in target.features else 8 if "avx2" in target.features else 4):
        low, high = (emit(b, dot, [_half(b, x, n) for x in operands], target) for n in range(2))
        return b.shuffle(low, high, tuple(range(lanes)))
    kinds = cycle(t.value_type(dtype, dot.terms * lanes) for dtype in (dot.dtype, "int8"))
    factors = [b.cast("bitcast", x, kind) for x, kind in zip(factors, kinds, strict=False)]
    steps = list(zip(factors[::2], factors[1::2], strict=True))
    shorts = t.value_type("int16", 2 * lanes)
    if dot.saturates:
        pairs = (b.call(f"llvm.x86.{_PMADDUBSW[lanes]}", shorts, *step) for step in steps)
        both = reduce(partial(b.binary, "add"), pairs), t.constant(1, "int16", 2 * lanes)
        return b.binary("add", sums, b.call(f"llvm.x86.{_PMADDWD[lanes]}", wide, *both))
    for x, y in steps:
        if dot.dtype == "int16":
            widened = b.cast("sext", y, shorts)
            sums = b.binary("add", sums, b.call(f"llvm.x86.{_PMADDWD[lanes]}", wide, x, widened))
        elif dot.dtype == "uint8":
            sums = b.call(f"llvm.x86.avx512.vpdpbusd.{32 * lanes}", wide, sums, x, y)
        else:
            sums = b.call("llvm.aarch64.neon.sdot.v4i32.v16i8", wide, sums, x, y)
    return sums
