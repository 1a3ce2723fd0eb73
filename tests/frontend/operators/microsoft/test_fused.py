import pytest

from tests.frontend.operators.microsoft.graphs import Microsoft
from tests.models import normal


def test_activations(check):
    g = Microsoft(x=("n", 20))
    g("Gelu", "x")
    g("BiasGelu", "x", normal(20))
    g("FastGelu", "x")
    g("FastGelu", "x", normal(20))
    g("QuickGelu", "x")
    g("QuickGelu", "x", alpha=1.0)
    check(g, g.feed(n=3), tolerance=1e-5)


@pytest.mark.slow
def test_fused_products(check):
    g = Microsoft(a=(2, 3, "n", 5), rows_first=(4, 2, 3, 5), m=("n", 5), image=(1, 3, "n", 6))
    g("FusedMatMul", "a", "a", transB=1, alpha=0.3)
    g("FusedMatMul", "a", "a", transA=1)
    g("FusedMatMul", "rows_first", "rows_first", transBatchA=1, transBatchB=1, transB=1)
    g("FusedGemm", "m", normal(7, 5), normal(7), transB=1, alpha=2.0, activation="Relu")
    g("FusedGemm", "m", normal(5, 7), activation="LeakyRelu", activation_alpha=0.3, alpha=2.0)
    w, pads = normal(3, 3, 3, 3), [1] * 4
    g("FusedConv", "image", w, normal(3), "image", pads=pads, activation="Relu")
    g("FusedConv", "image", w, activation="Clip", activation_params=[-1.0, 2.0])
    g("FusedConv", "image", w, activation="HardSigmoid", activation_params=[0.1, 0.4])
    check(g, g.feed(n=4))


def test_an_unknown_activation():
    g = Microsoft(x=(2, 2))
    g("FusedGemm", "x", "x", activation="Magic")
    g.refused("activation='Magic' is not supported")
