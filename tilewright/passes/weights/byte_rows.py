"""An integer product with block-quantized weights, for rows that may be rounded to 8 bits.

One kernel rounds each *group* of 16 or 32 terms of a row to int8, with a scale of its own. The
product then takes the weights a group at a time. It unpacks them into registers, where they stay
while the rows pass by. For each row, dot-product instructions sum the group exactly, and that sum
is scaled and added to the row's total. So one row streams the packed weights in order, many rows
share the cost of unpacking, and a row's result is the same among any number of others.
"""

# Blocks are written as lambdas of their indices, and a lambda's parameters cannot be annotated.
# pyright: reportUnknownLambdaType=false, reportUnknownArgumentType=false

from collections.abc import Callable, Generator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from tilewright.dialects import symbolic as sym
from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir import (
    Buffer,
    Const,
    Expr,
    Kernel,
    KernelBuilder,
    Load,
    Prefetch,
    Store,
    expr,
)
from tilewright.passes.algorithms.replacement import each_lane
from tilewright.passes.cpu.prefetch import page_streams, spread
from tilewright.passes.graph.merging import with_parameters
from tilewright.passes.weights.block_weights import BlockWeight, packing
from tilewright.target import DotProduct, Target

# The most terms in a group. Unpacked, they take eight registers for each vector of columns.
_GROUP = 32
# The most rows in a task. Their totals stay in the first-level cache.
_TASK_ROWS = 64
# Rows that are rounded together, so that they fill whole cache lines of each result.
_ROUNDED_ROWS = 16
# A fused instruction waits for the one before it, so several rows take turns.
_ROWS_AT_ONCE = 4
_PANEL_VECTORS = 2
_LARGEST_CODE = 127
# Adding this rounds a small float to an integer, which the sum's low bits then hold.
_ROUNDER = 1.5 * 2**23
_FLOAT = np.finfo(np.float32)


