import numpy as np
import pytest

import tilewright as tw
from tests.models import assert_close, normal, reference
from tests.passes.networks import Graph

X = {"x": normal(3, 8)}


def layers(*terms):
    g, y = Graph(), "x"
    for term in terms:
        y = g.Softmax(g.Add(g.Mul(g.Sin(y), term), -term))
    return g.model({"x": ("n", 8)})


def test_layers_that_differ_in_a_number_share_their_kernel():
    model = layers(2.5, -3.0, 0.7, 4.0)
    lib = tw.compile(model)
    assert sum("softmax_sin" in kernel.name for kernel in lib.artifact.program.kernels) == 1
    assert_close(lib.run(X), reference(model, X))


def test_inputs_with_different_dimensions_share_a_kernel():
    g = Graph()
    g.Concat(g.ReduceSum(g.Exp("a"), np.array([0])), g.ReduceSum(g.Exp("b"), np.array([0])), axis=1)
    model = g.model({"a": ("n", "m"), "b": ("k", "l")})
    lib, feed = tw.compile(model, opt_level=2), {"a": normal(3, 40), "b": normal(21, 2)}
    assert sum("exp" in kernel.name for kernel in lib.artifact.program.kernels) == 1
    assert_close(lib.run(feed), reference(model, feed))


def test_weights_do_not_load_into_code_with_other_shared_numbers():
    def model(*factors):
        g, y = Graph(), "x"
        for seed, factor in enumerate(factors):
            y = g.Add(g.Mul(g.Softmax(y), factor), normal(8, seed=seed))
        return g.model({"x": (3, 8)})

    module = tw.compile(model(2.0, 3.0))["default"](tw.cpu())
    with pytest.raises(tw.Error):
        tw.GraphModule(module).load_params(tw.compile(model(2.0, 5.0)).get_params())
