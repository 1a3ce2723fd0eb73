"""The changes to a kernel that let it use a buffer with spare positions along one axis."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from tilewright.dialects import symbolic as sym
from tilewright.dialects.relax.tensor import replaced
from tilewright.dialects.symbolic import Dim, Ranges
from tilewright.dialects.tir import (
    Block,
    Buffer,
    Expr,
    For,
    If,
    Kernel,
    Load,
    Prefetch,
    Stmt,
    Store,
    expr,
    stmt,
)


class Appending(NamedTuple):
    """A kernel whose result is one of its inputs, except from position `start` to `end`."""

    kernel: Kernel
    """It writes only those positions, and finds that input's values in its result."""
    past: int
    start: Dim
    end: Dim


class _Copy(NamedTuple):
    block: Block
    source: Buffer
    start: Dim
    length: Dim


def _unmoved(block: Stmt, out: Buffer, axis: int) -> _Copy | None:
    """The positions that a block copies whole to `out`, if each keeps its place."""
    if not isinstance(block, Block) or block.store.buffer != out or block.store.combiner:
        return None
    load = block.store.value
    if not isinstance(load, Load) or load.where or load.children:
        return None
    if load.indices != block.store.indices:
        return None
    axes, spans = iter(block.axes), list[tuple[Dim, Dim]]()
    for index in expr.dims_of(load):
        moving = next(axes, None) if sym.variables(index) & block.ranges.keys() else None
        spans.append((index - moving.var, moving.extent) if moving else (index, 1))
    start, count = spans.pop(axis)
    whole = ([(0, n) for a, n in enumerate(x.shape) if a != axis] for x in (out, load.buffer))
    if any(spans != each for each in whole) or sym.variables(start) & block.ranges.keys():
        return None
    return _Copy(block, load.buffer, start, count)


def _stores(body: Sequence[Stmt], ranges: Ranges) -> Iterator[tuple[Store, Ranges]]:
    for x in body:
        if isinstance(x, Store):
            yield x, ranges
        loops = (
            x.ranges if isinstance(x, Block) else {x.name: x.extent} if isinstance(x, For) else {}
        )
        for inner in stmt.bodies(x):
            yield from _stores(inner, {**ranges, **loops})


@lru_cache(maxsize=256)
def appending(kernel: Kernel, axis: int) -> Appending | None:
    """The kernel without its blocks that copy the first positions of an input, and the last."""
    out = kernel.params[-1]
    if axis >= len(out.shape):
        return None
    copies = [x for block in kernel.body if (x := _unmoved(block, out, axis))]
    head = next((x for x in copies if x.start == 0 and x.source in kernel.params[:-1]), None)
    if head is None:
        return None
    past = head.source
    tail = next((x for x in copies if x is not head and x.source == past), None)
    start, end = head.length, tail.start if tail else out.shape[axis]
    body = [x for x in kernel.body if x is not head.block and not (tail and x is tail.block)]
    reads = {load.buffer for load in stmt.reads(body)}
    stores = [(x, ranges) for x, ranges in _stores(body, {}) if x.buffer == out]
    for store, ranges in stores:
        index = store.indices[axis]
        if isinstance(index, Expr) or not sym.nonnegative(index - start, ranges):
            return None
        if tail and not sym.nonnegative(end - 1 - index, ranges):
            return None
    if out in reads:
        return None
    if past in reads and start != past.shape[axis]:
        # What is overwritten may be read only by the store that overwrites it.
        match body:
            case [Block(store=store)] if not store.combiner and all(
                x.indices == store.indices for x in stmt.reads(body) if x.buffer == past
            ):
                body = stmt.rename(body, {past: out})
            case _:
                return None
    return Appending(replace(kernel, body=tuple(body)), kernel.params.index(past), start, end)


def _rows_before(offset: Dim, buffer: Buffer, axis: int) -> Dim:
    """How many whole runs of an axis precede a flat position, as far as its terms show."""
    row = sym.terms_of(sym.product(buffer.shape[axis:]))
    factors, size = max(row.items())
    rows: Dim = 0
    for own, coefficient in sym.terms_of(offset).items():
        term = sym.from_terms({own: coefficient})
        rows += sym.exact_quotient(term, sym.from_terms({factors: size})) or 0
    return rows


@lru_cache(maxsize=256)
def with_room(kernel: Kernel, position: int, axis: int, room: Dim) -> Kernel:
    """The kernel with one axis of a parameter made `room` long. It visits the same elements."""
    old = kernel.params[position]
    new = replace(old, shape=replaced(old.shape, axis, room))
    spare = (room - old.shape[axis]) * old.strides[axis]

    def moved(x: Stmt) -> Stmt:
        match x:
            case Prefetch(buffer, offset) if buffer == old:
                return Prefetch(old, offset + _rows_before(offset, old, axis) * spare)
            case For():
                return replace(x, body=tuple(map(moved, x.body)))
            case If():
                return If(x.condition, *(tuple(map(moved, body)) for body in stmt.bodies(x)))
            case _:
                return x

    params = (*kernel.params[:position], new, *kernel.params[position + 1 :])
    return Kernel(kernel.name, params, stmt.rename([*map(moved, kernel.body)], {old: new}))
