"""Online softmax on a GPU, where each warp takes 16 queries through the keys.

A warp keeps its queries' scores and sums in registers, so both products can run on tensor cores
with nothing stored between them. The warps of a block share each block of keys and values, which
they copy to shared memory while they work on the one before.
"""

# Blocks are written as lambdas of their indices, and a lambda's parameters cannot be annotated.
# pyright: reportUnknownLambdaType=false, reportUnknownArgumentType=false

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tilewright import dtypes
from tilewright.dialects import symbolic as sym
from tilewright.dialects.relax import Tensor
from tilewright.dialects.relax.attention import mask_index, masked, weighted_mean
from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir import Axis, Block, Buffer, Expr, KernelBuilder, Store, expr
from tilewright.dialects.tir.expr import Scope
from tilewright.dialects.tir.stmt import WARP
from tilewright.target import Target

# A warp's queries. Tensor cores also take keys and depths in multiples of this.
_SIDE = 16
_MOST_KEYS = 64
# The most columns of the values whose sums fit in registers. Wider ones are shared among blocks.
_MOST_COLUMNS = 128
# Each block of keys makes one addition to the sums, so they start again after a group of blocks.
_GROUP = expr.MOST_ADDITIONS - _MOST_KEYS


def _padded(size: int) -> int:
    return sym.ceildiv(size, _SIDE) * _SIDE


def _varies(mask: Buffer | Tensor) -> tuple[bool, bool]:
    """Whether a mask differs between keys, and whether between queries."""
    *_, keys, queries = (1, 1, *mask.shape)
    return keys != 1, queries != 1


@dataclass(frozen=True)
class Plan:
    """The sizes of a block's work."""

    warps: int
    keys: int
    stages: int
    depth: int
    """Of the queries and keys, with padding."""
    columns: int
    """Of the values, with padding."""
    tensor_cores: bool

    def shared_bytes(self, query: Tensor, masks: Sequence[Tensor]) -> int:
        itemsize, queries = dtypes.itemsize(query.dtype), self.warps * _SIDE
        for_a_key = (self.depth + self.columns) * itemsize + sum(
            dtypes.itemsize(x.dtype) * (queries if _varies(x)[1] else 1) for x in masks
        )
        weights = 0 if self.tensor_cores else queries * self.keys * dtypes.itemsize("float32")
        return queries * self.depth * itemsize + weights + self.stages * self.keys * for_a_key


