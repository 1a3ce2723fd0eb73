"""The loops of a Winograd convolution. The products are blocks, which the usual rules schedule."""

# Blocks are written as lambdas of their indices, and a lambda's parameters cannot be annotated.
# pyright: reportUnknownLambdaType=false, reportUnknownArgumentType=false

from collections.abc import Callable, Generator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from tilewright.dialects import symbolic as sym
from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir import Buffer, Expr, KernelBuilder, Store
from tilewright.passes.schedule.algorithms import each_lane
from tilewright.passes.schedule.winograd.costs import Layer, WinogradTiles
from tilewright.passes.schedule.winograd.transforms import transform_input, transform_output

# Vectors of channels that are transformed together, so that a tile stays in the first-level cache.
_CHUNK = 8


@dataclass(frozen=True)
class Writer:
    k: KernelBuilder
    layer: Layer
    tiles: WinogradTiles
    lanes: int
    pixel: Callable[[Dim, Dim, Dim, Dim], Expr]
    """The padded input at an image, row, column and channel, and 0 past its ends."""
    weights: Buffer
    """Transformed, as [points, channels, filters]."""
    finish: Callable[[Dim, Dim, Dim, Dim, Expr], Store]
    """What to do with the sum for an image, row, column and filter."""

    @property
    def side(self) -> int:
        return self.tiles.size + 2

    @property
    def count(self) -> Dim:
        return sym.product(self.layer.tiles(self.tiles.size))

    @property
    def vectors(self) -> int:
        return -(-self.layer.channels // self.lanes)

    def corner(self, tile: Dim) -> tuple[Dim, Dim, Dim]:
        image, row, column = sym.unflatten(tile, self.layer.tiles(self.tiles.size), self.k.ranges)
        return image, row * self.tiles.size, column * self.tiles.size

    @contextmanager
    def lines(self, count: int, vectors: Dim) -> Generator[tuple[Dim, Dim]]:
        """Each of a tile's rows or columns, and each channel of some vectors."""
        with (
            self.k.loop("line", count) as line,
            each_lane(self.k, vectors * self.lanes, self.lanes) as c,
        ):
            yield line, c

    def input_tile(self, tile: Dim, into: Buffer, block: Sequence[Dim], row: Dim) -> None:
        """Rows past the last tile repeat it, which keeps every block of products whole."""
        k, size, side = self.k, self.tiles.size, self.side
        image, top, left = self.corner(sym.minimum(tile, self.count - 1, k.ranges))
        chunks = -(-self.vectors // _CHUNK)
        most = -(-self.vectors // chunks)
        with k.loop("chunk", chunks) as chunk:
            first = chunk * most * self.lanes
            vectors = sym.minimum(most, self.vectors - chunk * most, k.ranges)
            half = k.alloc("half", "float32", (side, side, most * self.lanes))
            with self.lines(side, vectors) as (j, c):
                column = [self.pixel(image, top + i, left + j, first + c) for i in range(side)]
                for i, value in enumerate(transform_input(size, column)):
                    k.store(half, (i, j, c), value)
            with self.lines(side, vectors) as (i, c):
                for j, value in enumerate(
                    transform_input(size, [half[i, j, c] for j in range(side)])
                ):
                    k.store(into, (*block, i * side + j, row, first + c), value)

    def output_tile(self, tile: Dim, products: Buffer, row: Dim, first: Dim) -> None:
        k, size, side, columns = self.k, self.tiles.size, self.side, self.tiles.columns
        half = k.alloc("half", "float32", (size, side, columns))
        with self.lines(side, columns // self.lanes) as (j, f):
            column = [products[i * side + j, row, f] for i in range(side)]
            for i, value in enumerate(transform_output(size, column)):
                k.store(half, (i, j, f), value)
        sums = k.alloc("outputs", "float32", (size, size, columns))
        with self.lines(size, columns // self.lanes) as (i, f):
            for j, value in enumerate(transform_output(size, [half[i, j, f] for j in range(side)])):
                k.store(sums, (i, j, f), value)
        image, top, left = self.corner(tile)
        ends = (self.layer.height - top, self.layer.width - left, self.layer.filters - first)
        shape = [sym.minimum(*pair, k.ranges) for pair in zip(sums.shape, ends, strict=True)]
        k.stores(
            shape, lambda i, j, f: self.finish(image, top + i, left + j, first + f, sums[i, j, f])
        )

    def multiply(self, inputs: Buffer, at: Sequence[Dim], block: Dim, panel: Dim) -> None:
        """From a block of transformed tiles to their outputs, for some of the filters."""
        k, rows, first = self.k, self.tiles.rows, panel * self.tiles.columns

        def term(point: Dim, row: Dim, f: Dim, c: Dim) -> Expr:
            weight = self.weights.load((point, c, first + f), [self.layer.filters - 1 - first - f])
            return inputs[(*at, point, row, c)] * weight

        products = k.alloc("products", "float32", (self.side**2, rows, self.tiles.columns))
        k.block(products, term, over=[self.layer.channels])
        with k.loop("tile", sym.minimum(rows, self.count - block * rows, k.ranges)) as row:
            self.output_tile(block * rows + row, products, row, first)

    def write(self) -> None:
        k, rows = self.k, self.tiles.rows
        blocks = sym.ceildiv(self.count, rows)
        panels = -(-self.layer.filters // self.tiles.columns)
        shape = (self.side**2, rows, self.vectors * self.lanes)
        if self.tiles.rows_first:
            with k.loop("block", blocks, "parallel") as block:
                inputs = k.alloc("inputs", "float32", shape)
                with k.loop("tile", rows) as row:
                    self.input_tile(block * rows + row, inputs, (), row)
                with k.loop("filters", panels) as panel:
                    self.multiply(inputs, (), block, panel)
            return
        inputs = k.alloc("inputs", "float32", (blocks, *shape))
        with k.loop("tile", blocks * rows, "parallel") as tile:
            block, row = sym.unflatten(tile, (blocks, rows), k.ranges)
            self.input_tile(tile, inputs, [block], row)
        with k.loop("filters", panels, "parallel") as panel, k.loop("block", blocks) as block:
            self.multiply(inputs, [block], block, panel)
