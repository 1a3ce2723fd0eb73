"""Operators that put an image back together from its windows."""

from tilewright.dialects import symbolic as sym
from tilewright.dialects.relax import Tensor, dtype_of, shape_of, tensor_of
from tilewright.dialects.relax.movement import padded_load
from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir import Buffer, Expr, KernelBuilder, expr
from tilewright.frontend.building.arguments import check_within, dims_of_rank, of_length
from tilewright.frontend.building.node import Node, Value, operator
from tilewright.frontend.operators.nn.windows import window_of


@operator("Col2Im")
def columns_to_image(n: Node, x: Value, image_shape: Value, block_shape: Value) -> Value:
    """Each pixel gathers from the blocks that cover it, so no two threads add to the same one."""
    batch, depth, _ = dims_of_rank(n, x, 3, "the input")
    extents, size = n.sizes(n.dims(image_shape), "the image's shape"), n.dims(block_shape)
    for k in size:
        n.check(sym.at_least(k, 1), "the block's shape ", size, " must be positive")
    size, rank = list(map(n.size, size)), len(size)
    window = window_of(n, (batch, depth, *extents), size)
    strides, dilations, pads = window["strides"], window["dilations"], window["pads"]
    blocks: list[Dim] = []
    for e, k, s, d, before, after in zip(extents, size, strides, dilations, pads, pads[rank:]):
        room = e + before + after - (k - 1) * d - 1
        n.check(sym.at_least(room, 0), "the image ", extents, " is smaller than the block ", size)
        blocks.append(n.size(sym.maximum(room, 0) // s + 1))
    channels = n.size(depth // sym.product(size))
    x = n.conform(x, (batch, channels * sym.product(size), sym.product(blocks)), "the input")

    def define(k: KernelBuilder, out: Buffer, x: Buffer) -> None:
        def term(b: Dim, c: Dim, *i: Dim) -> Expr:
            taps, places, aligned = list[Dim](), list[Dim](), list[Dim]()
            for pixel, turn, s, d, before in zip(i[:rank], i[rank:], strides, dilations, pads):
                # Without dilation, the taps that can fall on a pixel are a whole stride apart.
                taps.append((pixel + before) % s + turn * s if d == 1 else turn)
                places.append((start := pixel + before - taps[-1] * d) // s)
                aligned.append(-(start % s))
            return expr.select(expr.test(aligned), padded_load(x, (b, c, *taps, *places)), 0)

        turns = [sym.ceildiv(m, s) if d == 1 else m for m, s, d in zip(size, strides, dilations)]
        k.reduce(out, term, over=turns)

    result = Tensor((batch, channels, *extents), dtype_of(x))
    return n.kernel([result], define, n.reshape(x, (batch, channels, *size, *blocks)))[0]


def _place(k: KernelBuilder, out: Buffer, x: Buffer, indices: Buffer) -> None:
    """Indices may repeat, so one thread writes them, in order."""
    k.block(out, lambda *_: expr.const(0, out.dtype))
    with k.loops(x.shape) as i:
        k.store(out, [indices[i]], x[i])


@operator("MaxUnpool")
def max_unpool(n: Node, x: Value, indices: Value, output_shape: Value | None = None) -> Value:
    own, size = shape_of(x), n.attr("kernel_shape")
    window = window_of(n, own, size)
    axes = zip(own[2:], size, window["strides"], window["pads"], window["pads"][len(size) :])
    shape = [*own[:2], *((e - 1) * s + k - before - after for e, k, s, before, after in axes)]
    shape = n.sizes(n.dims(output_shape) if output_shape else shape, "the output's shape")
    of_length(n, shape, len(own), "output_shape")
    indices = n.cast(n.conform(indices, own, "the tensor of indices"), "int64")
    check_within(n, indices, sym.product(shape) - 1, "an index")
    flat = (n.reshape(each, [tensor_of(x).size]) for each in (x, indices))
    (y,) = n.kernel([Tensor((sym.product(shape),), dtype_of(x))], _place, *flat)
    return n.reshape(y, shape)
