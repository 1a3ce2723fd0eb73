"""Parallel scatters give what applying the updates one by one gives, bit for bit."""

import numpy as np
import pytest

import tilewright as tw
from tests.models import make_model, node, normal

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("order", ["reverse", pytest.param("forward", marks=pytest.mark.slow)])
def test_duplicates_are_applied_in_order(order, monkeypatch):
    monkeypatch.setenv("CUDA_SIM_ORDER", order)
    random = np.random.default_rng(0)
    feeds = {
        "x": normal(9, 20, 5),
        "pairs": random.integers(-9, 9, (3, 100, 2)),
        "slices": normal(3, 100, 5),
        "few": np.array([[2], [-7], [4]]),
        "planes": normal(3, 20, 5),
        "places": random.integers(-20, 20, (8, 40, 5)),
        "elements": normal(8, 40, 5),
    }
    nodes = [
        node("ScatterND", "x pairs slices", "a"),
        node("ScatterND", "x pairs slices", "b", reduction="add"),
        node("ScatterND", "x few planes", "c"),
        node("ScatterElements", "x places elements", "d", axis=1, reduction="max"),
    ]
    wanted = [feeds["x"].copy() for _ in nodes]
    for i in np.ndindex(3, 100):
        at = tuple(feeds["pairs"][i])
        wanted[0][at] = feeds["slices"][i]
        wanted[1][at] += feeds["slices"][i]
    for (at,), plane in zip(feeds["few"], feeds["planes"]):
        wanted[2][at] = plane
    for i in np.ndindex(8, 40, 5):
        at = i[0], feeds["places"][i], i[2]
        wanted[3][at] = max(wanted[3][at], feeds["elements"][i])
    lib = tw.compile(make_model(nodes, feeds, outputs=list("abcd")), "cuda")
    # Each of the two that combine updates finds the first and the last, and `a` only the last.
    assert [lib.get_source().count(f"atomic{x}(") for x in ("Min", "Max")] == [2, 3]
    for got, want in zip(lib.run(feeds), wanted, strict=True):
        np.testing.assert_array_equal(got, want)
