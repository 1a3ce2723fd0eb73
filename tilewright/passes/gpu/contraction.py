"""The GPU schedule of every contraction: matrix products, and convolutions as implicit ones.

A block of threads takes a tile of the result through the reduction a few steps at a time. For each
few steps the threads together copy both operands' slices to shared memory, gathering and padding
as they go. Then each thread updates its own small tile, or each warp its tensor-core fragments.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from tilewright.dialects import symbolic as sym
from tilewright.dialects.tir import Axis, Load, expr
from tilewright.dialects.tir.stmt import WARP
from tilewright.passes.gpu.tiles import VECTOR_BYTES, spread_over_threads
from tilewright.passes.schedule import patterns
from tilewright.passes.schedule.choices import Space, choose
from tilewright.passes.schedule.patterns import Contraction
from tilewright.passes.schedule.primitives import Schedule
from tilewright.passes.schedule.stages import Loop, Stage
from tilewright.target import MAX_SHARED_BYTES, MAX_THREADS, Target

_FRAGMENT = 16
# The tuner tries cheap tiles first. Costs are in units of one FMA, and are guesses, not timings.
_BARRIERS_PER_BLOCK, _GLOBAL_LOAD = 2, 16
# A reduction is split into parts long enough to pay for writing and reading their partial sums.
_SHORTEST_PART, _MOST_PARTS = 64, 32


@dataclass(frozen=True)
class GpuTiles:
    rows: int
    columns: int
    depth: int
    """A block's tile, and how much of the reduction is in shared memory at once."""
    inner_rows: int
    inner_columns: int
    """The tile of one thread, or with tensor cores of one warp."""
    tensor_cores: bool = False

    @property
    def threads(self) -> int:
        workers = self.rows // self.inner_rows * (self.columns // self.inner_columns)
        return workers * WARP if self.tensor_cores else workers


# From the largest, which reuses most, to the smallest, which makes the most blocks.
_TILES = (GpuTiles(128, 64, 16, 8, 4), GpuTiles(64, 64, 16, 4, 4), GpuTiles(32, 32, 16, 2, 4))
_NARROW = GpuTiles(64, 16, 16, 2, 4)
_TENSOR_TILES = GpuTiles(64, 64, 32, 32, 32, tensor_cores=True)


def _extent(axes: tuple[Axis, ...] | list[Axis]) -> int:
    return patterns.typical(sym.product(axis.extent for axis in axes))


def _blocks(c: Contraction, rows: int, columns: int) -> int:
    return (
        _extent(c.batch)
        * sym.ceildiv(_extent(c.rows), rows)
        * sym.ceildiv(_extent([c.column]), columns)
    )


def choose_tiles(c: Contraction, target: Target) -> GpuTiles:
    if c.scalar.dtype == c.vector.dtype == "float16":
        return _TENSOR_TILES
    if _extent([c.column]) <= _NARROW.columns:
        return _NARROW
    # Wide elements take two registers each, which leaves no room for the largest tile.
    candidates = _TILES[1:] if c.scalar.dtype.endswith("64") else _TILES
    enough = (t for t in candidates if _blocks(c, t.rows, t.columns) >= target.cores)
    return next(
        (t for t in enough if _extent(c.rows) >= t.rows and _extent([c.column]) >= t.columns),
        _TILES[-1],
    )


@dataclass(frozen=True)
class GpuSpace(Space[GpuTiles]):
    name = "gpu_tiles"
    kind = GpuTiles
    c: Contraction
    target: Target

    def default(self) -> GpuTiles:
        return choose_tiles(self.c, self.target)

    def allows(self, value: GpuTiles) -> bool:
        if value.tensor_cores != self.default().tensor_cores:
            return False
        if any(getattr(value, name) not in sizes for name, sizes in _sizes(value).items()):
            return False
        if value.inner_rows > value.rows or value.inner_columns > value.columns:
            return False
        itemsize = max(4, self.c.scalar.buffer.itemsize, self.c.vector.buffer.itemsize)
        shared = (value.rows + value.columns) * value.depth * itemsize
        shared += 4 * value.rows * value.columns * value.tensor_cores
        # A block of the most threads would leave each too few registers for its tile.
        return WARP <= value.threads <= MAX_THREADS // 2 and shared <= MAX_SHARED_BYTES

    def cost(self, value: GpuTiles) -> float:
        """Waves of blocks, each with its arithmetic and its loads from shared and global memory."""
        waves = sym.ceildiv(_blocks(self.c, value.rows, value.columns), self.target.cores)
        shared_loads = 1 / value.inner_rows + 1 / value.inner_columns
        product = 1 + shared_loads + _BARRIERS_PER_BLOCK / value.depth
        global_loads = _GLOBAL_LOAD * (value.rows + value.columns)
        return waves * (value.rows * value.columns * product + global_loads)

    def steps(self, value: GpuTiles) -> Iterator[GpuTiles]:
        for name, sizes in _sizes(value).items():
            yield from (replace(value, **{name: size}) for size in sizes)


def _sizes(tiles: GpuTiles) -> dict[str, tuple[int, ...]]:
    sides, fragments = (16, 32, 64, 128), (16, 32, 64)
    block: dict[str, tuple[int, ...]] = {"rows": sides, "columns": sides}
    if tiles.tensor_cores:
        return block | {"depth": fragments, "inner_rows": fragments, "inner_columns": fragments}
    return block | {"depth": (8, 16, 32), "inner_rows": (1, 2, 4, 8), "inner_columns": (2, 4)}


