"""Attention as an algorithm that never holds all of its scores.

A task takes a tile of queries through the keys, a block at a time, and rescales what it has summed
whenever the running maximum rises. The queries lie along the vector lanes. So maxima and sums
over keys need no shuffles, and the keys and values are read where they lie, with no packing.
A block that is hidden from all the queries is skipped.
`split_keys.py` has the form for one query, and `warp_attention.py` that for GPUs.
"""

# Blocks are written as lambdas of their indices, and a lambda's parameters cannot be annotated.
# pyright: reportUnknownLambdaType=false, reportUnknownArgumentType=false

from collections.abc import Callable, Generator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import PatternRewriter

from tilewright.dialects import relax
from tilewright.dialects import symbolic as sym
from tilewright.dialects.relax.attention import mask_index, masked, weighted_mean
from tilewright.dialects.relax.kernels import renumbering
from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir import Buffer, Element, Expr, Kernel, KernelBuilder, expr
from tilewright.passes.algorithms import one_query, split_keys, warp_attention
from tilewright.passes.algorithms.attention_products import products_for
from tilewright.passes.graph.rewriting import KindPattern, apply_pattern
from tilewright.target import Target, parse_target

# Keys in a block: its scores stay in the first-level cache, and common tile heights divide it.
_KEYS = 96
# The most blocks whose sums are added up in float32.
_CHAIN = expr.MOST_ADDITIONS - _KEYS
# Queries in a tile, as vectors. Each block of keys and values is read once for all of them.
_VECTORS = 4
# A score this far below the maximum has a weight of exactly 0, even in float64.
_UNDERFLOW = 750


def _is_needed(k: KernelBuilder, gap: Expr, factors: Sequence[Callable[[], Expr]]) -> Expr:
    """Whether a block of keys could change a result, if its masks put it `gap` below the maximum.

    `factors` emit the sums of the squares of the queries, the keys and the values. The first two
    bound the scores. A weight of 0 would still make NaN of a value that is not finite.
    """
    needed = k.alloc("needed", "bool", ())
    k.store(needed, (), expr.const(1, "bool"))
    with k.when(gap > 2 * _UNDERFLOW):
        queries, keys, values = (squares() for squares in factors)
        k.store(needed, (), ~(expr.apply("sqrt", queries * keys) + values * 0 < gap * 0.5))
    return needed[()]


def _squares(k: KernelBuilder, element: Element, rows: Dim, columns: Dim) -> Expr:
    sums = k.compute("squares", [columns], lambda n, m: element(m, n) * element(m, n), over=[rows])
    return k.compute("size", (), lambda n: sums[n], over=[columns])[()]


@contextmanager
def _in_chains(
    k: KernelBuilder, blocks: Dim, peak: Buffer, totals: Sequence[Buffer]
) -> Generator[Dim]:
    """The loop over the blocks of keys, each of which adds to `totals`, scaled to `peak`.

    If there are too many for one chain of additions, the chains' totals are added in float64.
    """
    if (wide := expr.total_dtype(peak.dtype, _KEYS + blocks)) == peak.dtype:
        with k.loop("keys", blocks) as block:
            yield block
        return
    chains, before = sym.ceildiv(blocks, _CHAIN), k.alloc("before", peak.dtype, peak.shape)
    carried = [k.alloc("carried", wide, x.shape) for x in totals]
    with k.loop("chain", chains) as chain:
        first = chain * _CHAIN
        with k.loop("keys", sym.minimum(_CHAIN, blocks - first, k.ranges)) as block:
            yield first + block
        with k.when(expr.test([chains - 2])), k.loop("query", peak.shape[0]) as q:
            is_first, is_last = expr.test([-chain]), expr.test([chain + 1 - chains])
            keep = k.alloc("keep", wide, ())
            k.store(keep, (), expr.apply("exp", expr.cast(before[q] - peak[q], wide)))
            k.store(before, [q], peak[q])
            for x, so_far in zip(totals, carried, strict=True):
                with k.loops(x.shape[:-1]) as row:
                    at = (*row, q)
                    kept = expr.select(is_first, 0, so_far[at] * keep[()])
                    k.store(so_far, at, kept + expr.cast(x[at], wide))
                    k.store(x, at, expr.select(is_last, so_far[at], 0))


