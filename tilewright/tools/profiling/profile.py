"""Compares each call's time with its floor, the least time that the machine's limits allow.

The fields of these classes are those of the JSON report.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from tilewright.runtime.execution.functions import FunctionSet
from tilewright.runtime.execution.timeline import TimedCall, Timeline
from tilewright.runtime.program.listing import format_type
from tilewright.runtime.program.work import Arithmetic
from tilewright.tools.profiling.arena import Tenant, arena_bytes, tenants
from tilewright.tools.profiling.roofline import Place, Roofline, measure_roofline


@dataclass(frozen=True)
class Row:
    """One call, or the sum of several. A figure that cannot be known is `None`."""

    name: str
    calls: int
    parallel: bool
    writes: tuple[str, ...]
    """The types of the first call's results."""
    nodes: tuple[str, ...]
    operations: int | None
    bytes: int
    seconds: float | None = None
    least_seconds: float | None = None
    """The sum of each call's best time, where `seconds` sums the medians."""
    share: float | None = None
    operations_per_second: float | None = None
    bytes_per_second: float | None = None
    floor_seconds: float | None = None
    bound: Literal["compute", "memory"] | None = None
    of_roofline: float | None = None
    """`floor_seconds / seconds`, so 1 means that the kernel is as fast as it can be."""
    speedup_bounds: dict[int, float] | None = None
    """For some numbers of threads, one thread's work over the busiest thread's. It is no timing."""


@dataclass(frozen=True)
class Limit:
    """A kernel whose work the largest team cannot share evenly."""

    name: str
    speedup_bound: float
    share: float
    """Of the work on one thread."""
    busiest_share: float
    """Of the work on the team's busiest thread."""


@dataclass(frozen=True)
class Profile:
    runs: int
    threads: int
    gpu: str
    simulated: bool
    roofline: Roofline | None
    footprint_bytes: int
    """All the memory that a run touches."""
    arena_bytes: int
    total: Row
    kernels: tuple[Row, ...]
    """From the slowest down."""
    calls: tuple[Row, ...]
    arena: tuple[Tenant, ...]
    limits: tuple[Limit, ...] = ()
    """From the one that costs the largest team the most."""


def _footprint(calls: Sequence[TimedCall], arena: int) -> int:
    touched: dict[tuple[str, str, int], int] = defaultdict(int)
    for x in (x for call in calls for x in call.arguments if x.space != "arena"):
        touched[x.space, x.base, x.offset] = max(touched[x.space, x.base, x.offset], x.touched)
    return arena + sum(touched.values())


def _kinds_that_matter(calls: Sequence[TimedCall]) -> list[Arithmetic]:
    """The kinds of arithmetic to measure a peak for: float32, and any over 1% of the total."""
    totals = Counter[Arithmetic]()
    for call in calls:
        totals.update(call.operations or {})
    return sorted({"float32", *(kind for kind, n in totals.items() if n > totals.total() / 100)})


def _limits(call: TimedCall, roofline: Roofline, footprint: int) -> tuple[float, float]:
    """The seconds that the arithmetic alone needs, and those that the memory alone needs.

    What is in the arena was written a moment ago, so it may be in the smallest cache that holds
    it. Anything else was last used a whole run ago.
    """
    peaks, counts = roofline.peaks, (call.operations or {}).items()
    recent = sum(x.touched for x in call.arguments if x.space == "arena")
    distant = sum(x.touched for x in call.arguments if x.space != "arena")
    return (
        sum(count / peaks.get(kind, peaks["float32"]) for kind, count in counts),
        recent / roofline.bandwidth(recent) + distant / roofline.bandwidth(footprint),
    )


def _busiest(calls: Sequence[TimedCall]) -> Counter[int]:
    """The busiest thread's steps of work, by the number of threads."""
    steps = Counter[int]()
    for call in calls:
        steps.update(call.busiest or {})
    return steps


def _speedup_bounds(calls: Sequence[TimedCall]) -> dict[int, float] | None:
    steps = _busiest(calls)
    return {n: steps[1] / each for n, each in steps.items() if n > 1 and steps[1]} or None


