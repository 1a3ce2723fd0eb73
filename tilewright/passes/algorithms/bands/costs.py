"""Whether running some blocks by bands pays, and how high a band is."""

from collections.abc import Sequence
from itertools import pairwise

from tilewright.dialects import symbolic as sym
from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir import Block, Buffer, stmt
from tilewright.passes.algorithms.bands.plan import Plan
from tilewright.passes.cpu.teams import SMALL_TEAM, idleness_penalty, rows_in_a_band
from tilewright.passes.schedule.patterns import match_contraction
from tilewright.passes.schedule.stages import Stage
from tilewright.target import Target

# The fewest rows at which a product runs at full speed: if its weights stay in the cache, and if
# they have to be read from memory for each band.
_PRODUCT_ROWS, _STREAMING_ROWS = 24, 96
# The share of its rows that a task may compute twice, or wait for in another task.
_WASTE = 0.1
# Shares of the second-level cache, set by hand: what weights may take and still stay in it, what a
# band may take, and what both together may take.
_WEIGHTS_SHARE, _BAND_SHARE, _TOTAL_SHARE = 5 / 8, 1 / 2, 3 / 4


def least_bytes(buffer: Buffer) -> int:
    return sym.smallest(buffer.size) * buffer.itemsize


def overflows_cache(buffer: Buffer, target: Target) -> bool:
    return least_bytes(buffer) > target.l2_bytes * SMALL_TEAM // 2


def _product_rows(plan: Plan) -> int | None:
    """The fewest matrix rows that one image row gives any product in the chain.

    It is None if a product's second operand is not constant, and would be packed for every band.
    """
    fewest = _STREAMING_ROWS
    for block, leading in plan.leading.items():
        if c := match_contraction(Stage(block)):
            if c.vector.buffer.scope != "constant" or not set(leading) <= set(c.rows):
                return None
            fewest = min(
                fewest, sym.estimate(sym.product(a.extent for a in c.rows if a not in leading))
            )
    return fewest


def band_height(blocks: Sequence[Block], plan: Plan, target: Target) -> Dim | None:
    *outer, rows = (axis.extent for axis in plan.leading[blocks[-1]])
    # The sums of a reduction stay in registers, on their way to its epilogue.
    summed = {
        a.store.buffer for a, b in pairwise(blocks) if a.store.combiner and a.spatial == b.axes
    }
    row_bytes = sym.total(plan.row_bytes(x) for x in plan.places if x not in summed)
    if not isinstance(rows, int) or not isinstance(row_bytes, int) or not row_bytes:
        return None
    if not (product_rows := _product_rows(plan)):
        return None
    constants = {x.buffer for x in stmt.reads([*plan.leading]) if x.buffer.scope == "constant"}
    weights = sum(map(least_bytes, constants))
    resident = weights <= target.l2_bytes * _WEIGHTS_SHARE
    least = sym.ceildiv(_PRODUCT_ROWS if resident else _STREAMING_ROWS, product_rows)
    images = max(1, sym.smallest(sym.product(outer)))
    room = int(
        min(target.l2_bytes * _BAND_SHARE, target.l2_bytes * _TOTAL_SHARE - weights * resident)
    )
    if window := plan.window:
        height = sym.ceildiv(rows, 1 if images % SMALL_TEAM == 0 else SMALL_TEAM)
        held = row_bytes + (window.size - 1) * sym.estimate(plan.row_bytes(window.buffer))
        repeated = (window.size - window.stride) / (height * window.stride)
        pays = least == 1 and held <= room and repeated <= _WASTE
        return rows_in_a_band(rows, sym.product(outer)) if pays else None

    def tasks(height: int) -> int:
        return images * sym.ceildiv(rows, height)

    def busiest(height: int) -> int:
        return sym.ceildiv(tasks(height), SMALL_TEAM) * height

    def cost(height: int) -> float:
        """Relative to rows that all threads share evenly, as they do in separate kernels."""
        return busiest(height) * SMALL_TEAM / (images * rows) * idleness_penalty(tasks(height))

    most = min(room // row_bytes, max(least, room // 4 // row_bytes) * 2)
    height = min(range(most, least - 1, -1), key=cost, default=None)
    return height if height and cost(height) <= 1 + _WASTE else None
