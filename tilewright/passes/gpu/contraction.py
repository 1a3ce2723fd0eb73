"""The GPU schedule of every contraction: matrix products, and convolutions as implicit ones.

A block of threads takes a tile of the result through the reduction a few steps at a time. For each
few steps the threads together copy both operands' slices to shared memory, gathering and padding
as they go. The copies run some turns ahead of their use. Each warp keeps its part of the tile in
registers, and updates it on tensor cores if the types allow that.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from tilewright import dtypes
from tilewright.dialects import symbolic as sym
from tilewright.dialects.tir import Apply, Axis, Expr, Load, expr
from tilewright.dialects.tir.stmt import MOST_STAGES, WARP
from tilewright.passes.gpu.staging import copy_together, fuse_terms, runs_along
from tilewright.passes.schedule import patterns
from tilewright.passes.schedule.choices import Space, choose
from tilewright.passes.schedule.long_sums import LONGEST_CHAIN, MOST_BLOCKS, MOST_PARTS
from tilewright.passes.schedule.patterns import Contraction
from tilewright.passes.schedule.primitives import Schedule
from tilewright.passes.schedule.stages import Loop, Stage
from tilewright.target import MAX_THREADS, MMA_BYTES, Target

# The tuner tries cheap tiles first. Costs are in units of one FMA, and are guesses, not timings.
_BARRIERS_PER_BLOCK, _GLOBAL_LOAD = 2, 16
# A reduction is split into parts long enough to pay for writing and reading their partial sums.
_SHORTEST_PART = 64
# A pipeline takes no more shared memory than lets two blocks share an A100's multiprocessor.
_PIPELINE_BYTES = 80 << 10


@dataclass(frozen=True)
class GpuTiles:
    rows: int
    columns: int
    depth: int
    """A block's tile, and how much of the reduction it takes in one turn."""
    inner_rows: int
    inner_columns: int
    """The tile of one thread, or with tensor cores of one warp."""
    tensor_cores: bool = False

    @property
    def warp(self) -> tuple[int, int]:
        """The rows and columns of a warp's tile. Its threads stand in 8 rows and 4 columns."""
        if self.tensor_cores:
            return self.inner_rows, self.inner_columns
        rows = min(self.rows, 8 * self.inner_rows)
        return rows, WARP * self.inner_rows * self.inner_columns // rows

    @property
    def threads(self) -> int:
        return WARP * self.rows * self.columns // (self.warp[0] * self.warp[1])


# From the largest, which reuses most, to the smallest, which makes the most blocks. The last is for
# few columns. With tensor cores the depth is in bytes here.
_TILES = (
    GpuTiles(128, 128, 16, 8, 8),
    GpuTiles(128, 64, 16, 8, 4),
    GpuTiles(64, 64, 16, 4, 4),
    GpuTiles(32, 32, 16, 2, 4),
    GpuTiles(64, 16, 16, 2, 4),
)
_TENSOR_TILES = (
    GpuTiles(128, 128, 64, 64, 32, tensor_cores=True),
    GpuTiles(128, 64, 64, 32, 32, tensor_cores=True),
    GpuTiles(64, 64, 128, 32, 32, tensor_cores=True),
    GpuTiles(32, 64, 128, 16, 32, tensor_cores=True),
    GpuTiles(64, 16, 128, 16, 16, tensor_cores=True),
)


def _extent(axes: tuple[Axis, ...] | list[Axis]) -> int:
    return patterns.typical(sym.product(axis.extent for axis in axes))


def _blocks(c: Contraction, rows: int, columns: int) -> int:
    return (
        _extent(c.batch)
        * sym.ceildiv(_extent(c.rows), rows)
        * sym.ceildiv(_extent([c.column]), columns)
    )


def _operand(stage: Stage, axis: Axis) -> Load:
    """The one of a contraction's two loads that is indexed by an axis."""
    return next(x for x in stage.loads if axis.name in sym.variables(*expr.dims_of(x)))


def _element(stage: Stage, load: Load) -> Expr:
    """What to stage of an operand: its load, rounded if the sum rounds it."""
    (factor,) = (x for x in stage.store.factors if load in expr.loads(x))
    is_widened = isinstance(factor, Apply) and factor.op == "cast"
    return factor.children[0] if is_widened and factor.children[0].dtype in expr.HALVES else load


