"""Fetches what a contraction will read next, where the CPU's own prefetcher would be late.

The next block of a packed panel is fetched while the tiles of rows pass over the present one.
Without this, the first tile of rows would wait for memory, and the others would leave memory idle.
So each tile fetches its share: with four tiles, each step fetches a quarter of a step's bytes.
A product that may have just one tile of rows fetches just ahead, from one page or from several.
"""

from collections.abc import Sequence

from tilewright.dialects import symbolic as sym
from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir import Buffer, Load, Prefetch, expr
from tilewright.passes.cpu.costs import CACHE_LINE, Problem, Tiles
from tilewright.passes.schedule.primitives import Schedule
from tilewright.passes.schedule.stages import FETCHED_ROW, Loop, Stage
from tilewright.target import Target

_PAGE = 4096  # Bytes.
# A smaller operand may well stay in the second-level cache, where fetching it only costs time.
_STREAMED_BYTES = 512 << 10
# A smaller tensor is likely to be in the second-level cache, whose latency is hidden anyway.
_CACHED_BYTES = 128 << 10
# A tensor that is sure to be this large was probably written in part by another core.
_SHARED_BYTES = 16 << 10
# A run of so few bytes ends before a hardware prefetcher has found it.
_SHORT_RUN = 8 * CACHE_LINE


