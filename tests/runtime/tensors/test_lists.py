"""Nested lists in place of arrays."""

import array

import numpy as np
import pytest

import tilewright as tw
from tests.models import make_model, node
from tilewright import dtypes, ort


@pytest.fixture(scope="module")
def doors(target, tmp_path_factory):
    """Each way to give an input or a weight of uint8[1, 2]. It returns what arrived."""
    zeros = np.zeros((1, 2), np.uint8)
    model = make_model([node("Add", "x w", "y")], {"x": zeros}, {"w": zeros})
    lib = tw.compile(model, target, opt_level=0)
    lib.export_library(path := tmp_path_factory.mktemp("lists") / "model.tar")

    def by_executor(**values):
        graph = tw.GraphModule(lib["default"]())
        graph.run(**{"x": zeros} | values)
        return graph.get_output(0).numpy()

    return {
        "run": lambda x: lib.run({"x": x})[0],
        "vm": lambda x: tw.VirtualMachine(lib)["main"](x)[0].numpy(),
        "input": lambda x: by_executor(x=x),
        "weight": lambda x: by_executor(w=x),
        "ort": lambda x: ort.InferenceSession(path).run(None, {"x": x})[0],
        "copyfrom": lambda x: tw.empty((1, 2), "uint8", lib.device).copyfrom(x).numpy(),
    }


@pytest.mark.parametrize("door", ["run", "vm", "input", "weight", "ort", "copyfrom"])
def test_no_door_wraps_a_number(doors, door):
    with pytest.raises(tw.Error, match="must be uint8, which cannot hold 300"):
        doors[door]([np.array([300, -1])])
    assert doors[door]([np.array([255, 0])]).tolist() == [[255, 0]]


@pytest.mark.parametrize(
    ("dtype", "values"),
    [
        ("uint8", [np.int64(-1)]),
        ("uint8", [256]),
        ("uint8", array.array("q", [256])),
        ("uint64", [np.array(-1)]),
        ("int32", [np.array(2**31)]),
        ("float16", [70000]),
        ("float16", [np.array(7e4, np.float32)]),
        ("bfloat16", [1e39]),
        ("float32", [-1e39]),
        ("int32", [1.5]),
        ("bool", [2]),
    ],
)
def test_a_number_that_does_not_fit(dtype, values):
    with pytest.raises(tw.Error, match=dtype):
        tw.empty(1, dtype).copyfrom(values)


@pytest.mark.parametrize("dtype", dtypes.FLOATS)
def test_floats_are_rounded_and_may_be_infinite(dtype):
    values = [0.1, -np.inf, np.nan, 3]
    got = tw.empty(4, dtype).copyfrom(values).numpy()
    np.testing.assert_allclose(got.astype(np.float64), values, rtol=2**-8)
