"""Products with weights of 2, 4 or 8 bits that have a scale for each block along the sum.

The weights stay packed in 32-bit words, one word in each vector lane. With a few rows they
are unpacked in registers. With more, a panel is unpacked once into the thread's own memory.
A GPU unpacks in registers for one row, and for more it first unpacks the whole matrix.
If the model lets the rows be rounded to 8 bits, a CPU uses the integer product in `byte_rows.py`.
"""

# Blocks are written as lambdas of their indices, and a lambda's parameters cannot be annotated.
# pyright: reportUnknownLambdaType=false, reportUnknownArgumentType=false

from collections.abc import Callable, Generator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial, reduce

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from tilewright.dialects import relax
from tilewright.dialects import symbolic as sym
from tilewright.dialects.relax.kernels import Binding, stem
from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir import (
    Block,
    Buffer,
    Expr,
    Kernel,
    KernelBuilder,
    Load,
    Prefetch,
    Store,
    expr,
)
from tilewright.passes.algorithms.replacement import NewKernel, Replacement, each_lane, point_of
from tilewright.passes.cpu.costs import Problem, choose_tiles
from tilewright.passes.cpu.teams import tiles_in_a_small_task
from tilewright.passes.graph.merging import injective_block, with_parameters
from tilewright.passes.graph.rewriting import erase_dead, producer
from tilewright.passes.schedule.patterns import Contraction, match_contraction
from tilewright.passes.schedule.stages import Stage
from tilewright.passes.weights import byte_rows
from tilewright.passes.weights.block_weights import BlockWeight, match_weight, packing
from tilewright.passes.weights.narrowing import narrowest
from tilewright.target import Target, parse_target

# A tile of so many rows by a panel takes half of the registers. Unpacking adds half again to its
# instructions, so with more than a few tiles it is quicker to unpack once, into memory.
_TILE_ROWS, _FEW_ROWS = 4, 16
# Unpacking a panel takes as long as six rows' products, so a task's rows come in units of many
# more. With the most units, that is under 1% of its time.
_LEAST_ROWS, _MOST_UNITS = 24, 32


