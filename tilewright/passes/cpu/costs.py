"""The cost model that fills in a CPU schedule's free choices."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise

from tilewright.dialects import symbolic as sym
from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir import Apply, Expr, expr
from tilewright.dialects.tir.expr import FLOAT_FUNCTIONS
from tilewright.passes.schedule.choices import Space
from tilewright.target import DotProduct, Target

# Each cycle, current cores do two FMAs and nearly two vector loads, and an FMA takes four cycles.
_PORTS, _LOADS, _LATENCY = 2, 1.7, 4
# Bytes that the second-level cache sustains in a cycle.
_L2_BYTES = 29
# Cycles that widening a vector of narrow weights takes from the arithmetic.
_WIDENING = 0.3
# Each row may take a general register for its address and, if rows are a multiple of 4 KiB apart,
# one of the ways of a first-level cache set. Taller tiles measure no faster in any case.
_MAX_ROWS = 8
# Below this many elements, waking the other threads costs more than they save.
_PARALLEL_WORK = 8192
_BLOCK_ROWS = 384
# What a record may ask for. A task's sums have to fit in a thread's scratch space.
_TALLEST, _WIDEST, _MOST_BLOCK_ROWS, _SHALLOWEST, _WHOLE = 14, 6, 2048, 16, 1 << 30
CACHE_LINE = 64
MEMORY_BYTES = 10
"""What memory delivers to all the cores in a cycle."""


def worth_threads(work: Dim, per_element: int = 1) -> bool:
    return sym.bounds(work)[1] >= _PARALLEL_WORK * per_element


def arithmetic_cost(value: Expr) -> int:
    """Roughly how many instructions an expression takes."""
    nodes = list(expr.walk(value))
    return len(nodes) + 12 * sum(isinstance(x, Apply) and x.op in FLOAT_FUNCTIONS for x in nodes)


@dataclass(frozen=True)
class Problem:
    """A batch of products of `rows` × `depth` by `depth` × `columns`."""

    batch: Dim
    rows: Dim
    columns: Dim
    depth: Dim
    dtype: str
    scalar_bytes: Dim
    """The size of the operand that the rows come from."""
    packed: bool
    """False if the other operand is a local tile, which is read as it is."""
    vector_bytes: Dim = 0
    """The size of the other operand, of which a task may use only a part."""
    in_task: bool = False
    """Whether one thread does all of it, as its share of something larger."""
    step_bytes: int = 4
    """What a column reads of the other operand in one step along `depth`."""
    dot: DotProduct | None = None
    interleaved: bool = False
    """Whether the batch lies inside each row in memory, as a convolution's groups do."""


@dataclass(frozen=True)
class Tiles:
    rows: int
    vectors: int
    """The register tile is `rows` × `vectors`."""
    depth: int
    """Steps of the reduction in a block of a panel, which stays in the second-level cache."""
    block: int
    """Register tiles of rows in one task, or 0 for all of them."""
    rows_first: bool
    """Whether threads divide the rows rather than the panels."""
    prefetch: bool


def typical(e: Dim) -> int:
    """An open dimension on its own is a length. Beside a large factor it is a batch."""
    smallest = sym.estimate(e, 1)
    return max(
        1, smallest if isinstance(e, int) or smallest >= 32 else min(sym.estimate(e, 128), 128)
    )


def _step_cycles(rows: int, vectors: int, problem: Problem, lanes: int) -> float:
    """One step along the reduction, for a tile."""
    stream = vectors * lanes * problem.step_bytes / _L2_BYTES if problem.packed else 0
    arithmetic, loads = rows * vectors / _PORTS, (rows + vectors) / _LOADS
    arithmetic += _WIDENING * vectors * (problem.step_bytes < 4)
    # Loads and loop overhead are never hidden entirely, which favours large square tiles.
    return max(arithmetic, loads, stream, _LATENCY) + 0.2 * loads + 0.15 * stream + 0.2