def page_streams(target: Target) -> int:
    """From how many pages at once a core reads memory fastest.

    Intel's prefetcher follows each page apart, and only a little ahead: two Ice Lake cores read
    20 GB/s in order, and 25 GB/s from four pages. Two Zen 5 cores read 31 and 25 GB/s.
    """
    return 1 if target.is_zen else 4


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
    most_passes: Dim,
    tiles: Tiles,
    problem: Problem,
    target: Target,
) -> None:
    """`steps` walk one block of the reduction, and each turn of `turn` does the fetching.

    At most `most_passes` tiles of rows use the block before the next one is needed.
    """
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

    passes = sym.maximum(sym.minimum(sym.ceildiv(problem.rows, tiles.rows), most_passes), 1)
    tile = sym.var(rows.axis) // tiles.rows % sym.maximum(most_passes, 1) if rows else 0
    share = sym.ceildiv(width, passes)
    start = next_block + (tile * length + step) * share
    if is_streamed(problem, tiles) and isinstance(width, int):
        # A single pass has no need to be a whole block ahead.
        position = start - sym.equal(passes, 1) * length * width
        turn.prefetches += spread(buffer, position, width * turn.step, page_streams(target))
        return

    # With an open number of passes, fetch enough for the fewest. One pass gets every other line.
    fewest = max(int(sym.bounds(passes)[0]), 2)
    most = share if isinstance(share, int) else sym.ceildiv(sym.estimate(width), fewest)
    lines = max(sym.ceildiv(most * turn.step * buffer.itemsize, CACHE_LINE), 1)
    # Each address that is no constant distance from another takes a register, so there are two.
    half, line = sym.ceildiv(lines, 2), CACHE_LINE // buffer.itemsize
    starts = start, start + sym.ceildiv(share * turn.step * half, lines)
    for n in range(lines):
        s.prefetch(turn, buffer, starts[n // half] + n % half * line)


def prefetch_epilogue(
    s: Schedule, out: Stage, tiles: Loop, problem: Problem, target: Target
) -> None:
    """While a tile is summed, fetch what its epilogue will touch, such as a residual connection.

    That is a short run in each row, which no hardware prefetcher follows.
    """
    if problem.in_task:
        return
    lane = out.loops[-1]
    width = next(x.step for x in out.loops if x.axis == lane.axis)

    def needs_fetching(x: Load, least_bytes: int) -> bool:
        is_strip = sym.stride(x.offset, lane.axis) == 1 and tiles.axis in sym.variables(x.offset)
        is_large = sym.estimate(x.buffer.size) * x.buffer.itemsize >= least_bytes
        return is_strip and is_large and not x.children and x.buffer not in s.private

    for x in (x for x in out.loads if needs_fetching(x, _CACHED_BYTES)):
        _fetch_rows(s, tiles, x.buffer, x.offset, width)
    # A store that misses the cache holds up the next tile. That is up to a quarter of the time of a
    # shallow product, on Ice Lake and on Zen 3.
    if needs_fetching(result := out.store.target, target.l2_bytes):
        line = CACHE_LINE // result.buffer.itemsize
        # Where rows begin inside a line, the panel before has fetched this strip's first one.
        skipped = 0 if problem.columns % line == 0 else line - 1
        _fetch_rows(s, tiles, result.buffer, result.offset + skipped, width, level=2)


def prefetch_next_rows(s: Schedule, rows: Buffer, tiles: Loop, turn: Loop, depth: Dim) -> None:
    """While a tile is summed, fetch the next tile's rows, if they lie end to end in a large tensor.

    Each `turn` along the reduction fetches its share of them.
    """
    offset = next(x.offset for x in turn.stage.loads if x.buffer == rows)
    step, apart = (sym.stride(offset, loop.axis) for loop in (turn, tiles))
    size = rows.size * rows.itemsize
    is_large = sym.estimate(size) >= _STREAMED_BYTES or sym.smallest(size) >= _SHARED_BYTES
    if rows.scope == "local" or not is_large or not isinstance(step, int) or apart != step * depth:
        return
    if step * rows.itemsize > CACHE_LINE:  # Most lines then hold no term.
        return
    row, term = sym.var(tiles.axis), sym.var(turn.axis)
    start = sym.substitute(offset, {tiles.axis: row + tiles.step, turn.axis: term * tiles.step})
    for n in range(0, step * turn.step * tiles.step, CACHE_LINE // rows.itemsize):
        s.prefetch(turn, rows, start + n)


def prefetch_short_rows(s: Schedule, tiles: Loop, problem: Problem) -> None:
    """Fetch the next tile's rows if each is short and they lie apart, as one head's keys do.

    That is for a product with a local tile, which passes over its rows only once.
    """
    term, *others = tiles.stage.reduced
    if problem.packed or others or not isinstance(term.extent, int):
        return
    for x in tiles.stage.loads:
        size, apart = term.extent * x.buffer.itemsize, sym.stride(x.offset, tiles.axis)
        is_short = size <= _SHORT_RUN and sym.stride(x.offset, term.name) == 1
        if is_short and x.buffer.scope != "local" and sym.estimate(apart or 0) > term.extent:
            ahead = {term.name: 0, tiles.axis: sym.var(tiles.axis) + tiles.step}
            _fetch_rows(s, tiles, x.buffer, sym.substitute(x.offset, ahead), term.extent)


def prefetch_long_row(s: Schedule, vectors: Loop, result: Buffer, target: Target) -> None:
    """While a softmax computes a long row's powers, fetch the next row, and this one's result.

    Its other passes over the row have no arithmetic to do while they wait for memory.
    """
    stage = vectors.stage
    length = stage.axis(vectors.axis).extent
    is_long = sym.estimate(length) * result.itemsize >= _PAGE
    are_cached = 2 * sym.estimate(result.size) * result.itemsize < target.l2_bytes  # In and out.
    has_powers = not stage.reduced and expr.function_calls(stage.store.value)
    if are_cached or not (is_long and has_powers):
        return
    for x in stage.loads:
        is_row = sym.stride(x.offset, vectors.axis) == 1 and not x.children
        if is_row and x.buffer.scope == "global" and x.buffer.size == result.size:
            s.prefetch(vectors, x.buffer, x.offset + length)
            s.prefetch(vectors, result, x.offset)


def _fetch_rows(
    s: Schedule, tiles: Loop, buffer: Buffer, offset: Dim, length: int, level: int = 1
) -> None:
    """At each turn of `tiles`, fetch `length` elements from `offset`, for each row of the tile."""
    start = sym.substitute(offset, {tiles.axis: sym.var(tiles.axis) + sym.var(FETCHED_ROW)})
    for n in range(0, length, CACHE_LINE // buffer.itemsize):
        s.prefetch(tiles, buffer, start + n, level)


def spread(buffer: Buffer, position: Dim, count: int, streams: int) -> list[Prefetch]:
    """The prefetches of a loop's turn that reads `count` elements in order, from `position`.

    While the loop reads one window of `streams` pages, they fetch the next, from each in turn.
    """
    line, page = (size // buffer.itemsize for size in (CACHE_LINE, _PAGE))
    lines = sym.ceildiv(count, line)
    if streams == 1:  # With no division, the loop gets its addresses by adding.
        return [Prefetch(buffer, position + page + n * line, level=1) for n in range(lines)]
    each = min(1 << (sym.ceildiv(lines, streams) - 1).bit_length(), page // line)
    pages = sym.ceildiv(lines, each)  # A turn takes `each` lines from so many pages.
    rounds = max(streams // pages, 1)
    turn, turns = position // (pages * each * line), rounds * page // (each * line)
    window = (turn // turns + 1) * rounds * pages * page
    start = window + turn % rounds * pages * page + turn % turns // rounds * each * line
    return [
        Prefetch(buffer, start + n * page + m * line, level=1)
        for n in range(pages)
        for m in range(each)
    ]
