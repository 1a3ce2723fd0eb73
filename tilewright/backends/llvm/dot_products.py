"""The instructions that add a few products of narrow operands to each 32-bit lane.

Each equals `sums[lane] += a[0] * b[lane, 0] + a[1] * b[lane, 1] + ...`, for 8-bit integers or for
bfloat16, and is used wherever a vectorized loop's store has exactly that form. So is
`expr.byte_products`, in which `a` is int8 and each lane of `b` is a word of four bytes.

AArch64's matrix instructions take two rows of `a` and two columns of `b`. For as long as a loop
adds to a tile with them, each two rows of the tile trade halves of their vectors: the first then
holds the left two columns of both rows, and the second the right two.
"""

from collections.abc import Generator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial, reduce
from itertools import cycle, product

from tilewright.backends.llvm import types as t
from tilewright.backends.llvm.builder import Builder
from tilewright.backends.llvm.memory import Lanes, Memory
from tilewright.backends.llvm.types import Value
from tilewright.dialects import symbolic as sym
from tilewright.dialects.tir import Expr, For, Load, Prefetch, Store, expr
from tilewright.target import DotProduct, Target

_PMADDWD = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}
_PMADDUBSW = {4: "ssse3.pmadd.ub.sw.128", 8: "avx2.pmadd.ub.sw", 16: "avx512.pmaddubs.w.512"}
_FUSED = {"uint8": "avx512.vpdpbusd", "int16": "avx512.vpdpwssd", "bfloat16": "avx512bf16.dpbf16ps"}
# AArch64's, by the type of `a` and the number of its rows.
_NEON = {
    ("int8", 1): "sdot.v4i32.v16i8",
    ("uint8", 1): "usdot.v4i32.v16i8",
    ("bfloat16", 1): "bfdot.v4f32.v8bf16",
    ("int8", 2): "smmla.v4i32.v16i8",
    ("uint8", 2): "usmmla.v4i32.v16i8",
    ("bfloat16", 2): "bfmmla",
}


@dataclass(frozen=True)
class Match:
    instruction: DotProduct
    steps: tuple[tuple[Load, Load], ...]
    """For each use of the instruction, the first element of `a` and of `b`."""


def _match_words(sums: Load, value: Expr, lane: str, dot: DotProduct) -> Match | None:
    loads = expr.loads(value)
    scalars, words = ([x for x in loads if x.dtype == dtype] for dtype in ("int8", "int32"))
    if (dot.weights, dot.terms) != ("int8", 4) or not words or len(scalars) != 4 * len(words):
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


def _match_terms(sums: Load, value: Expr, lane: str, dot: DotProduct) -> Match | None:
    if len(loads := expr.loads(value)) != 2 * dot.terms:
        return None
    pairs = list(zip(loads[::2], loads[1::2], strict=True))
    consecutive = all(
        x.buffer == first.buffer and x.offset == first.offset + n
        for n, pair in enumerate(pairs)
        for x, first in zip(pair, pairs[0], strict=True)
    )
    a, b = sorted(pairs[0], key=lambda x: lane in sym.variables(x.offset))
    steps = [sym.stride(x.offset, lane) for x in (sums, a, b)]
    if (a.dtype, b.dtype) != (dot.dtype, dot.weights) or steps != [1, 0, dot.terms]:
        return None
    products = [expr.product(x, y, dot.total) for x, y in pairs]
    fits = consecutive and value is expr.total(products, dot.saturates)
    return Match(dot, ((a, b),)) if fits else None


@lru_cache(maxsize=256)
def match(sums: Load, value: Expr, lane: str, target: Target) -> Match | None:
    """How an instruction can add `value` to the sums, if one can."""
    if any(x.where or x.children for x in expr.loads(value)):
        return None
    found = (
        form(sums, value, lane, dot)
        for dot in target.dot_products
        if dot.total == sums.dtype
        for form in (_match_words, _match_terms)
    )
    return next(filter(None, found), None)


def _half(b: Builder, x: Value, index: int) -> Value:
    size = x.lanes // 2
    return b.shuffle(x, x, tuple(range(index * size, (index + 1) * size)))


def _factor_type(dtype: str, count: int) -> t.Type:
    return t.vector_type(t.BFLOAT, count) if dtype == "bfloat16" else t.value_type(dtype, count)


