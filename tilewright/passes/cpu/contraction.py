"""The CPU schedule of every contraction: matrix products, convolutions, attention's products.

One operand is packed in panels a few vectors wide. A tile of sums, some rows by one panel, stays
in registers while a step along the reduction loads the panel's vectors and broadcasts one element
of each row. The rows are read where they lie, so a convolution needs no im2col buffer.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tilewright import dtypes
from tilewright.dialects import symbolic as sym
from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir import Axis, Load
from tilewright.passes.cpu.costs import (
    CACHE_LINE,
    Problem,
    Tiles,
    TileSpace,
    arithmetic_cost,
    worth_threads,
)
from tilewright.passes.schedule.choices import choose
from tilewright.passes.schedule.patterns import Contraction, match_contraction, twin_axes
from tilewright.passes.schedule.primitives import Schedule
from tilewright.passes.schedule.spans import Span
from tilewright.passes.schedule.stages import Loop, Stage
from tilewright.target import DotProduct, Target

# An epilogue of more instructions than this loops over the tile's rows instead of being unrolled.
_LIGHT_EPILOGUE = 12
# So does one after a deeper reduction than this, beside which unrolling saves nothing.
_SHALLOW = 512
# Steps of a reduction in one turn of its loop, for a kernel of so many products that the longer
# code is worth compiling. A core that is shared with another thread gains the most from it.
_UNROLL, _HEAVY = 4, 1 << 27
# Bytes between elements beyond which they share few cache sets, and no prefetcher follows them.
_FAR = 2048


def _contiguous_tail(load: Load, axes: Sequence[Axis]) -> int:
    """How many of the last axes step through a load as one axis would."""
    steps = [sym.stride(load.offset, axis.name) for axis in axes]
    count = 1
    while count < len(axes) and (step := steps[-count]) is not None:
        if steps[-count - 1] != step * axes[-count].extent:
            break
        count += 1
    return count


def _size(s: Schedule, axes: Sequence[Axis]) -> Dim:
    """How many points some axes have, at most, if that varies with the loops around them."""
    return sym.product(Span.whole(axis.extent, s.ranges).bound for axis in axes)


def _is_scattered(s: Schedule, stage: Stage, c: Contraction) -> bool:
    """Whether each step of the sum reads another page of the rows, over and over for each panel."""
    term, *others = stage.reduced
    step = sym.stride(c.scalar.offset, term.name)
    far = step is None or sym.estimate(step) * c.scalar.buffer.itemsize >= _FAR
    long = isinstance(term.extent, int) and min(term.extent, sym.estimate(c.column.extent)) >= 64
    return far and long and bool(c.rows) and not (others or s.ranges)


def _dot_product(stage: Stage, c: Contraction, target: Target) -> DotProduct | None:
    """The instruction that takes several of a sum's terms at once."""
    last = stage.reduced[-1]
    if (c.element.dtype, stage.buffer.dtype) != (
        "int8",
        "int32",
    ) or c.vector.buffer.scope == "local":
        return None
    fitting = (
        dot
        for dot in target.dot_products
        if dot.dtype == c.scalar.dtype and dot.is_exact(c.bound) and last.extent % dot.terms == 0
    )
    return next(fitting, None) if sym.stride(c.scalar.offset, last.name) == 1 else None


def _describe(s: Schedule, stage: Stage, c: Contraction, dot: DotProduct | None) -> Problem:
    terms = dot.terms if dot else 1
    return Problem(
        batch=_size(s, c.batch),
        rows=_size(s, c.rows),
        columns=c.column.extent,
        depth=_size(s, stage.reduced) // terms,
        dtype=stage.buffer.dtype,
        scalar_bytes=c.scalar.buffer.size * c.scalar.buffer.itemsize,
        packed=c.vector.buffer.scope != "local",
        vector_bytes=c.vector.buffer.size * dtypes.itemsize(c.element.dtype),
        in_task=bool(s.ranges),
        step_bytes=dtypes.itemsize(c.element.dtype) * terms,
        dot=dot,
        interleaved=bool(c.rows)
        and all(stage.axes.index(x) > stage.axes.index(c.rows[-1]) for x in c.batch),
    )


