"""Fetches the next block of a packed panel while the tiles of rows pass over the present one.

Without this, the first tile of rows would wait for memory, and the others would leave memory idle.
So each tile fetches its share: with four tiles, each step fetches a quarter of a step's bytes.
"""

from collections.abc import Sequence

from tilewright.dialects import symbolic as sym
from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir import Buffer, KernelBuilder, Load, Prefetch
from tilewright.passes.cpu.costs import CACHE_LINE, Problem, Tiles
from tilewright.passes.schedule.primitives import Schedule
from tilewright.passes.schedule.stages import Loop, Stage

# Enough turns to outlast the wait for memory, if each reads a few cache lines.
_TURNS_AHEAD = 8


def prefetch_next_block(
    s: Schedule,
    packed: Stage,
    steps: Sequence[Loop],
    turn: Loop,
    rows: Loop,
    tiles: Tiles,
    problem: Problem,
) -> None:
    """`steps` walk one block of the reduction, and each turn of `turn` does the fetching."""
    stage, buffer = rows.stage, packed.buffer
    blocks = {x.axis: x.step for x in stage.loops[: stage.loops.index(rows)] if x.reduces}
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
    share, tile = sym.ceildiv(width, passes), sym.var(rows.axis) % max(task_rows, 1) // tiles.rows
    start = next_block + (tile * length + step) * share

    # With an open number of rows, fetch enough for two passes. One pass then gets every other line.
    most = share if isinstance(share, int) else sym.ceildiv(sym.estimate(width), 2)
    lines = max(sym.ceildiv(most * turn.step * buffer.itemsize, CACHE_LINE), 1)
    # Each address that is no constant distance from another takes a register, so there are two.
    half, line = sym.ceildiv(lines, 2), CACHE_LINE // buffer.itemsize
    starts = start, start + sym.ceildiv(share * turn.step * half, lines)
    for n in range(lines):
        s.prefetch(turn, buffer, starts[n // half] + n % half * line)


def prefetch_stream(k: KernelBuilder, buffer: Buffer, at: Sequence[Dim], count: int) -> None:
    """For a loop that reads a buffer in order, `count` elements a turn, and has come to `at`."""
    line = CACHE_LINE // buffer.itemsize
    ahead = Load(buffer, tuple(at), ()).offset + _TURNS_AHEAD * count
    k.body += [Prefetch(buffer, ahead + n) for n in range(0, count, line)]
