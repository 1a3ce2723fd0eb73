"""Attention for a single query on a CPU, as in each step of a language model.

Reading the keys and values takes the time, so a task reads its part of them once for all the heads
that share them. It takes the softmax over its own keys, and stores the weighted sum of their values
with its maximum and its total. Those are then rescaled to one maximum and added up. The parts
depend only on the number of keys, so any number of threads gives the same bits.
"""

# Blocks are written as lambdas of their indices, and a lambda's parameters cannot be annotated.
# pyright: reportUnknownLambdaType=false, reportUnknownArgumentType=false

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from xdsl.ir import SSAValue

from tilewright.dialects import relax
from tilewright.dialects import symbolic as sym
from tilewright.dialects.relax.attention import masked, may_stretch, weighted_mean
from tilewright.dialects.relax.elementwise import broadcast_index
from tilewright.dialects.relax.kernels import Binding
from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir import Buffer, Expr, KernelBuilder, Load, Prefetch, expr
from tilewright.passes.cpu.costs import CACHE_LINE
from tilewright.passes.graph.merging import injective_block, only_moves
from tilewright.target import Target

# The most keys in a part. Their number is a multiple of `_PARTS`, so that tasks share out evenly.
_KEYS, _PARTS = 128, 4
# Memory delivers more if it is asked for several runs of rows at once.
_RUNS = 4
_AXES: tuple[str, ...] = ("%batch", "%key", "%head", "%depth")


@dataclass(frozen=True)
class Rows:
    """Where the keys or the values lie in the tensor that they are a view of."""

    indices: tuple[Dim, ...]
    """In terms of `_AXES`."""
    group: int
    """How many heads in a row read the same elements."""

    def substitute(self, dims: Binding) -> "Rows":
        return Rows(tuple(sym.substitute(i, dims) for i in self.indices), self.group)

    def at(self, k: KernelBuilder, source: Buffer, *point: Dim) -> Load:
        values = dict(zip(_AXES, point, strict=True))
        return Load(source, tuple(sym.substitute(i, values, k.ranges) for i in self.indices), ())