@dataclass(frozen=True)
class Plan:
    w: BlockWeight
    rows: Dim
    dot: DotProduct
    lanes: int
    vectors: int
    """How many vectors of columns have their weights in registers at once."""
    streams: int
    """From how many pages at once the weights are fetched."""

    @property
    def terms(self) -> int:
        return min(self.w.block, _GROUP)

    @property
    def groups(self) -> int:
        return sym.ceildiv(self.w.depth, self.terms)

    @property
    def fields(self) -> int:
        """Codes in a byte."""
        return 8 // self.w.bits

    @property
    def shift(self) -> int:
        """What is taken from each code to make it fit an instruction for signed bytes."""
        return 128 if self.w.bits == 8 and self.dot.dtype == "int8" else 0

    @property
    def common_zero(self) -> int | None:
        """The zero point, if all blocks have the same small integer."""
        zero = self.w.zero
        return int(zero.value) if isinstance(zero, Const) and zero.value in range(256) else None

    def packing(self, sources: Sequence[Buffer], scale_dtype: str) -> Kernel:
        """The same bits of a word's four bytes hold four consecutive terms."""
        order = [field * 4 + byte for byte in range(4) for field in range(self.fields)]
        return packing(self.w, sources, _PANEL_VECTORS * self.lanes, order, scale_dtype)

    def rounding(self, source: Buffer, factor: Callable[[Dim, Dim], Expr]) -> Kernel:
        """The kernel that makes each group's codes, its scale, and its *offset*.

        The offset is minus the sum of the codes, times the weights' zero point if they have just
        one. A NaN or an infinity becomes its group's scale, and so reaches the row's results.
        """
        k, shape = KernelBuilder([source]), (self.groups, self.rows)
        codes = Buffer("codes", "int8", (*shape, self.terms))
        scales, offsets = Buffer("scales", "float32", shape), Buffer("offsets", "int32", shape)
        zero = 1 if self.common_zero is None else self.common_zero - self.shift
        tasks = sym.ceildiv(self.rows, _ROUNDED_ROWS), self.groups
        with k.loop("task", sym.product(tasks), "parallel") as task:
            tile, group = sym.unflatten(task, tasks, k.ranges)
            first = tile * _ROUNDED_ROWS
            count = sym.minimum(_ROUNDED_ROWS, self.rows - first, k.ranges)

            def value(row: Dim, term: Dim) -> Expr:
                x = factor(first + row, group * self.terms + term)
                return expr.substitute(x, {name: sym.var(name) for name in k.ranges}, k.ranges)

            @contextmanager
            def each_term(into: Buffer) -> Generator[tuple[Dim, Dim]]:
                with k.loop("row", count) as row:
                    k.store(into, [row], expr.const(0, "int32"))
                    with k.loop("term", self.terms, "vectorized", self.terms) as term:
                        yield row, term

            # Each step has a loop of its own, so that the CPU works on several rows at once.
            peaks, totals = (k.alloc(x, "int32", [_ROUNDED_ROWS]) for x in ("peaks", "totals"))
            with each_term(peaks) as (row, term):
                # As integers, magnitudes keep their order, and NaN is the greatest.
                k.store(peaks, [row], expr.bitcast(value(row, term), "int32") & 0x7FFFFFFF, "max")
            inverses = k.alloc("inverses", "float32", [_ROUNDED_ROWS])
            with k.loop("row", count) as row:
                peak = expr.bitcast(peaks[row], "float32")
                bounded = expr.clamp(peak, float(_FLOAT.tiny) * _LARGEST_CODE, float(_FLOAT.max))
                k.store(inverses, [row], _LARGEST_CODE / bounded)
                k.store(scales, (group, first + row), peak * (1 / _LARGEST_CODE))
            with each_term(totals) as (row, term):
                scaled = expr.clamp(value(row, term) * inverses[row], -_LARGEST_CODE, _LARGEST_CODE)
                code = expr.bitcast(scaled + _ROUNDER, "int32") - int(
                    np.float32(_ROUNDER).view("i")
                )
                k.store(codes, (group, first + row, term), code)
                k.store(totals, [row], code, "add")
            with k.loop("row", count) as row:
                k.store(offsets, (group, first + row), totals[row] * -zero)
        return with_parameters("round_rows", [source], [codes, scales, offsets], k.body)

    def _unpacked(self, k: KernelBuilder, word: Callable[[Dim, Dim], Expr]) -> Buffer:
        """A group's weights as words of four whole bytes, from `word(index, column)`."""
        steps, bits = self.terms // 4, self.w.bits
        unpacked = k.alloc("unpacked", "int32", (steps, self.vectors * self.lanes))
        with (
            k.loop("word", steps // self.fields, "unrolled") as index,
            each_lane(k, unpacked.shape[1], self.lanes, "unrolled") as column,
        ):
            for field in range(self.fields):
                value = expr.apply("shr", word(index, column), field * bits)
                value = expr.apply("xor", value, self.shift * 0x01010101) if self.shift else value
                at = index * self.fields + field, column
                k.store(unpacked, at, value & ((1 << bits) - 1) * 0x01010101)
        return unpacked

    def _add_dots(
        self, k: KernelBuilder, dots: Buffer, code: Callable[[Dim, Dim], Expr], unpacked: Buffer
    ) -> None:
        """Adds a group's sums for some rows, which have `code(row, term)`."""
        steps = self.terms // 4
        # An instruction that makes 16-bit sums widens them only once for the whole group.
        span = 1 if self.dot.fused else steps
        with (
            k.loop("step", steps // span, "unrolled") as step,
            self._tile(k, dots) as (row, column),
        ):
            scalars = [code(row, step * span * 4 + n) for n in range(span * 4)]
            words = [unpacked[step * span + n, column] for n in range(span)]
            value = expr.byte_products(scalars, words, self.dot.dtype == "int8", self.dot.saturates)
            k.store(dots, (row, column), value, "add")

    @contextmanager
    def _tile(self, k: KernelBuilder, tile: Buffer) -> Generator[tuple[Dim, Dim]]:
        with (
            k.loop("row", tile.shape[0], "unrolled") as row,
            each_lane(k, tile.shape[1], self.lanes, "unrolled") as column,
        ):
            yield row, column

    def _add_group(
        self,
        k: KernelBuilder,
        buffers: Sequence[Buffer],
        sums: Buffer,
        rows: tuple[Dim, Dim],
        place: tuple[Dim, Dim, Dim],
    ) -> None:
        """For the `rows` (the first, and their count) at a panel, a group and a first column."""
        words, *factors, codes, scales, offsets = buffers
        (first, count), (panel, group, left) = rows, place
        start, block = group * self.terms // self.w.per_word, group * self.terms // self.w.block
        unpacked = self._unpacked(k, lambda n, column: words[panel, start + n, left + column])
        width = unpacked.shape[1]
        held = k.alloc("factors", "float32", (2, width))
        with each_lane(k, width, self.lanes, "unrolled") as column:
            scale, *zero = (x[panel, block, left + column] for x in factors)
            k.store(held, (0, column), scale)
            if self.common_zero is None:
                k.store(held, (1, column), (zero[0] if zero else self.w.zero) - self.shift)

        def add_rows(top: Dim, height: int) -> None:
            dots, base = k.alloc("dots", "int32", (height, width)), first + top
            with self._tile(k, dots) as (row, column):
                offset = (
                    expr.const(0, "int32")
                    if self.common_zero is None
                    else offsets[group, base + row]
                )
                k.store(dots, (row, column), offset)
            self._add_dots(k, dots, lambda row, term: codes[group, base + row, term], unpacked)
            with self._tile(k, dots) as (row, column):
                value = expr.cast(dots[row, column], "float32")
                if self.common_zero is None:
                    value += held[1, column] * expr.cast(offsets[group, base + row], "float32")
                value = value * held[0, column] * scales[group, base + row]
                k.store(sums, (top + row, left + column), value, "add")

        together = _ROWS_AT_ONCE if self.dot.fused else 1
        with k.loop("rows", count // together) as tile:
            add_rows(tile * together, together)
        with k.loop("rest", count % together) as row:
            add_rows(count // together * together + row, 1)

    def write(
        self,
        k: KernelBuilder,
        packed: Sequence[Buffer],
        rounded: Sequence[Buffer],
        finish: Callable[[Dim, Dim, Expr], Store],
    ) -> None:
        """The product of what `packing` and `rounding` made."""
        words, scales, *_ = packed
        panels, width, held = words.shape[0], _PANEL_VECTORS * self.lanes, self.vectors * self.lanes
        # Tasks have about equally many rows: 65 run as 36 + 29.
        chunks = sym.ceildiv(self.rows, _TASK_ROWS)
        height = sym.ceildiv(self.rows, sym.maximum(chunks, 1) * _ROWS_AT_ONCE) * _ROWS_AT_ONCE
        height = sym.minimum(height, _TASK_ROWS)
        with k.loop("task", chunks * panels, "parallel") as task:
            chunk, panel = sym.unflatten(task, (chunks, panels), k.ranges)
            first = chunk * height
            count = sym.minimum(height, self.rows - first, k.ranges)
            # Rounding the rows to bytes loses far more than four times the usual additions do.
            running = expr.total_dtype("float32", self.groups // 4)
            sums = k.alloc("sums", running, (_TASK_ROWS, width))
            with k.loop("row", count) as row, each_lane(k, width, self.lanes, "unrolled") as column:
                k.store(sums, (row, column), expr.const(0, running))
            with k.loop("group", self.groups) as group:
                run = self.terms // self.w.per_word
                position = (panel * words.shape[1] + group * run) * width
                k.body += spread(words, position, run * width, self.streams)
                ahead = panel + 1, group * self.terms // self.w.block, 0
                k.body.append(Prefetch(scales, Load(scales, ahead, ()).offset, level=1))
                with k.loops([width // held]) as (part,):
                    place = panel, group, part * held
                    self._add_group(k, [*packed, *rounded], sums, (first, count), place)
            k.stores(
                (count, sym.minimum(width, self.w.columns - panel * width, k.ranges)),
                lambda row, n: finish(
                    first + row, panel * width + n, expr.cast(sums[row, n], "float32")
                ),
            )


def plan(w: BlockWeight, rows: Dim, target: Target) -> Plan | None:
    """None if the target has no instruction that is exact for these weights."""
    # A 16-bit sum takes half of a group's terms.
    in_16_bits = _GROUP // 2 * ((1 << w.bits) - 1) * (_LARGEST_CODE + 1) < 1 << 15
    fours = (x for x in target.dot_products_of("int8") if x.terms == 4)
    exact = (x for x in fours if in_16_bits or not x.saturates)
    if not (dot := next(exact, None)):
        return None
    # The unpacked weights may take half of the registers.
    vectors = target.registers // 2 // (_GROUP // 4)
    return Plan(w, rows, dot, target.lanes("float32"), vectors, page_streams(target))