def _block_reduction(
    s: Schedule, stage: Stage, scalar: Load, depth: int
) -> tuple[list[Loop], list[Loop]]:
    """Outer and inner reduction loops, where the inner ones take about `depth` steps."""
    together = _contiguous_tail(scalar, stage.reduced)
    s.fuse(*map(stage.loop, stage.reduced[-together:]))
    outer: list[Loop] = list(map(stage.loop, stage.reduced))
    inner: list[Loop] = []
    while outer and depth > 1:
        extent = _size(s, [stage.axis(outer[-1].axis)])
        if isinstance(extent, sym.Sym) or extent > depth:
            even = depth if isinstance(extent, sym.Sym) else -(-extent // -(-extent // depth))
            outer[-1], within = s.split(outer[-1], even + -even % _UNROLL)
            return outer, [within, *inner]
        inner.insert(0, outer.pop())
        depth //= max(extent, 1)
    return outer, inner


def _unroll_reduction(s: Schedule, stage: Stage, loop: Loop, rows: Loop, problem: Problem) -> Loop:
    """Returns the innermost reduction loop that is left."""
    work = problem.batch * problem.rows * problem.columns * problem.depth
    heavy = sym.bounds(work * sym.product(s.ranges.values()), s.ranges)[1] >= _HEAVY
    whole = Span.whole(stage.axis(loop.axis).extent, s.ranges).remainders(_UNROLL) == set()
    # LLVM reorders unrolled steps until the sums no longer fit in the registers, if they are
    # integers, or if the rows' addresses depend on open dimensions and use up the other registers.
    regular = isinstance(problem.rows, int) or all(
        isinstance(sym.stride(x.offset, rows.axis), int) for x in stage.loads
    )
    if heavy and whole and regular and problem.dtype in dtypes.FLOATS:
        loop, steps = s.split(loop, _UNROLL)
        s.unroll(steps)
    return loop


def _next_block(
    stage: Stage, packed: Stage, inner: Sequence[Loop], rows: Loop, tiles: Tiles, problem: Problem
) -> Callable[[int], list[Dim]]:
    """While the tiles of rows pass over one block of a panel, fetch the next block by shares.

    A block's first pass would otherwise wait for memory, while the rest leave memory idle.
    The result gives the places to fetch in a turn of so many steps.
    """
    loops = [loop for loop in stage.loops if loop.reduces]
    sizes = {loop.axis: loop.step for loop in loops if loop not in inner}
    extents = [sizes.get(loop.axis) or stage.axis(loop.axis).extent for loop in inner]
    within = sym.flatten(
        [
            sym.var(x.axis) % n if x.axis in sizes else sym.var(x.axis)
            for x, n in zip(inner, extents, strict=True)
        ],
        extents,
    )
    steps, block = sym.product(extents), tiles.block * tiles.rows
    here = next(x for x in stage.loads if x.buffer == packed.buffer).offset
    width = sym.stride(here, inner[-1].axis) or 0
    passes = sym.maximum(sym.ceildiv(sym.minimum(problem.rows, block), tiles.rows), 1)
    share = sym.ceildiv(width, passes)
    ahead = (sym.var(rows.axis) % max(block, 1) // tiles.rows * steps + within) * share
    start = here + (steps - within) * width + ahead
    # With an open number of rows, enough for two passes. A single pass asks for every other line.
    most = share if isinstance(share, int) else sym.ceildiv(sym.estimate(width), 2)

    def places(turn: int) -> list[Dim]:
        count = max(sym.estimate(sym.ceildiv(most * turn * packed.buffer.itemsize, CACHE_LINE)), 1)
        # Each place that is no constant distance from another takes a register.
        half, line = -(-count // 2), CACHE_LINE // packed.buffer.itemsize
        starts = start, start + sym.ceildiv(share * turn * half, count)
        return [starts[n // half] + n % half * line for n in range(count)]

    return places


def _contraction(stage: Stage) -> Contraction:
    c = match_contraction(stage)
    assert c is not None
    return c


def _pack(
    s: Schedule, stage: Stage, problem: Problem, width: int
) -> tuple[Contraction, Stage | None]:
    """Lay the vector operand out in panels, with a dot product's terms side by side."""
    dot, packed = problem.dot, None
    term = s.factor(stage, stage.reduced[-1], dot.terms) if dot else None
    c = _contraction(stage)
    if problem.packed:
        sizes = sym.variables(*(axis.extent for axis in stage.axes if axis not in c.rows))
        lift = problem.in_task and c.vector.buffer.scope == "constant" and not sizes
        packed = s.cache_read(
            stage, c.vector, c.column, width, element=c.element, innermost=term, lift=lift
        )
        s.round_up(stage, c.column, width)
    if dot and term:
        s.spell_out(stage, term, dot.saturates)
    return c, packed


def schedule_contraction(s: Schedule, stage: Stage, out: Stage, target: Target) -> Stage | None:
    """Schedule a contraction and `out`, its epilogue. Returns the packing stage, if any."""
    if _is_scattered(s, stage, c := _contraction(stage)):
        (term,) = stage.reduced
        s.cache_read(stage, c.scalar, term, sym.constant_term(term.extent))
        c = _contraction(stage)
    problem = _describe(s, stage, c, _dot_product(stage, c, target))
    tiles, lanes = choose(TileSpace(problem, target)), target.lanes(problem.dtype)
    c, packed = _pack(s, stage, problem, width := tiles.vectors * lanes)

    twin = twin_axes(stage, out)
    batch = [out.loop(twin[axis.name]) for axis in c.batch]
    panels, out_vectors, out_lanes = s.split(out.loop(twin[c.column.name]), tiles.vectors, lanes)
    vectors, lane = s.split(stage.loop(c.column), lanes)
    outer, inner = _block_reduction(s, stage, c.scalar, tiles.depth)
    blocks: list[Loop] = []
    out_rows: list[Loop] = []
    rows: list[Loop] = []
    if c.rows:
        rows = s.split(s.fuse(*map(stage.loop, c.rows)), tiles.rows)
        out_row = s.fuse(*(out.loop(twin[axis.name]) for axis in c.rows))
        *blocks, out_tile, out_row = s.split(
            out_row, *([tiles.block] if tiles.block else []), tiles.rows
        )
        out_rows = [out_tile, out_row]

    tasks = [*batch, *blocks, panels] if tiles.rows_first else [*batch, panels, *blocks]
    if tiles.rows_first and problem.interleaved:
        tasks = [*blocks, *batch, panels]
    s.reorder(*tasks, *out_rows, out_vectors, out_lanes)
    s.reorder(*map(stage.loop, c.batch), *outer, *rows[:1], *inner, *rows[1:], vectors, lane)
    if not s.ranges and worth_threads(
        problem.batch * problem.rows * problem.columns * problem.depth, 16
    ):
        s.parallel(*tasks)
    # A reduction that is cut into blocks keeps its sums in memory until the last block is done.
    at_once = not outer and bool(rows)
    s.compute_at(stage, out_rows[0] if at_once else tasks[-1])
    if rows:
        s.peel(rows[0])
        s.accumulate_in(rows[0])
    s.unroll(*rows[1:], vectors)
    s.vectorize(lane)
    s.vectorize(out_lanes)
    if c.column.extent % width == 0:
        s.unroll(out_vectors)
    elif c.column.extent % lanes != 0:
        s.peel(out_vectors)
    if at_once:
        s.peel(out_rows[0])
        shallow = sym.estimate(problem.depth) <= _SHALLOW
        if shallow and arithmetic_cost(out.store.value) <= _LIGHT_EPILOGUE:
            s.unroll(out_rows[1])
    if rows and inner:
        fetched = packed if tiles.prefetch else None
        ahead = fetched and _next_block(stage, fetched, inner, rows[0], tiles, problem)
        loop = _unroll_reduction(s, stage, inner[-1], rows[0], problem)
        if fetched and ahead:
            for place in ahead(loop.step):
                s.prefetch(loop, fetched.buffer, place)
    return packed
