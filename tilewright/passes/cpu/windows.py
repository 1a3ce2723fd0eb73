"""Prefetching for a window that slides over an image, as a depthwise convolution's does."""

import itertools
from collections.abc import Mapping

from tilewright.dialects import symbolic as sym
from tilewright.dialects.tir import Axis, Load, expr
from tilewright.passes.schedule.primitives import Schedule
from tilewright.passes.schedule.stages import Loop, Stage
from tilewright.target import Target

_MOST_NEW_ROWS = 2  # A window with a longer stride gets only its last rows fetched.


def _is_distant(load: Load, target: Target) -> bool:
    """Whether a buffer may be too large for the second-level cache, with a batch of one."""
    size = sym.product(load.buffer.shape[1:]) * load.buffer.itemsize
    return load.buffer.scope == "global" and sym.bounds(size)[1] > target.l2_bytes


def prefetch_next_row(
    s: Schedule, window: Stage, pixels: Loop, twins: Mapping[str, Axis], target: Target
) -> None:
    """At each pixel of a tile, fetch what the pixel below it will be the first to read and write.

    A tile takes one vector from each of its pixels, and no hardware prefetcher follows that.
    `pixels` is a loop of the window's epilogue, and `twins` has the epilogue's axes.
    """
    if len(window.reduced) != 2 or not all(axis.name in twins for axis in window.spatial):
        return
    (down, across), out = window.reduced, pixels.stage.store.target
    names = {name: axis.var for name, axis in twins.items()}
    for load in (x for x in window.loads if _is_distant(x, target) and not x.children):
        rows = next((i for i in expr.dims_of(load) if down.name in sym.variables(i)), 0)
        row = next((axis for axis in window.spatial if axis.name in sym.variables(rows)), None)
        if row is None or not isinstance(stride := sym.stride(rows, row.name), int):
            continue
        below = {row.name: twins[row.name].var + 1}
        for y, x in itertools.product(range(min(stride, _MOST_NEW_ROWS)), repeat=2):
            taps = {down.name: down.extent - 1 - y, across.name: x}
            s.prefetch(pixels, load.buffer, sym.substitute(load.offset, names | below | taps))
        if _is_distant(out, target):
            following = {twins[row.name].name: below[row.name]}
            s.prefetch(pixels, out.buffer, sym.substitute(out.offset, following))