def _query_tile(
    target: Target,
    k: KernelBuilder,
    buffers: Sequence[Buffer],
    b: Dim,
    h: Dim,
    first: Dim,
    width: int,
    *,
    is_full: bool,
    scale: float,
    fill: float,
    guard: int,
) -> None:
    out, query, key, value, *masks = buffers
    queries, keys, depth = query.shape[1], key.shape[1], value.shape[3]
    dtype = expr.compute_dtype(out.dtype)

    def real(q: Dim) -> list[Dim]:
        return [] if is_full else [queries - 1 - first - q]

    def state(name: str, shape: Sequence[Dim], start: float) -> Buffer:
        return k.compute(name, shape, lambda *_: expr.const(start, dtype))

    tile = k.compute(
        "query",
        (query.shape[3], width),
        lambda d, q: query.load((b, first + q, h, d), real(q)) * scale,
    )
    products = products_for(target, k, tile)
    # A finite start keeps `score - peak` from being NaN while every key so far is masked.
    peak = state("peak", [width], float(np.finfo(dtype).min))
    total, sums = state("total", [width], 0), state("sums", (depth, width), 0)

    def entry(mask: Buffer, t: Dim, q: Dim) -> Expr:
        at = mask_index(mask, keys, (b, h, t, first + q))
        return mask.load(at, real(q) if at and at[-1] != 0 else ())

    def attend(start: Dim, count: Dim) -> None:
        def score(t: Dim, q: Dim) -> Expr:
            return masked(dots[t, q], [entry(m, start + t, q) for m in masks], fill)

        dots, weights = (k.alloc(name, dtype, (_KEYS, width)) for name in ("dots", "weights"))
        products.score(dots, lambda t, d: key[b, start + t, h, d], count)
        k.block(weights, score, shape=(count, width))
        highest = k.compute(
            "highest", [width], lambda q, t: weights[t, q], over=[count], combiner="maxnum"
        )
        risen = k.compute(
            "risen", [width], lambda q: expr.select(highest[q] > peak[q], highest[q], peak[q])
        )
        keep = k.compute("keep", [width], lambda q: expr.apply("exp", peak[q] - risen[q]))
        k.block(peak, lambda q: risen[q])
        k.block(
            weights, lambda t, q: expr.apply("exp", weights[t, q] - peak[q]), shape=(count, width)
        )
        mass = k.compute("mass", [width], lambda q, t: weights[t, q], over=[count])
        k.block(total, lambda q: total[q] * keep[q] + mass[q])
        mixed = products.mix(weights, lambda t, d: value[b, start + t, h, d], count, depth)
        k.block(sums, lambda d, q: sums[d, q] * keep[q] + mixed[d, q])

    def is_needed(start: Dim, count: Dim) -> Expr:
        def offset(q: Dim, t: Dim) -> Expr:
            return masked(expr.const(0, dtype), [entry(m, start + t, q) for m in masks], fill)

        def gap(q: Dim) -> Expr:
            return expr.select(expr.test(real(q)), peak[q] - offsets[q], np.inf)

        offsets = k.compute("offsets", [width], offset, over=[count], combiner="max")
        least = k.compute("gap", (), gap, over=[width], combiner="min")
        factors = [
            partial(_squares, k, lambda d, q: tile[d, q], *tile.shape),
            partial(_squares, k, lambda t, d: key[b, start + t, h, d], count, key.shape[3]),
            partial(_squares, k, lambda t, d: value[b, start + t, h, d], count, depth),
        ]
        return _is_needed(k, least[()], factors)

    # A mask that differs from query to query may be causal, and so hide half of the blocks.
    may_hide = any(len(m.shape) > 1 and 1 not in m.shape[-2:] for m in masks)
    blocks = sym.ceildiv(keys, _KEYS)
    with _in_chains(k, blocks, peak, [total, sums]) as block:
        start = block * _KEYS
        count = sym.minimum(_KEYS, keys - start, k.ranges)
        with k.when(is_needed(start, count) if may_hide and blocks != 1 else expr.const(1, "bool")):
            attend(start, count)

    share = k.compute("share", [width], lambda q: 1 / total[q])

    k.block(sums, lambda d, q: weighted_mean(sums[d, q], total[q], share[q], keys, guard))
    rows = width if is_full else sym.minimum(width, queries - first, k.ranges)
    k.block(out, lambda q, d: sums[d, q], shape=(rows, depth), at=lambda q, d: (b, first + q, h, d))


