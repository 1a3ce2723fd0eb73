"""Stores float32 weights in 12 bits, where that loses nothing and reading them takes the time.

`twelve_bits.py` has the format, and `twelve_bit_product.py` the loops that read it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from tilewright.dialects import relax
from tilewright.dialects import symbolic as sym
from tilewright.dialects.attributes import within
from tilewright.dialects.relax.kernels import stem
from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir import Block, Expr, Kernel, Load, Store, expr
from tilewright.passes.algorithms.replacement import NewKernel, Replacement, point_of
from tilewright.passes.cpu.costs import peak_cycles, with_memory
from tilewright.passes.cpu.teams import SMALL_TEAM
from tilewright.passes.graph.fold_constants import derived_name
from tilewright.passes.graph.rewriting import functions, producer
from tilewright.passes.schedule.patterns import Contraction, match_contraction
from tilewright.passes.schedule.stages import Stage
from tilewright.passes.weights.narrowing import LEAST_BYTES, is_exact
from tilewright.passes.weights.twelve_bit_product import FEW_ROWS, Plan
from tilewright.passes.weights.twelve_bits import GROUP_TERMS, Layout
from tilewright.runtime.host.footprint import keep_free_heap
from tilewright.runtime.host.mapped_files import release_file_pages
from tilewright.target import Target, parse_target

# Instructions that make one vector of floats from 12 bits, and from 16.
_DECODING, _WIDENING = 3, 1
# Weights of no more bytes than this may well stay in the last-level cache.
_CACHED_BYTES = 128 << 20
# About what folding holds in temporaries while it packs a chunk of words.
_PACKING_BYTES = 4 << 20


@dataclass(frozen=True)
class _Product:
    """Of some rows and a matrix that is a kernel's parameter."""

    kernel: Kernel
    block: Block
    c: Contraction
    depth: int
    columns: int
    transposed: bool

    @property
    def rows(self) -> Dim:
        return sym.product(axis.extent for axis in self.c.rows)

    @property
    def position(self) -> int:
        return self.kernel.params.index(self.c.vector.buffer)


def _match(kernel: Kernel) -> _Product | None:
    for block in (x for x in kernel.body if isinstance(x, Block)):
        c = match_contraction(stage := Stage(block))
        if not c or c.batch or len(stage.reduced) != 1 or c.vector.buffer not in kernel.params:
            continue
        term, weights = stage.reduced[0], c.vector.buffer
        depth, columns = term.extent, c.column.extent
        transposed = c.vector.indices[0] == c.column.var
        axes = (c.column, term) if transposed else (term, c.column)
        if (
            c.vector is Load(weights, tuple(x.var for x in axes), ())
            and weights.shape == tuple(x.extent for x in axes)
            and set(block.store.factors) == {c.scalar, c.vector}
            and weights.dtype == "float32"
            and isinstance(depth, int)
            and isinstance(columns, int)
            and depth % GROUP_TERMS == 0
            and depth * columns * 4 >= LEAST_BYTES
        ):
            return _Product(kernel, block, c, depth, columns, transposed)
    return None


def _gains(rows: int, target: Target) -> bool:
    """Whether the bytes that are saved would take longer to read than decoding takes."""
    lanes = target.lanes("float32")

    def cycles(instructions: int, bits: int) -> float:
        arithmetic = peak_cycles((rows + instructions) * lanes, target) / SMALL_TEAM
        return with_memory(arithmetic, lanes * bits / 8)

    return rows <= FEW_ROWS and cycles(_DECODING, 12) < cycles(_WIDENING, 16)


def _tables(weight: relax.ConstantOp, layout: Layout, transposed: bool) -> list[relax.ConstantOp]:
    """The constants that go with a weight's words, or none if the format does not hold it."""
    if (array := weight.array) is None:
        return []
    source, is_bfloat16 = weight.value.data, is_exact(array, "bfloat16")
    tables = layout.tables(array.T if transposed else array) if is_bfloat16 else None
    release_file_pages(array)
    recipe = repr([source.key, layout, transposed])
    return [
        relax.ConstantOp.of(table, *derived_name([source], f"{n}{recipe}"), source.origins)
        for n, table in enumerate(tables or [])
    ]