def _emit(b: Builder, dot: DotProduct, operands: Sequence[Value], target: Target) -> Value:
    """The operands are the sums, and then a factor of each type for each step."""
    sums, *factors = operands
    lanes, wide = sums.lanes, sums.type
    if lanes > (16 if "avx512bw" in target.features else 8 if "avx2" in target.features else 4):
        low, high = (_emit(b, dot, [_half(b, x, n) for x in operands], target) for n in range(2))
        return b.shuffle(low, high, tuple(range(lanes)))
    kinds = cycle(_factor_type(x, dot.terms * lanes // dot.rows) for x in (dot.dtype, dot.weights))
    factors = [b.cast("bitcast", x, kind) for x, kind in zip(factors, kinds, strict=False)]
    steps = list(zip(factors[::2], factors[1::2], strict=True))
    shorts = t.value_type("int16", 2 * lanes)
    if dot.saturates:
        pairs = (b.call(f"llvm.x86.{_PMADDUBSW[lanes]}", shorts, *step) for step in steps)
        both = reduce(partial(b.binary, "add"), pairs), t.constant(1, "int16", 2 * lanes)
        return b.binary("add", sums, b.call(f"llvm.x86.{_PMADDWD[lanes]}", wide, *both))
    for x, y in steps:
        if target.architecture == "aarch64":
            sums = b.call(f"llvm.aarch64.neon.{_NEON[dot.dtype, dot.rows]}", wide, sums, x, y)
        elif dot.dtype == "int16" and not dot.fused:
            widened = y if dot.wide else b.cast("sext", y, shorts)
            sums = b.binary("add", sums, b.call(f"llvm.x86.{_PMADDWD[lanes]}", wide, x, widened))
        else:
            sums = b.call(f"llvm.x86.{_FUSED[dot.dtype]}.{32 * lanes}", wide, sums, x, y)
    return sums


@dataclass(frozen=True)
class _PairedTile:
    sums: Load
    row: str
    """The unrolled loop over its rows."""
    rows: int
    """How many of them are in pairs."""


def _paired_tile(loop: For, target: Target) -> _PairedTile | None:
    """The tile of sums, if a loop does nothing but add to all of it with a matrix instruction."""
    nest = [loop]
    while len(body := [x for x in nest[-1].body if not isinstance(x, Prefetch)]) == 1:
        if not isinstance(body[0], For):
            break
        nest.append(body[0])
    store, lane = body[0] if len(body) == 1 else None, nest[-1]
    if not isinstance(store, Store) or store.combiner != "add" or store.buffer.scope != "local":
        return None
    if (lane.kind, lane.extent, lane.lanes) != ("vectorized", 4, 4):
        return None
    found = match(store.target, store.value, lane.name, target)
    if not found or found.instruction.rows == 1:
        return None
    unrolled = {
        x.name: x.extent for x in nest if x.kind == "unrolled" and isinstance(x.extent, int)
    }
    *outer, row, column = (0, *expr.dims_of(store.target))
    name, width = sym.name_of(row), store.buffer.shape[-1]
    if name not in unrolled or name in sym.variables(found.steps[0][1].offset, column):
        return None
    vector = sym.name_of(sym.exact_quotient(column - sym.var(lane.name), 4) or 0)
    whole = column == (4 * sym.var(vector) if vector else 0) + sym.var(lane.name)
    if not whole or width != 4 * (unrolled.get(vector, 0) if vector else 1) or any(outer):
        return None
    return _PairedTile(store.target, name, unrolled[name] // 2 * 2)


class DotProducts:
    def __init__(self, memory: Memory) -> None:
        self.memory, self.indices, self.target = memory, memory.indices, memory.target
        self._totals = {dot.total for dot in self.target.dot_products}
        self._has_pairs = any(dot.rows > 1 for dot in self.target.dot_products)
        self._paired: _PairedTile | None = None

    @contextmanager
    def pairing_rows(self, loop: For) -> Generator[None]:
        """Around a serial loop, which may be the reduction of a matrix instruction."""
        tile = self._has_pairs and not self._paired and _paired_tile(loop, self.target)
        if tile:
            self._paired = tile
            self._trade_halves(tile)
        yield
        if tile:
            self._trade_halves(tile)
            self._paired = None

    def _trade_halves(self, tile: _PairedTile) -> None:
        b, buffer, lanes = self.indices.builder, tile.sums.buffer, Lanes("%half", 4)
        zeros, width = (0,) * (len(buffer.shape) - 2), sym.constant_term(buffer.shape[-1])
        for row, left in product(range(0, tile.rows, 2), range(0, width, 4)):
            pair = [Load(buffer, (*zeros, row + n, left + sym.var(lanes.name)), ()) for n in (0, 1)]
            first, second = (self.memory.load(x, (), lanes) for x in pair)
            for x, order in zip(pair, [(0, 1, 4, 5), (2, 3, 6, 7)], strict=True):
                self.memory.write(x, None, b.shuffle(first, second, order), lanes)

    def _by_matrix(self, found: Match, sums: Value, lanes: Lanes) -> Value:
        b, ((scalars, vector),), tile = self.indices.builder, found.steps, self._paired
        columns = self.memory.whole(vector, t.vector_type(t.I64, sums.lanes), lanes)

        def add(rows: Value, half: int) -> Value:
            return _emit(b, found.instruction, [sums, rows, _half(b, columns, half)], self.target)

        if tile and (row := self.indices.unrolled[tile.row]) < tile.rows:
            rows = t.zeros(t.vector_type(t.I64, 2))
            for self.indices.unrolled[tile.row] in (row & ~1, row | 1):
                terms = self.memory.whole(scalars, t.I64, lanes)
                rows = b.insert(rows, terms, self.indices.unrolled[tile.row] % 2)
            self.indices.unrolled[tile.row] = row
            return add(rows, row % 2)
        # A row with no partner is taken twice, and half of each result is kept.
        twice = b.broadcast(self.memory.whole(scalars, t.I64, lanes), 2)
        return b.shuffle(add(twice, 0), add(twice, 1), (0, 1, 6, 7))

    def added(self, store: Store, lanes: Lanes) -> Value | None:
        """The store's new sums, if one of the target's instructions computes them."""
        b, count, memory = self.indices.builder, lanes.width, self.memory
        if store.combiner != "add" or store.buffer.dtype not in self._totals:
            return None
        if count < 4 or count & count - 1 or lanes.active:
            return None
        if not (found := match(store.target, store.value, lanes.name, self.target)):
            return None
        if (dot := found.instruction).rows > 1:
            is_one = count == 4  # `-vector-width` may ask for several registers.
            sums = memory.load(store.target, (), lanes)
            return self._by_matrix(found, sums, lanes) if is_one else None
        kind, operands = _factor_type(dot.weights, count * dot.terms), list[Value]()
        for scalars, vector in found.steps:
            repeated = b.broadcast(memory.whole(scalars, t.I32, lanes), count)
            if vector.dtype == dot.weights:
                operands += repeated, memory.whole(vector, kind, lanes)
            else:
                operands += memory.load(vector, (), lanes), repeated
        return _emit(b, dot, [memory.load(store.target, (), lanes), *operands], self.target)
