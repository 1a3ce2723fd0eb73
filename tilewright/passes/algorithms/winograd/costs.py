"""Whether Winograd's algorithm pays for a convolution, and in what tiles."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from heapq import nsmallest

from tilewright import dtypes
from tilewright.dialects import symbolic as sym
from tilewright.dialects.symbolic import Dim
from tilewright.passes.algorithms.winograd.transforms import SIDES, SIZES
from tilewright.passes.cpu.costs import (
    MEMORY_BYTES_PER_CYCLE,
    TRANSFORM_CYCLES,
    Problem,
    best_tiles,
    peak_cycles,
    with_memory,
)
from tilewright.passes.cpu.teams import SMALL_TEAM, idleness_penalty
from tilewright.passes.schedule.choices import ALGORITHM, Space
from tilewright.target import DotProduct, Target

# Set by hand, so that the model ranks tiles as their timings do.
_SHARED_CACHE_CYCLES = 0.04  # To fetch a byte from the last-level cache.
_EXCHANGE = 2  # The same, in such fetches, for a byte that one thread writes and another reads.
_SHARED_CACHE_BYTES = 4 << 20  # The small team's part of a server's last-level cache.
_USUAL_SLOWDOWN = 1.2  # Of a product against the peak, before its register tile is known.
# The tuner finds that the algorithm pays if the model predicts at most this share of the time.
_WORTHWHILE = 0.9
# The same for a filter along one axis, where a tile has fewer outputs to share its guard's cost.
_WORTHWHILE_IF_FLAT = 0.7
# Choosing register tiles for every candidate would take longer than all the rest of the pass.
_MOST_TILES, _FINALISTS = 64, 16
_MOST_PADDING = 0.03  # The share of a product's rows that is worth wasting for less code.
_FLOAT_BYTES = 4


@dataclass(frozen=True)
class Layer:
    images: Dim
    height: Dim
    width: Dim
    channels: int
    filters: int
    dot: DotProduct | None = None
    """The instruction for its plain sum, if pixels and weights are bfloat16 or integers."""
    taps: tuple[int, int] = (3, 3)
    """A filter along a single axis has its taps first, and the layer has a width of 1."""
    integers: DotProduct | None = None
    """For a layer of bytes, the instruction for its transformed pixels and weights."""
    largest: int = max(SIZES)
    """The largest size of tile that it can use."""

    @property
    def is_flat(self) -> bool:
        return self.taps[1] == 1

    @property
    def sizes(self) -> list[int]:
        return [size for size in SIZES if self.sides(size)[0] in SIDES and size <= self.largest]

    def outputs(self, size: int) -> tuple[int, int]:
        """The height and width of a tile's outputs."""
        return size, 1 if self.is_flat else size

    def sides(self, size: int) -> tuple[int, int]:
        """The height and width of the pixels that a tile reads."""
        height, width = self.outputs(size)
        return height + self.taps[0] - 1, width + self.taps[1] - 1

    def points(self, size: int) -> int:
        return math.prod(self.sides(size))

    def instruction(self, size: int) -> DotProduct | None:
        """What a tile's products take. The largest tiles of floats need all of float32's digits."""
        if self.integers and size > 1:
            return self.integers
        return self.dot if size <= 2 else None

    def dtype(self, size: int) -> str:
        """That of a tile's weights."""
        return dot.weights if (dot := self.instruction(size)) else "float32"

    def tiles(self, size: int) -> tuple[Dim, Dim, Dim]:
        height, width = self.outputs(size)
        return self.images, sym.ceildiv(self.height, height), sym.ceildiv(self.width, width)

    def typical_tiles(self, size: int) -> int:
        images, *plane = self.tiles(size)
        # A sequence may be a few tokens, for which larger weights would only take longer to read.
        guess = sym.smallest if self.is_flat else sym.estimate
        return max(1, sym.smallest(images) * guess(sym.product(plane)))


@dataclass(frozen=True)
class WinogradTiles:
    size: int
    """A tile is `size` outputs long, along each axis of the filter."""
    rows: int
    columns: int
    """The most tiles, and the filters, whose products a task turns into outputs."""
    rows_first: bool
    """Whether a task takes its tiles through all three steps, within its own cache.

    If not, threads share out each step in turn, which gives a layer of few tiles many more tasks.
    """


