import numpy as np
from onnx import TensorProto

from tests.frontend.graphs import Graph, f32, fails_and_recovers, i64
from tests.models import normal


def with_ties(*shape):
    return np.round(normal(*shape, scale=2))


def test_nonzero_and_what_is_computed_from_it():
    g = Graph(x=("n", 1, 5))
    places = g("NonZero", "x")
    g.outputs += [places, g("Shape", places), g("NonZero", f32(0, 2, 0, 3))]
    values = g("GatherND", "x", g("Transpose", places))
    g.outputs += [g("Exp", values), g("ReduceSum", values), g("NonZero", g("Less", values, 0.0))]
    arrays = [with_ties(4, 1, 5), np.zeros((2, 1, 5), "f"), with_ties(0, 1, 5), normal(90, 1, 5)]
    g.check(*({"x": x} for x in arrays))


def test_compress():
    g = Graph(x=(4, 6), keep=("bool", ("n",)))
    g("Compress", "x", "keep")
    g("Compress", "x", "keep", axis=-1)
    g("Compress", "x", np.array([True, False, True]), axis=0)
    flags = [[1, 0, 1, 1, 0, 1], [0, 1], [0, 0, 0], []]
    g.check(*(g.feed() | {"keep": np.array(keep, bool)} for keep in flags))


def test_arg_extremes_break_ties_both_ways():
    g = Graph(x=("n", "m", 3))
    for op in ("ArgMax", "ArgMin"):
        g(op, "x", axis=1, keepdims=0, name=op)
        g(op, "x", axis=-1, select_last_index=1)
    g("ArgMax", g("Cast", "x", to=TensorProto.INT32))
    feeds = [{"x": with_ties(n, m, 3)} for n, m in [(1, 1), (5, 41)]]
    fails_and_recovers(
        g.check(*feeds), feeds[0], "node '.*': axis . of .* is empty", x=normal(2, 0, 3)
    )


def test_top_k_keeps_equal_elements_in_order():
    g = Graph(x=("n", "m"), k=i64(0))
    g("TopK", "x", "k", results=2, name="top")
    g("TopK", "x", "k", largest=0, results=2)
    g("TopK", g("Cast", "x", to=TensorProto.INT64), i64(1), axis=0, results=2)
    sizes = [(1, 1, 1), (3, 9, 0), (3, 9, 2), (2, 40, 7), (5, 33, 33), (2, 300, 128)]
    feeds = [{"x": with_ties(n, m), "k": i64(k)} for n, m, k in sizes]
    lib = g.check(*feeds)
    for k in (10, -1):
        fails_and_recovers(lib, feeds[2], f"TopK node 'top': k is {k}, but must be .* 9", k=i64(k))


def test_top_k_sorts_a_large_vocabulary():
    """A quadratic method would take some 10^12 steps."""
    g = Graph(9, x=(1, 1_000_000))
    g("TopK", "x", k=900_000, results=2)
    x = np.sort(g.feed()["x"])
    values, places = g.compile().run({"x": x})
    np.testing.assert_array_equal(places, np.argsort(-x, kind="stable")[:, :900_000])
    np.testing.assert_array_equal(values, x[:, ::-1][:, :900_000])


def test_axes_that_are_known_to_be_empty():
    g = Graph(x=(0, 3))
    g("TopK", "x", i64(0), axis=0, results=2)
    g("NonZero", "x")
    g("ArgMax", "x", axis=1)
    assert [y.shape for y in g.compile().run(g.feed())] == [(0, 3), (0, 3), (2, 0), (0, 1)]


def test_nan_counts_as_largest():
    g = Graph(x=f32(1, np.nan, 3, np.inf, np.nan, -2))
    g.outputs = [
        g("ArgMax", "x"),
        *(g("TopK", "x", i64(3), largest=k, results=2)[1] for k in (1, 0)),
    ]
    assert [y.tolist() for y in g.compile().run(g.feed())] == [[1], [1, 4, 3], [5, 0, 2]]