def split_reduction(
    s: Schedule, stage: Stage, blocks: int, step: int, target: Target, fewest: int = 1
) -> Stage | None:
    """Make the reduction one axis, of whole steps. If there are too few blocks to fill the GPU, cut
    it into parts as well, and return the stage that joins them."""
    axis = stage.axis(s.fuse(*map(stage.loop, stage.reduced)).axis)
    parts = min(2 * target.cores // blocks, _extent([axis]) // _SHORTEST_PART, _MOST_PARTS)
    parts = max(1 << max(parts, 1).bit_length() - 1, fewest)
    s.pad(stage, axis, parts * step)
    return s.rfactor(stage, stage.reduced[0], parts) if parts > 1 else None


def _operand(stage: Stage, axis: Axis) -> Load:
    """The one of a contraction's two loads that is indexed by an axis."""
    return next(x for x in stage.loads if axis.name in sym.variables(*expr.dims_of(x)))


def _stage_in_shared_memory(s: Schedule, stage: Stage, axis: Axis, width: int, loop: Loop) -> None:
    """Neighbouring threads copy neighbouring vectors, along the source's dense axis."""
    load = _operand(stage, axis)
    copy = s.cache_read(stage, load, axis, width)
    s.compute_at(copy, loop, shared=True)
    *outer, step, lane = copy.axes
    slow, fast = (step, lane) if patterns.is_dense(copy.loads[0], lane) else (lane, step)
    vectors, element = s.split(copy.loop(fast), VECTOR_BYTES // max(2, copy.buffer.itemsize))
    s.reorder(*map(copy.loop, outer), copy.loop(slow), vectors, element)
    s.bind("threads", copy.loop(slow), vectors)
    s.vectorize(element)


def schedule_contraction(s: Schedule, stage: Stage, c: Contraction, target: Target) -> set[Stage]:
    """Schedule a contraction that has rows, and its epilogue. Returns the stages that are done."""
    tiles, before = choose(GpuSpace(c, target)), set(s.stages)
    # Tensor cores cannot sum in blocks, so a long sum is cut into parts for its accuracy.
    longest = _FRAGMENT * expr.LONGEST_CHAIN
    fewest = sym.ceildiv(_extent(stage.reduced), longest) if tiles.tensor_cores else 1
    blocks = _blocks(c, tiles.rows, tiles.columns)
    join = split_reduction(s, stage, blocks, tiles.depth, target, fewest)
    batch = [axis for axis in stage.spatial if axis not in (*c.rows, c.column)]
    out = (None if join else patterns.epilogue_of(s, stage)) or s.cache_write(stage)
    twin = patterns.twin_axes(stage, out)
    if (weight := _operand(stage, c.column)).buffer.scope == "constant":
        before.add(s.cache_read(stage, weight, c.column, tiles.columns))
    row = stage.axis(s.fuse(*map(stage.loop, c.rows)).axis)
    out_row = s.fuse(*(out.loop(twin[axis.name]) for axis in c.rows))

    m, *out_m = s.split(out_row, tiles.rows)
    n, *out_n = s.split(out.loop(twin[c.column.name]), tiles.columns)
    grid = [*(out.loop(twin[axis.name]) for axis in batch), m, n]
    s.reorder(*grid, *out_m, *out_n)
    s.bind("blocks", *grid, threads=tiles.threads)
    k, step = s.split(stage.loop(stage.reduced[0]), tiles.depth)
    _stage_in_shared_memory(s, stage, row, tiles.rows, k)
    _stage_in_shared_memory(s, stage, c.column, tiles.columns, k)
    outer = list(map(stage.loop, batch))

    if tiles.tensor_cores:
        # Fragments belong to a whole warp, so the epilogue gets at the sums through shared memory.
        s.compute_at(stage, n, shared=True)
        s.round_up(stage, row, tiles.rows)
        s.round_up(stage, c.column, tiles.columns)
        rows = s.split(stage.loop(row), tiles.inner_rows // _FRAGMENT, _FRAGMENT)
        columns = s.split(stage.loop(c.column), tiles.inner_columns // _FRAGMENT, _FRAGMENT)
        steps = s.split(step, _FRAGMENT)
        warps, fragments, elements = zip(rows, columns, strict=True)
        s.reorder(*outer, *warps, k, steps[0], *fragments, *elements, steps[1])
        s.bind("warps", *warps)
        s.unroll(steps[0], *fragments)
        s.tensorize(*elements, steps[1])
        spread_over_threads(s, [*out_m, *out_n])
    else:
        thread_m, each_m = s.split(out_m[0], tiles.inner_rows)
        thread_n, each_n = s.split(out_n[0], tiles.inner_columns)
        s.reorder(thread_m, thread_n, each_m, each_n)
        s.guard(thread_m, thread_n, each_m)
        s.bind("threads", thread_m, thread_n)
        s.compute_at(stage, thread_n)
        s.round_up(stage, row, tiles.inner_rows)
        s.round_up(stage, c.column, tiles.inner_columns)
        s.reorder(*outer, k, step, stage.loop(row), stage.loop(c.column))
        s.unroll(step, stage.loop(row), each_m)
        s.vectorize(stage.loop(c.column))
        s.vectorize(each_n)
    return {stage, out} | set(s.stages) - before - {join}