def _weight_bytes(layer: Layer, size: int) -> int:
    return dtypes.itemsize(layer.dtype(size)) * layer.points(size) * layer.channels * layer.filters


def _in_steps(problem: Problem, layer: Layer, size: int) -> Problem:
    """A float32 product again, in the steps of the layer's dot product if it can use that."""
    if not (dot := layer.instruction(size)):
        return problem
    return replace(
        problem,
        dtype=dot.total,
        depth=problem.depth // dot.terms,
        scalar_bytes=problem.scalar_bytes * dtypes.itemsize(dot.dtype) // _FLOAT_BYTES,
        step_bytes=dtypes.itemsize(dot.weights) * dot.terms,
        dot=dot,
    )


def _product(layer: Layer, tiles: WinogradTiles) -> Problem:
    """The product at each point: of one task's tiles and filters, or of them all."""
    points, weights = layer.points(tiles.size), _weight_bytes(layer, tiles.size)
    if tiles.rows_first:
        shape = (points, tiles.rows, tiles.columns, layer.channels)
        return _in_steps(Problem(*shape, "float32", 0, True, weights, True), layer, tiles.size)
    rows = layer.typical_tiles(tiles.size)
    inputs = _FLOAT_BYTES * points * rows * layer.channels
    filters = sym.ceildiv(layer.filters, tiles.columns) * tiles.columns
    shape = (points, rows, filters, layer.channels)
    whole = Problem(*shape, "float32", inputs, True, weights, constant=True)
    return _in_steps(whole, layer, tiles.size)


def row_unit(layer: Layer, tiles: WinogradTiles, target: Target) -> int:
    """The number of tiles in a product is made a multiple of this, by repeating the last one.

    Where it can be, it is the height of the register tile, which then needs no code for a tail.
    """
    product = _product(layer, tiles)
    height, rows = best_tiles(product, target)[1].rows, sym.estimate(product.rows)
    if tiles.rows_first:
        return rows if rows % height else height
    is_fixed = not sym.variables(*layer.tiles(tiles.size))
    return height if is_fixed and -rows % height <= _MOST_PADDING * rows else 1


def _idleness(layer: Layer, tiles: WinogradTiles, target: Target) -> float:
    """Threads that share the steps have tasks enough, since each point gives its own."""
    if not tiles.rows_first:
        return 1
    least = row_unit(layer, tiles, target)
    return idleness_penalty(sym.ceildiv(layer.typical_tiles(tiles.size), least))


def _spill_cycles(size: float) -> float:
    """Bytes that outgrow the caches are read for ownership, written back, and read again."""
    return 3 * size / MEMORY_BYTES_PER_CYCLE


def _risk(layer: Layer, tiles: WinogradTiles) -> float:
    """An open batch is costed as one image. But it may as well be so large that all steps spill.

    That is an even chance if an image has few tiles. If it has more than a task takes, two suffice.
    """
    if tiles.rows_first or isinstance(layer.images, int):
        return 0
    values = layer.points(tiles.size) * layer.typical_tiles(tiles.size)
    chance = 1 if layer.typical_tiles(tiles.size) > _MOST_TILES else 0.5
    return chance * _spill_cycles(_FLOAT_BYTES * values * (layer.channels + layer.filters))


