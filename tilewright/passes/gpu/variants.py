"""Schedules a product with an open number of rows a few times, and lets the host choose.

No one schedule suits a single row, a short text and a large batch. The variants become the
branches of a `tir.if` on the number of rows, and they all read one packed copy of the weight.
"""

import bisect
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from tilewright.dialects import symbolic as sym
from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir import Alloc, Block, Buffer, If, Kernel, Names, Stmt, Store, expr, stmt
from tilewright.passes.gpu.one_row import pack_by_column
from tilewright.passes.schedule import patterns
from tilewright.passes.schedule.patterns import Contraction
from tilewright.passes.schedule.primitives import Schedule
from tilewright.passes.schedule.rules import apply_rule
from tilewright.passes.schedule.stages import Stage

# The last variant is made for this many times the rows of the one before it.
_LARGER = 32


def _open_product(stage: Stage) -> Contraction | None:
    """A contraction in which only the number of rows is open."""
    if (c := patterns.match_contraction(stage)) is None:
        return None
    others = (axis.extent for axis in stage.axes if axis not in c.rows)
    return c if sym.variables(_rows(c)) and not sym.variables(*others) else None


def _rows(c: Contraction) -> Dim:
    return sym.product(axis.extent for axis in c.rows)


def _pack_weights(s: Schedule) -> list[Stage]:
    patterns.inline_gathers(s, keep_for_contractions=False)
    for stage in list(s.stages):
        if (c := _open_product(stage)) and c.vector.buffer.scope == "constant":
            pack_by_column(s, stage, c)
    return s.stages


def _without_axes(x: Stmt, extents: Sequence[Dim]) -> Stmt:
    """A block as it is when each of some extents is 1."""
    if not isinstance(x, Block):
        return x
    gone = {axis.name: 0 for axis in x.spatial if axis.extent in extents}
    (store,) = stmt.rename([x.store], {}, gone)
    assert isinstance(store, Store)
    return Block(x.name, tuple(axis for axis in x.axes if axis.name not in gone), store)


def _sizes_giving(rows: Dim, count: int) -> dict[str, int]:
    """Values of the dimensions, all equal, for which there are about `count` rows."""

    def with_size(size: int) -> int:
        return sym.constant_term(sym.substitute(rows, dict.fromkeys(sym.variables(rows), size)))

    size = 1 + bisect.bisect_left(range(1, count), count, key=with_size)
    return dict.fromkeys(sym.variables(rows), size)


def _split_off(body: Sequence[Stmt], blocks: Sequence[Stmt]) -> tuple[list[Stmt], list[Stmt]]:
    """Some blocks with their buffers, and the rest of a body."""
    mine = {*blocks, *map(Alloc, stmt.writes(blocks))}
    return [x for x in body if x in mine], [x for x in body if x not in mine]


def _packing(body: Sequence[Stmt]) -> list[Stmt]:
    return [x for x in body if isinstance(x, Block) and patterns.is_constant(Stage(x))]


def _as_branch(body: Sequence[Stmt], taken: Dim, names: Names) -> tuple[list[Stmt], list[Stmt]]:
    """What a variant needs before the branch, and the branch.

    A temporary is empty unless the branch is `taken`, since few rows may need much room for each.
    """
    packed, renamed = stmt.writes(_packing(body)), dict[Buffer, Buffer]()
    for buffer in (x.buffer for x in body if isinstance(x, Alloc)):
        shape = buffer.shape
        if shape and buffer not in packed and buffer.scope == "global":
            shape = (shape[0] * taken, *shape[1:])
        renamed[buffer] = replace(buffer, name=names.fresh(buffer.name, "_"), shape=shape)
    body = stmt.rename(body, renamed)
    return _split_off(body, [*(x for x in body if isinstance(x, Alloc)), *_packing(body)])


def schedule_variants(kernel: Kernel, schedule: Callable[[Kernel], Kernel]) -> Kernel:
    """Apply `schedule` once, or once for each range of rows if their number is open."""
    products = (_open_product(Stage(x)) for x in kernel.body if isinstance(x, Block))
    if (c := next(filter(None, products), None)) is None:
        return schedule(kernel)
    rows, body = _rows(c), apply_rule(kernel, _pack_weights).body
    written = stmt.writes(kernel.body)
    new = [x for x in _packing(body) if stmt.writes([x]).isdisjoint(written)]
    shared, body = _split_off(body, new)
    # To the variants the packed weight is a plain parameter, which they will not pack again.
    general = Kernel(kernel.name, (*kernel.params, *stmt.allocations(shared)), tuple(body))

    def made_for(count: int) -> tuple[Stmt, ...]:
        with sym.assuming(_sizes_giving(rows, count)):
            return schedule(general).body

    variants: list[tuple[int, tuple[Stmt, ...]]] = []
    if sym.smallest(rows) == 1:
        extents = [rows, *(axis.extent for axis in c.rows)]
        single = replace(general, body=tuple(_without_axes(x, extents) for x in body))
        variants.append((1, schedule(single).body))
    usual = max(sym.smallest(rows), sym.OPEN_SIZE // 2)
    if variants and sym.nonnegative(1 - rows):  # As for a text's last token. No rows need no rule.
        many = general.body
    elif (few := made_for(usual)) != (many := made_for(usual * _LARGER)):
        variants.append((int(usual * math.sqrt(_LARGER)), few))

    names, least = Names(buffer.name for buffer in general.params), 1
    branches: list[tuple[int, list[Stmt]]] = []
    for most, variant in variants:
        taken = sym.at_least(rows, least) * sym.at_least(most, rows)
        before, branch = _as_branch(variant, taken, names)
        shared += before
        branches.append((most, branch))
        least = most + 1
    others = 1 - sym.at_least(rows, 1) * sym.at_least(least - 1, rows) if variants else 1
    before, choice = _as_branch(many, others, names)
    for most, branch in reversed(branches):
        choice = [If(expr.test([rows - 1, most - rows]), tuple(branch), tuple(choice))]
    return replace(kernel, body=(*shared, *before, *choice))
