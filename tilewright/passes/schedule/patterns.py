"""What the CPU's and the GPU's rules both recognize in blocks, and the steps that both take."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from tilewright.dialects import symbolic as sym
from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir import Apply, Axis, Const, Expr, Load, expr
from tilewright.passes.schedule.primitives import Schedule
from tilewright.passes.schedule.stages import Stage

# Rows that fill one register tile, and several.
_TILE_ROWS, _MANY = 8, 32
# With more planes than this, a window's rows would fill the ways of a first-level cache set.
_FEW_CHANNELS = 4


@dataclass(frozen=True)
class Contraction:
    """A sum of `scalar * vector`, such as the matrix product `x[row, k] * w[k, column]`.

    Only `vector` depends on `column`, the last spatial axis, and only `scalar` on the `rows`. The
    other spatial axes are the `batch`.
    """

    scalar: Load
    vector: Load
    batch: tuple[Axis, ...]
    rows: tuple[Axis, ...]
    column: Axis
    element: Expr
    """What gets packed: `vector`, with any clamping or rounding that the sum applies to it."""

    @property
    def bound(self) -> int:
        """For int8, the greatest magnitude of `element`."""
        return _bound(self.element) or 128


def _bound(element: Expr) -> int | None:
    match element:
        case Apply("min", "int8", (Apply(args=(Load() as x, _)), Const(value=int(bound)))):
            return bound if bound > 0 and element is expr.clamp(x, -bound, bound) else None
        case _:
            return None


def _operand(factor: Expr) -> tuple[Load, Expr] | None:
    """The plain load under a factor's casts, and the narrowest value on the way."""
    element = expr.uncast(factor)
    if not (isinstance(element, Load) or _bound(element)):
        return None
    load = expr.loads(element)[-1]
    rounded = [x for x in expr.walk(factor) if x.dtype in expr.HALVES and x.children == (load,)]
    return None if load.children else (load, rounded[0] if rounded else element)


def _mentions(load: Load, axis: Axis) -> bool:
    return axis.name in sym.variables(*expr.dims_of(load))


def match_contraction(stage: Stage, *, any_vector: bool = False) -> Contraction | None:
    """With no rows, only a product with a constant matches, unless `any_vector` is set."""
    if not (factors := stage.store.factors):
        return None
    a, b = map(_operand, factors)
    if a is None or b is None or not stage.spatial:
        return None
    column = stage.spatial[-1]
    if _mentions(a[0], column) == _mentions(b[0], column):
        return None
    (scalar, _), (vector, element) = (b, a) if _mentions(a[0], column) else (a, b)
    rows = tuple(axis for axis in stage.spatial if not _mentions(vector, axis))
    # With a single row nothing is reused, so packing pays only if it is done at compile time.
    if not rows and vector.buffer.scope != "constant" and not any_vector:
        return None
    batch = tuple(axis for axis in stage.spatial[:-1] if axis not in rows)
    return Contraction(scalar, vector, batch, rows, column, element)


def contiguous_terms(stage: Stage, load: Load) -> list[Axis]:
    """The last reduction axes, as far as they walk through a load's memory as one.

    In a channels-last convolution those are the window's columns and the channels.
    """
    *others, last = stage.reduced
    run = [last]
    for axis in reversed(others):
        outer, inner = (sym.stride(load.offset, x.name) for x in (axis, run[0]))
        if inner is None or outer != inner * run[0].extent:
            break
        run.insert(0, axis)
    return run


def _is_one_column(stage: Stage) -> bool:
    """Whether a stage multiplies all its rows by one constant vector."""
    operands = (x[0] for factor in stage.store.factors if (x := _operand(factor)))
    weights = [x for x in operands if x.buffer.scope == "constant"]
    return len(weights) == 1 and not any(_mentions(weights[0], axis) for axis in stage.spatial)


def epilogue_of(s: Schedule, stage: Stage) -> Stage | None:
    """The one stage that reads each element of `stage` once, and reduces nothing."""
    if not s.movable(stage) or len(readers := s.readers(stage)) != 1 or (out := readers[0]).reduced:
        return None
    accesses = [x for x in out.loads if x.buffer == stage.buffer]
    pairs = zip(stage.store.indices, accesses[0].indices, strict=True)
    covered = {(str(its), stage.axis(str(mine)).extent) for mine, its in pairs if mine != 0}
    once = len(accesses) == 1 and not accesses[0].where and len(out.axes) == len(stage.spatial)
    return out if once and covered == {(axis.name, axis.extent) for axis in out.axes} else None


