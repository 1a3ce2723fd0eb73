"""Adds up the parts of a split reduction in the launch that computes them.

The blocks that share a tile of the result each store their part, and then count themselves in. The
one that comes last adds all the parts in a fixed order, so it makes no difference which it is.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from tilewright.dialects import symbolic as sym
from tilewright.dialects.symbolic import Dim, Ranges
from tilewright.dialects.tir import (
    Alloc,
    Block,
    Buffer,
    Expr,
    For,
    If,
    Kernel,
    Load,
    Names,
    Stmt,
    Store,
    Test,
    expr,
    stmt,
)
from tilewright.dialects.tir.stmt import Arrive

# One block reads this much from the L2 cache in about the time that a second launch takes to
# start, at a guessed 64 bytes in each cycle. More is better read by many blocks.
_MOST_BYTES = 128 << 10
# One thread adds all the parts of an element, in code that is written out in full.
_MOST_PARTS = 32


def _path(body: Sequence[Stmt], buffer: Buffer) -> list[Stmt]:
    """The loops and tests around a buffer's only store, and then that store. Or else nothing."""
    match [x for x in body if buffer in stmt.writes([x])]:
        case [Store(combiner=None) as store]:
            return [store]
        case [For(body=inner) | If(condition=Test(), then=inner, otherwise=()) as x]:
            rest = _path(inner, buffer)
            return [x, *rest] if rest else []
        case _:
            return []


def _tile_bytes(path: Sequence[Stmt], itemsize: int) -> float:
    ranges, size = dict[str, Dim](), float(itemsize)
    for loop in (x for x in path if isinstance(x, For)):
        size *= sym.bounds(loop.extent, ranges)[1] if ranges else 1
        ranges[loop.name] = loop.extent
    return size


def _tile_of(launch: For, path: Sequence[Stmt], store: Store, parts: int) -> Dim | None:
    """Which tile a block has, if the grid has all the tiles of one part, then of the next..."""
    if (tiles := sym.exact_quotient(launch.extent, parts)) is None:
        return None
    block, (part, *others) = sym.var(launch.name), expr.dims_of(store.target)
    others += [dim for x in path for dim in stmt.dims_of(x)]
    repeats = all(sym.substitute(dim, {launch.name: block + tiles}) == dim for dim in others)
    return block % tiles if repeats and part == block // tiles else None


def _point(join: Block, read: Load, at: Sequence[Dim], ranges: Ranges) -> dict[str, Dim] | None:
    """The values of the join's spatial axes at which it reads the element `at` of each part."""
    point: dict[str, Dim] = {}
    for index, value in zip(expr.dims_of(read)[1:], at, strict=True):
        axes = [axis for axis in join.spatial if axis.name in sym.variables(index)]
        extents = [axis.extent for axis in axes]
        if index != sym.flatten([axis.var for axis in axes], extents):
            return None
        point |= zip((x.name for x in axes), sym.unflatten(value, extents, ranges), strict=True)
    return point if len(point) == len(join.spatial) else None


def _with_epilogue(kernel: Kernel, join: Block, total: Expr) -> tuple[Store, list[Stmt]]:
    """The store that ends the join and any epilogue, and the statements that it replaces."""
    sums, body = join.store.target, kernel.body
    later = [x for x in body[body.index(join) + 1 :] if not isinstance(x, Alloc)]
    readers = [x for x in body if any(y.buffer == sums.buffer for y in stmt.reads([x]))]
    if Alloc(sums.buffer) in body and readers and readers == later[:1]:
        (out,) = readers
        extents = [axis.extent for axis in join.spatial]
        if isinstance(out, Block) and [axis.extent for axis in out.axes] == extents:
            names = {a.name: b.var for a, b in zip(out.axes, join.spatial, strict=True)}
            (store,) = stmt.rename([out.store], {}, names)
            is_direct = all(x is sums for x in stmt.reads([store]) if x.buffer == sums.buffer)
            if isinstance(store, Store) and is_direct and not store.combiner:
                value = expr.replace_nodes(store.value, {sums: total})
                return replace(store, value=value), [Alloc(sums.buffer), join, out]
    return Store(sums.buffer, sums.indices, total), [join]


def _joined(kernel: Kernel, launch: For, join: Block) -> Kernel | None:
    read, reduced = join.store.value, [axis for axis in join.axes if axis.reduce]
    if not (isinstance(read, Load) and join.store.combiner and len(reduced) == 1):
        return None
    (part,) = reduced
    if read.children or read.indices[:1] != (part.var,):
        return None
    if read.where or not isinstance(parts := part.extent, int):
        return None
    path = _path(launch.body, read.buffer)
    around, store = path[:-1], path[-1] if path else None
    if not isinstance(store, Store):
        return None
    size = parts * _tile_bytes([launch, *around], read.buffer.itemsize)
    if parts > _MOST_PARTS or size > _MOST_BYTES:
        return None
    ranges = {x.name: x.extent for x in (launch, *around) if isinstance(x, For)}
    tile = _tile_of(launch, around, store, parts)
    point = _point(join, read, expr.dims_of(store.target)[1:], ranges)
    if tile is None or point is None:
        return None

    total, *others = (expr.substitute(read, {part.name: n}) for n in range(parts))
    for other in others:
        total = expr.apply(join.store.combiner, total, other)
    last_store, replaced = _with_epilogue(kernel, join, total)
    indices = tuple(sym.substitute(i, point, ranges) for i in expr.dims_of(last_store.target))
    finish: Stmt = Store(
        last_store.buffer, indices, expr.substitute(last_store.value, point, ranges)
    )
    for x in reversed(around):
        finish = replace(x, body=(finish,)) if isinstance(x, For) else replace(x, then=(finish,))

    names = Names(x.name for x in (*kernel.params, *stmt.allocations(kernel.body)))
    counters = Buffer(names.fresh("arrived"), "uint32", (launch.extent // parts,), "counters")
    last = Buffer(names.fresh("last"), "bool", (), "local")
    ending = Alloc(last), Arrive(counters, tile, parts, last), If(last[()], (finish,))
    whole = replace(launch, body=(*launch.body, *ending))
    kept = [whole if x is launch else x for x in kernel.body if x not in replaced]
    declared = [x for x in kept if x == Alloc(last_store.buffer)]
    body = (Alloc(counters), *declared, *(x for x in kept if x not in declared))
    return replace(kernel, body=body)


def join_in_last_blocks(kernel: Kernel) -> Kernel:
    """Move each block that adds up the parts of the launch before it into that launch."""
    work = [x for x in kernel.body if not isinstance(x, Alloc)]
    for launch, join in pairwise(work):
        if isinstance(launch, For) and launch.kind == "blocks" and isinstance(join, Block):
            kernel = _joined(kernel, launch, join) or kernel
    return kernel
