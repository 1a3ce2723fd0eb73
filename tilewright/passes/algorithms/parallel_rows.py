"""Running sums and the best elements of a row, by a GPU's threads together.

Both give the same result in every run, since which thread does what is fixed.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import PatternRewriter

from tilewright.dialects import relax
from tilewright.dialects import symbolic as sym
from tilewright.dialects.relax.ordered import Ranking
from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir import Buffer, Expr, KernelBuilder, expr
from tilewright.dialects.tir.stmt import WARP
from tilewright.passes.graph.rewriting import KindPattern, apply_pattern

_THREADS = 256
# The elements of a row that one block of threads starts with.
_CHUNK = 1024
# With this many neighbouring rows, a thread for each already occupies much of a GPU.
_MANY_ROWS = 4096
# No row in a GPU's memory has 2 ** 40 elements.
_MOST_LEVELS = 40


class _Scan:
    def __init__(self, out: Buffer, x: Buffer, combiner: str, exclusive: int, reverse: int) -> None:
        self.out, self.x, self.combiner = out, x, combiner
        self.exclusive, self.reverse = exclusive, reverse
        self.length, self.rows = x.shape[1], (x.shape[0], x.shape[2])
        self.dtype = expr.total_dtype(x.dtype, self.length)
        self.identity = expr.identity(combiner, self.dtype)

    def place(self, row: Dim, step: Dim) -> tuple[Dim, Dim, Dim]:
        outer, inner = sym.unflatten(row, self.rows)
        return outer, self.length - 1 - step if self.reverse else step, inner

    def inside(self, buffer: Buffer, at: tuple[Dim, ...], *where: Dim) -> Expr:
        value = expr.cast(buffer.load(at, where), self.dtype)
        return expr.select(expr.test(where), value, self.identity)

    def term(self, row: Dim, step: Dim) -> Expr:
        """What a step adds. An exclusive scan is an inclusive one of the elements one step back."""
        step -= self.exclusive
        return self.inside(self.x, self.place(row, step), step, self.length - 1 - step)

    def thread_for_each_row(self, k: KernelBuilder) -> None:
        with k.loop("row", sym.product(self.rows), "parallel") as row:
            k.store(total := k.alloc("total", self.dtype, ()), (), self.identity)
            with k.loop("step", self.length) as step:
                k.store(total, (), expr.apply(self.combiner, total[()], self.term(row, step)))
                k.store(self.out, self.place(row, step), total[()])

    def _tile(self, k: KernelBuilder, term: Callable[[Dim], Expr]) -> Buffer:
        """Each thread adds the value 1, 2, 4... places before its own, and so gets its prefix."""
        old, new = (k.alloc("prefixes", self.dtype, [_THREADS]) for _ in range(2))
        with k.loop("thread", _THREADS, "threads") as t:
            k.store(old, [t], term(t))
        for distance in (1 << bit for bit in range(_THREADS.bit_length() - 1)):
            with k.loop("thread", _THREADS, "threads") as t:
                before = self.inside(old, (t - distance,), t - distance)
                k.store(new, [t], expr.apply(self.combiner, before, old[t]))
            old, new = new, old
        return old

    def block_for_each_chunk(self, k: KernelBuilder) -> None:
        """The first launch totals each chunk. In the second, a chunk starts from those before."""
        rows, chunks = sym.product(self.rows), sym.clamp(self.length // _CHUNK, 1, _THREADS)
        span = sym.ceildiv(self.length, chunks * _THREADS) * _THREADS
        totals = k.alloc("totals", self.dtype, (rows, chunks - 1))

        def term(row: Dim, chunk: Dim, step: Dim) -> Expr:
            return self.term(row, chunk * span + step)

        k.block(totals, term, over=[span], combiner=self.combiner)
        with k.loop("task", rows * chunks, "blocks", lanes=_THREADS) as task:
            row, chunk = sym.unflatten(task, (rows, chunks), k.ranges)

            def earlier(n: Dim) -> Expr:
                return (
                    self.inside(totals, (row, n), chunk - 1 - n) if chunks != 1 else self.identity
                )

            carry = k.compute("carry", (), earlier, over=[chunks], combiner=self.combiner)
            with k.loop("tile", span // _THREADS) as tile:
                first = chunk * span + tile * _THREADS
                prefixes = self._tile(k, lambda t: self.term(row, first + t))
                with k.loop("thread", sym.minimum(_THREADS, self.length - first), "threads") as t:
                    total = expr.apply(self.combiner, carry[()], prefixes[t])
                    k.store(self.out, self.place(row, first + t), total)
                k.store(carry, (), expr.apply(self.combiner, carry[()], prefixes[_THREADS - 1]))


def _define_scan(k: KernelBuilder, out: Buffer, x: Buffer, **options: Any) -> None:
    scan = _Scan(out, x, **options)
    # In another order a product of floats may overflow before it meets a zero.
    keeps_order = scan.combiner == "mul"
    if keeps_order or sym.bounds(scan.length)[1] <= WARP or sym.smallest(x.shape[2]) >= _MANY_ROWS:
        scan.thread_for_each_row(k)
    else:
        scan.block_for_each_chunk(k)


class _MergeSort:
    """A merge sort of each row's positions, in which a sorted run keeps only its best `count`.

    At level `n` the runs start `2 ** n` places apart. A position's new place is its place in its
    own run, plus the number of positions that precede it in the run that it is merged with.
    """

    def __init__(self, k: KernelBuilder, x: Buffer, count: Dim, levels: Dim, largest: int) -> None:
        self.k, self.x, self.count, self.largest = k, x, count, bool(largest)
        self.length, self.rows, self.probes = x.shape[1], (x.shape[0], x.shape[2]), levels + 1
        self.runs = k.alloc("runs", "int64", (2, sym.product(self.rows), self.length))

    def merge(self, row: Dim, level: Dim, place: Dim) -> None:
        """Move one position from its run of a level to that of the next."""
        k, runs, old = self.k, self.runs, level % 2
        outer, inner = sym.unflatten(row, self.rows)
        ranking = Ranking(lambda at: self.x[outer, at, inner], self.largest)
        count, size = expr.index(self.count), expr.apply("shl", 1, expr.index(level))
        rank = expr.index(place) & size - 1
        start = expr.index(place) - rank
        other = expr.apply("xor", start, size)
        others = expr.apply("min", expr.apply("min", size, count), expr.index(self.length) - other)
        with k.when(expr.test([self.length - 1 - place], k.ranges) & (rank < count)):
            own, found = (k.alloc(name, "int64", ()) for name in ("own", "found"))
            k.store(own, (), runs[old, row, place])
            k.store(found, (), expr.index(0))
            with k.loop("probe", self.probes) as n:
                more = found[()] + expr.apply("shl", 1, expr.index(self.probes - 1 - n))
                rival = runs[old, row, other + more - 1]
                with k.when(more <= others), k.when(ranking.precedes(rival, own[()])):
                    k.store(found, (), more)
            with k.when(rank + found[()] < count):
                merged = expr.apply("min", start, other) + rank + found[()]
                k.store(runs, (1 - old, row, merged), own[()])


def _define_top_k(k: KernelBuilder, out: Buffer, x: Buffer, **options: Any) -> None:
    """The first launch sorts chunks. In the second, one block merges all of a row's chunks."""
    sort = _MergeSort(k, x, **options)
    rows, length = sym.product(sort.rows), sort.length
    early = max(int(min(sym.bounds(length)[1], _CHUNK)) - 1, 1).bit_length()
    late = sym.total(sym.at_least(length - 1, 1 << n) for n in range(early, _MOST_LEVELS))
    chunk = 1 << early
    chunks, kept = sym.ceildiv(length, chunk), sym.minimum(sort.count, chunk)
    threads = max(WARP, min(chunk, _THREADS))
    with k.loop("task", rows * chunks, "blocks", lanes=threads) as task:
        row, index = sym.unflatten(task, (rows, chunks), k.ranges)
        places = sym.minimum(chunk, length - index * chunk, k.ranges)
        with k.loop("place", places, "threads") as n:
            k.store(sort.runs, (0, row, index * chunk + n), expr.index(index * chunk + n))
        with k.loop("level", early) as level, k.loop("place", places, "threads") as n:
            sort.merge(row, level, index * chunk + n)
    with k.loop("row", rows, "blocks", lanes=threads) as row:
        with k.loop("level", late) as level, k.loop("place", chunks * kept, "threads") as n:
            index, rank = sym.unflatten(n, (chunks, kept), k.ranges)
            sort.merge(row, early + level, index * chunk + rank)
        outer, inner = sym.unflatten(row, sort.rows)
        with k.loop("rank", sort.count, "threads") as rank:
            k.store(out, (outer, rank, inner), sort.runs[(early + late) % 2, row, rank])


class _Expand(KindPattern):
    kinds = (relax.ScanOp, relax.TopKOp)

    def __init__(self, kernels: relax.KernelTable) -> None:
        self.kernels = kernels

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter, /) -> None:
        if not isinstance(op, relax.ScanOp | relax.TopKOp) or relax.tensor_of(op.result).size == 0:
            return
        define = partial(
            _define_scan if isinstance(op, relax.ScanOp) else _define_top_k, **op.options
        )
        tensors = [relax.tensor_of(op.inputs[0])], [relax.tensor_of(op.result)]
        kernel = relax.define_kernel(op.name.removeprefix("relax."), *tensors, define)
        call = self.kernels.call(kernel, op.inputs)
        call.location = op.location
        rewriter.replace(op, call)


class ParallelRows(ModulePass):
    """Has a GPU's threads share each row of a running sum or of a search for the best elements."""

    name = "relax-parallel-rows"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        with relax.KernelTable(op) as kernels:
            apply_pattern(op, _Expand(kernels))
