import numpy as np
import pytest
from numpy import inf, nan

from tests.models import make_model, node
from tilewright.tools.checking.differences import default_tolerance, differences


@pytest.mark.parametrize(
    ("got", "want", "dtype", "agrees", "detail"),
    [
        ([3, 4.0001], [3, 4], "float64", True, "relative error 2e-05"),
        ([3, 4.5], [3, 4], "float32", False, "error 0.1; element [1] is 4.5, not 4.0"),
        ([3e300, 5e300], [3e300, 4e300], "float64", False, "error 0.2;"),
        ([nan, inf, 0], [nan, inf, 0], "float32", True, "error 0"),
        ([nan, 1], [1, 1], "float32", False, "1 of 2 elements differ; element [0] is nan"),
        ([1, inf], [1, -inf], "float32", False, "element [1] is inf, not -inf"),
        ([1e-9], [0], "float32", False, "error inf"),
        (2**62 + 1, 2**62, "int64", False, "1 of 1 elements differ; element []"),
        ([[True, False]], [[True, True]], "bool", False, "element [0, 1] is False"),
        ([], [], "float32", True, "error 0"),
        ([1], [[1]], "int8", False, "it is int8[1], not int8[1, 1]"),
    ],
)
def test_differences(got, want, dtype, agrees, detail):
    (found,) = differences({"y": np.array(got, dtype)}, {"y": np.array(want, dtype)}, 1e-4)
    assert found.agrees == agrees
    assert detail in found.detail


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("float16", 1e-2)])
def test_the_coarsest_type_sets_the_tolerance(dtype, tolerance):
    nodes = [node("CastLike", "w x", "wide"), node("Add", "x wide", "y")]
    model = make_model(nodes, {"x": (2,)}, {"w": np.ones(2, dtype)})
    assert default_tolerance(model.graph) == tolerance
