"""The loops of a Winograd convolution. The products are blocks, which the usual rules schedule.

A tile of 4 × 4 outputs, say, reads 6 × 6 pixels, and transforms them into the same number of
*points*. Each point is one matrix product, [tiles, channels] by [channels, filters], so a `row` is
a tile's place in its block of tiles. A second transform turns the products into the outputs.

Every pixel of a tile enters every output, and has to cancel out where it is outside the window.
That fails for NaN, for infinity and for a value that dwarfs its neighbours, such as a raster's
"no data". A tile in which it has failed is computed again, as a plain convolution.

Tiles of 2 × 2 outputs are the exception, in that no pixel enters an output from outside its window.
So they can be multiplied in bfloat16, and then go without that guard.
"""

# Blocks are written as lambdas of their indices, and a lambda's parameters cannot be annotated.
# pyright: reportUnknownLambdaType=false, reportUnknownArgumentType=false

import itertools
import math
from collections.abc import Callable, Generator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from tilewright.dialects import symbolic as sym
from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir import NUM_THREADS, Buffer, Expr, KernelBuilder, Store, expr
from tilewright.passes.algorithms.replacement import each_lane
from tilewright.passes.algorithms.winograd.costs import Layer, WinogradTiles
from tilewright.passes.algorithms.winograd.transforms import (
    recover_taps,
    transform_input,
    transform_output,
)
from tilewright.passes.cpu.teams import tiles_in_a_large_task

# Vectors of channels that are transformed together, so that a tile stays in the first-level cache.
_CHUNK = 8
# Rounding errors are in proportion to a tile's products. If the norm of those is at most this many
# times the norm of an output pixel, then that pixel's relative error is below about 3e-5.
_MOST_CANCELLATION = 128

Product = Callable[[Dim, Dim], Expr]
"""A tile's product at a point, for a filter of the panel."""


