"""Recognizes weights of 2, 4 or 8 bits with a scale for each block, and packs them for a CPU."""

# Blocks are written as lambdas of their indices, and a lambda's parameters cannot be annotated.
# pyright: reportUnknownLambdaType=false, reportUnknownArgumentType=false

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from tilewright import dtypes
from tilewright.dialects import symbolic as sym
from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir import Apply, Buffer, Const, Expr, Kernel, KernelBuilder, Load, expr
from tilewright.passes.graph.merging import with_parameters

_BLOCKS = (128, 64, 32, 16)


@dataclass(frozen=True)
class BlockWeight:
    """`(codes - zero) * scale`, at the indices `%k` and `%n`."""

    codes: Expr
    zero: Expr
    scale: Expr
    bits: int
    block: int
    depth: int
    columns: int

    @property
    def per_word(self) -> int:
        return 32 // self.bits

    @property
    def blocks(self) -> int:
        return sym.ceildiv(self.depth, self.block)

    @property
    def factors(self) -> dict[str, Expr]:
        """What is stored for each block: a scale, and a zero point unless there is just one."""
        zeros = {} if isinstance(self.zero, Const) else {"zeros": self.zero}
        return {"scales": self.scale, **zeros}


def _span(integers: Expr) -> tuple[int, int] | None:
    """The least value that some narrow integers can have, and their bits."""
    match integers:
        case Load(dtype="int8" | "uint8" as dtype):
            return -128 * (dtype == "int8"), 8
        case Apply("and", _, (_, Const(value=3 | 15 as mask))):
            return 0, int(mask).bit_length()
        case Apply("sub", "int32", (Apply("xor", _, (x, Const() as sign)), again)) if again is sign:
            bits = int(sign.value).bit_length()
            return (
                (-int(sign.value), bits) if _span(x) == (0, bits) and sign.value in (2, 8) else None
            )
        case Apply("cast", dtype, (x,)) if dtype in dtypes.INTEGERS and (span := _span(x)):
            limits, (low, bits) = np.iinfo(dtype), span
            return span if limits.min <= low and low + (1 << bits) - 1 <= limits.max else None
        case _:
            return None


def dequantization(value: Expr) -> tuple[Expr, Expr, Expr, int] | None:
    """The unsigned `codes`, `zero` and `scale` of `(codes - zero) * scale`, and a code's bits."""
    match expr.uncast(value):
        case Apply("mul", "float32", (Apply("sub", _, (Apply("cast", _, (codes,)), zero)), scale)):
            pass
        case Apply("mul", "float32", (Apply("cast", _, (codes,)), scale)):
            zero = expr.const(0, "float32")
        case _:
            return None
    if not (span := _span(codes)):
        return None
    (low, bits), codes = span, expr.cast(codes, "int32")
    if low:
        zero = expr.const(zero.value - low, "float32") if isinstance(zero, Const) else zero - low
    return codes - low if low else codes, zero, scale, bits


def match_weight(value: Expr, depth: Dim, columns: Dim) -> BlockWeight | None:
    found = dequantization(value)
    if not found or not isinstance(depth, int) or not isinstance(columns, int):
        return None
    codes, zero, scale, bits = found
    for block in (n for n in _BLOCKS if n < 2 * max(depth, _BLOCKS[-1])):
        start, ranges = (
            sym.var("%block") * block,
            {"%block": sym.ceildiv(depth, block), "%within": block},
        )
        first, rest = ({"%k": k} for k in (start, start + sym.var("%within")))
        if all(
            expr.substitute(x, first, ranges) is expr.substitute(x, rest, ranges)
            for x in (zero, scale)
        ):
            return BlockWeight(codes, zero, scale, bits, block, depth, columns)
    return None


def packing(
    w: BlockWeight,
    sources: Sequence[Buffer],
    width: int,
    order: Sequence[int],
    scale_dtype: str = "float32",
) -> Kernel:
    """Panels of words, of scales, and of zero points unless there is just one.

    A word holds consecutive terms of one column. `order` lists them from its lowest bits up.
    """
    k, panels = KernelBuilder(sources), sym.ceildiv(w.columns, width)

    def at(value: Expr, term: Dim, panel: Dim, lane: Dim) -> Expr:
        column = panel * width + lane
        value = expr.substitute(value, {"%k": term, "%n": column})
        return expr.guarded(value, [w.columns - 1 - column, w.depth - 1 - term])

    def word(panel: Dim, index: Dim, lane: Dim) -> Expr:
        codes = (at(w.codes, index * w.per_word + n, panel, lane) for n in order)
        shifted = (
            expr.apply("shl", expr.cast(x, "uint32"), n * w.bits) for n, x in enumerate(codes)
        )
        return reduce(Expr.__or__, shifted)

    outputs = [Buffer("words", "uint32", (panels, w.blocks * w.block // w.per_word, width))]
    k.block(outputs[0], word)
    for name, value in w.factors.items():
        dtype = scale_dtype if name == "scales" else "float32"
        outputs.append(Buffer(name, dtype, (panels, w.blocks, width)))
        k.block(outputs[-1], lambda p, b, lane, x=value: at(x, b * w.block, p, lane))
    return with_parameters("pack", sources, outputs, k.body)