def _cycles(layer: Layer, tiles: WinogradTiles, target: Target, roughly: bool = False) -> float:
    """On the small team's busiest thread. Only `rows_first` tiles can be costed `roughly`."""
    product, weights = _product(layer, tiles), _weight_bytes(layer, tiles.size)
    points, rows, columns = map(sym.estimate, (product.batch, product.rows, product.columns))
    if roughly:
        cycles = _USUAL_SLOWDOWN * peak_cycles(sym.estimate(product.products), target)
    else:
        cycles = best_tiles(product, target)[0]
    inputs, products = (_FLOAT_BYTES * points * rows * n for n in (layer.channels, columns))
    inputs //= 2 if layer.integers else 1  # They are transformed in 16 bits.
    transform = TRANSFORM_CYCLES / target.vector_bytes  # For each byte.
    if not tiles.rows_first:
        fetched = weights + _EXCHANGE * (inputs + products)
        shared = transform * (inputs + products) + fetched * _SHARED_CACHE_CYCLES
        spilled = _spill_cycles(max(0, inputs + products - _SHARED_CACHE_BYTES))
        return with_memory(cycles + shared / SMALL_TEAM, weights) + spilled

    blocks = sym.ceildiv(layer.typical_tiles(tiles.size), tiles.rows)
    panels = sym.ceildiv(layer.filters, tiles.columns)
    # What a task holds starts to spill at half of the cache, and then goes out and back twice.
    held = inputs + products
    spilled = 4 * held * max(0, min(1, 2 * held / target.l2_bytes - 1))
    panel = cycles + transform * products + spilled * _SHARED_CACHE_CYCLES
    # The weights of a small layer of integers stay in the cache from one task to the next.
    fetched = 0 if layer.integers and held + weights <= target.l2_bytes / 2 else weights
    task = transform * inputs + panels * panel + fetched * _SHARED_CACHE_CYCLES
    return with_memory(task * sym.ceildiv(blocks, SMALL_TEAM), weights)


def candidates(layer: Layer, target: Target) -> Iterator[WinogradTiles]:
    lanes = target.lanes("float32")
    widths = {min(n * lanes, layer.filters + -layer.filters % lanes) for n in (2, 3, 4, 6, 8)}
    for size in layer.sizes:
        count = layer.typical_tiles(size)
        heights = {sym.even_step(count, most) for most in range(6, _MOST_TILES, 3)}
        for columns in sorted(widths, reverse=True):
            yield from (WinogradTiles(size, rows, columns, True) for rows in sorted(heights))
            yield WinogradTiles(size, 1, columns, False)


def _plain_cycles(layer: Layer, target: Target) -> float:
    pixels, depth = layer.typical_tiles(1), layer.points(1) * layer.channels
    inputs = _FLOAT_BYTES * pixels * layer.channels
    direct = Problem(1, pixels, layer.filters, depth, "float32", inputs, True)
    cycles = best_tiles(_in_steps(direct, layer, 1), target)[0]
    cycles *= 2 if layer.dot and layer.dot.saturates else 1  # Each step multiplies twice.
    return with_memory(cycles, _weight_bytes(layer, 1))


@lru_cache(maxsize=256)
def choose_tiles(layer: Layer, target: Target) -> WinogradTiles | None:
    """None if the plain sum of products is about as fast."""

    def price(tiles: WinogradTiles, roughly: bool = False) -> float:
        """Larger tiles mean larger weights, which must save at least the time of reading them."""
        memory = _weight_bytes(layer, tiles.size) / MEMORY_BYTES_PER_CYCLE
        if roughly:
            return _cycles(layer, tiles, target, roughly) + memory
        cycles = _cycles(layer, tiles, target) * _idleness(layer, tiles, target)
        return cycles + memory + _risk(layer, tiles)

    every = list(candidates(layer, target))
    in_tasks = (x for x in every if x.rows_first)
    likely = nsmallest(_FINALISTS, in_tasks, key=partial(price, roughly=True))
    # Shared steps cost the same for any `columns`, but for the filters that pad the last panel.
    in_steps = (x for x in every if not x.rows_first)
    least_padded = nsmallest(
        len(layer.sizes), in_steps, lambda x: (-layer.filters % x.columns, -x.columns)
    )
    best = min([*likely, *least_padded], key=price)
    share = _WORTHWHILE_IF_FLAT if layer.is_flat else _WORTHWHILE
    pays = _cycles(layer, best, target) < share * _plain_cycles(layer, target)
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
        for size in self.layer.sizes:
            yield min((x for x in every if x.size == size), key=self.cost)
        if value:
            yield replace(value, rows_first=not value.rows_first)
            yield from (x for x in every if replace(x, rows=value.rows) == value)
            yield from (x for x in every if replace(x, columns=value.columns) == value)
