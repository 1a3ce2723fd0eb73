import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from tests.frontend.builds import compare, on_each_build
from tests.frontend.graphs import Graph, f32
from tests.models import normal
from tilewright.frontend.building.small_floats import FLOAT8_TYPES


def every_value(code):
    return np.arange(256, dtype=np.uint8).view(helper.tensor_dtype_to_np_dtype(code))


@pytest.mark.parametrize("saturate", [0, 1])
def test_rounding(saturate):
    """Every float16 includes each type's ties. Their neighbours in float32 are on either side."""
    x = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)
    x = np.append(x[~np.isnan(x)], f32(np.nan))
    x = np.concatenate([x, np.nextafter(x, np.inf), np.nextafter(x, -np.inf), f32(1e9, -3e38)])
    g = Graph(24, x=x)
    for code in FLOAT8_TYPES:
        g("Cast", g("Cast", "x", to=code, saturate=saturate), to=TensorProto.FLOAT)
    for code, got in zip(FLOAT8_TYPES, g.compile().run({"x": x}), strict=True):
        values = every_value(code)
        greatest = max(y for y in values.astype(np.float32) if np.isfinite(y))
        want = (x.clip(-greatest, greatest) if saturate else x).astype(values.dtype)
        np.testing.assert_array_equal(got, want := want.astype(np.float32))
        np.testing.assert_array_equal(np.signbit(got[want == 0]), np.signbit(want[want == 0]))


@on_each_build
def test_quantizing_and_constants(build):
    g = Graph(21, x=normal(3, 8, scale=100))
    for code in FLOAT8_TYPES:
        values, scale = every_value(code), f32(0.3, 1, 7)
        zero = g("Constant", value=numpy_helper.from_array(values[[0, 0, 0]]))
        g("DequantizeLinear", g("QuantizeLinear", "x", scale, zero, axis=0), scale, zero, axis=0)
        g("DequantizeLinear", values.reshape(16, 16), 0.5)
        g("Cast", g("CastLike", "x", values), to=TensorProto.FLOAT16)
    compare(g, build, tolerance=0)


def test_other_operators_refuse_them():
    g = Graph(21, x=(2, 3))
    g("Cast", g("Transpose", g("Cast", "x", to=TensorProto.FLOAT8E4M3FN)), to=TensorProto.FLOAT)
    g.refused("Transpose node .* FLOAT8E4M3FN, which can only be cast or dequantized")
