"""The arithmetic of a profile, on times and limits that are made up."""

import json
from dataclasses import astuple

import pytest

from tilewright.runtime.execution.timeline import Argument, TimedCall, Timeline
from tilewright.tools.profiling.profile import summarize
from tilewright.tools.profiling.roofline import Roofline
from tilewright.tools.profiling.trace import chrome_trace

ROOFLINE = Roofline({"float32": 1000, "integer": 4000}, ((100, 500), (400, 90), (900, 100)))


def tensor(role, space, size, offset=0, base="0"):
    return Argument(role, space, base, offset, "uint8", (size,), size, size)


def call(kernel, seconds, operations, *arguments):
    return TimedCall(kernel, (f"{kernel} {seconds}",), True, seconds, 1, operations, arguments)


CALLS = (
    call("a", 4, {"float32": 1000, "integer": 4000}, tensor("write", "arena", 100)),
    call(
        "b",
        20,
        {"float32": 10},
        tensor("read", "weight", 800),
        tensor("write", "arena", 50, base="other"),
    ),
    call("b", 1, {"float32": 10}, tensor("read", "arena", 60, offset=40)),
    call("c", 5, {"float32": 0}, tensor("write", "arena", 30)),
)
PROFILE = summarize(Timeline(CALLS, 3, 2), ROOFLINE)


def test_floors():
    b, c, a = PROFILE.kernels
    assert (a.name, a.floor_seconds, a.bound, a.of_roofline) == ("a", 2, "compute", 0.5)
    assert (a.operations_per_second, a.bytes_per_second) == (1250, 25)
    # The weight comes at the rate for the whole run's 950 bytes, and the arena from the cache.
    assert PROFILE.footprint_bytes == 950
    assert b.floor_seconds == pytest.approx(800 / 100 + 50 / 500 + 60 / 500)
    assert (b.calls, b.bound, b.share, b.nodes) == (2, "memory", 0.7, ("b 20", "b 1"))
    assert PROFILE.total.floor_seconds == pytest.approx(sum(x.floor_seconds for x in (a, b, c)))


def test_less_data_is_never_slower():
    assert [ROOFLINE.bandwidth(size) for size in (0, 399, 400, 5000)] == [500, 500, 100, 100]


def test_a_tensor_lives_from_its_write_to_its_last_read():
    assert list(map(astuple, PROFILE.arena)) == [(0, 100, 0, 2), (100, 50, 1, 1), (0, 30, 3, 3)]
    assert PROFILE.arena_bytes == 150


def test_trace():
    events = json.loads(chrome_trace(PROFILE, "model"))["traceEvents"]
    spans = [(x["name"], x["ts"] / 1e6, x["dur"] / 1e6) for x in events if x["ph"] == "X"]
    assert spans == [("a", 0, 4), ("b", 4, 20), ("b", 24, 1), ("c", 25, 5)]
    assert [x["args"]["live bytes"] for x in events if x["ph"] == "C"] == [100, 150, 100, 30]


def test_no_calls():
    assert summarize(Timeline((), 3, 1), ROOFLINE).total.seconds == 0


def test_the_kernels_that_a_team_cannot_share_are_listed_worst_first():
    steps = {"even": (640, 10), "halves": (64, 32), "serial": (40, 40), "empty": (0, 0)}
    calls = [
        TimedCall(name, (), True, 1, 1, None, (), {1: alone, 64: busiest})
        for name, (alone, busiest) in steps.items()
    ]
    profile = summarize(Timeline(tuple(calls), 3, 2), None)
    assert profile.total.speedup_bounds == {64: 744 / 82}
    assert [(x.name, x.speedup_bound) for x in profile.limits] == [("serial", 1), ("halves", 2)]
    assert (profile.limits[0].share, profile.limits[0].busiest_share) == (40 / 744, 40 / 82)
    assert (PROFILE.total.speedup_bounds, PROFILE.limits) == (None, ())
