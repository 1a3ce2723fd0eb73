"""Whether Winograd's algorithm pays for a convolution, and in what tiles."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from heapq import nsmallest

from tilewright.dialects import symbolic as sym
from tilewright.dialects.symbolic import Dim
from tilewright.passes.algorithms.winograd.transforms import SIZES
from tilewright.passes.cpu.costs import MEMORY_BYTES, Problem, best_tiles
from tilewright.passes.schedule.choices import ALGORITHM, Space
from tilewright.target import Target

# Cycles to transform one vector of a tile, and to fetch a byte from the last-level cache.
_TRANSFORM, _SHARED_CACHE = 4.0, 0.04
# Transformed weights are larger and round more, so a small gain is not worth having.
_WORTHWHILE = 0.9
_MOST_TILES = 64
# F(4×4) makes weights four times as large. Where few tiles share them, that is much memory for
# little time, and F(2×2) is taken instead.
_FEW_TILES, _LARGE_WEIGHTS = 24, 8 << 20
# Choosing register tiles for every candidate would take longer than all the rest of the pass.
_FINALISTS = 16


@dataclass(frozen=True)
class Layer:
    images: Dim
    height: Dim
    width: Dim
    channels: int
    filters: int

    def tiles(self, size: int) -> tuple[Dim, Dim, Dim]:
        return self.images, sym.ceildiv(self.height, size), sym.ceildiv(self.width, size)

    def typical_tiles(self, size: int) -> int:
        images, *plane = self.tiles(size)
        return max(1, sym.estimate(images, 1) * sym.estimate(sym.product(plane), 224))


@dataclass(frozen=True)
class WinogradTiles:
    size: int
    """A tile is `size` × `size` outputs."""
    rows: int
    columns: int
    """The tiles and the filters whose products are held at once."""
    rows_first: bool
    """Whether threads divide the tiles. If not, they divide the filters and share the input."""


def _with_weights(arithmetic: float, weights: int) -> float:
    """Prefetching hides most of the shorter of computing and reading weights from memory."""
    memory = 4 * weights / MEMORY_BYTES
    return max(arithmetic, memory) + 0.3 * min(arithmetic, memory)


def _cycles(layer: Layer, tiles: WinogradTiles, target: Target, roughly: bool = False) -> float:
    points, count = (tiles.size + 2) ** 2, layer.typical_tiles(tiles.size)
    blocks, panels = -(-count // tiles.rows), -(-layer.filters // tiles.columns)
    weights = points * layer.channels * layer.filters
    product = Problem(
        points, tiles.rows, tiles.columns, layer.channels, "float32", 0, True, 4 * weights, True
    )
    inputs = 4 * points * tiles.rows * layer.channels
    held = 4 * points * tiles.rows * tiles.columns + inputs * tiles.rows_first
    fetched = 4 * weights / panels + inputs * (not tiles.rows_first)
    fetched += 4 * held * max(0, min(1, 2 * held / target.l2_bytes - 1))
    ideal = points * tiles.rows * tiles.columns * layer.channels / (2 * target.lanes("float32"))
    task = (1.2 * ideal if roughly else best_tiles(product, target)[0]) + fetched * _SHARED_CACHE
    vectors = points * tiles.rows * (tiles.columns + layer.channels / panels)
    task += _TRANSFORM * vectors / target.lanes("float32")
    if tiles.rows_first:
        return _with_weights(task * panels * -(-blocks // target.cores), weights)
    exchange = 4 * inputs * blocks * _SHARED_CACHE / target.cores
    return _with_weights(task * blocks * -(-panels // target.cores), weights) + exchange


def candidates(layer: Layer, target: Target) -> Iterator[WinogradTiles]:
    lanes = target.lanes("float32")
    widths = {min(n * lanes, layer.filters + -layer.filters % lanes) for n in (2, 3, 4, 6, 8)}
    for size in SIZES:
        count = layer.typical_tiles(size)
        heights = {-(-count // -(-count // most)) for most in range(6, _MOST_TILES, 3)}
        for rows in sorted(heights):
            for columns in sorted(widths):
                yield WinogradTiles(size, rows, columns, True)
                yield WinogradTiles(size, rows, columns, False)


def _plain_cycles(layer: Layer, target: Target) -> float:
    pixels, depth = layer.typical_tiles(1), 9 * layer.channels
    direct = Problem(1, pixels, layer.filters, depth, "float32", 4 * pixels * layer.channels, True)
    return _with_weights(best_tiles(direct, target)[0], depth * layer.filters)


@lru_cache(maxsize=256)
def choose_tiles(layer: Layer, target: Target) -> WinogradTiles | None:
    """None if the plain sum of products is about as fast."""
    plain, depth = _plain_cycles(layer, target), 9 * layer.channels
    cycles = partial(_cycles, layer, target=target)
    frugal = layer.typical_tiles(4) < _FEW_TILES and 4 * 4 * depth * layer.filters > _LARGE_WEIGHTS
    allowed = (tiles for tiles in candidates(layer, target) if tiles.size == 2 or not frugal)
    likely = nsmallest(_FINALISTS, allowed, key=partial(cycles, roughly=True))
    best = min(likely, key=cycles)
    return best if _cycles(layer, best, target) < _WORTHWHILE * plain else None


@dataclass(frozen=True)
class WinogradSpace(Space[WinogradTiles | None]):
    name = ALGORITHM
    kind = WinogradTiles
    layer: Layer
    target: Target

    def default(self) -> WinogradTiles | None:
        return choose_tiles(self.layer, self.target)

    def allows(self, value: WinogradTiles | None) -> bool:
        return value is None or value in candidates(self.layer, self.target)

    def cost(self, value: WinogradTiles | None) -> float:
        if value is None:
            return _plain_cycles(self.layer, self.target)
        return _cycles(self.layer, value, self.target)

    def steps(self, value: WinogradTiles | None) -> Iterator[WinogradTiles | None]:
        every = list(candidates(self.layer, self.target))
        yield None
        for size in SIZES:
            yield min((x for x in every if x.size == size), key=self.cost)
        if value:
            yield replace(value, rows_first=not value.rows_first)
            yield from (x for x in every if replace(x, rows=value.rows) == value)
            yield from (x for x in every if replace(x, columns=value.columns) == value)