@dataclass(frozen=True)
class _Rewritten:
    product: NewKernel
    packing: Kernel

    def replace(
        self,
        call: relax.CallTirOp,
        weight: SSAValue,
        tables: list[relax.ConstantOp],
        kernels: relax.KernelTable,
    ) -> None:
        _, binding = kernels.renumbered(call)

        def added(b: relax.Builder) -> list[SSAValue]:
            scale, *outliers = (b.add_op(x).result for x in tables)
            words = b.add_op(kernels.call(self.packing, [weight, scale], binding))
            return [*words.outputs, scale, *outliers]

        self.product.replace(call, kernels, added, binding)


def _rewrite(p: _Product, inputs: int, plan: Plan) -> _Rewritten:
    c, term = p.c, Stage(p.block).reduced[0]
    new = Replacement(p.kernel, p.block, plan.layout.buffers())

    def factor(row: Dim, index: Dim) -> Expr:
        return expr.substitute(c.scalar, point_of(c.rows, row) | {term.name: index})

    def finish(row: Dim, column: Dim, total: Expr) -> Store:
        return new.finish(point_of(c.rows, row) | {c.column.name: column}, total)

    plan.write(new.k, new.added, p.rows, factor, finish)
    product = new.done(f"{stem(p.kernel.name)}_12bit", inputs)
    return _Rewritten(product, plan.layout.packing(c.vector.buffer, p.transposed))


@dataclass(frozen=True)
class CompressWeights(ModulePass):
    """Stores weights that are exact in bfloat16 in 12 bits, if few rows stream them from memory."""

    name = "tir-compress-weights"
    target: str = "llvm"
    cached_bytes: int = _CACHED_BYTES
    """Weights that take no more than this in 16 bits, all together, are left alone."""
    stepwise: bool = False
    """Whether open numbers of rows are mostly small. In a function with states they always are."""

    def _streamed(
        self, module: ModuleOp, kernels: relax.KernelTable, target: Target
    ) -> Iterator[tuple[relax.CallTirOp, _Product, relax.ConstantOp]]:
        match = cache(_match)
        for function in functions(module):
            is_stepwise = self.stepwise or bool(function.states.data)
            for call in (x for x in within(function) if isinstance(x, relax.CallTirOp)):
                (kernel,), _ = kernels.renumbered(call)
                if not (p := match(kernel)) or p.position >= len(call.inputs):
                    continue
                rows = sym.smallest(p.rows) if is_stepwise else p.rows
                weight = producer(call.inputs[p.position], relax.ConstantOp)
                if weight and isinstance(rows, int) and _gains(rows, target):
                    yield call, p, weight

    def _stay_in_cache(self, weights: Iterator[relax.ConstantOp]) -> bool:
        sizes = {x.value.data: relax.tensor_of(x.result).size for x in weights}
        return 2 * sym.estimate(sym.total(sizes.values())) <= self.cached_bytes

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        inside = (x for function in functions(op) for x in within(function))
        if self._stay_in_cache(x for x in inside if isinstance(x, relax.ConstantOp)):
            return
        target, rewrite = parse_target(self.target), cache(_rewrite)
        with relax.KernelTable(op) as kernels:
            streamed = list(self._streamed(op, kernels, target))
            if self._stay_in_cache(weight for *_, weight in streamed):
                return
            keep_free_heap(_PACKING_BYTES)
            for call, p, weight in streamed:
                plan = Plan.of(p.depth, p.columns, target)
                if tables := _tables(weight, plan.layout, p.transposed):
                    rewrite(p, len(call.inputs), plan).replace(call, weight.result, tables, kernels)
