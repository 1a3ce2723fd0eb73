"""Compiles a graph at both levels, runs it in several ways, and compares each with the answer."""

import traceback
from collections.abc import Iterator, Sequence

import numpy as np

import tilewright as tw
from tests.differential import poison
from tests.differential.graph import FEEDS, Graph, Value
from tests.differential.poison import Poisoning
from tests.differential.runs import run_guarded
from tilewright.dtypes import Array


def difference(got: Array, value: Value, feed: int) -> str | None:
    """Types, shapes, integers, NaN and infinities must be equal, and each other element close."""
    want, allowed = value.arrays[feed], value.errors[feed]
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return f"{value.name} is {got.dtype}{list(got.shape)}, not {want.dtype}{list(want.shape)}"
    if value.is_float:
        got, want = got.astype("float64"), want.astype("float64")
        wrong = ~np.isclose(got, want, rtol=0, atol=allowed, equal_nan=True)
    else:
        got = got.view("uint8") if got.dtype == bool else got
        wrong = got != want
    if not wrong.any():
        return None
    index = tuple(np.argwhere(wrong)[0].tolist())
    return (
        f"{value.name}{list(index)} is {got[index]}, not {want[index]} ± {allowed:.1g}, "
        f"and {wrong.sum()} of {want.size} elements are wrong"
    )


def _is_for_gpu(graph: Graph) -> bool:
    return graph.settings.target.startswith("cuda")


def _ways(graph: Graph) -> Iterator[tuple[int, dict]]:
    """Every feed runs natively on one thread and on several, and kernel by kernel.

    On a GPU it runs once, and the simulator does the guarding.
    """
    for feed in range(FEEDS):
        if _is_for_gpu(graph):
            yield feed, {}
            continue
        at_end = feed != 1
        yield feed, {"threads": 1, "at_end": at_end, "isolate": False}
        yield feed, {"threads": 1, "at_end": at_end, "isolate": True}
        yield feed, {"threads": graph.settings.threads, "at_end": not at_end, "isolate": False}


def _run(graph: Graph, lib: tw.Module, inputs: Sequence[Array], **way) -> list[Array]:
    if not _is_for_gpu(graph):
        return run_guarded(lib, inputs, **way)
    return lib.run({x.name: array for x, array in zip(graph.inputs(), inputs, strict=True)})


def _comparisons(graph: Graph, lib: tw.Module, poisoned: list[Poisoning]) -> Iterator[str]:
    """What differs, in each run."""
    for feed, way in _ways(graph):
        outputs = _run(graph, lib, [x.arrays[feed] for x in graph.inputs()], **way)
        for got, value in zip(outputs, graph.outputs, strict=True):
            if found := difference(got, value, feed):
                yield f"feed {feed}, {way}: {found}"
    for case in poisoned:
        outputs = _run(graph, lib, case.inputs, threads=1, at_end=True, isolate=False)
        for got, value in zip(outputs, graph.outputs, strict=True):
            if value in case.untouched:
                got = np.where(case.untouched[value], got, value.arrays[poison.FEED])
                if found := difference(got, value, poison.FEED):
                    yield f"{case.description}: {found}"


def mismatch(graph: Graph) -> str | None:
    """What went wrong first, if anything did. A refusal is wrong too, since the graph is valid."""
    poisoned = list(poison.poisonings(graph))
    for level in (0, 3):
        try:
            lib = tw.compile(graph.model(), graph.settings.target, opt_level=level)
            found = next(_comparisons(graph, lib, poisoned), None)
        except Exception:
            found = traceback.format_exc(-4)
        if found:
            return f"opt_level={level}, {found}"
    return None
