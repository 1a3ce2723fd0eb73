"""CumSum and TopK on a GPU against NumPy, at lengths around those of a tile and a chunk."""

import numpy as np
import pytest

import tilewright as tw
from tests.models import make_model, node

pytestmark = pytest.mark.cuda


def small_numbers(*shape):
    """Their sums are exact, and many of them are equal."""
    return np.random.default_rng(shape).integers(-50, 50, shape).astype(np.float32)


def test_running_sums():
    nodes = [node("CumSum", "x axis", "y"), node("CumSum", "x axis", "z", exclusive=1, reverse=1)]
    lib = tw.compile(make_model(nodes, {"x": (2, "n", "m")}, {"axis": 1}, ["y", "z"]), "cuda")
    for length, width in [(0, 1), (1, 3), (257, 1), (2049, 2), (5000, 1)]:
        x = small_numbers(2, length, width)
        y, z = lib.run({"x": x})
        np.testing.assert_array_equal(y, x.cumsum(1))
        np.testing.assert_array_equal(z, x[:, ::-1].cumsum(1)[:, ::-1] - x)


@pytest.mark.parametrize("largest", [1, pytest.param(0, marks=pytest.mark.slow)])
def test_the_best_elements_with_ties_and_nan(largest):
    nodes = [node("TopK", "x k", "values places", axis=0, largest=largest)]
    lib = tw.compile(make_model(nodes, {"x": ("n", 2), "k": ("int64", (1,))}), "cuda")
    for length, count in [(1, 1), (7, 0), (7, 7), (1024, 5), (1025, 1), (5000, 50), (2500, 1500)]:
        x = small_numbers(length, 2)
        x[3::400] = np.nan
        keys = np.nan_to_num(x, nan=1000) * (-1 if largest else 1)
        order = np.argsort(keys, axis=0, kind="stable")[:count]
        values, places = lib.run({"x": x, "k": np.array([count])})
        np.testing.assert_array_equal(places, order)
        np.testing.assert_array_equal(values, np.take_along_axis(x, order, 0))


@pytest.mark.slow
@pytest.mark.usefixtures("simulator")
def test_fixed_sizes_have_no_race(monkeypatch):
    monkeypatch.setenv("CUDA_SIM_SANITIZE", "1")
    nodes = [node("TopK", "x k", "values places"), node("CumSum", "x axis", "sums")]
    for length in (5, 300, 2100):
        x, outputs = small_numbers(2, length), ["places", "sums"]
        lib = tw.compile(make_model(nodes, {"x": x}, {"k": [3], "axis": 1}, outputs), "cuda")
        places, sums = lib.run({"x": x})
        np.testing.assert_array_equal(places, np.argsort(-x, kind="stable")[:, :3])
        np.testing.assert_array_equal(sums, x.cumsum(1))
