"""Finds the 3 × 3 convolutions among a module's blocks, and rewrites those that gain."""

# Blocks are written as lambdas of their indices, and a lambda's parameters cannot be annotated.
# pyright: reportUnknownLambdaType=false, reportUnknownArgumentType=false

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from tilewright.dialects import relax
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
    stmt,
)
from tilewright.passes.graph.merging import with_parameters
from tilewright.passes.schedule.patterns import is_dense, match_contraction
from tilewright.passes.schedule.stages import Stage
from tilewright.passes.schedule.winograd.costs import Layer, WinogradTiles, choose_tiles
from tilewright.passes.schedule.winograd.loops import Writer
from tilewright.passes.schedule.winograd.transforms import filter_matrix
from tilewright.target import Target, parse_target


@dataclass(frozen=True)
class Convolution:
    """A sum of `pixel * weight` in which a step along a tap is a step along an output's axis."""

    block: Block
    pixel: Load
    weight: Load
    images: tuple[Axis, ...]
    plane: tuple[Axis, Axis]
    taps: tuple[Axis, Axis]
    channel: Axis
    filter: Axis

    @property
    def layer(self) -> Layer:
        sizes = (sym.constant_term(axis.extent) for axis in (self.channel, self.filter))
        images = sym.product(axis.extent for axis in self.images)
        return Layer(images, self.plane[0].extent, self.plane[1].extent, *sizes)

    def point(self, image: Dim, row: Dim, column: Dim) -> dict[str, Dim]:
        indices = (*sym.unflatten(image, [axis.extent for axis in self.images]), row, column)
        return {a.name: i for a, i in zip((*self.images, *self.plane), indices, strict=True)}


def match_convolution(block: Block) -> Convolution | None:
    stage = Stage(block)
    c = match_contraction(stage)
    if c is None or c.batch or len(c.rows) < 2 or len(stage.reduced) != 3:
        return None
    (*images, height, width), (first, second, channel) = c.rows, stage.reduced

    def step(axis: Axis) -> Expr:
        return expr.substitute(c.scalar, {axis.name: axis.var + 1})

    if (
        {x.dtype for x in expr.walk(block.store.value)} == {"float32"}
        and c.vector.buffer.scope == "constant"
        and not sym.variables(channel.extent, c.column.extent)
        and first.extent == second.extent == 3
        and (step(height), step(width)) == (step(first), step(second))
    ):
        plane, taps = (height, width), (first, second)
        return Convolution(block, c.scalar, c.vector, tuple(images), plane, taps, channel, c.column)
    return None


def _weight_transform(conv: Convolution, size: int) -> Kernel:
    matrix = Buffer("matrix", "float32", (3, 3, (size + 2) ** 2))
    out = Buffer("weights", "float32", (matrix.shape[2], conv.channel.extent, conv.filter.extent))
    names = [axis.name for axis in (conv.channel, conv.filter, *conv.taps)]

    def term(c: Dim, f: Dim, point: Dim, i: Dim, j: Dim) -> Expr:
        at = dict(zip(names, (c, f, i, j), strict=True))
        return expr.substitute(conv.weight, at) * matrix[i, j, point]

    k = KernelBuilder([])
    shape = (*out.shape[1:], out.shape[0])
    k.block(out, term, over=(3, 3), shape=shape, at=lambda c, f, point: (point, c, f))
    return with_parameters("winograd_weights", [conv.weight.buffer, matrix], [out], k.body)


def _only_reader(body: Sequence[Stmt], buffer: Buffer) -> Block | None:
    """The block that alone reads a temporary, if one block alone writes it."""
    readers = [x for x in body if any(load.buffer == buffer for load in stmt.reads([x]))]
    writers = [x for x in body if buffer in stmt.writes([x])]
    single = Alloc(buffer) in body and len(readers) == len(writers) == 1
    return readers[0] if single and isinstance(readers[0], Block) else None


def _input(body: Sequence[Stmt], conv: Convolution) -> tuple[Expr, list[Stmt]]:
    """An element of the padded input, and the statements that reading it so makes needless."""
    buffer = conv.pixel.buffer
    source = body[body.index(conv.block) - 1]
    if (
        isinstance(source, Block)
        and source.store.buffer == buffer
        and _only_reader(body, buffer) is conv.block
        and Stage(source).indexed_by_axes
        and isinstance(source.store.value, Load)
    ):
        value = expr.element_of(source.store.target, source.store.value, conv.pixel, {})
        if all(is_dense(load, conv.channel) for load in expr.loads(value)):
            return value, [Alloc(buffer), source]
    return conv.pixel, []