def _group(offset: Dim, ranges: dict[str, Dim]) -> int:
    heads = ranges["%head"]
    for size in range(heads, 1, -1) if isinstance(heads, int) else ():
        start, within = sym.var("%group") * size, {"%group": heads // size, "%member": size}
        first, other = (
            sym.substitute(offset, {"%head": head}, ranges | within)
            for head in (start, start + sym.var("%member"))
        )
        if heads % size == 0 and first == other:
            return size
    return 1


def source_of(value: SSAValue) -> tuple[SSAValue, Rows]:
    """Looks through the operations that only move whole rows, such as the repeating of heads."""
    ranges = dict(zip(_AXES, relax.shape_of(value), strict=True))
    rows = Buffer("rows", relax.dtype_of(value), relax.shape_of(value))
    load = Load(rows, tuple(map(sym.var, _AXES)), ())
    found = value, load
    while isinstance(op := value.owner, relax.TensorOp) and len(op.inputs) == 1:
        if not (block := injective_block(relax.definition_of(op))) or not only_moves(block):
            break
        value = op.inputs[0]
        (load,) = expr.loads(expr.element_of(block.store.target, block.store.value, load, ranges))
        found = (value, load) if sym.stride(load.offset, "%depth") == 1 else found
    return found[0], Rows(expr.dims_of(found[1]), _group(found[1].offset, ranges))


@dataclass(frozen=True)
class _Part:
    """One task's loops over its keys, for a group of heads."""

    k: KernelBuilder
    target: Target
    group: int
    size: Dim
    count: Dim
    """Of keys in every part but the last ones, and in this one."""

    def _each_vector(self, depth: Dim, dtype: str, body: Callable[[Dim, Dim], None]) -> None:
        """`body` takes an index below `depth`, and its lane."""
        k, lanes = self.k, self.target.lanes(dtype)
        with k.loop("vector", sym.ceildiv(depth, lanes), "unrolled") as vector:
            active = sym.minimum(lanes, depth - vector * lanes, k.ranges)
            with k.loop("lane", active, "vectorized", lanes) as lane:
                body(vector * lanes + lane, lane)

    def _together(self, depth: Dim, dtype: str) -> int:
        """How many heads can keep a whole row each in three quarters of the registers."""
        vectors = sym.ceildiv(sym.constant_term(depth), self.target.lanes(dtype))
        most = max(self.target.registers * 3 // 4 // vectors, 1)
        return next(n for n in range(most, 0, -1) if self.group % n == 0)

    def fetch(self, row: Callable[[Dim, Dim], Load], depth: Dim, turn: Dim, passes: int) -> None:
        """Spreads the fetching of the rows that are read next over all passes over these."""
        line = CACHE_LINE // row(0, 0).buffer.itemsize
        run, within = turn // passes % _RUNS, turn // passes // _RUNS
        for d in range(0, sym.constant_term(depth), line):
            x = row(run * sym.ceildiv(self.size, _RUNS) + within, d)
            self.k.body.append(Prefetch(x.buffer, x.offset))

    def dots(
        self, query: Buffer, key: Callable[[Dim, Dim], Load], fetch: Callable[[Dim, int], None]
    ) -> Buffer:
        k, depth, dtype = self.k, query.shape[1], query.dtype
        together, lanes = self._together(depth, dtype), self.target.lanes(dtype)
        dots, passes = k.alloc("dots", dtype, (self.group, _KEYS)), self.group // together
        with k.loops([passes]) as (turn,), k.loop("key", self.count) as t:
            fetch(turn * self.count + t, passes)
            with k.loop("head", together, "unrolled") as member:
                head, sums = turn * together + member, k.alloc("lanes", dtype, [lanes])
                with k.loop("lane", lanes, "vectorized", lanes) as lane:
                    k.store(sums, [lane], expr.const(0, dtype))
                self._each_vector(
                    depth,
                    dtype,
                    lambda d, n: k.store(sums, [n], expr.widen(key(t, d)) * query[head, d], "add"),
                )
                total = k.alloc("dot", dtype, ())
                k.store(total, (), expr.const(-0.0, dtype))
                with k.loop("lane", lanes, "vectorized", lanes) as lane:
                    k.store(total, (), sums[lane], "add")
                k.store(dots, (head, t), total[()])
        return dots

    def mix(
        self,
        weights: Buffer,
        value: Callable[[Dim, Dim], Load],
        fetch: Callable[[Dim, int], None],
        out: Buffer,
        at: Callable[[Dim], Sequence[Dim]],
    ) -> None:
        """Stores each head's weighted sum of the values in the row `at(head)` of `out`."""
        k, depth, dtype = self.k, out.shape[-1], out.dtype
        together, lanes = self._together(depth, dtype), self.target.lanes(dtype)
        with k.loops([passes := self.group // together]) as (turn,):
            sums = k.alloc("mixed", dtype, (together, sym.ceildiv(depth, lanes) * lanes))

            def each(body: Callable[[Dim, Dim, Dim], None]) -> None:
                with k.loop("head", together, "unrolled") as n:
                    self._each_vector(depth, dtype, lambda d, _: body(n, turn * together + n, d))

            each(lambda n, _, d: k.store(sums, (n, d), expr.const(0, dtype)))
            with k.loop("key", self.count) as t:
                fetch(turn * self.count + t, passes)
                each(
                    lambda n, head, d: k.store(
                        sums, (n, d), expr.widen(value(t, d)) * weights[head, t], "add"
                    )
                )
            each(lambda n, head, d: k.store(out, (*at(head), d), sums[n, d]))


def _entry(mask: Buffer, keys: Dim, b: Dim, h: Dim, t: Dim) -> Expr:
    """A mask's element for the only query."""
    at = broadcast_index(mask.shape, (b, h, t, 0))
    if len(at) > 1 and at[-2] != 0:  # The same element, but plainly next to that of the next key.
        at = (*at[:-2], t // mask.shape[-1], t % mask.shape[-1])
    if not may_stretch(mask, keys):
        return mask[at]
    # Choosing between two loads keeps each a plain one, where a step of 0 or 1 would gather.
    has_each, first = [mask.shape[-2] - 2], mask[broadcast_index(mask.shape, (b, h, 0, 0))]
    return expr.select(expr.test(has_each), mask.load(at, has_each), first)


def define(
    target: Target,
    rows: Sequence[Rows],
    k: KernelBuilder,
    buffers: Sequence[Buffer],
    *,
    scale: float,
    fill: float,
    guard: int,
) -> None:
    """The last two buffers are the sources of the key and the value."""
    out, query, key, _, *masks, key_source, value_source = buffers
    (batch, queries, heads, depth), keys = out.shape, key.shape[1]
    group, dtype = int(np.gcd(rows[0].group, rows[1].group)), expr.compute_dtype(out.dtype)
    parts = sym.maximum(sym.ceildiv(keys, _KEYS * _PARTS), 1) * _PARTS
    size = sym.ceildiv(keys, parts)
    shape = (batch * sym.equal(queries, 1), heads, parts)  # The other branch needs no room.
    sums = k.alloc("sums", dtype, (*shape, depth))
    peaks, masses = (k.alloc(name, dtype, shape) for name in ("peaks", "masses"))
    tasks = batch, heads // group, parts
    with k.loop("part", sym.product(tasks), "parallel") as task:
        b, shared, part = sym.unflatten(task, tasks, k.ranges)
        first, start = shared * group, part * size
        count = sym.minimum(sym.minimum(size, sym.maximum(keys - start, 0)), _KEYS)
        own = _Part(k, target, group, size, count)

        def key_row(t: Dim, d: Dim) -> Load:
            return rows[0].at(k, key_source, b, start + t, first, d)

        def value_row(t: Dim, d: Dim) -> Load:
            return rows[1].at(k, value_source, b, start + t, first, d)

        def score(head: Dim, t: Dim) -> Expr:
            entries = [_entry(m, keys, b, first + head, start + t) for m in masks]
            return masked(dots[head, t], entries, fill)

        def peak(head: Dim) -> Expr:
            """A finite peak keeps `score - peak` from being NaN if every key here is masked."""
            return expr.apply("max", highest[head], float(np.finfo(dtype).min))

        def place(head: Dim) -> tuple[Dim, ...]:
            return b, first + head, part

        tile = k.compute(
            "query", (group, query.shape[3]), lambda n, d: query[b, 0, first + n, d] * scale
        )
        dots = own.dots(tile, key_row, lambda *turn: own.fetch(value_row, depth, *turn))
        weights = k.alloc("weights", dtype, dots.shape)
        k.block(weights, score, shape=(group, count))
        highest = k.compute(
            "highest", [group], lambda n, t: weights[n, t], over=[count], combiner="maxnum"
        )
        k.block(peaks, peak, shape=[group], at=place)
        k.block(dots, lambda n, t: expr.apply("exp", weights[n, t] - peak(n)), shape=(group, count))
        k.block(masses, lambda n, t: dots[n, t], shape=[group], over=[count], at=place)
        own.mix(
            dots,
            value_row,
            lambda *turn: own.fetch(lambda t, d: key_row(size + t, d), key.shape[3], *turn),
            sums,
            place,
        )
    with k.loop("join", batch * heads, "parallel") as task:
        b, h = sym.unflatten(task, (batch, heads), k.ranges)
        top = k.compute("top", (), lambda p: peaks[b, h, p], over=[parts], combiner="maxnum")

        def rescaled(x: Buffer, p: Dim, *d: Dim) -> Expr:
            return x[(b, h, p, *d)] * expr.apply("exp", peaks[b, h, p] - top[()])

        total = k.compute("total", (), lambda p: rescaled(masses, p), over=[parts])[()]
        whole = k.compute("whole", [depth], lambda d, p: rescaled(sums, p, d), over=[parts])
        k.block(
            out,
            lambda d: weighted_mean(whole[d], total, 1 / total, keys, guard),
            shape=[depth],
            at=lambda d: (b, 0, h, d),
        )