def typical(count: Dim) -> int:
    """How many rows, columns or terms to choose a contraction's tiles for.

    An open factor of a count that is large anyway, as in `n * 196`, is taken for a batch of one.
    Any other open count is kept small, since the same tiles have to run short inputs well.
    """
    if isinstance(count, int):
        return count if count > 0 else 1
    if (least := sym.smallest(count)) >= _MANY:
        return least
    return max(1, min(sym.estimate(count, fewest=_TILE_ROWS), sym.OPEN_SIZE // 2))


def is_constant(stage: Stage) -> bool:
    return bool(stage.loads) and all(load.buffer.scope == "constant" for load in stage.loads)


def accesses_of(stage: Stage) -> list[Load]:
    return [*stage.loads, stage.store.target]


def is_dense(load: Load, axis: Axis) -> bool:
    """Whether stepping along an axis stays put or goes to the next element."""
    computed = any(axis.name in sym.variables(*expr.dims_of(n)) for n in expr.walk(*load.children))
    return not computed and sym.stride(load.offset, axis.name) in (0, 1)


def shared_axes(
    s: Schedule, out: Stage, producers: Sequence[Stage]
) -> dict[Stage, dict[str, Axis]]:
    """For each stage, which of its axes always equal an axis of `out`."""
    same = {out: {axis.name: axis for axis in out.spatial}}
    for stage in reversed(producers):
        accesses = [
            (x, same[r]) for r in s.readers(stage) for x in r.loads if x.buffer == stage.buffer
        ]
        same[stage] = {}
        for dimension, index in enumerate(stage.store.indices):
            seen = {
                its.get(str(x.indices[dimension])) if not (x.where or x.children) else None
                for x, its in accesses
            }
            if index != 0 and len(seen) == 1 and (axis := seen.pop()) is not None:
                same[stage][str(index)] = axis
    return same


def merge_axes(s: Schedule, stage: Stage) -> None:
    """Fuse neighbouring axes that every access walks as one."""
    for outer, inner in reversed(list(zip(stage.axes, stage.axes[1:], strict=False))):
        inner = stage.axis(inner.name)
        nodes = list(expr.walk(stage.store.value))
        tested = [d for x in nodes for d in (x.where if isinstance(x, Load) else expr.dims_of(x))]
        steps = [[sym.stride(x.offset, a.name) for a in (outer, inner)] for x in accesses_of(stage)]
        if (
            outer.reduce == inner.reduce
            and (outer.reduce or stage.buffer not in s.private)
            and sym.variables(*tested).isdisjoint((outer.name, inner.name))
            and sym.variables(outer.extent, inner.extent).isdisjoint(s.ranges)
            and all(b is not None and a == b * inner.extent for a, b in steps)
        ):
            s.fuse(stage.loop(outer), stage.loop(inner))


def pack_strided_constants(s: Schedule, stage: Stage, lanes: int) -> list[Stage]:
    """Lay a reduction's weights out along the axis that its other accesses are dense on."""
    if not stage.reduced or not stage.spatial:
        return []
    axis = stage.spatial[-1]
    strided = [
        x for x in stage.loads if x.children or sym.stride(x.offset, axis.name) not in (0, 1)
    ]
    if any(x.buffer.scope != "constant" or x.children for x in strided) or len(strided) == len(
        stage.loads
    ):
        return []
    used = sym.variables(*(dim for load in strided for dim in expr.dims_of(load)))
    if s.ranges and sym.variables(*(a.extent for a in stage.axes if a.name in used)):
        return []
    return [s.cache_read(stage, load, axis, lanes, lift=bool(s.ranges)) for load in strided]


def keep_planes(s: Schedule, stage: Stage) -> None:
    """Give the padded copy of an image with few channels the layout of that image.

    A product broadcasts its elements one by one, from any layout, and whole rows copy faster.
    """
    source, spatial = stage.store.value, stage.spatial
    if not isinstance(source, Load) or stage.reduced or len(spatial) < 2 or not s.movable(stage):
        return
    *_, row, channel = spatial
    is_planar = not is_dense(source, channel) and is_dense(source, row)
    is_few = isinstance(channel.extent, int) and channel.extent <= _FEW_CHANNELS
    if is_planar and is_few and stage.buffer.dtype == "float32":
        readers = s.readers(stage)
        if all((c := match_contraction(x)) and c.scalar.buffer == stage.buffer for x in readers):
            s.swap_axes(stage, row, channel)


def twin_axes(stage: Stage, out: Stage) -> dict[str, Axis]:
    """The axes of an epilogue, by the names of the axes of the stage under it."""
    read = next(x for x in out.loads if x.buffer == stage.buffer)
    pairs = zip(stage.store.indices, read.indices, strict=True)
    return {str(mine): out.axis(str(its)) for mine, its in pairs if mine != 0}


def _is_regathered(stage: Stage, reader: Stage) -> bool:
    """Whether `stage` puts scattered elements in order for a window that reads each often."""
    if not (reader.reduced and reader.spatial and stage.spatial):
        return False
    reads = [x for x in reader.loads if x.buffer == stage.buffer]
    return all(is_dense(x, reader.spatial[-1]) for x in reads) and not all(
        is_dense(x, stage.spatial[-1]) for x in stage.loads
    )


def inline_gathers(s: Schedule, keep_for_contractions: bool) -> None:
    """Inline each stage that only copies, such as a convolution's padding."""
    for stage in list(s.stages):
        readers = s.readers(stage)
        gathers = isinstance(stage.store.value, Load) and not stage.reduced and s.movable(stage)
        kept = keep_for_contractions and any(
            match_contraction(reader)
            or (gathers and (_is_one_column(reader) or _is_regathered(stage, reader)))
            for reader in readers
        )
        computed = any(x.children for r in readers for x in r.loads if x.buffer == stage.buffer)
        if gathers and not (kept or computed or s.ranges):
            s.compute_inline(stage)


def slides_down(reader: Stage, stage: Stage) -> bool:
    """Whether `reader` has a window that slides along an outer axis of `stage`."""
    places, taps = ({axis.name for axis in axes} for axes in (reader.spatial, reader.reduced))
    reads = (x for x in reader.loads if x.buffer == stage.buffer)
    rows = (sym.variables(i) for x in reads for i in expr.dims_of(x)[: len(x.indices) - 1])
    return any(names & places and names & taps for names in rows)


def groups(s: Schedule, done: Collection[Stage]) -> Iterator[tuple[Stage, list[Stage]]]:
    """The remaining stages in groups: a last stage, and the producers that feed only its group."""
    left = [stage for stage in s.stages if stage not in done]
    while left:
        group = [left.pop()]
        for stage in reversed(left):
            readers = s.readers(stage) if stage.buffer in s.private else []
            if readers and set(readers) <= set(group) and s.movable(stage):
                group.insert(0, stage)
        left = [stage for stage in left if stage not in group]
        yield group[-1], group[:-1]
