"""A bound on the speed-up from threads. It is counted from the scheduled work, and is no timing."""

from collections.abc import Iterator

from benchmarks.engines import import_tilewright
from benchmarks.measure import Options
from benchmarks.report import Row
from benchmarks.worker import Failure
from benchmarks.zoo import Model


def bound(model: Model, options: Options) -> Iterator[Row]:
    """The most that each of --teams threads could gain on one, from counted work."""
    tw = import_tilewright(options.threads)
    from tilewright.tools.profiling.profile import summarize

    try:
        lib = tw.compile(model.path, options.target)
    except tw.Error as refusal:
        raise Failure(str(refusal)) from None
    for workload in model.workloads:
        timeline = lib["time_kernels"](workload.feeds(), 0, (1, *options.teams))
        profile = summarize(timeline, None)
        row: Row = {"workload": workload.name}
        row |= {f"bound_on_{n}": x for n, x in (profile.total.speedup_bounds or {}).items()}
        row |= {
            f"{kind}_calls": sum(kind in call.kernel for call in timeline.calls)
            for kind in ("winograd", "banded")
        }
        yield row | {"most_limiting": profile.limits[0].name if profile.limits else None}
