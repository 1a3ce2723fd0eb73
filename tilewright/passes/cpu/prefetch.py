"""Fetches the next block of a packed panel while the tiles of rows pass over the present one.

Without this, the first tile of rows would wait for memory, and the others would leave memory idle.
So each tile fetches its share: with four tiles, each step fetches a quarter of a step's bytes.
A product that may have just one tile of rows fetches from several pages at once, which is faster.
"""

from collections.abc import Sequence

from tilewright.dialects import symbolic as sym
from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir import Buffer, Prefetch
from tilewright.passes.cpu.costs import CACHE_LINE, Problem, Tiles
from tilewright.passes.schedule.primitives import Schedule
from tilewright.passes.schedule.stages import Loop, Stage

_PAGE = 4096  # Bytes.
# A CPU's own prefetcher follows each page apart, and only a little ahead. Two Ice Lake cores read
# 20 GB/s in order, and 25 GB/s if they fetch from this many pages at once into the first level.
_STREAMS = 4
# Smaller weights may well stay in the second-level cache, where fetching them only costs time.
_STREAMED_BYTES = 512 << 10


def is_streamed(problem: Problem, tiles: Tiles) -> bool:
    """Whether there may be so few rows that reading the weights from memory takes the time."""
    large = sym.smallest(problem.vector_bytes) >= _STREAMED_BYTES
    return large and not problem.in_task and sym.smallest(problem.rows) <= tiles.rows


def prefetch_next_block(
    s: Schedule,
    packed: Stage,
    steps: Sequence[Loop],
    turn: Loop,
    rows: Loop | None,
    tiles: Tiles,
    problem: Problem,
) -> None:
    """`steps` walk one block of the reduction, and each turn of `turn` does the fetching."""
    stage, buffer = turn.stage, packed.buffer
    blocks = {
        x.axis: x.step for x in stage.loops[: stage.loops.index(rows or steps[0])] if x.reduces
    }
    extents = [blocks.get(x.axis) or stage.axis(x.axis).extent for x in steps]
    places = [
        sym.var(x.axis) % blocks[x.axis] if x.axis in blocks else sym.var(x.axis) for x in steps
    ]
    step, length = sym.flatten(places, extents), sym.product(extents)
    here = next(x for x in stage.loads if x.buffer == buffer).offset
    width = sym.stride(here, turn.axis) or 0
    next_block = here + (length - step) * width

    task_rows = tiles.block * tiles.rows
    passes = sym.maximum(sym.ceildiv(sym.minimum(problem.rows, task_rows), tiles.rows), 1)
    tile = sym.var(rows.axis) % max(task_rows, 1) // tiles.rows if rows else 0
    share = sym.ceildiv(width, passes)
    start = next_block + (tile * length + step) * share
    if is_streamed(problem, tiles) and isinstance(width, int):
        # A single pass has no need to be a whole block ahead.
        position = start - sym.equal(passes, 1) * length * width
        turn.prefetches += spread(buffer, position, width * turn.step)
        return

    # With an open number of rows, fetch enough for two passes. One pass then gets every other line.
    most = share if isinstance(share, int) else sym.ceildiv(sym.estimate(width), 2)
    lines = max(sym.ceildiv(most * turn.step * buffer.itemsize, CACHE_LINE), 1)
    # Each address that is no constant distance from another takes a register, so there are two.
    half, line = sym.ceildiv(lines, 2), CACHE_LINE // buffer.itemsize
    starts = start, start + sym.ceildiv(share * turn.step * half, lines)
    for n in range(lines):
        s.prefetch(turn, buffer, starts[n // half] + n % half * line)


def spread(buffer: Buffer, position: Dim, count: int) -> list[Prefetch]:
    """The prefetches of a loop's turn that reads `count` elements in order, from `position`.

    While the loop reads one window of a few pages, they fetch the next, from all its pages in turn.
    """
    line, page = (size // buffer.itemsize for size in (CACHE_LINE, _PAGE))
    lines = sym.ceildiv(count, line)
    each = min(1 << (sym.ceildiv(lines, _STREAMS) - 1).bit_length(), page // line)
    pages = sym.ceildiv(lines, each)  # A turn takes `each` lines from so many pages.
    rounds = max(_STREAMS // pages, 1)
    turn, turns = position // (pages * each * line), rounds * page // (each * line)
    window = (turn // turns + 1) * rounds * pages * page
    start = window + turn % rounds * pages * page + turn % turns // rounds * each * line
    return [
        Prefetch(buffer, start + n * page + m * line, level=1)
        for n in range(pages)
        for m in range(each)
    ]