def _output(body: Sequence[Stmt], conv: Convolution) -> tuple[Store, list[Stmt]]:
    """What becomes of each sum, and the statements that doing it at once makes needless."""
    sums = conv.block.store.target
    after = _only_reader(body, sums.buffer)
    if (
        after is not None
        and body.index(after) == body.index(conv.block) + 1
        and after.axes == conv.block.spatial
        and all(x is sums for x in stmt.reads([after]) if x.buffer == sums.buffer)
    ):
        return after.store, [Alloc(sums.buffer), after]
    return Store(sums.buffer, sums.indices, sums), []


def _loops(
    kernel: Kernel, conv: Convolution, weights: Buffer, tiles: WinogradTiles, target: Target
) -> list[Stmt]:
    (element, before), (store, after) = _input(kernel.body, conv), _output(kernel.body, conv)
    taken = [x.buffer for x in stmt.walk(kernel.body) if isinstance(x, Alloc)]
    k, layer = KernelBuilder([*kernel.params, *taken, weights]), conv.layer
    ends = [axis.extent + 1 - axis.var for axis in conv.plane]
    ends.append(layer.channels - 1 - conv.channel.var)
    inside = expr.replace_loads(element, lambda x: Load(x.buffer, x.indices, (*x.where, *ends)))

    def pixel(image: Dim, row: Dim, column: Dim, channel: Dim) -> Expr:
        at = conv.point(image, row, column) | {tap.name: 0 for tap in conv.taps}
        return expr.substitute(inside, at | {conv.channel.name: channel}, k.ranges)

    def finish(image: Dim, row: Dim, column: Dim, f: Dim, total: Expr) -> Store:
        at = conv.point(image, row, column) | {conv.filter.name: f}
        value = expr.replace_loads(
            expr.substitute(store.value, at),
            lambda x: total if x.buffer == conv.block.store.buffer else x,
        )
        indices = tuple(sym.substitute(i, at) for i in expr.dims_of(store.target))
        return Store(store.buffer, indices, value)

    Writer(k, layer, tiles, target.lanes("float32"), pixel, weights, finish).write()
    kept = (x for x in kernel.body if x not in before and x not in after)
    return [y for x in kept for y in (k.body if x is conv.block else [x])]


@dataclass(frozen=True)
class _Rewritten:
    size: int
    transform: Kernel
    weight: int
    """The position of the input that `transform` takes."""
    kernel: Kernel
    kept: list[int]
    """The positions of the inputs that `kernel` takes, before the transformed weights."""


def _rewrite(kernel: Kernel, inputs: int, target: Target) -> _Rewritten | None:
    blocks = (x for x in kernel.body if isinstance(x, Block))
    conv = next(filter(None, map(match_convolution, blocks)), None)
    if conv is None or conv.weight.buffer not in kernel.params[:inputs]:
        return None
    if (tiles := choose_tiles(conv.layer, target)) is None:
        return None
    transform = _weight_transform(conv, tiles.size)
    weights = replace(transform.params[-1], name="transformed", scope="constant")
    body = _loops(kernel, conv, weights, tiles, target)
    read = {load.buffer for load in stmt.reads(body)}
    kept = [n for n in range(inputs) if kernel.params[n] in read]
    name = stem(kernel.name).replace("conv", "winograd", 1)
    params = [*(kernel.params[n] for n in kept), weights]
    rewritten = with_parameters(name, params, kernel.params[inputs:], body)
    return _Rewritten(
        tiles.size, transform, kernel.params.index(conv.weight.buffer), rewritten, kept
    )


@dataclass(frozen=True)
class Winograd(ModulePass):
    """Makes 3 × 3 convolutions F(4×4, 3×3) or F(2×2, 3×3), where the cost model says so."""

    name = "tir-winograd"
    target: str = "llvm"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if not (target := parse_target(self.target)).winograd:
            return
        rewrite = cache(partial(_rewrite, target=target))
        with relax.KernelTable(op) as kernels:
            for call in kernels.calls():
                if (new := rewrite(kernels.kernel_of(call), len(call.inputs))) is None:
                    continue
                insert = partial(Rewriter.insert_op, insertion_point=InsertPoint.before(call))
                b = relax.Builder(insert, call.location)
                matrix = filter_matrix(new.size).astype(np.float32)
                table = b.add_op(relax.ConstantOp.of(matrix, f"winograd.{new.size}")).result
                weights = b.add_op(kernels.call(new.transform, [call.inputs[new.weight], table]))
                operands = [*(call.inputs[n] for n in new.kept), *weights.outputs]
                results = b.add_op(kernels.call(new.kernel, operands)).outputs
                Rewriter.replace_op(call, [], results)