@dataclass(frozen=True)
class Writer:
    k: KernelBuilder
    layer: Layer
    tiles: WinogradTiles
    lanes: int
    pixel: Callable[[Dim, Dim, Dim, Dim], Expr]
    """The padded input at an image, row, column and channel, and 0 past its ends."""
    finish: Callable[[Dim, Dim, Dim, Dim, Expr], Store]
    """What to do with the sum for an image, row, column and filter."""
    weights: Buffer
    """Transformed, as [points, channels, filters]."""
    kept: Buffer | None = None
    """The taps that `recover_taps` cannot give, as [taps, channels, filters].

    Those are the middle of a 3 × 3 filter, or all of one along a single axis.
    """
    scales: Buffer | None = None
    """One over each filter's squared norm, so that `is_accurate` weighs all filters alike."""

    @property
    def outputs(self) -> tuple[int, int]:
        return self.layer.outputs(self.tiles.size)

    @property
    def sides(self) -> tuple[int, int]:
        return self.layer.sides(self.tiles.size)

    @property
    def count(self) -> Dim:
        return sym.product(self.layer.tiles(self.tiles.size))

    @property
    def total(self) -> str:
        """The type of a sum."""
        return "int32" if self.layer.integers else "float32"

    @property
    def input_lanes(self) -> int:
        """The channels in one vector of the pixels' transform."""
        return self.lanes

    @property
    def vectors(self) -> int:
        return sym.ceildiv(self.layer.channels, self.input_lanes)

    @property
    def chunks(self) -> int:
        return sym.ceildiv(self.vectors, _CHUNK)

    @property
    def panels(self) -> int:
        return sym.ceildiv(self.layer.filters, self.tiles.columns)

    def corner(self, tile: Dim) -> tuple[Dim, Dim, Dim]:
        image, row, column = sym.unflatten(tile, self.layer.tiles(self.tiles.size), self.k.ranges)
        return image, row * self.outputs[0], column * self.outputs[1]

    @contextmanager
    def lines(self, count: int, vectors: Dim, lanes: int = 0) -> Generator[tuple[Dim, Dim]]:
        """Loops over `count` rows or columns of a tile, and over `vectors` vectors of channels."""
        lanes = lanes or self.lanes
        with self.k.loop("line", count) as line, each_lane(self.k, vectors * lanes, lanes) as c:
            yield line, c

    def transform_pixels(self, pixels: Sequence[Expr]) -> Sequence[Expr]:
        return transform_input(pixels)

    def input_chunk(self, tile: Dim, chunk: Dim, into: Buffer, row: Dim) -> None:
        """Transform some channels of one tile's pixels."""
        k, (tall, wide), lanes = self.k, self.sides, self.input_lanes
        image, top, left = self.corner(tile)
        most = sym.ceildiv(self.vectors, self.chunks)
        first = chunk * most * lanes
        vectors = sym.minimum(most, self.vectors - chunk * most, k.ranges)
        if into.dtype == "bfloat16":  # Such a tile is small enough for the registers.
            with each_lane(k, vectors * lanes, lanes) as c:
                pixels = (
                    [self.pixel(image, top + i, left + j, first + c) for i in range(tall)]
                    for j in range(wide)
                )
                lines = zip(*map(transform_input, pixels), strict=True)
                values = (x for line in lines for x in transform_input(line))
                for point, value in enumerate(values):
                    k.store(into, (point, row, first + c), value)
            return
        half = k.alloc("half", into.dtype, (tall, wide, most * lanes))
        with self.lines(wide, vectors, lanes) as (j, c):
            column = [self.pixel(image, top + i, left + j, first + c) for i in range(tall)]
            for i, value in enumerate(self.transform_pixels(column)):
                k.store(half, (i, j, c), value)
        with self.lines(tall, vectors, lanes) as (i, c):
            line = [half[i, j, c] for j in range(wide)]
            for j, value in enumerate(self.transform_pixels(line)):
                k.store(into, (i * wide + j, row, first + c), value)

    def lane_of(self, index: Dim) -> Dim:
        return index - sym.floordiv(index, self.lanes, self.k.ranges) * self.lanes

    def weight(self, buffer: Buffer, *at: Dim) -> Expr:
        """Load `buffer[at]`, whose last index is a filter. Past the last filter this gives 0."""
        return buffer.load(at, [self.layer.filters - 1 - at[-1]])

    def taps(self, kept: Buffer, c: Dim, f: Dim) -> list[Expr]:
        """A filter as the model gave it, row by row."""
        if self.layer.is_flat:
            return [self.weight(kept, tap, c, f) for tap in range(self.layer.taps[0])]
        side, centre = self.sides[0], self.weight(kept, 0, c, f)
        return recover_taps(
            side, lambda i, j: self.weight(self.weights, i * side + j, c, f), centre
        )

    def direct_tile(self, tile: Dim, sums: Buffer, first: Dim, kept: Buffer) -> None:
        """A tile's sums as the convolution defines them, each from its own window alone."""
        k, window = self.k, list(itertools.product(*map(range, self.layer.taps)))
        image, top, left = self.corner(tile)
        k.block(sums, lambda *_: expr.const(0, "float32"))
        with k.loop("channel", self.layer.channels) as c:
            pixels = k.alloc("pixels", "float32", self.sides)
            with k.loops(pixels.shape) as (i, j):
                k.store(pixels, (i, j), self.pixel(image, top + i, left + j, c))
            with k.loop("vector", self.tiles.columns // self.lanes) as vector:
                taps = k.alloc("taps", "float32", (len(window), self.lanes))
                start = vector * self.lanes
                with each_lane(k, self.lanes, self.lanes) as n:
                    for tap, value in enumerate(self.taps(kept, c, first + start + n)):
                        k.store(taps, (tap, n), value)
                with k.loops(self.outputs) as (i, j), each_lane(k, self.lanes, self.lanes) as n:
                    terms = [pixels[i + y, j + x] * taps[t, n] for t, (y, x) in enumerate(window)]
                    k.store(sums, (i, j, start + n), expr.total(terms), "add")

    def transform_sums(self, outputs: int, sums: Sequence[Expr]) -> Sequence[Expr]:
        return transform_output(outputs, sums)

    def transform_columns(
        self, product: Product, observe: Callable[[Dim, Sequence[Expr]], None] | None = None
    ) -> Buffer:
        """The first pass of the outputs' transform. `observe` gets each filter and column."""
        k, columns, (height, _), (tall, wide) = self.k, self.tiles.columns, self.outputs, self.sides
        half = k.alloc("half", self.total, (height, wide, columns))
        with self.lines(wide, columns // self.lanes) as (j, f):
            column = [product(i * wide + j, f) for i in range(tall)]
            for i, value in enumerate(self.transform_sums(height, column)):
                k.store(half, (i, j, f), value)
            if observe:
                observe(f, column)
        return half

    def transform_row(self, half: Buffer, i: Dim, f: Dim) -> Sequence[Expr]:
        """The second pass: one filter's outputs in a row of the tile."""
        return self.transform_sums(self.outputs[1], [half[i, j, f] for j in range(self.sides[1])])

    def transform_products(
        self, product: Product, first: Dim, scales: Buffer
    ) -> tuple[Buffer, Buffer, Buffer]:
        """A tile's outputs for the filters from `first` on, and two sums of squares in each lane.

        `noise` adds up the products, which set the rounding error, and `signal` each output pixel.
        """
        k, columns, (height, width) = self.k, self.tiles.columns, self.outputs
        noise = k.compute("noise", [self.lanes], lambda _: expr.const(0, "float32"))

        def add_noise(f: Dim, column: Sequence[Expr]) -> None:
            squared = expr.total([x * x for x in column]) * self.weight(scales, first + f)
            k.store(noise, [self.lane_of(f)], squared, "add")

        half = self.transform_columns(product, add_noise)
        sums = k.alloc("outputs", "float32", (height, width, columns))
        signal = k.alloc("signal", "float32", (height, width, self.lanes))
        with k.loop("line", height) as i:
            squares = k.compute("squares", signal.shape[1:], lambda *_: expr.const(0, "float32"))
            with each_lane(k, columns, self.lanes) as f:
                for j, value in enumerate(self.transform_row(half, i, f)):
                    k.store(sums, (i, j, f), value)
                    squared = value * value * self.weight(scales, first + f)
                    k.store(squares, (j, self.lane_of(f)), squared, "add")
            k.block(signal, lambda j, n: squares[j, n], shape=squares.shape, at=lambda *x: (i, *x))
        return sums, noise, signal

    def unguarded_outputs(self, product: Product) -> Buffer:
        """A small tile's outputs. Its products for one vector of filters fit in registers."""
        k, size, (side, _) = self.k, self.tiles.size, self.sides
        sums = k.alloc("outputs", "float32", (size, size, self.tiles.columns))
        with each_lane(k, self.tiles.columns, self.lanes) as f:
            columns = ([product(i * side + j, f) for i in range(side)] for j in range(side))
            half = zip(*(transform_output(size, column) for column in columns), strict=True)
            for i, line in enumerate(half):
                for j, value in enumerate(transform_output(size, line)):
                    k.store(sums, (i, j, f), value)
        return sums

    def is_accurate(self, noise: Buffer, signal: Buffer, plane: Sequence[Dim]) -> Expr:
        """Whether every pixel's signal is well above the noise. `plane` is the tile's used size."""
        k = self.k
        totals = k.compute("totals", [2], lambda _: expr.const(0, "float32"))
        with each_lane(k, self.lanes, self.lanes) as n:
            k.store(totals, [0], noise[n], "add")
        with k.loops(plane) as (i, j):
            pixel = k.compute("pixel", [1], lambda _: expr.const(0, "float32"))
            with each_lane(k, self.lanes, self.lanes) as n:
                k.store(pixel, [0], signal[i, j, n], "add")
            # If the noise is NaN or infinite then so is this difference, and the test fails.
            clear = totals[0] * _MOST_CANCELLATION**-2 - pixel[0] <= 0
            k.store(totals, [1], expr.select(clear, 0, expr.const(1, "float32")), "add")
        return totals[1] <= 0

    def tile_sums(self, tile: Dim, product: Product, first: Dim, plane: Sequence[Dim]) -> Buffer:
        if not (self.kept and self.scales):
            return self.unguarded_outputs(product)
        sums, noise, signal = self.transform_products(product, first, self.scales)
        with self.k.when(~self.is_accurate(noise, signal, plane)):
            self.direct_tile(tile, sums, first, self.kept)
        return sums

    def output_tile(self, tile: Dim, product: Product, first: Dim) -> None:
        k, (image, top, left) = self.k, self.corner(tile)
        ends = (self.layer.height - top, self.layer.width - left, self.layer.filters - first)
        whole = (*self.outputs, self.tiles.columns)
        shape = [sym.minimum(*pair, k.ranges) for pair in zip(whole, ends, strict=True)]
        sums = self.tile_sums(tile, product, first, shape[:2])
        k.stores(
            shape, lambda i, j, f: self.finish(image, top + i, left + j, first + f, sums[i, j, f])
        )

    def multiply(self, inputs: Buffer, products: Buffer, rows: Dim, first: Dim) -> None:
        """The products of some transformed tiles, for the filters from `first` on."""

        def term(point: Dim, row: Dim, f: Dim, c: Dim) -> Expr:
            weight = self.weight(self.weights, point, c, first + f)
            return expr.product(inputs[point, row, c], weight, self.total)

        points, _, columns = products.shape
        self.k.block(products, term, over=[self.layer.channels], shape=(points, rows, columns))

    def write_in_tasks(self, unit: int) -> None:
        """Each task takes a block of tiles from pixels to outputs. It is a multiple of `unit`."""
        k, points, columns = self.k, math.prod(self.sides), self.tiles.columns
        units = sym.ceildiv(self.count, unit)
        height = tiles_in_a_large_task(units, self.tiles.rows // unit)
        blocks = sym.ceildiv(units, height)
        # A line has few tiles, and cheap transforms. So where threads would be left idle, several
        # tasks transform the same block, and each takes its share of the panels.
        shares = sym.clamp(NUM_THREADS // blocks, 1, self.panels) if self.layer.is_flat else 1
        with k.loop("block", blocks * shares, "parallel") as task:
            block, share = sym.unflatten(task, (blocks, shares), k.ranges)
            top = block * height * unit
            rows = unit * sym.minimum(height, units - block * height)
            shape = (points, self.tiles.rows, self.vectors * self.input_lanes)
            inputs = k.alloc("inputs", self.weights.dtype, shape)
            with k.loop("tile", rows) as row, k.loop("chunk", self.chunks) as chunk:
                # The last block is filled up by repeating the last tile.
                self.input_chunk(sym.minimum(top + row, self.count - 1), chunk, inputs, row)
            with (
                k.loop("filters", self.panels) as panel,
                k.when(expr.test([-((panel + share) % shares)], k.ranges)),
            ):
                products = k.alloc("products", self.total, (*shape[:2], columns))
                self.multiply(inputs, products, rows, panel * columns)
                with k.loop("tile", sym.minimum(height * unit, self.count - top)) as row:
                    self.output_tile(top + row, lambda n, f: products[n, row, f], panel * columns)

    def write_in_steps(self, unit: int) -> None:
        """Threads share out the tiles, then the products, and then the tiles again."""
        k, points, columns = self.k, math.prod(self.sides), self.tiles.columns
        rows = sym.ceildiv(self.count, unit) * unit
        inputs = k.alloc(
            "inputs", self.weights.dtype, (points, rows, self.vectors * self.input_lanes)
        )
        products = k.alloc("products", self.total, (points, rows, self.panels * columns))
        with k.loop("tile", rows * self.chunks, "parallel") as task:
            row, chunk = sym.unflatten(task, (rows, self.chunks), k.ranges)
            self.input_chunk(sym.minimum(row, self.count - 1, k.ranges), chunk, inputs, row)
        self.multiply(inputs, products, rows, 0)
        with k.loop("tile", self.count * self.panels, "parallel") as task:
            tile, panel = sym.unflatten(task, (self.count, self.panels), k.ranges)
            first = panel * columns
            self.output_tile(tile, lambda n, f: products[n, tile, first + f], first)
