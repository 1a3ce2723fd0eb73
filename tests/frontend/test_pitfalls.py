"""Small models that have broken other compilers."""

import numpy as np

from tests.frontend.graphs import Graph, f32, i64
from tests.models import check, make_model, node, normal

NAN = float("nan")


def test_resize_uses_the_given_scale_and_not_the_ratio_of_the_sizes():
    g = Graph(19, x=(1, 2, 5, 7))
    g("Resize", "x", None, f32(1, 1, 1.5, 1.25), mode="linear")
    g.check()


def test_average_pool_counts_padding_but_not_the_overhang():
    g, window = Graph(19, x=(1, 2, 6, 8)), {"kernel_shape": [3, 3], "strides": [2, 2]}
    g("AveragePool", "x", **window, pads=[1] * 4, ceil_mode=1, count_include_pad=1)
    g.check()


def test_padded_zeros_beat_negative_data_in_a_max_pool():
    g = Graph(19, x=-1 - np.abs(normal(1, 2, 5, 5)))
    g("MaxPool", g("Pad", "x", i64(0, 0, 1, 1, 0, 0, 1, 1)), kernel_shape=[3, 3], strides=[2, 2])
    g.check()


def test_stepping_away_from_the_end_gives_an_empty_slice():
    g = Graph(19, x=(3, 6))
    g("Slice", "x", i64(1), i64(4), i64(1), i64(-2))
    g.check()


def test_folded_integer_division_is_exact_and_truncates():
    a, b = i64(2**60 + 7, -(2**58) - 5, -11, 11), i64(3, 7, 4, -4)
    g = Graph(19, x=a)
    g("Div", a, b)
    g("Div", "x", b)
    g.check()


def test_nan_survives_relu_max_and_clip():
    g = Graph(19, a=f32(NAN, -3, 8, 2, NAN), b=f32(4, NAN, 1, 5, NAN))
    g("Relu", "a")
    g("Max", "a", "b")
    g("Clip", "a", -1.0, 6.0)
    g.check()


def test_the_maximum_of_an_axis_that_turns_out_empty():
    g = Graph(20, x=("n", 3))
    g("ReduceMax", "x", i64(0), keepdims=0)
    g.check(g.feed(n=0))


def test_softmax_before_opset_13_takes_all_the_later_axes():
    g = Graph(11, x=(2, 4, 5))
    g("Softmax", "x", axis=1)
    g.check()


def test_layer_norm_of_rows_with_a_large_mean():
    g = Graph(19, x=30000 + np.round(normal(3, 16, scale=8)))
    g("LayerNormalization", "x", normal(16), normal(16, seed=1))
    g.check()


def test_a_query_with_no_visible_key_gives_zeros():
    g = Graph(23, q=(1, 2, 4, 8), k=(1, 2, 4, 8), v=(1, 2, 4, 8), mask=np.tri(4, k=-1, dtype=bool))
    g("Attention", *g.inputs)
    assert not g.check().run(g.feed())[0][:, :, 0].any()


def test_folding_a_batch_norm_leaves_other_users_alone():
    g = Graph(19, a=(1, 2, 5, 5), b=(1, 2, 5, 5))
    w = g.name(normal(3, 2, 3, 3))
    statistics = *(normal(3, seed=seed) for seed in range(3)), f32(0.5, 2, 4)
    g("BatchNormalization", y := g("Conv", "a", w), *statistics)
    g("Relu", y)
    g("BatchNormalization", g("Conv", "b", w), *statistics)
    g.check()


def test_an_open_dimension_broadcasts_against_a_fixed_one():
    g = Graph(19, a=("n", 5), b=(3, 5))
    g("Min", "a", "b")
    g.check(g.feed(n=1), g.feed(n=3))


def test_no_node_produces_the_outputs():
    g = Graph(19, x=(2, 3))
    g.outputs = [g.name(normal(4)), "x"]
    g.check()


def test_names_that_are_not_identifiers():
    nodes = [
        node("Sub", "in:0 in.0", "float"),
        node("Mul", "float in_0", '*/"%s'),
        node("Sub", '*/"%s 7/é', "out:0"),
    ]
    dims = {"in:0": "min", "in.0": "%i0", "in_0": '?é "a" + 1', "7/é": "size"}
    feed = {name: normal(3, seed=seed) for seed, name in enumerate(dims)}
    check(make_model(nodes, {name: (dim,) for name, dim in dims.items()}, opset=19), feed)
