"""One level of Strassen's algorithm: a large product as seven of half the size, and not eight.

The weights' sums are taken at compile time. The halves of the rows are the even and the odd ones.
So each row is mixed with its neighbour, which is why the target has to ask for this pass.
"""

# Blocks are written as lambdas of their indices, and a lambda's parameters cannot be annotated.
# pyright: reportUnknownLambdaType=false, reportUnknownArgumentType=false

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from tilewright.dialects import relax
from tilewright.dialects import symbolic as sym
from tilewright.dialects.relax.kernels import stem
from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir import Block, Buffer, Expr, Kernel, KernelBuilder, Store, expr
from tilewright.passes.algorithms.replacement import (
    Replacement,
    Transformed,
    each_lane,
    fetch_for,
    point_of,
    transform_calls,
    weighted_sum,
)
from tilewright.passes.cpu.costs import (
    TRANSFORM_CYCLES,
    Problem,
    best_tiles,
    peak_cycles,
    with_memory,
)
from tilewright.passes.cpu.teams import SMALL_TEAM
from tilewright.passes.graph.merging import with_parameters
from tilewright.passes.schedule.patterns import Contraction, is_dense, match_contraction
from tilewright.passes.schedule.stages import Stage
from tilewright.target import Target, parse_target

# What each product takes of the four quarters of either operand, and what each quarter of the
# result takes of the seven products.
_LEFT = (
    (1, 0, 0, 1),
    (0, 0, 1, 1),
    (1, 0, 0, 0),
    (0, 0, 0, 1),
    (1, 1, 0, 0),
    (-1, 0, 1, 0),
    (0, 1, 0, -1),
)
_RIGHT = (
    (1, 0, 0, 1),
    (1, 0, 0, 0),
    (0, 1, 0, -1),
    (-1, 0, 1, 0),
    (0, 0, 0, 1),
    (1, 1, 0, 0),
    (0, 0, 1, 1),
)
_RESULT = (
    (1, 0, 0, 1, -1, 0, 1),
    (0, 0, 1, 0, 1, 0, 0),
    (0, 1, 0, 1, 0, 0, 0),
    (1, -1, 1, 0, 0, 1, 0),
)

# The model has to predict at most this share of the plain product's time.
_WORTHWHILE = 0.97
# The sizes of a task: pairs of rows, and columns.
_LEAST_PAIRS, _MOST_PAIRS, _MOST_COLUMNS = 24, 128, 96
# The weights grow by three quarters, which a model that is large already may have no room for.
_MOST_BYTES = 1 << 30


@dataclass(frozen=True)
class _Product:
    block: Block
    c: Contraction
    depth: int
    columns: int
    """Half of each."""

    @property
    def term(self) -> str:
        return Stage(self.block).reduced[0].name

    @property
    def pairs(self) -> tuple[Dim, Dim]:
        """How many runs of rows there are, and how many pairs of rows in each."""
        *outer, last = (axis.extent for axis in self.c.rows)
        return sym.product(outer), sym.ceildiv(last, 2)

    def point(self, run: Dim, row: Dim) -> dict[str, Dim]:
        return point_of(self.c.rows[:-1], run) | {self.c.rows[-1].name: row}


def _pays(rows: int, depth: int, columns: int, target: Target) -> bool:
    """Seven products replace eight, but each operand and the result take seven quarters as much."""
    arithmetic, weights = peak_cycles(rows * depth * columns, target), 4 * depth * columns
    sums = TRANSFORM_CYCLES * 7 / 4 * rows * (depth + columns) / target.lanes("float32")
    cycles = with_memory((7 / 8 * arithmetic + sums) / SMALL_TEAM, 7 / 4 * weights)
    return cycles < _WORTHWHILE * with_memory(arithmetic / SMALL_TEAM, weights)