def _tiles_for(rows: int, vectors: int, problem: Problem, target: Target) -> tuple[float, Tiles]:
    batch, m, n, k = map(typical, (problem.batch, problem.rows, problem.columns, problem.depth))
    size, width = problem.step_bytes, vectors * target.lanes(problem.dtype)
    panels, row_tiles = -(-n // width), -(-m // rows)
    cycles = m // rows * _step_cycles(rows, vectors, problem, width // vectors)
    cycles += _step_cycles(m % rows, vectors, problem, width // vectors) if m % rows else 0
    cycles = batch * panels * (cycles * k + m * vectors + 20 * row_tiles)
    if not problem.packed:
        return cycles, Tiles(rows, vectors, _WHOLE, 0, True, False)

    cores = 1 if problem.in_task else target.cores
    weights = panels * width * k * size * (batch if problem.interleaved else 1)
    if problem.in_task:
        weights = max(weights, sym.estimate(problem.vector_bytes))
    depth = max(64, target.l2_bytes // 4 // (width * size))
    resident = weights <= target.l2_bytes // 3
    rows_first = row_tiles >= 4 * cores and (
        resident or weights < sym.estimate(problem.scalar_bytes, 1)
    )
    if rows_first and resident:
        block = 1  # Every panel is in cache, so write each row from end to end.
    else:
        most = max(1, (_BLOCK_ROWS // 4 if rows_first else _BLOCK_ROWS) // rows)
        blocks = -(-row_tiles // most) if isinstance(problem.rows, int) else 1
        while batch * panels * blocks < 2 * cores and blocks < row_tiles and cores > 1:
            blocks += 1
        if rows_first or (batch * panels * blocks % cores and panels < 8 * cores):
            blocks += -blocks % cores
        block = -(-row_tiles // blocks) if isinstance(problem.rows, int) or blocks > 1 else most

    # Threads take equal runs of tasks, so the slowest is the one with the most rows in its run.
    height = block * rows
    blocks = -(-m // height)

    def rows_before(task: int) -> int:
        if not rows_first:
            return task // blocks * m + task % blocks * height
        whole, (full, part) = task // (blocks * panels), divmod(task % (blocks * panels), panels)
        return (whole * m + full * height) * panels + part * min(height, m - full * height)

    cuts = [rows_before(batch * panels * blocks * n // cores) for n in range(cores + 1)]
    cycles *= max(b - a for a, b in pairwise(cuts)) / cuts[-1]
    return cycles, Tiles(
        rows, vectors, depth, block, rows_first, prefetch=not (rows_first and resident)
    )


def _fits(rows: int, vectors: int, problem: Problem, target: Target) -> bool:
    # Without FMA a product needs a register of its own.
    fused = problem.dot.fused if problem.dot else {"fma", "neon"} & set(target.features)
    spare = 1 if fused else 3 if problem.dot and problem.dot.saturates else 2
    whole = problem.packed or problem.columns % (vectors * target.lanes(problem.dtype)) == 0
    return whole and (rows + 1) * vectors + spare <= target.registers


@lru_cache(maxsize=4096)
def best_tiles(problem: Problem, target: Target) -> tuple[float, Tiles]:
    """The tiles to use, after the cycles of arithmetic that they take on the busiest thread."""
    candidates = [
        _tiles_for(rows, vectors, problem, target)
        for vectors in range(1, 5)
        for rows in range(1, min(_MAX_ROWS, typical(problem.rows)) + 1)
        if _fits(rows, vectors, problem, target)
    ]
    return min(candidates, key=lambda candidate: candidate[0])


def choose_tiles(problem: Problem, target: Target) -> Tiles:
    return best_tiles(problem, target)[1]


@dataclass(frozen=True)
class TileSpace(Space[Tiles]):
    name = "tiles"
    kind = Tiles
    problem: Problem
    target: Target

    def default(self) -> Tiles:
        return choose_tiles(self.problem, self.target)

    def allows(self, value: Tiles) -> bool:
        rows, vectors = value.rows, value.vectors
        if not (0 < rows <= _TALLEST and 0 < vectors <= _WIDEST):
            return False
        if not _fits(rows, vectors, self.problem, self.target):
            return False
        usual = self._filled(rows, vectors)
        if not self.problem.packed or value == usual:
            return value == usual
        return _SHALLOWEST <= value.depth <= _WHOLE and 0 < value.block * rows <= _MOST_BLOCK_ROWS

    def cost(self, value: Tiles) -> float:
        return _tiles_for(value.rows, value.vectors, self.problem, self.target)[0]

    def steps(self, value: Tiles) -> Iterator[Tiles]:
        """The blocking follows from the register tile, so a new tile gets the cost model's."""
        rows, depth = typical(self.problem.rows), typical(self.problem.depth)
        heights = range(1, min(rows, _TALLEST) + 1)
        yield from (self._filled(n, value.vectors) for n in heights)
        for vectors in range(1, _WIDEST + 1):
            fitting = (n for n in heights if _fits(n, vectors, self.problem, self.target))
            tallest = max(fitting, default=1)
            yield from (self._filled(n, vectors) for n in {min(tallest, value.rows), tallest})
        now, tiles = min(value.depth, depth), -(-rows // value.rows)
        depths = {now // 4, now // 2, min(2 * now, depth), depth} - {now}
        yield from (replace(value, depth=n) for n in sorted(depths))
        blocks = {1, value.block // 2, 2 * value.block, -(-tiles // self.target.cores), tiles}
        yield from (replace(value, block=n) for n in sorted(blocks) if n <= tiles)
        yield replace(value, rows_first=not value.rows_first)
        yield replace(value, prefetch=not value.prefetch)

    def _filled(self, rows: int, vectors: int) -> Tiles:
        return _tiles_for(rows, vectors, self.problem, self.target)[1]
