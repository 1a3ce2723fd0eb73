"""Constant folding, at sizes and shapes that take its special paths."""

import numpy as np
import pytest

import tilewright as tw
from tests.models import assert_close, make_model, node, normal


@pytest.mark.parametrize(
    ("equation", "a", "b"),
    [
        ("ik,kj->ij", (7, 3), (3, 5)),
        ("ik,kj->ji", (2, 3), (3, 9)),
        ("ik,k->i", (7, 3), (3,)),
        ("k,bkj->bj", (3,), (4, 3, 5)),
        ("bik,bkj->bij", (2, 7, 3), (2, 3, 5)),
        ("cfij,ijp->pcf", (4, 6, 3, 2), (3, 2, 5)),
        ("ik,ik->i", (5, 5000), (5, 5000)),
        ("ik,kj->ij", (1100, 2), (2, 1000)),  # Several threads share this one.
    ],
)
def test_a_folded_sum_of_products(equation, a, b, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_NUM_THREADS", "3")
    weights = {"a": normal(*a), "b": normal(*b)}
    want = np.einsum(equation, *(x.astype(np.float64) for x in weights.values()))
    nodes = [node("Einsum", "a b", "c", equation=equation), node("Add", "x c", "y")]
    lib = tw.compile(make_model(nodes, {"x": (1,)}, weights))
    assert len(lib.artifact.program.kernels) == 1
    assert_close(lib.run({"x": np.float32([0])}), [want.astype(np.float32)])


def test_a_large_fold_is_cut_along_its_padded_axis():
    weights = {"w": normal(5, 300, 400), "pads": np.array([0, 2, 0, 0, 3, 1])}
    nodes = [node("Pad", "w pads", "c"), node("Add", "x c", "y")]
    lib = tw.compile(make_model(nodes, {"x": (1,)}, weights))
    want = np.pad(weights["w"], [(0, 0), (2, 3), (0, 1)])
    assert want.shape in [x.shape for x in lib.artifact.weights]
    assert_close(lib.run({"x": np.float32([0])}), [want])
