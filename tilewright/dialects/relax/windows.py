"""Convolution and pooling: operations that slide a window over the spatial axes."""

from abc import ABC
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from xdsl.dialects.builtin import StringAttr
from xdsl.irdl import irdl_op_definition, prop_def

from tilewright.dialects import symbolic as sym
from tilewright.dialects.attributes import DimAttr, DimsAttr
from tilewright.dialects.relax.movement import padded_load
from tilewright.dialects.relax.tensor import Tensor, TensorOp, product_dtype, require
from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir import Buffer, Expr, KernelBuilder, expr

_T = TypeVar("_T")


@dataclass(frozen=True)
class Window:
    strides: Sequence[int]
    dilations: Sequence[int]
    pads: Sequence[Dim]
    """Before each spatial axis, and then after each."""
    layout: str

    def split(self, axes: Sequence[_T]) -> tuple[_T, _T, Sequence[_T]]:
        """The batch, the channel and the spatial axes."""
        if self.layout == "channels_last":
            return axes[0], axes[-1], axes[1:-1]
        return axes[0], axes[1], axes[2:]

    def join(self, batch: _T, channel: _T, spatial: Sequence[_T]) -> tuple[_T, ...]:
        if self.layout == "channels_last":
            return batch, *spatial, channel
        return batch, channel, *spatial

    def padded(self, spatial: Sequence[Dim]) -> list[Dim]:
        return [n + self.pads[a] + self.pads[a + len(spatial)] for a, n in enumerate(spatial)]

    def output(self, x: Tensor, size: Sequence[Dim]) -> list[Dim]:
        """The spatial extents of the result."""
        require(self.layout in ("channels_first", "channels_last"), f"unknown layout {self.layout}")
        counts = {x.rank - 2, len(size), len(self.strides), len(self.dilations), len(self.pads) / 2}
        require(len(counts) == 1 and size, f"the window does not suit an input of rank {x.rank}")
        require(min(*self.strides, *self.dilations) > 0, "strides and dilations must be positive")
        require(all(sym.bounds(n)[1] > 0 for n in size), "the window must not be empty")
        axes = zip(
            self.padded(self.split(x.shape)[2]), size, self.strides, self.dilations, strict=True
        )
        return [(n - (k - 1) * d - 1) // s + 1 for n, k, s, d in axes]

    def position(self, place: Sequence[Dim], tap: Sequence[Dim]) -> list[Dim]:
        """Where a tap of the window falls in the padded input."""
        axes = zip(place, tap, self.strides, self.dilations, strict=True)
        return [p * s + t * d for p, t, s, d in axes]

    def unpadded(self, position: Sequence[Dim]) -> list[Dim]:
        return [p - pad for p, pad in zip(position, self.pads, strict=False)]


class WindowOp(TensorOp, ABC):
    strides = prop_def(DimsAttr)
    dilations = prop_def(DimsAttr)
    pads = prop_def(DimsAttr)
    layout = prop_def(StringAttr, default_value=StringAttr("channels_first"))

    @property
    def window(self) -> Window:
        return Window(*(self.options[name] for name in ("strides", "dilations", "pads", "layout")))


@irdl_op_definition
class ConvOp(WindowOp):
    """In either layout the weight is [output channels, input channels of a group, *window].

    `dtype` and `bound` are as for `relax.matmul`.
    """

    name = "relax.conv"
    groups = prop_def(DimAttr, default_value=DimAttr(1))
    dtype = prop_def(StringAttr, default_value=StringAttr(""))
    bound = prop_def(DimAttr, default_value=DimAttr(0))

    @staticmethod
    def infer(
        x: Tensor, w: Tensor, *, groups: int, dtype: str, bound: int, **options: Any
    ) -> Tensor:
        window = Window(**options)
        spatial = window.output(x, w.shape[2:])
        batch, channels, _ = window.split(x.shape)
        if groups < 1 or channels != w.shape[1] * groups or w.shape[0] % groups != 0:
            require(False, f"weight <{w}> does not suit {channels} channels in {groups} groups")
        return Tensor(window.join(batch, w.shape[0], spatial), product_dtype(x, w, dtype, bound))

    @staticmethod
    def define(
        k: KernelBuilder,
        out: Buffer,
        x: Buffer,
        w: Buffer,
        *,
        groups: int,
        dtype: str,
        bound: int,
        **options: Any,
    ) -> None:
        window = Window(**options)
        batch, channels, spatial = window.split(x.shape)
        filters, depth, rank = w.shape[0] // groups, w.shape[1], len(spatial)

        def pad(*i: Dim) -> Expr:
            n, c, position = window.split(i)
            return padded_load(x, window.join(n, c, window.unpadded(position)))

        source = x
        if any(amount != 0 for amount in window.pads):
            source = k.alloc(
                "padded", x.dtype, window.join(batch, channels, window.padded(spatial))
            )
            k.block(source, pad)

        def term(n: Dim, *i: Dim) -> Expr:
            place, (g, f, *tap, c) = i[:rank], i[rank:]
            pixel = window.join(n, g * depth + c, window.position(place, tap))
            return expr.product(source[pixel], w[(g * filters + f, c, *tap)], dtype, bound)

        def at(n: Dim, *i: Dim) -> Sequence[Dim]:
            return window.join(n, i[-2] * filters + i[-1], i[:-2])

        k.reduce(
            out,
            term,
            over=(*w.shape[2:], depth),
            shape=(batch, *window.split(out.shape)[2], groups, filters),
            at=at,
        )


@irdl_op_definition
class PoolOp(WindowOp):
    """The `max` or the `add` of each window. Padding takes no part in it."""

    name = "relax.pool"
    size = prop_def(DimsAttr)
    combiner = prop_def(StringAttr)

    @staticmethod
    def infer(x: Tensor, *, size: Sequence[Dim], combiner: str, **options: Any) -> Tensor:
        require(combiner in ("max", "add"), f"unknown combiner {combiner}")
        window = Window(**options)
        spatial = window.output(x, size)
        return x.with_shape(window.join(*window.split(x.shape)[:2], spatial))

    @staticmethod
    def define(
        k: KernelBuilder,
        out: Buffer,
        x: Buffer,
        *,
        size: Sequence[Dim],
        combiner: str,
        **options: Any,
    ) -> None:
        window, rank = Window(**options), len(x.shape)
        fill = None if combiner == "add" else expr.identity(combiner, expr.compute_dtype(x.dtype))

        def term(*i: Dim) -> Expr:
            n, c, place = window.split(i[:rank])
            pixel = window.join(n, c, window.unpadded(window.position(place, i[rank:])))
            return padded_load(x, pixel, fill) if any(p != 0 for p in window.pads) else x[pixel]

        k.reduce(out, term, over=size, combiner=combiner)
