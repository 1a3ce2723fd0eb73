import numpy as np
import onnx

from tests.frontend.graphs import Graph, i64, scalar
from tests.models import assert_close, normal, reference

KINDS = ["Sum", "Prod", "Max", "Min", "Mean", "L1", "L2", "SumSquare", "LogSum", "LogSumExp"]


def test_every_reduction():
    g = Graph(x=np.abs(normal(3, 4, 11)) + 0.5, whole=np.arange(-9, 13).reshape(2, 11))
    for kind, axes in zip(KINDS, [[0], [-1], [1, 2], [2, 0], [1]] * 2):
        g(f"Reduce{kind}", "x", i64(*axes), keepdims=len(kind) % 2)
    g("ReduceSum", "x", keepdims=0)
    g("ReduceSum", "x", i64(), noop_with_empty_axes=1)
    g("ReduceLogSumExp", g("Mul", "x", 500.0), i64(2))
    for kind in ("Sum", "Max", "Mean", "L2"):
        g(f"Reduce{kind}", "whole", i64(1))
    g.check()


def test_open_dimensions():
    g = Graph(13, x=("n", "m"))
    g("ReduceSum", "x", i64(1))
    g("ReduceMin", "x", axes=[0])
    for op in ("Softmax", "LogSoftmax", "Hardmax"):
        g(op, "x")
    g("Softmax", "x", axis=0)
    g.check(*(g.feed(n=n, m=m) for n, m in [(1, 1), (3, 37), (20, 8), (0, 3), (2, 0)]))


def test_normalizations():
    g, channels = Graph(23, x=("n", 6, 3, 5)), [normal(6, seed=seed) for seed in range(3)]
    g("BatchNormalization", "x", *channels, np.abs(normal(6)), epsilon=0.1)
    g("InstanceNormalization", "x", *channels[:2])
    g("GroupNormalization", "x", *channels[:2], num_groups=2)
    g("LayerNormalization", "x", normal(5))
    g("LayerNormalization", "x", normal(3, 5), normal(3, 5, seed=1), axis=2, results=3)
    g("RMSNormalization", "x", normal(5), epsilon=0.01)
    g("LpNormalization", "x", axis=1, p=1)
    g("LpNormalization", g("Relu", "x"), axis=2)
    g.check(g.feed(n=1), g.feed(n=3))


def test_group_norm_had_a_scale_for_each_group_in_opset_18():
    g = Graph(18, x=(2, 6, 5))
    g("GroupNormalization", "x", normal(2), normal(2, seed=1), num_groups=2)
    x = g.feed()["x"].reshape(2, 2, 15)
    unit = (x - x.mean(2, keepdims=True)) / np.sqrt(x.var(2, keepdims=True) + 1e-5)
    want = unit * normal(2)[:, None] + normal(2, seed=1)[:, None]
    np.testing.assert_allclose(g.compile().run(g.feed())[0], want.reshape(2, 6, 5), atol=1e-5)


def test_steps_inside_an_operator_are_wider_than_16_bits():
    g = Graph(x=np.array([[300, 290, 310]], np.float16))
    g("ReduceL2", "x")
    g("LogSoftmax", "x")
    g("LRN", g("Reshape", "x", i64(1, 3, 1, 1)), size=3)
    g.check(tolerance=1e-3)


def test_running_sums():
    g = Graph(x=("n", 7, "m"), whole=np.arange(10))
    g("CumSum", "x", scalar(1))
    g("CumSum", "x", scalar(0), exclusive=1)
    g("CumSum", "x", scalar(-1), exclusive=1, reverse=1)
    g("CumSum", "whole", scalar(0), reverse=1)
    g.check(g.feed(n=0, m=3), g.feed(n=1, m=1), g.feed(n=50, m=19))


def test_running_product():
    g = Graph(26, x=(90, 100))
    g("CumProd", "x", scalar(0))
    (got,) = g.compile().run(feed := {"x": 1 + normal(90, 100, scale=0.1)})
    np.testing.assert_allclose(got, np.cumprod(feed["x"], 0), rtol=1e-5)


def test_an_axis_must_be_in_range():
    g = Graph(x=(2, 3))
    g("Softmax", "x", axis=2, name="soft")
    g.refused("Softmax node 'soft': axis 2 is out of range for rank 2")


def test_log_softmax_keeps_small_terms_and_passes_on_nan():
    x = np.array([[0, -20, -30], [3, 3, -np.inf], [1, np.nan, 2], [-np.inf] * 3], np.float32)
    g = Graph(x=x)
    g("LogSoftmax", "x")
    logs = [[np.log1p(np.exp(-20) + np.exp(-30))], [3 + np.log(2)], [np.nan], [np.nan]]
    np.testing.assert_allclose(g.compile().run(g.feed())[0], x - np.array(logs), rtol=1e-6)


def test_batch_norm_in_training_mode():
    g = Graph(15, x=("n", 3, 5), mean=(3,), variance=(3,))
    given = normal(3, seed=1), normal(3, seed=2), "mean", "variance"
    g("BatchNormalization", "x", *given, training_mode=1, momentum=0.75, results=3)
    g.check(g.feed(n=4))


def test_the_mean_of_nothing_is_0():
    g = Graph(x=(2, "n"))
    g("ReduceMean", "x", i64(1))
    g("ReduceMean", g("Cast", "x", to=6), i64(1))
    for shapes in ({}, {"x": (2, 0)}):
        got = g.compile(input_shapes=shapes).run(g.feed(n=0))
        assert_close(got, reference(g.model(), g.feed(n=0)))


def test_layer_norm_gives_its_statistics_in_the_stash_type():
    g = Graph(x=np.array([[1, 5], [-2, 6]], np.float64))
    g("LayerNormalization", "x", np.ones(2), stash_type=16, epsilon=0.0, results=3)
    _, mean, inverse = g.compile().run(g.feed())
    assert mean.dtype.name == inverse.dtype.name == "bfloat16"
    assert (mean.tolist(), inverse.tolist()) == ([[3], [2]], [[0.5], [0.25]])


def test_the_mean_of_integers_whose_sum_overflows():
    g = Graph(x=np.array([[2**31 - 1, 2**31 - 1, -5], [-(2**31), -(2**31), 0]], np.int32))
    g("ReduceMean", "x", i64(1))
    g.check()


def test_batch_norm_of_a_vector():
    g = Graph(15, x=(5,))
    g("BatchNormalization", "x", *(np.abs(normal(1, seed=seed)) for seed in range(4)))
    g.check()


def test_mean_variance_normalization_far_from_0():
    x = normal(2, 3, 4, 5) + 1000
    g = Graph(x=x, half=x.astype(np.float16), double=x.astype(np.float64))
    for name in g.inputs:
        g("MeanVarianceNormalization", name)
    for got, given in zip(g.compile().run(g.feed()), g.inputs.values(), strict=True):
        centered = given - given.mean((0, 2, 3), np.float64, keepdims=True)
        want = centered / centered.std((0, 2, 3), keepdims=True)
        np.testing.assert_allclose(got, want, atol=2e-3)


def test_mean_variance_normalization_takes_an_epsilon():
    """The attribute is newer than any opset that ONNX Runtime has."""
    g, x = Graph(onnx.defs.onnx_opset_version(), x=(3, 4)), normal(3, 4).astype(np.float64)
    g("MeanVarianceNormalization", "x", axes=[1], epsilon=0.5)
    want = (x - x.mean(1, keepdims=True)) / (x.std(1, keepdims=True) + 0.5)
    assert_close(g.compile().run({"x": np.float32(x)}), [np.float32(want)])