@dataclass(frozen=True)
class _Writer:
    k: KernelBuilder
    w: BlockWeight
    packed: Sequence[Buffer]
    rows: Dim
    lanes: int
    factor: Callable[[Dim, Dim], Expr]
    """The other operand at a row and a term, and 0 past the last term."""
    finish: Callable[[Dim, Dim, Expr], Store]

    def zero(self, *at: Dim) -> Expr:
        return self.packed[2][at] if len(self.packed) > 2 else self.w.zero

    def code(self, word: Expr, n: int, shifted: bool) -> Expr:
        """The nth code of a word, as a float.

        Without `shifted` the code is only masked, which saves a shift but leaves it 2 ** (n * bits)
        times too large. The highest code needs no mask, so it is always shifted.
        """
        bits, mask = self.w.bits, (1 << self.w.bits) - 1
        if n == self.w.per_word - 1:
            code = expr.apply("shr", word, n * bits)
        else:
            code = expr.apply("shr", word, n * bits) & mask if shifted else word & mask << n * bits
        return expr.cast(expr.cast(code, "int32"), "float32")

    @property
    def subtracts_first(self) -> bool:
        """Whether a few rows subtract the zero point from each code, and not once for a block.

        That is slower, but a zero point of 128 can dwarf the weights and so round their digits off.
        """
        return self.w.bits == 8

    def unscaled(self, word: Expr, n: int, zero: Expr) -> Expr:
        """What a few rows multiply for a word's `n`th code, times 2 ** its shift."""
        code, shift = self.code(word, n, shifted=False), n % (self.w.per_word - 1) * self.w.bits
        return code - zero * 2.0**shift if self.subtracts_first else code

    def columns(self, panel: Dim) -> Dim:
        width = self.packed[0].shape[-1]
        return sym.minimum(width, self.w.columns - panel * width, self.k.ranges)

    def _rows_and_totals(self, factors: Buffer, totals: Buffer) -> None:
        """The rows, shrunk to match codes that are not shifted, and their sum in each block."""
        w, rows = self.w, sym.minimum(self.rows, _FEW_ROWS)

        def shrunk(row: Dim, word: Dim, n: Dim) -> Expr:
            exponent = expr.cast(expr.index(127 - n % (w.per_word - 1) * w.bits), "int32")
            power = expr.bitcast(expr.apply("shl", exponent, 23), "float32")
            return self.factor(row, word * w.per_word + n) * power

        self.k.block(factors, shrunk, shape=(rows, *factors.shape[1:]))
        if self.subtracts_first:
            return
        self.k.block(
            totals,
            lambda row, block, n: self.factor(row, block * w.block + n),
            shape=(rows, w.blocks),
            over=[w.block],
        )

    def few_rows(self, factors: Buffer, totals: Buffer, height: int) -> None:
        """Tiles of `height` rows, which share each code while it is in a register."""
        k, w, (words, scales, *_) = self.k, self.w, self.packed
        (panels, _, width), count = words.shape, w.block // w.per_word
        tiles = sym.ceildiv(sym.minimum(self.rows, _FEW_ROWS), height) if height > 1 else 1
        # One row has too few sums to hide the time of adding to them, so it adds a word at once.
        span = 1 if height > 1 else w.per_word
        with k.loop("panel", panels, "parallel") as panel, k.loop("tile", tiles) as tile:
            running, top = expr.total_dtype("float32", w.block + w.blocks), tile * height

            def source(row: Dim) -> Dim:
                """The last tile is filled up by repeating the last row."""
                return sym.minimum(top + row, self.rows - 1) if height > 1 else 0

            sums = k.compute("sums", [height, width], lambda *_: expr.const(0, running))
            with k.loop("block", w.blocks) as block:
                part = k.alloc("part", "float32", [height, width])
                with self._tile(part) as at:
                    k.store(part, at, expr.const(0, "float32"))
                # A loop of its own, since several words at once would not fit in the registers.
                with k.loop("word", count) as n:
                    if height > 1:  # Each of the most tiles fetches its share of the next panel.
                        ahead = panel + 1, block * count + n, top * width // _FEW_ROWS
                        k.body.append(Prefetch(words, Load(words, ahead, ()).offset, level=2))
                    for first in range(0, w.per_word, span):
                        with self._tile(part) as (row, column):
                            word = words[panel, index := block * count + n, column]
                            zero = self.zero(panel, block, column)
                            terms = [
                                factors[source(row), index, m] * self.unscaled(word, m, zero)
                                for m in range(first, first + span)
                            ]
                            k.store(part, (row, column), expr.total(terms), "add")
                with self._tile(part) as (row, column):
                    own, centered = (panel, block, column), part[row, column]
                    if not self.subtracts_first:
                        centered -= self.zero(*own) * totals[source(row), block]
                    k.store(sums, (row, column), centered * scales[own], "add")
            k.stores(
                [sym.minimum(height, self.rows - top) if height > 1 else 1, self.columns(panel)],
                lambda row, n: self.finish(
                    top + row, panel * width + n, expr.cast(sums[row, n], "float32")
                ),
            )

    @contextmanager
    def _tile(self, tile: Buffer) -> Generator[tuple[Dim, Dim]]:
        with (
            self.k.loop("row", tile.shape[0], "unrolled") as row,
            each_lane(self.k, tile.shape[1], self.lanes, "unrolled") as column,
        ):
            yield row, column

    def many_rows(self) -> None:
        k, w, (words, scales, *_) = self.k, self.w, self.packed
        (panels, length, width), count = words.shape, w.block // w.per_word
        # Each task unpacks its panel, so the rows are cut up only if threads would be idle.
        units = tiles_in_a_small_task(sym.ceildiv(self.rows, _LEAST_ROWS), panels, _MOST_UNITS)
        tasks = sym.ceildiv(self.rows, height := units * _LEAST_ROWS), panels
        with k.loop("task", sym.product(tasks), "parallel") as task:
            chunk, panel = sym.unflatten(task, tasks, k.ranges)
            first = chunk * height
            rows = sym.minimum(height, self.rows - first, k.ranges)
            floats = k.alloc("floats", "float32", (length * w.per_word, width))
            with k.loop("word", length) as word, each_lane(k, width, self.lanes) as column:
                own = (panel, word // count, column)
                for n in range(w.per_word):
                    code = self.code(words[panel, word, column], n, shifted=True)
                    value = (code - self.zero(*own)) * scales[own]
                    k.store(floats, (word * w.per_word + n, column), value)
            sums = k.alloc("sums", "float32", (_MOST_UNITS * _LEAST_ROWS, width))
            k.block(
                sums,
                lambda row, n, term: self.factor(first + row, term) * floats[term, n],
                shape=(rows, width),
                over=[w.depth],
            )
            k.stores(
                (rows, self.columns(panel)),
                lambda row, n: self.finish(first + row, panel * width + n, sums[row, n]),
            )

    def write(self) -> None:
        k, w = self.k, self.w
        if not sym.nonnegative(self.rows - _FEW_ROWS - 1):
            length = self.packed[0].shape[1]
            factors = k.alloc("factors", "float32", (_FEW_ROWS, length, w.per_word))
            totals = k.alloc("totals", "float32", (_FEW_ROWS, w.blocks))
            with k.when(expr.test([_FEW_ROWS - self.rows])):
                self._rows_and_totals(factors, totals)
                with k.when(expr.test([self.rows - 1, 1 - self.rows])):
                    self.few_rows(factors, totals, 1)
                with k.when(expr.test([self.rows - 2])):
                    self.few_rows(factors, totals, _TILE_ROWS)
        with k.when(expr.test([self.rows - _FEW_ROWS - 1])):
            self.many_rows()


def _packing_for_gpu(w: BlockWeight, sources: Sequence[Buffer]) -> Kernel:
    """A word holds one term of neighbouring columns, so a vector of words lines up with the row."""
    k = KernelBuilder(sources)

    def word(group: Dim, term: Dim) -> Expr:
        def code(n: int) -> Expr:
            column = group * w.per_word + n
            value = expr.substitute(w.codes, {"%k": term, "%n": column})
            value = expr.guarded(value, [w.columns - 1 - column])
            return expr.apply("shl", expr.cast(value, "uint32"), n * w.bits)

        return reduce(Expr.__or__, map(code, range(w.per_word)))

    outputs = [Buffer("words", "uint32", (sym.ceildiv(w.columns, w.per_word), w.depth))]
    k.block(outputs[0], word)
    for name, value in w.factors.items():
        outputs.append(Buffer(name, "float32", (w.columns, w.blocks)))
        k.block(outputs[-1], lambda n, b, x=value: expr.substitute(x, {"%k": b * w.block, "%n": n}))
    return with_parameters("pack", sources, outputs, k.body)


def _unpacked_for_gpu(w: BlockWeight, packed: Sequence[Buffer], column: Dim, term: Dim) -> Expr:
    words, scales, *zeros = packed
    shift = expr.cast(expr.index(column % w.per_word * w.bits), "uint32")
    code = expr.apply("shr", words[column // w.per_word, term], shift) & (1 << w.bits) - 1
    # A GPU is slow to convert integers, so put the code in the low bits of the float 2 ** 23.
    value = expr.bitcast(code | 0x4B000000, "float32") - 2.0**23
    own = column, term // w.block
    return (value - (zeros[0][own] if zeros else w.zero)) * scales[own]


def _write_for_gpu(new: Replacement, c: Contraction, w: BlockWeight) -> None:
    """Unpack and multiply as two blocks. The schedule for one row inlines the first."""
    floats = new.k.alloc("floats", c.vector.dtype, (w.columns, w.depth))
    new.k.block(floats, partial(_unpacked_for_gpu, w, new.added))
    term = next(axis for axis in new.block.axes if axis.reduce)
    unpacked: dict[Expr, Expr] = {c.vector: Load(floats, (c.column.var, term.var), ())}
    new.keep_block(expr.replace_nodes(new.block.store.value, unpacked))


def _product(kernel: Kernel) -> tuple[Block, Contraction] | None:
    for block in (x for x in kernel.body if isinstance(x, Block)):
        c = match_contraction(stage := Stage(block))
        if c and not c.batch and len(stage.reduced) == 1 and c.vector.buffer.scope == "constant":
            return (block, c) if block.store.buffer.dtype == "float32" else None
    return None


@dataclass(frozen=True)
class _Rewritten:
    product: NewKernel
    packing: Kernel
    rounding: tuple[Kernel, int] | None
    """The kernel that rounds the rows to bytes, and their position among the old inputs."""

    def replace(
        self,
        call: relax.CallTirOp,
        source: relax.CallTirOp,
        kernels: relax.KernelTable,
        binding: Binding,
    ) -> None:
        """Products of the same rows get equal calls to round them, which `relax-cse` merges."""
        calls = [kernels.call(self.packing, source.inputs, binding)]
        if self.rounding:
            calls.append(kernels.call(self.rounding[0], [call.inputs[self.rounding[1]]], binding))
        self.product.replace(
            call, kernels, lambda b: [x for op in calls for x in b.add_op(op).outputs], binding
        )
        erase_dead(source, Rewriter.erase_op)


def _rewrite(
    kernel: Kernel, inputs: int, source: Kernel, exact_in: tuple[str, ...] | None, target: Target
) -> _Rewritten | None:
    """`exact_in` has the narrowest exact type of each input of `source`, if rows may be rounded."""
    found, filling = _product(kernel), injective_block(source)
    if not found or not filling or found[1].vector.where:
        return None
    (block, c), term = found, Stage(found[0]).reduced[0]
    value = expr.element_of(filling.store.target, filling.store.value, c.vector, block.ranges)
    value = expr.substitute(value, {term.name: sym.var("%k"), c.column.name: sym.var("%n")})
    if not (w := match_weight(value, term.extent, c.column.extent)):
        return None
    rows, lanes = sym.product(axis.extent for axis in c.rows), target.lanes("float32")
    sources, rounding = source.params[:-1], None

    def factor(row: Dim, index: Dim) -> Expr:
        value = expr.substitute(c.scalar, point_of(c.rows, row) | {term.name: index})
        return expr.widen(expr.guarded(value, [w.depth - 1 - index]))

    def finish(row: Dim, column: Dim, total: Expr) -> Store:
        return new.finish(point_of(c.rows, row) | {c.column.name: column}, total)

    may_round = exact_in and c.scalar.buffer in kernel.params[:inputs]
    if in_bytes := byte_rows.plan(w, rows, target) if may_round else None:
        scales = expr.uncast(w.scale)
        types = dict(zip(sources, exact_in or (), strict=True))
        pack = in_bytes.packing(
            sources, types[scales.buffer] if type(scales) is Load else "float32"
        )
        rounding = in_bytes.rounding(c.scalar.buffer, factor), kernel.params.index(c.scalar.buffer)
    elif target.gpu:
        pack = _packing_for_gpu(w, sources)
    else:
        tiles = choose_tiles(Problem(1, rows, w.columns, w.depth, "float32", 0, True), target)
        pack = packing(w, sources, max(tiles.vectors, 2) * lanes, range(w.per_word))
    outputs = pack.params[len(sources) :]
    packed = [replace(x, name=f"packed{n}", scope="constant") for n, x in enumerate(outputs)]
    outputs = rounding[0].params[1:] if rounding else ()
    rounded = [replace(x, name=f"rounded{n}") for n, x in enumerate(outputs)]
    new = Replacement(kernel, block, [*packed, *rounded])

    if in_bytes:
        in_bytes.write(new.k, packed, rounded, finish)
    elif target.gpu:
        _write_for_gpu(new, c, w)
    else:
        _Writer(new.k, w, packed, rows, lanes, factor, finish).write()
    return _Rewritten(new.done(f"{stem(kernel.name)}_{w.bits}bit", inputs), pack, rounding)


@dataclass(frozen=True)
class UnpackInRegisters(ModulePass):
    """Has a product read block-quantized weights as they are, and not the floats they stand for."""

    name = "tir-unpack-in-registers"
    target: str = "llvm"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        target = parse_target(self.target)
        product, rewrite = cache(_product), cache(partial(_rewrite, target=target))
        with relax.KernelTable(op) as kernels:
            for call in kernels.calls():
                (kernel,), _ = kernels.renumbered(call)
                inputs = dict(zip(kernel.params, call.inputs, strict=False))
                if not (found := product(kernel)) or found[1].vector.buffer not in inputs:
                    continue
                if not (source := producer(inputs[found[1].vector.buffer], relax.CallTirOp)):
                    continue
                exact_in = None
                if call.optional_bytes.data and not target.gpu:
                    exact_in = tuple(narrowest(x, target) or "float32" for x in source.inputs)
                (kernel, filling), binding = kernels.renumbered(call, source)
                if made := rewrite(kernel, len(inputs), filling, exact_in):
                    made.replace(call, source, kernels, binding)