def _limiting(by_kernel: Mapping[str, Sequence[TimedCall]]) -> tuple[Limit, ...]:
    steps = {name: _busiest(calls) for name, calls in by_kernel.items()}
    whole = sum(steps.values(), Counter[int]())
    team = max(whole, default=1)
    lost = {name: each[team] * team - each[1] for name, each in steps.items() if each[1]}
    return tuple(
        Limit(name, (x := steps[name])[1] / x[team], x[1] / whole[1], x[team] / whole[team])
        for name in sorted(lost, key=lost.__getitem__, reverse=True)
        if lost[name] > 0
    )


def _counted(name: str, calls: Sequence[TimedCall]) -> Row:
    counts = [sum(call.operations.values()) for call in calls if call.operations]
    results = (x for call in calls[:1] for x in call.arguments if x.role == "write")
    return Row(
        name,
        calls=len(calls),
        parallel=any(call.parallel for call in calls),
        writes=tuple(format_type(x.dtype, x.shape) for x in results),
        nodes=tuple(dict.fromkeys(node for call in calls for node in call.nodes)),
        operations=sum(counts) if len(counts) == len(calls) else None,
        bytes=sum(x.touched for call in calls for x in call.arguments),
        speedup_bounds=_speedup_bounds(calls),
    )


def _with_times(row: Row, calls: Sequence[TimedCall], whole: float) -> Row:
    if not (seconds := sum(call.seconds for call in calls)):
        return replace(row, seconds=seconds)
    return replace(
        row,
        seconds=seconds,
        least_seconds=sum(call.least_seconds for call in calls),
        share=seconds / whole,
        operations_per_second=None if row.operations is None else row.operations / seconds,
        bytes_per_second=row.bytes / seconds,
    )


def _with_floor(row: Row, calls: Sequence[TimedCall], roofline: Roofline, footprint: int) -> Row:
    if not row.seconds or row.operations is None:
        return row
    limits = [_limits(call, roofline, footprint) for call in calls]
    floor, (compute, memory) = sum(map(max, limits)), map(sum, zip(*limits))
    bound = "compute" if compute > memory else "memory"
    return replace(row, floor_seconds=floor, bound=bound, of_roofline=floor / row.seconds)


def summarize(timeline: Timeline, roofline: Roofline | None) -> Profile:
    found = tenants(timeline.calls)
    footprint = _footprint(timeline.calls, arena_bytes(found))
    whole = sum(call.seconds for call in timeline.calls)

    def row(name: str, calls: Sequence[TimedCall]) -> Row:
        if timeline.simulated:
            return _counted(name, calls)
        timed = _with_times(_counted(name, calls), calls, whole)
        return _with_floor(timed, calls, roofline, footprint) if roofline else timed

    by_kernel: dict[str, list[TimedCall]] = defaultdict(list)
    for call in timeline.calls:
        by_kernel[call.kernel].append(call)
    kernels = [row(name, calls) for name, calls in by_kernel.items()]
    return Profile(
        timeline.runs,
        timeline.threads,
        timeline.gpu,
        timeline.simulated,
        roofline,
        footprint,
        arena_bytes(found),
        replace(row("total", timeline.calls), writes=(), nodes=()),
        tuple(sorted(kernels, key=lambda x: (x.seconds or 0, x.operations or 0), reverse=True)),
        tuple(row(call.kernel, [call]) for call in timeline.calls),
        tuple(found),
        _limiting(by_kernel),
    )


def profile(
    lib: FunctionSet,
    inputs: Mapping[str, object],
    seconds: float,
    machine: str | None,
    place: Place = lambda lib: lib,
    teams: Sequence[int] = (),
) -> Profile:
    """`machine` is the target that describes where `lib` runs, or `None` to measure no roofline.

    The speed-up is bounded for each number of threads in `teams`.
    """
    timeline: Timeline = lib["time_kernels"](inputs, seconds, (1, *teams))
    if machine is None or timeline.simulated:
        return summarize(timeline, None)
    footprint = _footprint(timeline.calls, arena_bytes(tenants(timeline.calls)))
    kinds = _kinds_that_matter(timeline.calls)
    return summarize(timeline, measure_roofline(machine, kinds, footprint, place))
