"""Loops whose state is simplified and whose work is hoisted, against ONNX Runtime."""

import numpy as np
import pytest

from tests.frontend.graphs import Graph, fails_and_recovers, i64, scalar
from tests.models import normal
from tilewright.dialects import relax

TRUE = scalar(True)
W, R = normal(6, 5, scale=0.3), normal(5, 5, scale=0.3)


def in_loops(g, kind):
    """How many operations of a kind are left in loops, and how many tensors those carry."""
    counts = []

    def count(name, module):
        if name == "relax-dce":
            loops = [x for x in module.walk() if isinstance(x, relax.LoopOp)]
            inside = {x for loop in loops for x in loop.walk() if isinstance(x, kind)}
            counts.extend([len(inside), sum(len(loop.inputs) for loop in loops)])

    g.compile(after_pass=count)
    return tuple(counts)


def test_a_cell_as_tf2onnx_writes_it():
    g = Graph(x=("t", "b", 6), h=("b", 5), limit=scalar(9), stop=scalar(9.0))
    state = {"time": scalar(0, "int32"), "old": ("b", 5), "w": W, "r": R}
    c = g.inner(i=scalar(0), going=TRUE, **state)
    row, time = c("Gather", "x", "time", name="read"), c("Add", "time", scalar(1, "int32"))
    new = c("Tanh", c("Add", c("MatMul", row, "w"), c("MatMul", "old", "r")))
    body = c.returning(c("Less", c("Cast", time, to=1), "stop"), time, new, "w", "r", new)
    results = g("Loop", "limit", TRUE, scalar(0, "int32"), "h", W, R, body=body, results=5)
    g.outputs = [g("ReduceSum", results[4]), *results[:3]]
    cases = [(4, 3, 4, 9), (4, 1, 99, 2), (9, 2, 3, 9), (4, 2, 0, 9), (0, 2, 0, 9), (4, 2, -1, 9)]
    feeds = [
        g.feed(t=t, b=b) | {"limit": scalar(limit), "stop": scalar(float(stop))}
        for t, b, limit, stop in cases
    ]
    fails_and_recovers(g.check(*feeds), feeds[0], "'read': index 4", limit=scalar(5))
    assert in_loops(g, relax.MatmulOp) == (1, 2)


@pytest.mark.parametrize(("axis", "backwards"), [(0, 1), (1, 0)])
def test_a_scan_with_two_layers_on_its_input_and_a_joined_product(axis, backwards):
    g = Graph(x=("t", "b", 6) if axis == 0 else ("b", "t", 6), h=("b", 5))
    c = g.inner(old=("b", 5), row=("b", 6))
    deep = c("MatMul", c("Relu", c("Add", c("MatMul", "row", W), normal(5))), R)
    new = c("Tanh", c("MatMul", c("Concat", deep, "old", axis=1), normal(10, 5, scale=0.3)))
    options = {"scan_input_axes": [axis], "scan_input_directions": [backwards]}
    g("Scan", "h", "x", body=c.returning(new, new), num_scan_inputs=1, results=2, **options)
    g.check(g.feed(t=7, b=3), g.feed(t=1, b=1))
    assert in_loops(g, relax.MatmulOp) == (1, 1)


def test_an_index_that_wraps_around_is_not_taken_for_a_walk():
    g = Graph(x=(3, 2, 6), limit=scalar(5))
    c = g.inner(i=scalar(0), going=TRUE)
    y = c("MatMul", c("Gather", "x", c("Sub", 1, "i")), W)
    g("Loop", "limit", TRUE, body=c.returning(TRUE, y))
    g.check()


def test_a_loop_that_is_known_to_have_no_turns():
    g = Graph(x=(3, 2, 6), h=(2, 5))
    c = g.inner(i=scalar(0), going=TRUE, old=(2, 5))
    new = c("Add", c("MatMul", c("Gather", "x", "i"), W), "old")
    g("Loop", 0, TRUE, "h", body=c.returning(TRUE, new))
    g.check()


def test_a_loop_over_large_pieces_still_holds_one_at_a_time():
    g = Graph(x=("t", 100, 6))
    c = g.inner(piece=(100, 6))
    g("Scan", "x", body=c.returning(c("ReduceMax", c("MatMul", "piece", W))), num_scan_inputs=1)
    assert in_loops(g, relax.MatmulOp) == (1, 0)


def test_a_search_does_not_hold_the_scores_of_all_queries():
    g = Graph(x=("t", 1, 6), table=(6, "n"), points=("n", 6))
    c = g.inner(query=(1, 6))
    scores = c("MatMul", "query", "table"), c("MatMul", c("Sub", "points", "query"), W)
    body = c.returning(*(c("ReduceMax", y) for y in scores))
    g("Scan", "x", body=body, num_scan_inputs=1, results=2)
    assert in_loops(g, relax.MatmulOp) == (2, 0)


def test_work_that_needs_a_check_stays_behind_it():
    g = Graph(x=("n",), y=("m", 6), limit=scalar(2))
    c = g.inner(i=scalar(0), going=TRUE, old=(5,))
    fixed = c("ReduceSum", c("Reshape", "x", i64(100_000, 6), name="rows"), keepdims=0)
    free = c("ReduceSum", c("MatMul", "y", W), i64(0), keepdims=0)
    body = c.returning(TRUE, c("Add", c("Add", "old", fixed), free))
    g("Loop", "limit", TRUE, normal(5), body=body)
    short = g.feed(n=1, m=3) | {"limit": scalar(0)}
    lib = g.check(short, g.feed(n=1, m=3) | {"x": np.ones(600_000, np.float32)})
    fails_and_recovers(lib, short, "Reshape node 'rows'", limit=scalar(1))
    assert in_loops(g, relax.ReduceOp) == (1, 1)


def test_each_of_two_nested_loops_keeps_what_it_changes():
    g = Graph(x=("n", 6), y=("n", 5))
    outer = g.inner(i=scalar(0), going=TRUE, a=("n", 5))
    inner = outer.inner(j=scalar(0), more=TRUE, b=("n", 5), kept=("n", 5))
    terms = inner("MatMul", "x", W), inner("MatMul", "kept", R), inner("MatMul", "b", R)
    body = inner.returning(TRUE, inner("Tanh", inner("Sum", *terms)), "kept")
    a, _ = outer("Loop", 2, TRUE, "a", "a", body=body, results=2)
    g("Loop", 3, TRUE, "y", body=outer.returning(TRUE, a))
    g.check(g.feed(n=4))
    assert in_loops(g, relax.MatmulOp) == (2, 2)
