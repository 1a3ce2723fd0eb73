"""Compiles a graph at both levels, runs it in several ways, and compares each with the answer."""

import traceback
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

import tilewright as tw
from tests.differential.graph import FEEDS, Graph, Value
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


def _ways(graph: Graph) -> Iterator[tuple[int, dict]]:
    """Every feed runs natively on one thread and on several, and kernel by kernel."""
    for feed in range(FEEDS):
        at_end = feed != 1
        yield feed, {"threads": 1, "at_end": at_end, "isolate": False}
        yield feed, {"threads": 1, "at_end": at_end, "isolate": True}
        yield feed, {"threads": graph.settings.threads, "at_end": not at_end, "isolate": False}


def _may_spread_nan(output: Value, graph: Graph, feed: int) -> bool:
    """Winograd's algorithm may turn a whole tile into NaN, unless the target turns it off."""
    return "-winograd=off" not in graph.settings.target and any(
        x.node is not None
        and x.node.op_type in ("Conv", "ConvTranspose")
        and not np.isfinite(x.operands[0].arrays[feed]).all()
        for x in replace(graph, outputs=[output]).values()
    )


def mismatch(graph: Graph) -> str | None:
    """What went wrong first, if anything did. A refusal is wrong too, since the graph is valid."""
    model, inputs, settings = graph.model(), graph.inputs(), graph.settings
    spread: dict[Value, None] = {}
    for level in (0, 3):
        where = f"opt_level={level}"
        try:
            lib = tw.compile(model, settings.target, opt_level=level)
            for feed, way in _ways(graph):
                where = f"opt_level={level}, feed {feed}, {way}"
                outputs = run_guarded(lib, [x.arrays[feed] for x in inputs], **way)
                for got, value in zip(outputs, graph.outputs, strict=True):
                    if found := difference(got, value, feed):
                        if level < 3 or not _may_spread_nan(value, graph, feed):
                            return f"{where}: {found}"
                        spread[value] = None
        except Exception:
            return f"{where}: {traceback.format_exc(-4)}"
    direct = replace(settings, target=f"{settings.target} -winograd=off")
    return mismatch(Graph(list(spread), direct)) if spread else None