def _match(kernel: Kernel, target: Target) -> _Product | None:
    for block in (x for x in kernel.body if isinstance(x, Block)):
        c = match_contraction(stage := Stage(block))
        if not c or c.batch or not c.rows or c.vector.buffer.scope != "constant":
            continue
        (term, *others), run = stage.reduced, c.rows[-1].extent
        depth, columns, halves = term.extent, c.column.extent, 2 * target.lanes("float32")
        if not (isinstance(run, int) and isinstance(depth, int) and isinstance(columns, int)):
            continue
        rows = sym.smallest(sym.product(axis.extent for axis in c.rows))
        if (
            {x.dtype for x in expr.walk(block.store.value)} == {"float32"}
            and not others
            and is_dense(c.scalar, term)
            and depth % halves == columns % halves == 0
            and run % 2 <= run * (1 - _WORTHWHILE)  # An odd run wastes the last row's partner.
            and _pays(rows, depth, columns, target)
        ):
            return _Product(block, c, depth // 2, columns // 2)
    return None


def _weight_sums(p: _Product) -> Kernel:
    matrix = Buffer("matrix", "float32", (2, 2, 7))
    out, k = Buffer("weights", "float32", (7, p.depth, p.columns)), KernelBuilder([])

    def term(row: Dim, column: Dim, product: Dim, i: Dim, j: Dim) -> Expr:
        at = {p.term: row + i * p.depth, p.c.column.name: column + j * p.columns}
        return expr.substitute(p.c.vector, at) * matrix[i, j, product]

    k.block(out, term, over=(2, 2), shape=(p.depth, p.columns, 7), at=lambda r, c, n: (n, r, c))
    return with_parameters("strassen_weights", [p.c.vector.buffer, matrix], [out], k.body)


def _own_rows(p: _Product, target: Target) -> int | None:
    """How many pairs of rows a thread takes through all the columns, if their sums fit in cache."""
    pairs = sym.smallest(sym.product(p.pairs))
    fitting = range(_LEAST_PAIRS, target.l2_bytes // 2 // (28 * p.depth) + 1, 6)
    rows = min(
        reversed(fitting), key=lambda n: sym.ceildiv(pairs, n * SMALL_TEAM) * n, default=None
    )
    return rows if rows and pairs >= 4 * SMALL_TEAM * rows else None


def _columns(p: _Product, rows: int, threads: int, target: Target) -> int:
    """The columns whose seven products are held at once."""
    lanes = target.lanes("float32")

    def cycles(width: int) -> float:
        problem = Problem(7, rows, width, p.depth, "float32", 0, True, 28 * p.depth * width, True)
        # The rows are read again for each run of columns.
        again = 1 + lanes / width / 2
        return best_tiles(problem, target)[0] * sym.ceildiv(p.columns, width * threads) * again

    return min(range(2 * lanes, _MOST_COLUMNS + 1, lanes), key=cycles)


@dataclass(frozen=True)
class _Writer:
    new: Replacement
    p: _Product
    weights: Buffer
    lanes: int
    rows: int
    width: int

    def sum_rows(self, index: Dim, inputs: Buffer, block: Dim, row: Dim) -> None:
        """Writes the loops. The last block is filled up by repeating the last pair of rows."""
        k, p = self.new.k, self.p
        index = sym.minimum(index, sym.product(p.pairs) - 1, k.ranges)
        run, pair = sym.unflatten(index, p.pairs, k.ranges)
        with each_lane(k, p.depth, self.lanes) as n:
            quarters = [
                expr.substitute(p.c.scalar, p.point(run, i) | {p.term: n + j * p.depth})
                for i in (2 * pair, sym.minimum(2 * pair + 1, p.c.rows[-1].extent - 1))
                for j in (0, 1)
            ]
            for product, factors in enumerate(_LEFT):
                value = weighted_sum(zip(factors, quarters, strict=True))
                k.store(inputs, (block, product, row, n), value)

    def multiply(self, inputs: Buffer, held: Dim, block: Dim, panel: Dim) -> None:
        k, p, rows, width = self.new.k, self.p, self.rows, self.width
        first, left = panel * width, sym.product(p.pairs) - block * rows

        def term(product: Dim, row: Dim, column: Dim, n: Dim) -> Expr:
            inside = [p.columns - 1 - first - column]
            return inputs[held, product, row, n] * self.weights.load(
                (product, n, first + column), inside
            )

        products = k.compute("products", (7, rows, width), term, over=[p.depth])
        with k.loop("pair", sym.minimum(rows, left, k.ranges)) as row:
            sums = k.alloc("outputs", "float32", (2, 2, width))
            with each_lane(k, width, self.lanes) as n:
                for quarter, factors in enumerate(_RESULT):
                    terms = ((factor, products[m, row, n]) for m, factor in enumerate(factors))
                    k.store(sums, (quarter // 2, quarter % 2, n), weighted_sum(terms))
            run, pair = sym.unflatten(block * rows + row, p.pairs, k.ranges)
            with k.loop("half", sym.minimum(2, p.c.rows[-1].extent - 2 * pair, k.ranges)) as i:

                def finish(j: Dim, n: Dim) -> Store:
                    column = {p.c.column.name: j * p.columns + first + n}
                    return self.new.finish(p.point(run, 2 * pair + i) | column, sums[i, j, n])

                for j in (0, 1):
                    fetch_for(k, width, lambda n, j=j: finish(j, width + n))
                k.stores((2, sym.minimum(width, p.columns - first, k.ranges)), finish)


def _write(new: Replacement, p: _Product, weights: Buffer, target: Target) -> None:
    """Threads divide the rows if there are enough, and otherwise the columns."""
    k, own, pairs = new.k, _own_rows(p, target), sym.smallest(sym.product(p.pairs))
    rows = own or sym.even_step(pairs, _MOST_PAIRS)
    width = _columns(p, rows, 1 if own else SMALL_TEAM, target)
    blocks, panels = sym.ceildiv(sym.product(p.pairs), rows), sym.ceildiv(p.columns, width)
    writer = _Writer(new, p, weights, target.lanes("float32"), rows, width)
    if own:
        with k.loop("block", blocks, "parallel") as block:
            inputs = k.alloc("inputs", "float32", (1, 7, rows, p.depth))
            with k.loop("pair", rows) as row:
                writer.sum_rows(block * rows + row, inputs, 0, row)
            with k.loop("columns", panels) as panel:
                writer.multiply(inputs, 0, block, panel)
        return
    inputs = k.alloc("inputs", "float32", (blocks, 7, rows, p.depth))
    with k.loop("pair", blocks * rows, "parallel") as index:
        writer.sum_rows(index, inputs, index // rows, index % rows)
    with k.loop("columns", panels, "parallel") as panel, k.loop("block", blocks) as block:
        writer.multiply(inputs, block, block, panel)


def _rewrite(kernel: Kernel, inputs: int, target: Target) -> Transformed | None:
    if not (p := _match(kernel, target)) or p.c.vector.buffer not in kernel.params[:inputs]:
        return None
    sums = _weight_sums(p)
    weights = replace(sums.params[-1], name="transformed", scope="constant")
    _write(new := Replacement(kernel, p.block, [weights]), p, weights, target)
    made = new.done(f"{stem(kernel.name)}_strassen", inputs)
    matrix = np.array(_RIGHT).T.reshape(2, 2, 7)
    return Transformed(made, kernel.params.index(p.c.vector.buffer), sums, matrix, "strassen")


@dataclass(frozen=True)
class Strassen(ModulePass):
    """With `-strassen=on`, saves an eighth of a product of many rows with a large matrix."""

    name = "tir-strassen"
    target: str = "llvm -strassen=on"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        target = parse_target(self.target)
        constants = (x.result for x in op.walk() if isinstance(x, relax.ConstantOp))
        size = sym.estimate(sym.total(relax.tensor_of(x).nbytes for x in constants))
        if not target.strassen or size > _MOST_BYTES:
            return
        transform_calls(op, partial(_rewrite, target=target))
