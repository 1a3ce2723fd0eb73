"""Attention for a single query on a GPU, as in each step of a language model.

There are too few heads to occupy the GPU, so the keys are split too. Each block of threads takes
the softmax over its own keys, and stores the weighted sum of their values with its maximum and its
total. The block of a head that finishes last rescales those to one maximum, and adds them up.
"""

# Blocks are written as lambdas of their indices, and a lambda's parameters cannot be annotated.
# pyright: reportUnknownLambdaType=false, reportUnknownArgumentType=false

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from tilewright.dialects import symbolic as sym
from tilewright.dialects.relax import Tensor
from tilewright.dialects.relax.attention import mask_index, masked, weighted_mean
from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir import Alloc, Buffer, Element, Expr, If, KernelBuilder, expr
from tilewright.dialects.tir.stmt import WARP, Arrive
from tilewright.passes.gpu.tiles import VECTOR_BYTES

_THREADS, _KEYS = 128, 64
# A block keeps a partial product for each vector of each key, and 32 KB of those at most.
_MOST_VECTORS = 128
# The floats in one vector of sums.
_LANES = 4


def _lanes(key: Buffer) -> int:
    return math.gcd(VECTOR_BYTES // key.itemsize, sym.constant_term(key.shape[3]))


@dataclass(frozen=True)
class _Head:
    """What one block does for its keys, which begin at `start`."""

    k: KernelBuilder
    b: Dim
    h: Dim
    start: Dim

    def at_key(self, x: Buffer, t: Dim, d: Dim) -> Expr:
        return x.load((self.b, self.start + t, self.h, d), [x.shape[1] - 1 - self.start - t])

    def dots(self, query: Buffer, key: Buffer) -> Buffer:
        """Neighbouring threads read neighbouring vectors of a key, and then one adds their sums."""
        lanes = _lanes(key)
        vectors = sym.constant_term(key.shape[3]) // lanes

        def term(t: Dim, v: Dim, n: Dim) -> Expr:
            return self.at_key(key, t, v * lanes + n) * query[self.b, 0, self.h, v * lanes + n]

        pieces = self.k.compute("pieces", (_KEYS, vectors), term, over=[lanes])
        # Keys whose pieces start in the same bank of shared memory begin with different pieces.
        apart = WARP // math.gcd(WARP, vectors)
        return self.k.compute(
            "dots", [_KEYS], lambda t, v: pieces[t, (v + t // apart) % vectors], over=[vectors]
        )


def _sums_by_group(k: KernelBuilder, term: Element, count: Dim, depth: Dim) -> Buffer:
    """Sums of `term(n, d)` over `n`, one for each group of threads that reads all `d` at once.

    The last group may take terms past the end.
    """
    groups = min(_KEYS, 1 << max(_THREADS * _LANES // sym.constant_term(depth), 1).bit_length() - 1)
    over = [sym.ceildiv(count, groups)]
    return k.compute("mixed", (groups, depth), lambda g, d, n: term(n * groups + g, d), over=over)


def _define(
    k: KernelBuilder, buffers: Sequence[Buffer], *, scale: float, fill: float, guard: int
) -> None:
    out, query, key, value, *masks = buffers
    (batch, queries, heads, depth), keys = out.shape, key.shape[1]
    parts, dtype = sym.maximum(sym.ceildiv(keys, _KEYS), 1), expr.compute_dtype(out.dtype)
    all_heads = batch * heads * sym.equal(queries, 1)  # The other branch needs no room.
    sums = k.alloc("sums", dtype, (all_heads, parts, depth))
    peaks, masses = (k.alloc(name, dtype, (all_heads, parts)) for name in ("peaks", "masses"))
    arrived = k.alloc("arrived", "uint32", (batch * heads,), "counters")
    with k.loop("part", batch * heads * parts, "blocks", lanes=_THREADS) as task:
        b, h, part = sym.unflatten(task, (batch, heads, parts), k.ranges)
        own, head = _Head(k, b, h, part * _KEYS), b * heads + h
        dots = own.dots(query, key)

        def score(t: Dim) -> Expr:
            real = [keys - 1 - own.start - t]
            at = b, h, own.start + t, 0
            entries = [mask.load(mask_index(mask, keys, at), real) for mask in masks]
            return expr.select(expr.test(real), masked(dots[t] * scale, entries, fill), -math.inf)

        scores = k.compute("scores", [_KEYS], score)
        highest = k.compute("highest", (), lambda t: scores[t], over=[_KEYS], combiner="maxnum")
        # A finite peak keeps `score - peak` from being NaN if every key here is masked.
        peak = expr.apply("max", highest[()], float(np.finfo(dtype).min))
        weights = k.compute("weights", [_KEYS], lambda t: expr.apply("exp", scores[t] - peak))
        k.block(peaks, lambda: peak, shape=(), at=lambda: (head, part))
        k.block(masses, lambda t: weights[t], shape=(), over=[_KEYS], at=lambda: (head, part))
        mixed = _sums_by_group(k, lambda t, d: own.at_key(value, t, d) * weights[t], _KEYS, depth)
        groups = mixed.shape[:1]
        k.block(
            sums, lambda d, g: mixed[g, d], shape=[depth], over=groups, at=lambda d: (head, part, d)
        )

        last = k.alloc("last", "bool", (), "local")
        k.body.append(Arrive(arrived, head, parts, last))
        with k.when(last[()]):
            top = k.compute("top", (), lambda p: peaks[head, p], over=[parts], combiner="maxnum")

            def rescaled(x: Buffer, p: Dim, *d: Dim) -> Expr:
                real = [parts - 1 - p]
                weight = expr.apply("exp", peaks.load((head, p), real) - top[()])
                return x.load((head, p, *d), real) * expr.select(expr.test(real), weight, 0)

            total = k.compute("total", (), partial(rescaled, masses), over=[parts])[()]
            joined = _sums_by_group(k, partial(rescaled, sums), parts, depth)
            whole = k.compute("whole", [depth], lambda d, g: joined[g, d], over=groups)
            k.block(
                out,
                lambda d: weighted_mean(whole[d], total, 1 / total, keys, guard),
                shape=[depth],
                at=lambda d: (b, 0, h, d),
            )


def is_possible(query: Buffer | Tensor, key: Buffer | Tensor) -> bool:
    """Whether there may be one query. One that attends only to itself has no keys to split."""
    return sym.bounds(query.shape[1])[0] <= 1 and query.shape[1] not in (0, key.shape[1])


def branch(
    k: KernelBuilder, queries: Dim, for_one: Callable[[], None], for_many: Callable[[], None]
) -> None:
    for_one()
    if queries != 1:
        one, k.body = k.body, []
        for_many()
        declared = [x for x in (*one, *k.body) if isinstance(x, Alloc)]
        branches = (tuple(x for x in body if x not in declared) for body in (one, k.body))
        k.body = [*declared, If(expr.test([queries - 1, 1 - queries]), *branches)]


def define_by_queries(
    for_many: Callable[..., None], options: dict[str, float], k: KernelBuilder, *buffers: Buffer
) -> None:
    """Attention by `for_many`, but by splitting the keys if there turns out to be one query."""
    query, key, value = buffers[1:4]
    fits = sym.constant_term(key.shape[3]) // _lanes(key) <= _MOST_VECTORS
    fits &= sym.constant_term(value.shape[3]) <= _MOST_VECTORS * _LANES * 2
    if not fits or not is_possible(query, key):
        return for_many(k, *buffers)
    for_one = partial(_define, k, buffers, **options)  # pyright: ignore[reportArgumentType]
    return branch(k, query.shape[1], for_one, partial(for_many, k, *buffers))
