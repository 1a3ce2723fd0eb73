"""Attention as an algorithm that never holds all of its scores.

A task takes a tile of queries through the keys, a block at a time, and rescales what it has summed
whenever the running maximum rises. The queries lie along the vector lanes. So maxima and sums
over keys need no shuffles, and the keys and values are read where they lie, with no packing.
"""

# Blocks are written as lambdas of their indices, and a lambda's parameters cannot be annotated.
# pyright: reportUnknownLambdaType=false, reportUnknownArgumentType=false

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import PatternRewriter

from tilewright import dtypes
from tilewright.dialects import relax
from tilewright.dialects import symbolic as sym
from tilewright.dialects.relax.attention import masked
from tilewright.dialects.relax.elementwise import broadcast_index
from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir import Buffer, Expr, Kernel, KernelBuilder, expr
from tilewright.passes.graph.rewriting import KindPattern, apply_pattern
from tilewright.target import STATIC_SHARED_BYTES, Target, parse_target

# Keys in a block: its scores stay in the first-level cache, and common tile heights divide it.
_KEYS = 96
# Queries in a tile, as vectors. Each block of keys and values is read once for all of them.
_VECTORS = 4
_GPU_THREADS = 128


def _running_dtype(dtype: str, keys: Dim, keys_at_once: int = _KEYS) -> str:
    """For the sums that take an addition from each block of keys."""
    return expr.total_dtype(dtype, sym.ceildiv(keys, keys_at_once))


def _query_tile(
    k: KernelBuilder,
    buffers: Sequence[Buffer],
    b: Dim,
    h: Dim,
    first: Dim,
    width: int,
    *,
    scale: float,
    fill: float,
    guard: int,
    keys_at_once: int = _KEYS,
) -> None:
    out, query, key, value, *masks = buffers
    queries, keys, depth = query.shape[1], key.shape[1], value.shape[3]
    dtype = expr.compute_dtype(out.dtype)

    def real(q: Dim) -> list[Dim]:
        return [queries - 1 - first - q]

    def state(name: str, shape: Sequence[Dim], start: float, dtype: str = dtype) -> Buffer:
        return k.compute(name, shape, lambda *_: expr.const(start, dtype))

    tile = k.compute(
        "query",
        (query.shape[3], width),
        lambda d, q: query.load((b, first + q, h, d), real(q)) * scale,
    )
    # A finite start keeps `score - peak` from being NaN while every key so far is masked.
    peak = state("peak", [width], float(np.finfo(dtype).min))
    running = _running_dtype(dtype, keys, keys_at_once)
    total, sums = state("total", [width], 0, running), state("sums", (depth, width), 0, running)
    wide = partial(expr.cast, dtype=running)
    with k.loop("keys", sym.ceildiv(keys, keys_at_once)) as block:
        start = block * keys_at_once
        count = sym.minimum(keys_at_once, keys - start, k.ranges)

        def score(t: Dim, q: Dim) -> Expr:
            places = ((m, broadcast_index(m.shape, (b, h, start + t, first + q))) for m in masks)
            entries = [m.load(at, real(q) if at and at[-1] != 0 else ()) for m, at in places]
            return masked(dots[t, q], entries, fill)

        dots, weights = (
            k.alloc(name, dtype, (keys_at_once, width)) for name in ("dots", "weights")
        )
        k.block(
            dots,
            lambda t, q, d: key[b, start + t, h, d] * tile[d, q],
            shape=(count, width),
            over=tile.shape[:1],
        )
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
        k.block(total, lambda q: total[q] * wide(keep[q]) + wide(mass[q]))
        mixed = k.compute(
            "mixed",
            (depth, width),
            lambda d, q, t: value[b, start + t, h, d] * weights[t, q],
            over=[count],
        )
        k.block(sums, lambda d, q: sums[d, q] * wide(keep[q]) + wide(mixed[d, q]))

    share = k.compute("share", [width], lambda q: 1 / total[q])

    def mean(d: Dim, q: Dim) -> Expr:
        # With no keys the sum is empty. With the guard, weights of 0 / 0 or NaN count as 0, and
        # the former have been summed as 0 all along, which keeps a NaN that the values cause.
        weighed = total[q] > 0 if guard else expr.test([keys - 1])
        unweighed = expr.select(expr.apply("eq", total[q], 0), sums[d, q], 0)
        return expr.select(weighed, sums[d, q] * share[q], unweighed)

    k.block(sums, mean)
    rows = sym.minimum(width, queries - first, k.ranges)
    k.block(out, lambda q, d: sums[d, q], shape=(rows, depth), at=lambda q, d: (b, first + q, h, d))


def _define_for_gpu(options: dict[str, float], k: KernelBuilder, *buffers: Buffer) -> None:
    """A block of threads takes a tile of queries, and holds the tile's state in shared memory."""
    batch, queries, heads, _ = buffers[0].shape
    count = sym.ceildiv(queries, width := _gpu_width(buffers[1].shape, buffers[3].shape))
    with k.loop("task", batch * heads * count, "blocks", lanes=_GPU_THREADS) as task:
        b, h, index = sym.unflatten(task, (batch, heads, count), k.ranges)
        _query_tile(k, buffers, b, h, index * width, width, **options)  # pyright: ignore[reportArgumentType]


def _gpu_width(query: Sequence[Dim], value: Sequence[Dim]) -> int:
    """The most queries whose state fits in shared memory, with a few rows of statistics."""
    words = dtypes.itemsize(_running_dtype("float32", value[1])) // 4
    rows = sym.estimate(query[3] + value[3] * words) + _KEYS + 16
    return next((width for width in (32, 16, 8, 4) if 4 * rows * width <= STATIC_SHARED_BYTES), 0)


def _define(target: Target, options: dict[str, float], k: KernelBuilder, *buffers: Buffer) -> None:
    batch, queries, heads, _ = buffers[0].shape
    lanes = target.lanes(buffers[0].dtype)
    # If one head's keys and values outgrow the cache, tiles twice as wide read them half as often.
    head_bytes = sum(x.shape[1] * x.shape[3] * x.itemsize for x in buffers[2:4])
    wider = 2 if sym.smallest(head_bytes) >= target.l2_bytes // 2 else 1
    width = lanes * _VECTORS * wider
    # The queries left over go in tiles of one vector, or in one tile if their number is known.
    whole, rest = queries // width, queries % width
    narrow = max(lanes, rest + -rest % lanes) if isinstance(rest, int) else lanes
    tile = partial(_query_tile, k, buffers, keys_at_once=_KEYS // wider, **options)  # pyright: ignore[reportArgumentType]
    for first, count, size in (
        (0, whole, width),
        (whole * width, sym.ceildiv(rest, narrow), narrow),
    ):
        if count != 0:
            with k.loop("task", batch * heads * count, "parallel") as task:
                b, h, index = sym.unflatten(task, (batch, heads, count), k.ranges)
                tile(b, h, first + index * size, size)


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
        fits = inputs[0].dtype != "float64" and _gpu_width(inputs[0].shape, inputs[2].shape)
        if self.target.gpu and not fits:
            return
        if (key := (inputs, *op.options.items())) not in self.made:
            define = partial(
                _define_for_gpu if self.target.gpu else partial(_define, self.target), op.options
            )
            self.made[key] = relax.define_kernel(
                "attention", inputs, [relax.tensor_of(op.result)], define
            )
        call = self.kernels.call(self.made[key], op.inputs)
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
