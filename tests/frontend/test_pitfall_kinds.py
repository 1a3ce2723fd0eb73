"""The relatives of each model in `test_pitfalls.py`: other operators, types and paths."""

from itertools import combinations, product

import numpy as np
import pytest

from tests.frontend.graphs import Graph, f32, i64
from tests.models import assert_close, check, make_model, node, normal, reference

pytestmark = pytest.mark.slow

NAN, INF = float("nan"), float("inf")


def expect(g, feed, want, tolerance=1e-4):
    """For answers that come from a direct calculation."""
    for level in (0, 3):
        assert_close(g.compile(opt_level=level).run(feed), list(map(np.asarray, want)), tolerance)


def test_every_resize_mode_uses_the_given_scale():
    g = Graph(19, x=(1, 1, "h", 7), scales=f32(1, 1, 1.7, 0.65))
    for mode, coordinates, scales in [
        ("nearest", "asymmetric", f32(1, 1, 1.3, 0.65)),
        ("nearest", "half_pixel", "scales"),
        ("linear", "pytorch_half_pixel", f32(1, 1, 0.7, 2.3)),
        ("linear", "half_pixel_symmetric", "scales"),
        ("cubic", "half_pixel", f32(1, 1, 1, 1.25)),
    ]:
        g("Resize", "x", None, scales, mode=mode, coordinate_transformation_mode=coordinates)
    g.check(g.feed(h=5), g.feed(h=9))


def _average(x, size, stride, before, after, count_padding):
    """With ceil_mode: a window may hang over the end, if it starts before the last padding."""
    means = []
    for start in range(-before, len(x) + after - size + stride, stride):
        if start < len(x):
            window = x[max(start, 0) : start + size]
            padded = min(start + size, len(x) + after) - start
            means.append(window.sum() / (padded if count_padding else len(window)))
    return np.float32([[means]])


def test_no_average_pool_counts_the_overhang():
    g = Graph(22, x=(1, 1, "n"))
    windows = [(3, 2, 1, 1, 1), (3, 2, 1, 1, 0), (4, 3, 0, 2, 1), (2, 3, 1, 0, 1), (3, 3, 0, 0, 1)]
    for size, stride, *pads, counted in windows:
        window = {"kernel_shape": [size], "strides": [stride], "pads": pads}
        g("AveragePool", "x", **window, ceil_mode=1, count_include_pad=counted)
    for level in (0, 3):
        lib = g.compile(opt_level=level)
        for x in (normal(n) for n in range(4, 11)):
            assert_close(lib.run({"x": x[None, None]}), [_average(x, *w) for w in windows])


def test_padding_joins_a_window_only_where_it_means_the_same():
    g, w = Graph(19, x=-1 - np.abs(normal(1, 2, 6))), normal(2, 2, 3)
    around = i64(0, 0, 1, 0, 0, 1)
    g("AveragePool", g("Pad", "x", around), kernel_shape=[3], pads=[1, 1])
    g("GlobalMaxPool", g("Pad", "x", around))
    g("Conv", g("Pad", "x", around), w, pads=[1, 0])
    g("Conv", g("Pad", "x", around, 2.0), w)
    g("Conv", g("Pad", "x", around, mode="reflect"), w)
    g("Conv", g("Pad", "x", i64(0, 0, -1, 0, 0, 1)), w, pads=[1, 1])
    g("Conv", g("Pad", "x", i64(0, 1, 0, 0, 0, 0)), normal(2, 3, 3))
    g.check()


def test_slices_in_every_direction_and_of_every_length():
    """The bounds are constants or inputs, and what is left goes on to another operator."""
    g = Graph(19, x=("n",), start=i64(0), end=i64(0), step=i64(1))
    g("Slice", "x", "start", "end", i64(0), "step")
    bounds = [(1, 4, -2), (4, 1, 1), (-1, -(2**63), -1), (-9, -9, -1), (9, 0, -3)]
    g("Concat", *(g("Slice", "x", i64(a), i64(b), i64(0), i64(s)) for a, b, s in bounds), axis=0)
    model, places = g.model(), (-(2**63), -7, -1, 0, 2, 7)
    libs = [g.compile(opt_level=level) for level in (0, 3)]
    for n, start, end, step in product((0, 1, 5), places, places, (-2, -1, 3)):
        feed = {"x": normal(n), "start": i64(start), "end": i64(end), "step": i64(step)}
        want = reference(model, feed)
        for lib in libs:
            assert_close(lib.run(feed), want)


