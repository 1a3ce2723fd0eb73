import pytest

from tests.frontend.builds import compare, on_each_build
from tests.frontend.operators.ml.graphs import MlGraph
from tests.models import normal


def floats(count, seed=0):
    return normal(count, seed=seed).tolist()


def test_every_kernel(check):
    g = MlGraph(x=("n", 4))
    machine = {"coefficients": floats(5), "support_vectors": floats(20), "n_supports": 5}
    for kind in ("LINEAR", "POLY", "RBF", "SIGMOID"):
        options = {"kernel_type": kind, "kernel_params": [0.3, 0.2, 3], "rho": [0.1]}
        g.ml("SVMRegressor", "x", one_class=int(kind == "LINEAR"), **machine, **options)
    g.ml("SVMRegressor", "x", coefficients=floats(4), n_supports=0, **options)
    check(g, g.feed(n=20))


@on_each_build
@pytest.mark.parametrize("counts", [[2, 3], [2, 1, 3, 2]])
def test_votes_and_probabilities(build, counts):
    g, pairs = MlGraph(x=("n", 4)), len(counts) * (len(counts) - 1) // 2
    for options in ({}, {"prob_a": floats(pairs, 1), "prob_b": floats(pairs, 2)}):
        g.ml(
            "SVMClassifier",
            "x",
            classlabels_ints=[7, 3, 5, 1][: len(counts)],
            vectors_per_class=counts,
            support_vectors=floats(sum(counts) * 4),
            coefficients=floats(sum(counts) * (len(counts) - 1)),
            rho=floats(pairs),
            kernel_type="RBF",
            kernel_params=[0.1, 0, 0],
            **options,
        )
    compare(g, build, g.feed(n=30))
