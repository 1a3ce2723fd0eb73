"""Whether some blocks can be computed by bands of rows, and which of their axes the rows are."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from tilewright.dialects import symbolic as sym
from tilewright.dialects.tir import Axis, Block, Buffer, Load, expr, stmt
from tilewright.passes.schedule.patterns import match_contraction
from tilewright.passes.schedule.stages import Stage

_LONGEST_WINDOW = 16  # Rows.


@dataclass(frozen=True)
class Window:
    """Row `r` reads `size` rows of `buffer`, from row `r * stride + first` on."""

    buffer: Buffer
    stride: int
    first: int
    size: int

    def rows_under(self, rows: sym.Dim) -> sym.Dim:
        return (rows - 1) * self.stride + self.size


@dataclass
class Plan:
    """Each block has the same leading axes: any outer ones, such as a batch, and then the rows."""

    leading: dict[Block, tuple[Axis, ...]] = field(default_factory=dict[Block, tuple[Axis, ...]])
    places: dict[Buffer, tuple[int, ...]] = field(default_factory=dict[Buffer, tuple[int, ...]])
    """For each buffer of which only a band is held, the dimensions that the leading axes index."""
    window: Window | None = None
    """The one place where a row reads other rows than its own."""
    front: set[Block] = field(default_factory=set[Block])
    """The blocks that come before the window."""

    @property
    def front_is_cheap(self) -> bool:
        return not any(block.store.combiner for block in self.front)

    @property
    def has_halo(self) -> bool:
        """Whether the window is a product's, and lies in a padded copy.

        Copying is cheap beside the product, so each band makes all the rows that it needs.
        """
        if self.window is None or len(self.front) != 1:
            return False
        reads = [
            (block, load)
            for block in self.leading
            for load in block.store.loads
            if load.buffer == self.window.buffer
        ]
        return self.front_is_cheap and all(
            match_contraction(Stage(block)) and not load.where for block, load in reads
        )

    def row_bytes(self, buffer: Buffer) -> sym.Dim:
        rest = (n for place, n in enumerate(buffer.shape) if place not in self.places[buffer])
        return sym.product(rest) * buffer.itemsize


def _reach(
    load: Load, block: Block, leading: Sequence[Axis]
) -> tuple[tuple[int, ...], Window] | None:
    """The dimensions that a load indexes by the leading axes, and the rows that it reads."""
    if load.children:
        return None
    indices, places = expr.dims_of(load)[: len(load.indices)], list[int]()
    for axis in leading:
        found = [n for n, index in enumerate(indices) if axis.name in sym.variables(index)]
        if len(found) != 1 or found[0] in places:
            return None
        places += found
    if any(
        indices[n] != axis.var or load.buffer.shape[n] != axis.extent
        for n, axis in zip(places[:-1], leading, strict=False)
    ):
        return None
    stride = sym.stride(indices[places[-1]], leading[-1].name)
    if not isinstance(stride, int) or stride < 1:
        return None
    low, high = sym.bounds(indices[places[-1]] - stride * leading[-1].var, block.ranges)
    if high - low > _LONGEST_WINDOW:
        return None
    return tuple(places), Window(load.buffer, stride, int(low), int(high - low) + 1)


def _join(plan: Plan, block: Block, readers: Sequence[Block]) -> bool:
    """Add a block to the plan, if all that read it are there and read it by rows."""
    buffer = block.store.buffer
    if not readers or any(reader not in plan.leading for reader in readers):
        return False
    reaches = {
        (_reach(load, reader, plan.leading[reader]), reader in plan.front)
        for reader in readers
        for load in stmt.reads([reader])
        if load.buffer == buffer
    }
    reach, in_front = reaches.pop()
    if reaches or reach is None:
        return False
    (places, window), axes = reach, {axis.var: axis for axis in block.spatial}
    written = [expr.dims_of(block.store.target)[n] for n in places]
    if any(
        i not in axes or axes[i].extent != buffer.shape[n]
        for i, n in zip(written, places, strict=True)
    ):
        return False
    rows = plan.leading[readers[0]][-1].extent
    if window != Window(buffer, 1, 0, 1) or rows != buffer.shape[places[-1]]:
        if plan.window:
            return False
        plan.window, in_front = window, True
    plan.leading[block], plan.places[buffer] = tuple(axes[i] for i in written), places
    plan.front |= {block} if in_front else set()
    return True


def plan_bands(blocks: Sequence[Block], depth: int) -> Plan:
    """With the last block's first `depth` axes leading. The blocks left out are computed whole."""
    plan = Plan({blocks[-1]: blocks[-1].spatial[:depth]})
    written = [block.store.buffer for block in blocks]
    for block in reversed(blocks[:-1]):
        if written.count(buffer := block.store.buffer) == 1:
            _join(
                plan, block, [x for x in blocks if any(y.buffer == buffer for y in stmt.reads([x]))]
            )
    return plan