@dataclass(frozen=True)
class GpuSpace(Space[GpuTiles]):
    name = "gpu_tiles"
    kind = GpuTiles
    c: Contraction
    target: Target
    types: tuple[str, str, str]
    """Of the two operands in shared memory, and of their sum."""
    terms: sym.Dim

    @staticmethod
    def of(stage: Stage, c: Contraction, target: Target) -> "GpuSpace":
        a, b = (_element(stage, load).dtype for load in (c.scalar, c.vector))
        terms = sym.product(axis.extent for axis in stage.reduced)
        return GpuSpace(c, target, (a, b, stage.buffer.dtype), terms)

    @property
    def itemsize(self) -> int:
        return max(map(dtypes.itemsize, self.types[:2]))

    @property
    def instruction_depth(self) -> int:
        return MMA_BYTES // self.itemsize

    def terms_per_addition(self, tensor_cores: bool) -> int:
        return self.instruction_depth if tensor_cores else 1

    def default(self) -> GpuTiles:
        tensor_cores = self.target.has_tensor_cores(*self.types)
        *tiles, narrow = _TENSOR_TILES if tensor_cores else _TILES
        rows, columns = _extent(self.c.rows), _extent([self.c.column])
        # A sum in blocks keeps two tiles in registers, and one with float64 totals a third.
        # Beside the operands of tensor cores, not even two of the largest fit.
        chain = LONGEST_CHAIN * self.terms_per_addition(tensor_cores)
        blocks = sym.bounds(self.terms)[1] / chain if self.types[2] == "float32" else 1
        if self.types[2].endswith("64") or blocks > MOST_BLOCKS:
            tiles = tiles[-2:]
        elif blocks > 1 and tensor_cores:
            tiles = tiles[1:]
        enough = (t for t in tiles if _blocks(self.c, t.rows, t.columns) >= self.target.cores)
        best = next((t for t in enough if rows >= t.rows and columns >= t.columns), tiles[-1])
        best = narrow if columns <= narrow.columns else best
        if not tensor_cores:
            return best
        depth = best.depth // self.itemsize
        while depth // 2 >= max(sym.bounds(self.terms)[1], self.instruction_depth):
            depth //= 2
        return replace(best, depth=depth)

    def stages(self, tiles: GpuTiles, turns: float) -> int:
        """How many turns' operands are in shared memory at once."""
        room = min(_PIPELINE_BYTES, self.target.shared_bytes)
        return int(max(1, min(MOST_STAGES, turns, room // self._bytes_in_a_turn(tiles))))

    def _bytes_in_a_turn(self, tiles: GpuTiles) -> int:
        return (tiles.rows + tiles.columns) * tiles.depth * self.itemsize

    def _sizes(self, tiles: GpuTiles) -> dict[str, tuple[int, ...]]:
        sides, warps = (16, 32, 64, 128), (16, 32, 64)
        block: dict[str, tuple[int, ...]] = {"rows": sides, "columns": sides}
        if not tiles.tensor_cores:
            thread = {"inner_rows": (1, 2, 4, 8), "inner_columns": (2, 4, 8)}
            return block | {"depth": (8, 16, 32)} | thread
        depths = tuple(n * self.instruction_depth for n in (1, 2, 4))
        return block | {"depth": depths, "inner_rows": warps, "inner_columns": warps}

    def allows(self, value: GpuTiles) -> bool:
        if value.tensor_cores and not self.target.has_tensor_cores(*self.types):
            return False
        if any(getattr(value, name) not in sizes for name, sizes in self._sizes(value).items()):
            return False
        fits = value.warp[0] <= value.rows and value.warp[1] <= value.columns
        fits &= self._bytes_in_a_turn(value) <= self.target.shared_bytes
        # A block of the most threads would leave each too few registers for its tile.
        return fits and value.threads <= MAX_THREADS // 2

    def cost(self, value: GpuTiles) -> float:
        """Waves of blocks, each with its arithmetic and its loads from shared and global memory."""
        waves = sym.ceildiv(_blocks(self.c, value.rows, value.columns), self.target.cores)
        shared_loads = 1 / value.inner_rows + 1 / value.inner_columns
        product = 1 + shared_loads + _BARRIERS_PER_BLOCK / value.depth
        global_loads = _GLOBAL_LOAD * (value.rows + value.columns)
        return waves * (value.rows * value.columns * product + global_loads)

    def steps(self, value: GpuTiles) -> Iterator[GpuTiles]:
        for name, sizes in self._sizes(value).items():
            yield from (replace(value, **{name: size}) for size in sizes)


def split_reduction(
    s: Schedule, stage: Stage, blocks: int, step: int, target: Target
) -> Stage | None:
    """Pad the reduction's one axis to whole steps. If there are too few blocks to fill the GPU, cut
    it into parts as well, and return the stage that joins them."""
    (axis,) = stage.reduced
    parts = min(2 * target.cores // blocks, _extent([axis]) // _SHORTEST_PART, MOST_PARTS)
    parts = 1 << max(parts, 1).bit_length() - 1
    s.pad(stage, axis, parts * step)
    return s.rfactor(stage, stage.reduced[0], parts) if parts > 1 else None


def _stage_in_shared_memory(
    s: Schedule, stage: Stage, axis: Axis, width: int, loop: Loop, tensor_cores: bool
) -> None:
    """The tile has the source's dense axis innermost, so that whole vectors can be copied."""
    load, (term,) = _operand(stage, axis), stage.reduced
    innermost = None if runs_along(load, axis) else term
    copy = s.cache_read(
        stage, load, axis, width, element=_element(stage, load), innermost=innermost
    )
    s.compute_at(copy, loop, shared=True)
    if innermost or tensor_cores:  # Otherwise a warp reads only along the tile's rows.
        s.swizzle(copy)
    copy_together(s, copy)


def schedule_contraction(s: Schedule, stage: Stage, c: Contraction, target: Target) -> set[Stage]:
    """Schedule a contraction that has rows, and its epilogue. Returns the stages that are done."""
    space, before = GpuSpace.of(stage, c, target), set(s.stages)
    tiles = choose(space)
    fuse_terms(s, stage, c.scalar)
    join = split_reduction(s, stage, _blocks(c, tiles.rows, tiles.columns), tiles.depth, target)
    (term,) = stage.reduced
    batch = [axis for axis in stage.spatial if axis not in (*c.rows, c.column)]
    out = (None if join else patterns.epilogue_of(s, stage)) or s.cache_write(stage)
    twin = patterns.twin_axes(stage, out)
    if (weight := _operand(stage, c.column)).buffer.scope == "constant":
        element = _element(stage, weight)
        before.add(
            s.cache_read(stage, weight, c.column, tiles.columns, element=element, innermost=term)
        )
    row = stage.axis(s.fuse(*map(stage.loop, c.rows)).axis)
    out_row = s.fuse(*(out.loop(twin[axis.name]) for axis in c.rows))

    (height, width), out_column = tiles.warp, out.loop(twin[c.column.name])
    m, warp_m, each_m = s.split(out_row, tiles.rows // height, height)
    n, warp_n, each_n = s.split(out_column, tiles.columns // width, width)
    grid = [*(out.loop(twin[axis.name]) for axis in batch), m, n]
    s.reorder(*grid, warp_m, warp_n, each_m, each_n)
    s.bind("blocks", *grid, threads=tiles.threads)
    s.guard(warp_m, warp_n)
    s.bind("warps", warp_m, warp_n)
    s.tensorize(each_m, each_n)

    k, step = s.split(stage.loop(term), tiles.depth)
    _stage_in_shared_memory(s, stage, row, tiles.rows, k, tiles.tensor_cores)
    _stage_in_shared_memory(s, stage, c.column, tiles.columns, k, tiles.tensor_cores)
    if (stages := space.stages(tiles, sym.bounds(term.extent)[1] / tiles.depth)) > 1:
        s.pipeline(k, stages)
    s.compute_at(stage, warp_n)
    s.round_up(stage, row, height)
    s.round_up(stage, c.column, width)
    product = stage.loop(row), stage.loop(c.column), step
    s.reorder(*map(stage.loop, batch), k, *product)
    s.tensorize(*product, terms_per_addition=space.terms_per_addition(tiles.tensor_cores))
    return {stage, out} | set(s.stages) - before - {join}
