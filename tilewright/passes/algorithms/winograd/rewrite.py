"""Finds the small convolutions among a module's blocks, and rewrites those that gain."""

# Blocks are written as lambdas of their indices, and a lambda's parameters cannot be annotated.
# pyright: reportUnknownLambdaType=false, reportUnknownArgumentType=false

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from tilewright.dialects import symbolic as sym
from tilewright.dialects.relax.kernels import stem
from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir import (
    Alloc,
    Axis,
    Block,
    Buffer,
    Expr,
    Kernel,
    KernelBuilder,
    Load,
    Stmt,
    Store,
    expr,
)
from tilewright.passes.algorithms.replacement import (
    Replacement,
    Transformed,
    only_reader,
    point_of,
    transform_calls,
)
from tilewright.passes.algorithms.winograd import integers
from tilewright.passes.algorithms.winograd.costs import Layer, WinogradSpace, row_unit
from tilewright.passes.algorithms.winograd.loops import Writer
from tilewright.passes.algorithms.winograd.transforms import filter_matrix
from tilewright.passes.graph.merging import with_parameters
from tilewright.passes.schedule.choices import choose, replaces, with_choices
from tilewright.passes.schedule.patterns import is_dense, match_contraction
from tilewright.passes.schedule.stages import Stage
from tilewright.target import Target, parse_target

# A filter whose squared norm is smaller counts as zero, since the reciprocal could overflow.
_LEAST_NORM = 1e-30
# The filters that have transforms, each with the types that its sum may use.
_WINDOWS: dict[tuple[Dim, ...], set[str]] = {
    (3, 3): {"float32", "bfloat16"},
    **{(taps,): {"float32"} for taps in (3, 5, 7)},
}


@dataclass(frozen=True)
class Convolution:
    """A sum of `pixel * weight` in which a step along a tap is a step along an output's axis."""

    block: Block
    pixel: Load
    weight: Load
    images: tuple[Axis, ...]
    plane: tuple[Axis, ...]
    """The one or two axes along which the filter slides."""
    taps: tuple[Axis, ...]
    channel: Axis
    filter: Axis
    element: Expr
    """`weight`, with any clamping that the sum applies to it."""
    bound: int
    """For int8 weights, the greatest magnitude of `element`."""

    @property
    def is_integer(self) -> bool:
        return self.block.store.buffer.dtype == "int32"

    def layer(self, target: Target) -> Layer:
        channels, filters = (sym.constant_term(x.extent) for x in (self.channel, self.filter))
        images = sym.product(axis.extent for axis in self.images)
        fitting = (
            dot
            for dot in target.dot_products_of(self.weight.dtype)
            if dot.dtype == self.pixel.dtype
            and channels % dot.terms == 0
            and dot.is_exact(self.bound)
        )
        height, width, *_ = *(axis.extent for axis in self.plane), 1
        tall, wide, *_ = *(sym.constant_term(axis.extent) for axis in self.taps), 1
        return Layer(images, height, width, channels, filters, next(fitting, None), (tall, wide))

    def point(self, image: Dim, row: Dim, column: Dim) -> dict[str, Dim]:
        places = zip(self.plane, (row, column), strict=False)
        return point_of(self.images, image) | {axis.name: place for axis, place in places}


def match_convolution(block: Block) -> Convolution | None:
    stage = Stage(block)
    c = match_contraction(stage)
    if c is None or c.batch or c.vector.buffer.scope != "constant":
        return None
    *taps, channel = stage.reduced
    window, types = tuple(x.extent for x in taps), {x.dtype for x in expr.walk(block.store.value)}
    is_bytes = window == (3, 3) and (c.vector.dtype, stage.buffer.dtype) == ("int8", "int32")
    is_float = c.element is c.vector and types <= _WINDOWS.get(window, set())
    if not (is_bytes or is_float) or sym.variables(channel.extent, c.column.extent):
        return None

    def step(axis: Axis) -> Expr:
        return expr.substitute(c.scalar, {axis.name: axis.var + 1})

    plane = tuple(axis for tap in taps for axis in c.rows if step(axis) is step(tap))
    if len(plane) != len(taps) or len(set(plane)) != len(taps):
        return None
    images = tuple(axis for axis in c.rows if axis not in plane)
    axes = images, plane, tuple(taps), channel, c.column
    return Convolution(block, c.scalar, c.vector, *axes, c.element, c.bound)


def _of_bytes(layer: Layer, conv: Convolution, pixel: Expr, target: Target) -> Layer | None:
    """The layer with what its tiles need, or None if they cannot be exact and fast."""
    dot, pixels = next(iter(target.dot_products_of("int16")), None), integers.pixel_range(pixel)
    # A partial vector of bytes would be loaded one byte at a time on most CPUs.
    if not (dot and pixels and layer.dot) or layer.channels % target.lanes("int32"):
        return None
    largest = integers.largest_size(pixels, conv.bound, layer.channels)
    return replace(layer, integers=dot, largest=largest) if largest else None