def _truncated(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


@pytest.mark.parametrize(
    ("dtype", "a", "b"),
    [
        ("int64", [2**60 + 7, -(2**58) - 5, -11, 11], [3, 7, 4, -4]),
        ("uint64", [2**63 + 9, 2**53 + 1], [1, 3]),
        ("int32", [2**29 + 1, -(2**24) - 1, -11], [3, 5, -4]),
    ],
)
def test_integers_never_pass_through_floats(dtype, a, b):
    exact = {
        "Div": _truncated,
        "Mod": lambda x, y: x % y,
        "Mul": lambda x, y: x * y,
        "Max": max,
    }
    g, want = Graph(19, x=np.array(a, dtype)), []
    for x in ("x", np.array(a, dtype)):
        g("Concat", *(g(op, x, np.array(b, dtype)) for op in exact), axis=0)
        g("ReduceSum", x, keepdims=0)
        want += [[f(*pair) for f in exact.values() for pair in zip(a, b)], sum(a)]
    expect(g, g.feed(), [np.array(x, dtype) for x in want])


def test_division_of_a_shape_truncates_too():
    g = Graph(19, x=("n",))
    shifted = g("Sub", g("Shape", "x"), i64(5))
    g("Slice", "x", g("Div", shifted, i64(2)), i64(99))
    g("Slice", "x", g("Mod", shifted, i64(3), fmod=1), i64(99))
    g("Slice", "x", g("Mod", shifted, i64(-3)), i64(99))
    g.check(*(g.feed(n=n) for n in (2, 4, 8)))


@pytest.mark.parametrize("dtype", ["float32", "float16", "float64"])
def test_nan_survives_whatever_selects_or_saturates(dtype):
    """Each row has one NaN, in another lane of a vector or of the tail. Folding keeps it too."""
    x = np.where(np.eye(11), NAN, normal(11, 11)).astype(dtype)
    g, one, low = Graph(22, x=x), np.array(1, dtype), np.array(-1, dtype)
    for source in ("x", x):
        y = g("Max", one, g("Min", g("Max", source, low), one))
        y = g("Min", one, g("Clip", g("Relu", y), None, one))
        for op in ("LeakyRelu", "HardSigmoid", "HardSwish", "Elu", "Sigmoid", "Tanh", "Sign"):
            y = g(op, y)
        g("IsNaN", y)
    rows = g("Unsqueeze", "x", i64(0))
    g("IsNaN", g("ReduceMax", "x", i64(1), keepdims=0))
    g("IsNaN", g("ReduceMin", "x", i64(0), keepdims=0))
    g("IsNaN", g("MaxPool", rows, kernel_shape=[11]))
    g("IsNaN", g("Relu", g("MatMul", "x", np.ones(11, dtype))))
    everywhere = np.ones(11, bool)
    want = [np.isnan(x), np.isnan(x), everywhere, everywhere, everywhere[None, :, None], everywhere]
    expect(g, g.feed(), want)


@pytest.mark.parametrize("length", [0, "n"])
def test_every_reduction_of_nothing_is_its_identity(length):
    floats = {"Max": -INF, "Min": INF, "Sum": 0, "Prod": 1, "L2": 0, "LogSumExp": -INF}
    cases = [("float32", *item) for item in floats.items()]
    cases += [("int32", "Max", -(2**31)), ("uint8", "Min", 255), ("bool", "Min", True)]
    g = Graph(20, **{dtype: (dtype, (length, 3)) for dtype, _, _ in cases})
    for dtype, op, _ in cases:
        g(f"Reduce{op}", dtype, i64(0), keepdims=0)
    g("MatMul", g("Transpose", "float32"), "float32")
    want = [np.full(3, value, dtype) for dtype, _, value in cases] + [np.zeros((3, 3), "float32")]
    expect(g, {dtype: np.zeros((0, 3), dtype) for dtype in g.inputs}, want)


@pytest.mark.parametrize("opset", [7, 12, 13])
def test_the_opset_decides_the_axes_of_a_softmax_and_their_default(opset):
    g = Graph(opset, x=(2, 3, 4))
    g("Softmax", "x")
    g("LogSoftmax", "x", axis=0)
    g("Hardmax", "x", axis=1)
    g.check()


def test_no_norm_cancels_when_the_mean_is_large():
    """The sums of the rows are exact in float32, in any order."""
    x = 30000 + np.round(normal(1, 2, 64, scale=8))
    g, ones, zeros = Graph(21, x=x), np.ones(2, "float32"), np.zeros(2, "float32")
    g("InstanceNormalization", "x", ones, zeros)
    g("GroupNormalization", "x", ones, zeros, num_groups=2)
    centred = g("Sub", "x", g("ReduceMean", "x", i64(2)))
    variance = g("ReduceMean", g("Mul", centred, centred), i64(2))
    g("Div", centred, g("Sqrt", g("Add", variance, 1e-5)))
    g("LogSoftmax", "x")
    g("Sub", g("ReduceLogSumExp", "x", i64(2)), 29000.0)
    wide = x.astype("float64") - 30000
    normed = (wide - wide.mean(2, keepdims=True)) / np.sqrt(wide.var(2, keepdims=True) + 1e-5)
    total = np.log(np.exp(wide).sum(2, keepdims=True))
    expect(g, g.feed(), [*map(np.float32, (normed, normed, normed, wide - total, total + 1000))])


@pytest.mark.parametrize("additive", [False, True])
def test_a_query_may_see_no_key_or_only_a_late_one(additive):
    """There are keys enough for several blocks, so a running maximum stays at -inf for a while."""
    visible = np.zeros((3, 600), bool)
    visible[1, -1] = visible[2, 0] = True
    mask = np.where(visible, 0, -INF).astype("float32") if additive else visible
    g = Graph(23, q=(1, 2, 3, 8), k=(1, 1, 600, 8), v=(1, 1, 600, 8), mask=mask)
    g("Attention", *g.inputs)
    v = g.feed()["v"][0, 0]
    expect(g, g.feed(), [np.broadcast_to(np.float32([0 * v[0], v[-1], v[0]]), (1, 2, 3, 8))])


def test_folding_a_scale_changes_no_shared_weight_or_result():
    g = Graph(19, x=(3, 4))
    w, bias, scale = map(g.name, (normal(4, 4), normal(4), normal(4, seed=1)))
    shown = g("MatMul", "x", w)
    g.outputs = [w, bias, shown, g("Mul", shown, scale)]
    g.outputs += [g("Mul", g("Gemm", "x", w, bias, transB=flip), scale) for flip in (0, 1)]
    g.outputs += [g("Add", g("Add", g("MatMul", g("Gather", w, i64(2, 0)), w), bias), bias)]
    g.check()


def test_open_dimensions_broadcast_in_every_operator():
    g = Graph(19, a=("m", 2, 2), b=("n", 2, 2))
    g("Sub", "a", "b")
    g("Where", g("Less", "a", 0.0), "b", normal(1, 2, 1))
    g("MatMul", "a", "b")
    g("Expand", "a", g("Shape", "b"))
    g("ReduceSum", g("Sum", "a", "b", "a"), i64(0))
    g.check(*(g.feed(m=m, n=n) for m, n in [(1, 1), (1, 3), (3, 1), (3, 3)]))


def test_outputs_that_need_no_work_are_each_memory_of_their_own():
    g = Graph(19, x=("n", 3))
    constant, y = g.name(normal(4)), g("Relu", "x")
    g.outputs = ["x", "x", g("Identity", "x"), g("Flatten", "x", axis=0), g("Shape", "x")]
    g.outputs += [constant, g("Identity", constant), g("Neg", constant), y, y, g("Dropout", y)]
    feed = g.feed(n=2)
    lib = g.check(feed, g.feed(n=0))
    first, second = lib.run(feed), lib.run(feed)
    assert not any(
        np.shares_memory(*pair) for pair in combinations([*first, *second, feed["x"]], 2)
    )


def test_names_that_the_generated_code_uses_itself():
    """As inputs, dimensions, weights, results and nodes."""
    words = ["main", "memmove", "tw_entry_0", "%0", "@f", "a\nb", " ", "\\00", "{}", "x" * 5000]
    nodes = [node("Add", [word, f"{word}w"], [f"{word}y"], name=word) for word in words]
    weights = {f"{word}w": normal(17, seed=seed) for seed, word in enumerate(words)}
    inputs = {word: (word, 17) for word in words}
    model = make_model(nodes, inputs, weights, [f"{word}y" for word in words])
    check(model, {word: normal(rows, 17) for rows, word in enumerate(words)})
