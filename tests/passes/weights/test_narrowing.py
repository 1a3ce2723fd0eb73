"""Weights are stored in 16 bits only where that changes no bit of them, and pays."""

import ml_dtypes
import numpy as np
import pytest

import tilewright as tw
from tests.models import assert_close, make_model, node, normal

HALVES = {"bfloat16": ml_dtypes.bfloat16, "float16": np.float16}


def _weights(dtype):
    return normal(301, 75).astype(HALVES[dtype]).astype(np.float32)


def _compile(w, rows="n", target="llvm"):
    return tw.compile(
        make_model([node("MatMul", "x w", "y")], {"x": (rows, 301)}, {"w": w}), target
    )


def _stored(lib):
    return {str(x.dtype) for x in lib.get_params().values()}


@pytest.mark.parametrize(
    ("dtype", "bits"), [("bfloat16", 128), ("bfloat16", 256), ("bfloat16", 512), ("float16", 256)]
)
def test_exact_weights_are_narrowed_and_come_back_bit_for_bit(dtype, bits):
    w = _weights(dtype)
    w[0, 0] = ml_dtypes.finfo(HALVES[dtype]).max
    lib = _compile(w, target=f"llvm -vector-width={bits}")
    assert _stored(lib) == {dtype}
    np.testing.assert_array_equal(lib.run({"x": np.eye(301, dtype=np.float32)})[0], w)
    x = normal(1, 301) * (np.arange(301) > 0)
    assert_close(lib.run({"x": x}), [(x.astype(np.float64) @ w).astype(np.float32)], 1e-6)


def test_one_weight_that_is_not_exact_keeps_them_all_wide():
    w = _weights("bfloat16")
    w[-1, -1] = np.nextafter(np.float32(1), np.float32(2))
    assert _stored(_compile(w)) == {"float32"}


def test_many_rows_hide_the_reading_of_weights():
    assert _stored(_compile(_weights("bfloat16"), rows=4096)) == {"float32"}