def _define(target: Target, options: dict[str, float], k: KernelBuilder, *buffers: Buffer) -> None:
    batch, queries, heads, _ = buffers[0].shape
    lanes = target.lanes(buffers[0].dtype)
    width = lanes * _VECTORS
    # The queries left over go in tiles of one vector, or in one tile if their number is known.
    whole, rest = queries // width, queries % width
    narrow = max(lanes, rest + -rest % lanes) if isinstance(rest, int) else lanes
    tiles = whole + sym.ceildiv(rest, narrow)
    tile = partial(_query_tile, target, k, buffers, **options)  # pyright: ignore[reportArgumentType]
    # A head's tiles are neighbouring tasks, so the later ones find its keys in the cache.
    with k.loop("task", batch * heads * tiles, "parallel") as task:
        b, h, index = sym.unflatten(task, (batch, heads, tiles), k.ranges)
        if whole != 0:
            with k.when(expr.test([whole - 1 - index], k.ranges)):
                tile(b, h, index * width, width, is_full=True)
        if rest != 0:
            with k.when(expr.test([index - whole], k.ranges)):
                first = whole * width + (0 if isinstance(rest, int) else (index - whole) * narrow)
                tile(b, h, first, narrow, is_full=rest == narrow)


def _define_by_queries(
    target: Target,
    options: dict[str, float],
    rows: tuple[split_keys.Rows, ...],
    k: KernelBuilder,
    *buffers: Buffer,
) -> None:
    for_one = partial(split_keys.define, target, rows, k, buffers, **options)  # pyright: ignore[reportArgumentType]
    for_many = partial(_define, target, options, k, *buffers[:-2])
    one_query.branch(k, buffers[0].shape[1], for_one, for_many)


class _Expand(KindPattern):
    def __init__(self, target: Target, kernels: relax.KernelTable) -> None:
        self.target, self.kernels = target, kernels
        self.made: dict[object, Kernel] = {}

    kinds = (relax.AttentionOp,)

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter, /) -> None:
        if not isinstance(op, relax.AttentionOp):
            return
        inputs = tuple(map(relax.tensor_of, op.inputs))
        if not all(isinstance(x.shape[3], int) and x.shape[3] > 1 for x in inputs[:3]):
            return
        define = partial(_define, self.target, op.options)
        operands, rows = list(op.inputs), ()
        if self.target.gpu:
            if (plan := warp_attention.choose_plan(inputs, self.target)) is None:
                return
            for_many = partial(warp_attention.define, plan, op.options)
            define = partial(one_query.define_by_queries, for_many, op.options)
        elif one_query.is_possible(*inputs[:2]):
            sources, rows = zip(*map(split_keys.source_of, op.inputs[1:3]), strict=True)
            operands += sources
        tensors = [relax.tensor_of(x) for x in (*operands, op.result)]
        dims = [*(d for x in tensors for d in x.shape), *(i for x in rows for i in x.indices)]
        new, binding = renumbering(sym.variables(*dims))
        *inputs, output = (x.substitute(new) for x in tensors)
        if rows := tuple(x.substitute(new) for x in rows):
            define = partial(_define_by_queries, self.target, op.options, rows)
        if (key := (*inputs, rows, *op.options.items())) not in self.made:
            self.made[key] = relax.define_kernel("attention", inputs, [output], define)
        call = self.kernels.call(self.made[key], operands, binding)
        call.location = op.location
        rewriter.replace(op, call)


@dataclass(frozen=True)
class OnlineSoftmax(ModulePass):
    """Turns attention into a kernel that keeps only a block of scores, by online softmax."""

    name = "relax-online-softmax"
    target: str = "llvm"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        with relax.KernelTable(op) as kernels:
            apply_pattern(op, _Expand(parse_target(self.target), kernels))