def choose_plan(inputs: Sequence[Tensor], target: Target) -> Plan | None:
    """The largest blocks that fit in shared memory and that the input fills, if any fits."""
    query, key, value, *masks = inputs
    if query.dtype == "float64":
        return None
    tensor_cores = target.has_tensor_cores(query.dtype, query.dtype, "float32")
    depth, width = (sym.constant_term(x.shape[3]) for x in (query, value))
    columns = _padded(sym.ceildiv(width, sym.ceildiv(width, _MOST_COLUMNS)))
    # The scores of more keys would not fit in registers beside wide sums or 32-bit operands.
    is_roomy = tensor_cores and query.dtype in expr.HALVES and columns <= _MOST_COLUMNS // 2
    most_keys = _MOST_KEYS if is_roomy else _MOST_KEYS // 2

    def halves(most: int, length: Dim) -> list[int]:
        sizes = (most, most // 2, most // 4)
        return [n for n in sizes if n == _SIDE or _SIDE < n < 2 * sym.bounds(length)[1]]

    plans = (
        Plan(queries // _SIDE, keys, stages, _padded(depth), columns, tensor_cores)
        for stages, queries, keys in itertools.product(
            (2, 1),
            halves(4 * _SIDE, query.shape[1]),
            halves(most_keys, key.shape[1]),
        )
    )
    return next((x for x in plans if x.shared_bytes(query, masks) <= target.shared_bytes), None)


class _Warp:
    """Writes one warp's work. `first` is its block's first query, and `column` its first column."""

    def __init__(
        self,
        k: KernelBuilder,
        plan: Plan,
        buffers: Sequence[Buffer],
        task: Sequence[Dim],
        warp: Dim,
    ) -> None:
        self.k, self.plan, self.row = k, plan, warp * _SIDE
        self.out, query, self.key, self.value, *self.masks = buffers
        self.batch, self.head, tile, part = task
        self.first, self.column = tile * plan.warps * _SIDE, part * plan.columns
        shape = (plan.warps * _SIDE, plan.depth)
        self.queries = self._staged("queries", query, self.first, 0, shape, "swizzled")
        # A finite start keeps `score - peak` from being NaN while every key so far is masked.
        lowest = expr.const(float(np.finfo(np.float32).min), "float32")
        self.peak = k.compute("peak", [_SIDE], lambda q: lowest)
        zero = expr.const(0, "float32")
        self.total = k.compute("total", [_SIDE], lambda q: zero)
        self.sums = k.compute("sums", (_SIDE, plan.columns), lambda q, d: zero)
        self.blocks = sym.ceildiv(self.key.shape[1], plan.keys)

    def _staged(
        self, name: str, source: Buffer, first: Dim, column: Dim, shape: Sequence[int], scope: Scope
    ) -> Buffer:
        """A tile of one head in shared memory, with zeros past the source's ends."""

        def element(t: Dim, d: Dim) -> Expr:
            inside = (source.shape[1] - 1 - first - t, source.shape[3] - 1 - column - d)
            return source.load((self.batch, first + t, self.head, column + d), inside)

        self.k.block(tile := self.k.alloc(name, source.dtype, shape, scope), element)
        return tile

    def _mask(self, mask: Buffer, start: Dim) -> Callable[[Dim, Dim], Expr]:
        """A mask's entry for one of the warp's queries and one of a block's keys."""
        by_key, by_query = _varies(mask)

        def entry(q: Dim, t: Dim) -> Expr:
            point = self.batch, self.head, start + t, self.first + q
            at = mask_index(mask, self.key.shape[1], point)
            ends = zip(mask.shape[-2:], at[-2:], strict=True)
            return mask.load(at, [extent - 1 - index for extent, index in ends])

        if not by_key:
            return lambda q, t: entry(self.row + q, t)
        shape = (self.plan.warps * _SIDE if by_query else 1, self.plan.keys)
        self.k.block(tile := self.k.alloc("mask", mask.dtype, shape, "swizzled"), entry)
        return lambda q, t: tile[(self.row + q) * by_query, t]

    def _take_block(self, start: Dim, scale: float, fill: float) -> None:
        k, plan, peak = self.k, self.plan, self.peak
        keys = self._staged("keys", self.key, start, 0, (plan.keys, plan.depth), "swizzled")
        # Without tensor cores, a warp reads the values of only one key at a time.
        scope, shape = "swizzled" if plan.tensor_cores else "shared", (plan.keys, plan.columns)
        values = self._staged("values", self.value, start, self.column, shape, scope)
        masks, shape = [self._mask(mask, start) for mask in self.masks], (_SIDE, plan.keys)
        dots = k.compute(
            "dots",
            shape,
            lambda q, t, d: self.queries[self.row + q, d] * keys[t, d],
            over=[plan.depth],
        )

        def score(q: Dim, t: Dim) -> Expr:
            real = masked(dots[q, t] * scale, [mask(q, t) for mask in masks], fill)
            return expr.select(expr.test([self.key.shape[1] - 1 - start - t]), real, -math.inf)

        scores = k.compute("scores", shape, score)
        highest = k.compute(
            "highest", [_SIDE], lambda q, t: scores[q, t], over=[plan.keys], combiner="maxnum"
        )
        risen = k.compute("risen", [_SIDE], lambda q: expr.apply("maxnum", highest[q], peak[q]))
        keep = k.compute("keep", [_SIDE], lambda q: expr.apply("exp", peak[q] - risen[q]))
        k.block(peak, lambda q: risen[q])
        weights = k.alloc("weights", values.dtype if plan.tensor_cores else "float32", shape)
        k.block(weights, lambda q, t: expr.apply("exp", scores[q, t] - peak[q]))
        # The total is of the rounded weights, so that their shares still add up to 1.
        mass = k.compute("mass", [_SIDE], lambda q, t: weights[q, t], over=[plan.keys])
        row: Dim = 0
        if not plan.tensor_cores:  # Then each thread needs whole rows of weights.
            held, row = weights, self.row
            weights = k.alloc("rows", held.dtype, (plan.warps * _SIDE, plan.keys), "swizzled")
            k.block(weights, lambda q, t: held[q, t], shape=shape, at=lambda q, t: (row + q, t))
        mixed = k.compute(
            "mixed",
            self.sums.shape,
            lambda q, d, t: weights[row + q, t] * values[t, d],
            over=[plan.keys],
        )
        k.block(self.total, lambda q: self.total[q] * keep[q] + mass[q])
        k.block(self.sums, lambda q, d: self.sums[q, d] * keep[q] + mixed[q, d])

    def _take_blocks(self, first: Dim, count: Dim, scale: float, fill: float) -> None:
        is_pipelined = self.plan.stages > 1 and count != 1
        kind = "pipelined" if is_pipelined else "serial"
        with self.k.loop("keys", count, kind, self.plan.stages * is_pipelined) as block:
            self._take_block((first + block) * self.plan.keys, scale, fill)

    def _carry(
        self, part: Buffer, whole: Buffer, at: Sequence[Dim], keep: Buffer, group: Dim
    ) -> None:
        """Add a group's sums to those of the earlier groups. The last group gets the result."""
        k = self.k

        def place(q: Dim, *d: Dim) -> tuple[Dim, ...]:
            return *at[:-1], at[-1] + q, *d

        def added(q: Dim, *d: Dim) -> Expr:
            before = whole.load(place(q, *d), [group - 1]) * expr.cast(keep[q], whole.dtype)
            return before + expr.cast(part[(q, *d)], whole.dtype)

        k.block(whole, added, shape=part.shape, at=place)
        is_last = expr.test([(group + 1) * _GROUP - self.blocks])
        k.block(part, lambda *i: expr.select(is_last, whole[place(*i)], 0))

    def take_keys(self, scale: float, fill: float, carried: Buffer | None, task: Dim) -> None:
        if carried is None:
            self._take_blocks(0, self.blocks, scale, fill)
            return
        k, peak = self.k, self.peak
        total = k.alloc("carried_total", carried.dtype, [_SIDE])
        with k.loop("group", sym.ceildiv(self.blocks, _GROUP)) as group:
            before = k.compute("before", [_SIDE], lambda q: peak[q])
            count = sym.minimum(_GROUP, self.blocks - group * _GROUP, k.ranges)
            self._take_blocks(group * _GROUP, count, scale, fill)
            with k.when(expr.test([self.blocks - _GROUP - 1])):
                keep = k.compute("keep", [_SIDE], lambda q: expr.apply("exp", before[q] - peak[q]))
                self._carry(self.total, total, [0], keep, group)
                self._carry(self.sums, carried, [task, self.row], keep, group)

    def store(self, guard: int) -> None:
        k, out, first = self.k, self.out, self.first + self.row
        share = k.compute("share", [_SIDE], lambda q: 1 / self.total[q])
        # `k.block` would drop an axis of one query, and a warp needs both axes.
        q = Axis(
            "%i0", sym.minimum(_SIDE, sym.maximum(out.shape[1] - first, 0, k.ranges), k.ranges)
        )
        d = Axis("%i1", sym.minimum(self.plan.columns, out.shape[3] - self.column, k.ranges))
        mean = weighted_mean(
            self.sums[q.var, d.var], self.total[q.var], share[q.var], self.key.shape[1], guard
        )
        at = (self.batch, first + q.var, self.head, self.column + d.var)
        k.body.append(Block(out.name, (q, d), Store(out, at, expr.cast(mean, out.dtype))))


def define(plan: Plan, options: dict[str, float], k: KernelBuilder, *buffers: Buffer) -> None:
    batch, queries, heads, width = buffers[0].shape
    tiles = sym.ceildiv(queries, plan.warps * _SIDE)
    tasks = (batch, heads, tiles, sym.ceildiv(width, plan.columns))
    # Registers have no room for the sums of earlier groups. This buffer is empty for one group.
    has_groups = sym.at_least(sym.ceildiv(buffers[2].shape[1], plan.keys), _GROUP + 1)
    shape = (sym.product(tasks) * has_groups, plan.warps * _SIDE, plan.columns)
    carried = k.alloc("carried", "float64", shape) if has_groups != 0 else None
    with (
        k.loop("task", sym.product(tasks), "blocks", lanes=plan.warps * WARP) as task,
        k.loop("warp", plan.warps, "warps") as index,
    ):
        warp = _Warp(k, plan, buffers, sym.unflatten(task, tasks, k.ranges), index)
        warp.take_keys(options["scale"], options["fill"], carried, task)
        warp.store(int(options["guard"]))
