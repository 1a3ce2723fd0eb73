"""Axes that are known only at run time: one compile serves each choice of them."""

import numpy as np
import pytest

from tests.frontend.graphs import Graph, fails_and_recovers, i64, kernels, scalar
from tests.models import normal


def test_two_axes_from_data():
    g = Graph(x=("n", 3, 4, 2), axes=i64(0, 1))
    g("ReduceSum", "x", "axes", keepdims=0)
    kept = g("ReduceMax", "x", "axes")
    g("Sub", "x", kept)
    g("Squeeze", kept, "axes")
    g("Unsqueeze", "x", "axes")
    g("Slice", "x", i64(1, -1), i64(2**63 - 1, -(2**63)), "axes", i64(1, -2))
    g("Pad", "x", i64(1, 0, 2, -1), None, "axes")
    choices = ((5, 0, 1), (1, -1, 0), (2, 1, 3), (3, 2, -3), (2, 0, 2))
    g.check(*({"x": normal(n, 3, 4, 2), "axes": i64(*axes)} for n, *axes in choices))


def test_one_axis_from_data():
    g = Graph(x=(3, "n", 70), axes=i64(0), axis=scalar(0))
    g("ReduceMean", "x", "axes", keepdims=0)
    g("ReduceLogSumExp", "x", "axes")
    g("CumSum", "x", "axis", reverse=1)
    g("Pad", "x", i64(2, 1), None, "axes", mode="reflect")
    choices = ((4, 0), (5, 1), (3, -1))
    g.check(*({"x": normal(3, n, 70), "axes": i64(a), "axis": scalar(a)} for n, a in choices))


def test_changing_only_the_shape_costs_no_kernel_but_the_copy_out():
    g = Graph(x=(2, 3), axes=i64(0))
    g("Relu", g("Squeeze", g("Unsqueeze", "x", "axes"), "axes"))
    lib, x = g.compile(), normal(2, 3)
    assert len(kernels(lib)) == 1
    np.testing.assert_array_equal(lib.run({"x": x, "axes": i64(1)})[0], x.clip(0), strict=True)


@pytest.mark.parametrize("op", ["ReduceSum", "Squeeze"])
def test_bad_axes_are_reported_at_run_time(op):
    g = Graph(x=(1, 3, 1), axes=i64(0, 2))
    g(op, "x", "axes", name="it")
    lib, good = g.compile(), g.feed()
    fails_and_recovers(lib, good, "'it': axis -4 is out of range for rank 3", axes=i64(0, -4))
    fails_and_recovers(lib, good, "is out of range for rank 3", axes=i64(2**63 - 1, 0))
    fails_and_recovers(lib, good, r"'it': the axes \[2, -1\] repeat", axes=i64(2, -1))
    if op == "Squeeze":
        fails_and_recovers(lib, good, r"cannot squeeze axis 1 of \[1, 3, 1\]", axes=i64(0, 1))


def test_the_number_of_axes_must_be_known():
    g = Graph(x=(2, 3), axes=("int64", ["count"]))
    g("ReduceSum", "x", "axes", keepdims=0)
    g.refused("the length of a shape-like input must be known; fix .* with input_shapes")