def _weight_transform(conv: Convolution, layer: Layer, size: int, pixel: Expr) -> Kernel:
    dtype, taps = layer.dtype(size), layer.taps
    matrix = Buffer("matrix", "float32", (*taps, layer.points(size)))
    out = Buffer("weights", dtype, (matrix.shape[2], conv.channel.extent, conv.filter.extent))
    names = [axis.name for axis in (conv.channel, conv.filter, *conv.taps)]

    k, sources, over = KernelBuilder([]), [conv.weight.buffer, matrix], (out.shape[1], *taps)

    def stored(*at: Dim) -> Expr:
        value = expr.substitute(conv.element, dict(zip(names, at, strict=False)))
        return expr.cast(value, "float32")

    # Constant folding multiplies quickly only what it need not convert.
    wide = conv.weight.dtype != "float32" and k.compute("wide", (*out.shape[1:], *taps), stored)

    def weight(*at: Dim) -> Expr:
        return wide[at] if wide else stored(*at)

    def term(c: Dim, f: Dim, point: Dim, i: Dim, j: Dim) -> Expr:
        return weight(c, f, i, j) * matrix[i, j, point]

    shape = (*out.shape[1:], out.shape[0])
    floats = k.alloc("floats", "float32", out.shape) if layer.integers else out
    k.reduce(floats, term, over=taps, shape=shape, at=lambda c, f, point: (point, c, f))
    if layer.integers and (pixels := integers.pixel_range(pixel)):  # No float here is rounded.
        k.block(out, lambda *at: floats[at])
        sums = k.compute("sums", out.shape[2:], lambda f, c, i, j: weight(c, f, i, j), over=over)
        centres = Buffer("centres", "int32", sums.shape)
        k.block(centres, lambda f: expr.cast(sums[f], "int32") * integers.middle(pixels))
        return with_parameters("winograd_weights", sources, [out, centres], k.body)
    if dtype != "float32":  # The rest is for the guard.
        return with_parameters("winograd_weights", sources, [out], k.body)
    kept = Buffer("kept", "float32", (taps[0] if layer.is_flat else 1, *out.shape[1:]))
    k.block(kept, lambda i, c, f: weight(c, f, i, 0) if layer.is_flat else weight(c, f, 1, 1))
    norms, scales = (
        k.alloc("norms", "float32", out.shape[2:]),
        Buffer("scales", "float32", out.shape[2:]),
    )
    k.block(norms, lambda f, c, i, j: (w := weight(c, f, i, j)) * w, over=over)
    k.block(scales, lambda f: expr.select(norms[f] > _LEAST_NORM, 1 / norms[f], 0))
    outputs = [out, kept, scales]
    return with_parameters("winograd_weights", sources, outputs, k.body)


def _input(body: Sequence[Stmt], conv: Convolution) -> tuple[Expr, list[Stmt]]:
    """An element of the padded input, and the statements that reading it so makes needless."""
    buffer = conv.pixel.buffer
    source = [None, *(x for x in body[: body.index(conv.block)] if not isinstance(x, Alloc))][-1]
    if (
        isinstance(source, Block)
        and source.store.buffer == buffer
        and only_reader(body, buffer) is conv.block
        and Stage(source).indexed_by_axes
        and (isinstance(source.store.value, Load) or integers.pixel_range(source.store.value))
    ):
        value = expr.element_of(source.store.target, source.store.value, conv.pixel, {})
        if all(is_dense(load, conv.channel) for load in expr.loads(value)):
            return value, [Alloc(buffer), source]
    return conv.pixel, []


def _rewrite(kernel: Kernel, inputs: int, target: Target) -> Transformed | None:
    blocks = (x for x in kernel.body if isinstance(x, Block))
    conv = next(filter(None, map(match_convolution, blocks)), None)
    if conv is None or conv.weight.buffer not in kernel.params[:inputs]:
        return None
    element, needless = _input(kernel.body, conv)
    layer = conv.layer(target)
    if conv.is_integer and not (layer := _of_bytes(layer, conv, element, target)):
        return None
    space = WinogradSpace(layer, target)
    if (tiles := with_choices(kernel, partial(choose, space), algorithm=True)) is None:
        return None
    transform = _weight_transform(conv, layer, tiles.size, element)
    weights = [
        replace(x, name=f"weights{n}", scope="constant") for n, x in enumerate(transform.params[2:])
    ]
    new = Replacement(kernel, conv.block, weights)
    new.needless += needless
    ends = [x.extent + tap.extent - 2 - x.var for x, tap in zip(conv.plane, conv.taps, strict=True)]
    element = expr.cast(element, "int16" if layer.integers else "float32")
    element = expr.guarded(element, [*ends, conv.channel.extent - 1 - conv.channel.var])

    def pixel(image: Dim, row: Dim, column: Dim, channel: Dim) -> Expr:
        at = conv.point(image, row, column) | {tap.name: 0 for tap in conv.taps}
        return expr.substitute(element, at | {conv.channel.name: channel}, new.k.ranges)

    def finish(image: Dim, row: Dim, column: Dim, f: Dim, total: Expr) -> Store:
        return new.finish(conv.point(image, row, column) | {conv.filter.name: f}, total)

    lanes = target.lanes("float32")
    kind = integers.IntegerWriter if layer.integers else Writer
    writer = kind(new.k, layer, tiles, lanes, pixel, finish, *weights)
    write = writer.write_in_tasks if tiles.rows_first else writer.write_in_steps
    write(row_unit(layer, tiles, target))
    name = stem(kernel.name).replace("conv", "winograd", 1)
    made = new.done(name, inputs)
    replaces(kernel, made.kernel)
    position = kernel.params.index(conv.weight.buffer)
    if layer.integers:
        matrix, label = integers.filter_matrix(tiles.size), f"winograd.{tiles.size}.integers"
        return Transformed(made, position, transform, matrix, label)
    matrix = filter_matrix(layer.sides(tiles.size), layer.taps)
    label = f"winograd.{tiles.size}" + f".{layer.taps[0]}" * layer.is_flat
    return Transformed(made, position, transform, matrix, label)


@dataclass(frozen=True)
class Winograd(ModulePass):
    """Saves products in filters of 3 × 3, or of 3, 5 or 7 in a line, if the cost model says so."""

    name = "tir-winograd"
    target: str = "llvm"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if not (target := parse_target(self.target)).winograd:
            return
        transform_calls(op, partial(_rewrite, target=target))
