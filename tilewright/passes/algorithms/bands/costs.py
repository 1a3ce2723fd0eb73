"""Whether running some blocks by bands pays, and how high a band is."""

from collections.abc import Iterable, Sequence
from itertools import pairwise

from tilewright.dialects import symbolic as sym
from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir import Block, Buffer, expr, stmt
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
# An image is often twice as high and wide as the estimate, and bands cost little if it is not.
_OPEN_IMAGE_MARGIN = 4


def likely_bytes(buffer: Buffer) -> int:
    """An open first axis is taken for a batch of one."""
    first, *others = buffer.shape or (1,)
    return sym.smallest(first) * sym.estimate(sym.product(others)) * buffer.itemsize


def overflows_cache(buffer: Buffer, target: Target) -> bool:
    is_open_image = len(buffer.shape) > 3 and sym.variables(*buffer.shape[1:])
    margin = _OPEN_IMAGE_MARGIN if is_open_image else 1
    return likely_bytes(buffer) * margin > target.l2_bytes * SMALL_TEAM // 2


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


def _row_bytes(blocks: Sequence[Block], plan: Plan) -> Dim:
    """What a band holds for each of its rows."""
    # The sums of a reduction stay in registers, on their way to its epilogue.
    summed = {
        a.store.buffer for a, b in pairwise(blocks) if a.store.combiner and a.spatial == b.axes
    }
    return sym.total(plan.row_bytes(x) for x in plan.places if x not in summed)


def _best_height(heights: Iterable[int], images: int, rows: int) -> int | None:
    """The first of the heights whose tasks share out best, unless they leave threads idle."""

    def cost(height: int) -> float:
        """Relative to rows that all threads share evenly, as they do in separate kernels."""
        tasks = images * sym.ceildiv(rows, height)
        busiest = sym.ceildiv(tasks, SMALL_TEAM) * height
        return busiest * SMALL_TEAM / (images * rows) * idleness_penalty(tasks)

    height = min(heights, key=cost, default=None)
    return height if height and cost(height) <= 1 + _WASTE else None


def band_height(blocks: Sequence[Block], plan: Plan, target: Target) -> Dim | None:
    leading, result = plan.leading[blocks[-1]], expr.dims_of(blocks[-1].store.target)
    *outer, extent = (axis.extent for axis in leading)
    row_size, window = _row_bytes(blocks, plan), plan.window
    rows, row_bytes = sym.estimate(extent), sym.estimate(row_size)
    if not (rows and row_bytes and (product_rows := _product_rows(plan))):
        return None
    constants = {x.buffer for x in stmt.reads([*plan.leading]) if x.buffer.scope == "constant"}
    weights = sum(map(likely_bytes, constants))
    resident = weights <= target.l2_bytes * _WEIGHTS_SHARE
    # Only an image is sure to have many rows, and long ones. A text may be a single token.
    is_image = len(result) > 3 and result[-3] == leading[-1].var
    by_single_rows = plan.has_halo or sym.variables(extent, row_size)
    if by_single_rows and not (is_image and resident):
        return None
    least = sym.ceildiv(_PRODUCT_ROWS if resident else _STREAMING_ROWS, product_rows)
    images = max(1, sym.smallest(sym.product(outer)))
    room = int(
        min(target.l2_bytes * _BAND_SHARE, target.l2_bytes * _TOTAL_SHARE - weights * resident)
    )
    if window:
        room -= (window.size - 1) * sym.estimate(plan.row_bytes(window.buffer))
    if not (window or by_single_rows):
        most = min(room // row_bytes, max(least, room // 4 // row_bytes) * 2)
        return _best_height(range(most, least - 1, -1), images, rows)
    if least > 1 or row_bytes > room or (by_single_rows and not _best_height([1], images, rows)):
        return None
    if not window or plan.has_halo:
        return 1  # A product finds the pixels of one row without dividing by the image's width.
    height = sym.ceildiv(rows, 1 if images % SMALL_TEAM == 0 else SMALL_TEAM)
    repeated = (window.size - window.stride) / (height * window.stride)
    pays = repeated <= _WASTE or (by_single_rows and plan.front_is_cheap)
    return rows_in_a_band(extent, sym.product(outer)) if pays else None
