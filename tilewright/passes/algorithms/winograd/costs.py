"""Whether Winograd's algorithm pays for a convolution, and in what tiles."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from heapq import nsmallest

from tilewright.dialects import symbolic as sym
from tilewright.dialects.symbolic import Dim
from tilewright.passes.algorithms.winograd.transforms import SIZES
from tilewright.passes.cpu.costs import (
    MEMORY_BYTES_PER_CYCLE,
    TRANSFORM_CYCLES,
    Problem,
    best_tiles,
    peak_cycles,
    with_memory,
)
from tilewright.passes.schedule.choices import ALGORITHM, Space
from tilewright.target import Target

# Set by hand, so that the model ranks tiles as their timings do.
_SHARED_CACHE_CYCLES = 0.04  # To fetch a byte from the last-level cache.
_USUAL_SLOWDOWN = 1.2  # Of a product against the peak, before its register tile is known.
# The tuner finds that the algorithm pays if the model predicts at most this share of the time.
_WORTHWHILE = 0.9
# Choosing register tiles for every candidate would take longer than all the rest of the pass.
_MOST_TILES, _FINALISTS = 64, 16
_FLOAT_BYTES = 4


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
        return max(1, sym.smallest(images) * sym.estimate(sym.product(plane)))


@dataclass(frozen=True)
class WinogradTiles:
    size: int
    """A tile is `size` × `size` outputs."""
    rows: int
    columns: int
    """The tiles and the filters whose products are held at once."""
    rows_first: bool
    """Whether threads divide the tiles. If not, they divide the filters and share the input."""


def _weight_bytes(layer: Layer, size: int) -> int:
    return _FLOAT_BYTES * (size + 2) ** 2 * layer.channels * layer.filters


def _cycles(layer: Layer, tiles: WinogradTiles, target: Target, roughly: bool = False) -> float:
    """A task takes one block of tiles through one panel of filters."""
    points, weights = (tiles.size + 2) ** 2, _weight_bytes(layer, tiles.size)
    blocks = sym.ceildiv(layer.typical_tiles(tiles.size), tiles.rows)
    panels = sym.ceildiv(layer.filters, tiles.columns)
    shape = (points, tiles.rows, tiles.columns, layer.channels)
    if roughly:
        task = _USUAL_SLOWDOWN * peak_cycles(math.prod(shape), target)
    else:
        task = best_tiles(Problem(*shape, "float32", 0, True, weights, True), target)[0]
    vectors = points * tiles.rows * (tiles.columns + layer.channels / panels)
    task += TRANSFORM_CYCLES * vectors / target.lanes("float32")

    inputs = _FLOAT_BYTES * points * tiles.rows * layer.channels
    products = _FLOAT_BYTES * points * tiles.rows * tiles.columns
    held = products + inputs * tiles.rows_first
    # What a task holds starts to spill at half of the cache, and then goes out and back twice.
    spilled = 4 * held * max(0, min(1, 2 * held / target.l2_bytes - 1))
    task += (weights / panels + inputs * (not tiles.rows_first) + spilled) * _SHARED_CACHE_CYCLES
    if tiles.rows_first:
        return with_memory(task * panels * sym.ceildiv(blocks, target.cores), weights)
    # Inputs that one thread transforms and another reads cost four times a plain fetch.
    exchange = 4 * inputs * blocks * _SHARED_CACHE_CYCLES / target.cores
    return with_memory(task * blocks * sym.ceildiv(panels, target.cores), weights) + exchange


def candidates(layer: Layer, target: Target) -> Iterator[WinogradTiles]:
    lanes = target.lanes("float32")
    widths = {min(n * lanes, layer.filters + -layer.filters % lanes) for n in (2, 3, 4, 6, 8)}
    for size in SIZES:
        count = layer.typical_tiles(size)
        heights = {sym.even_step(count, most) for most in range(6, _MOST_TILES, 3)}
        for rows in sorted(heights):
            for columns in sorted(widths):
                yield WinogradTiles(size, rows, columns, True)
                yield WinogradTiles(size, rows, columns, False)


def _plain_cycles(layer: Layer, target: Target) -> float:
    pixels, depth = layer.typical_tiles(1), 9 * layer.channels
    inputs = _FLOAT_BYTES * pixels * layer.channels
    direct = Problem(1, pixels, layer.filters, depth, "float32", inputs, True)
    return with_memory(best_tiles(direct, target)[0], _weight_bytes(layer, 1))


@lru_cache(maxsize=256)
def choose_tiles(layer: Layer, target: Target) -> WinogradTiles | None:
    """None if the plain sum of products is about as fast."""

    def price(tiles: WinogradTiles, roughly: bool = False) -> float:
        """Larger tiles mean larger weights, which must save at least the time of reading them."""
        memory = _weight_bytes(layer, tiles.size) / MEMORY_BYTES_PER_CYCLE
        return _cycles(layer, tiles, target, roughly) + memory

    likely = nsmallest(_FINALISTS, candidates(layer, target), key=partial(price, roughly=True))
    best = min(likely, key=price)
    pays = _cycles(layer, best, target) < _WORTHWHILE * _plain_cycles(layer, target)
    return best if pays else None


@dataclass(frozen=True)
class WinogradSpace(Space[WinogradTiles | None]):
    name = ALGORITHM
    kind = WinogradTiles
    layer: Layer
    target: Target

    def default(self) -> WinogradTiles | None:
        return choose_tiles(self.layer, self.target)

    def allows(self, value: WinogradTiles | None) -> bool:
        if value is None:
            return True
        every = candidates(self.layer, self.target)
        return 0 < value.rows <= _MOST_TILES and any(
            replace(x, rows=value.rows) == value for x in every
        )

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
