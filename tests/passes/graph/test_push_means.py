"""Means that move before a linear layer, against ONNX Runtime."""

import numpy as np
import pytest

from tests.frontend.graphs import Graph, i64
from tests.models import assert_close, normal, reference
from tests.passes.ir import module_after
from tilewright.dialects import relax
from tilewright.dialects import symbolic as sym

HALVING = {"kernel_shape": [2, 2], "strides": [2, 2]}


def pointwise(g, x="x", **attributes):
    return g(
        "Conv", x, normal(32, 32 // attributes.get("group", 1), 1, 1), normal(32), **attributes
    )


def residual(g):
    scaled = g("Mul", pointwise(g, g("Relu", "x")), normal(32, 1, 1, seed=1))
    return g("Add", "x", g("Add", scaled, normal(1, 32, 6, 1, seed=2)))


def linear(g):
    return g("Add", g("MatMul", g("Transpose", "x", perm=[0, 2, 3, 1]), normal(32, 40)), normal(40))


MOVED = {
    "a transition": lambda g: g("AveragePool", pointwise(g), **HALVING),
    "windows that overlap": lambda g: g(
        "AveragePool", pointwise(g), kernel_shape=[3, 3], strides=[2, 2]
    ),
    "a mean of a residual block": lambda g: g(
        "ReduceMean", g("Add", "x", g("Mul", pointwise(g), normal(32, 1, 1))), i64(2)
    ),
    "a sum of a product's rows": lambda g: g("ReduceSum", linear(g), i64(1), keepdims=0),
}
KEPT = {
    "padding": lambda g: g("AveragePool", pointwise(g), pads=[1] * 4, **HALVING),
    "a maximum": lambda g: g("MaxPool", pointwise(g), **HALVING),
    "an activation": lambda g: g("AveragePool", g("Relu", pointwise(g)), **HALVING),
    "a mean of the channels": lambda g: g("ReduceMean", pointwise(g), i64(1, 2)),
    "a mean of the columns": lambda g: g("ReduceMean", linear(g), i64(-1)),
    "an open count": lambda g: g("GlobalAveragePool", pointwise(g)),
    "a term that is broadcast": lambda g: g("AveragePool", residual(g), **HALVING),
    "a factor that varies": lambda g: g("AveragePool", g("Mul", pointwise(g), "x"), **HALVING),
    "a padded convolution": lambda g: g("AveragePool", pointwise(g, pads=[1] * 4), **HALVING),
    "few filters in a group": lambda g: g("AveragePool", pointwise(g, group=4), **HALVING),
    "another reader": lambda g: (g("AveragePool", y := pointwise(g), **HALVING), g("Relu", y)),
}


def product_size(g, after):
    kinds = relax.ConvOp | relax.MatmulOp
    (op,) = (x for x in module_after(after, g.model()).walk() if isinstance(x, kinds))
    return sym.estimate(relax.tensor_of(op.result).size)


@pytest.mark.parametrize("case", [*MOVED, *KEPT])
def test_a_mean_moves_only_where_it_may(case):
    g = Graph(x=("n", 32, 6, "w"))
    (MOVED | KEPT)[case](g)
    shrinks = product_size(g, "relax-push-means") < product_size(g, "relax-fold-scales")
    assert shrinks == (case in MOVED)
    g.check(g.feed(n=2, w=7), g.feed(n=1, w=4))


@pytest.mark.parametrize("value", [np.nan, np.inf, -3e38])
def test_extreme_values_give_what_they_did_and_stay_in_their_windows(value):
    g, x = Graph(x=(2, 32, 4, 4)), normal(2, 32, 4, 4)
    g("AveragePool", g("Conv", "x", normal(32, 32, 1, 1, scale=1e-3)), **HALVING)
    x[1, 5, :2, :2] = value
    (got,), (want,) = g.compile().run({"x": x}), reference(g.model(), {"x": x})
    np.testing.assert_allclose(got[1, :, 0, 0], want[1, :, 0, 0], rtol=1e-5)
    got[1, :, 0, 0] = want[1, :, 0, 0] = 0
    assert_close([got], [want])


@pytest.mark.parametrize("where", ["weight", "factor"])
@pytest.mark.parametrize("is_input", [False, True])
def test_an_infinite_factor_still_makes_nan_of_terms_of_both_signs(where, is_input):
    arrays = {"weight": normal(8, 32), "factor": normal(32)}
    arrays[where].flat[3] = np.inf
    g = Graph(x=normal(16, 8, seed=1), **{where: arrays[where]} if is_input else {})
    weight, factor = (name if name in g.inputs else x for name, x in arrays.items())
    g("ReduceSum", g("Mul", g("MatMul", "x", weight), factor), i64(0))
    assert np.isnan(g.check().run(g.feed())[0][0, 3])
