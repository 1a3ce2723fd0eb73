import ml_dtypes
import numpy as np
import pytest

from tests.frontend.graphs import Graph, i64
from tests.frontend.operators.quantized.test_linear import integers, scales


def narrow(dtype, *shape):
    limits = ml_dtypes.iinfo(dtype)
    return (integers("uint8", *shape) % (1 << limits.bits) + np.int16(limits.min)).astype(dtype)


def test_narrow_initializers_are_dequantized():
    g, want = Graph(25), []
    for dtype in (ml_dtypes.int4, ml_dtypes.uint4, ml_dtypes.int2, ml_dtypes.uint2):
        x, zeros, factors = narrow(dtype, 5, 9), narrow(dtype, 5, 3), scales(5, 3)
        g("DequantizeLinear", x, factors, zeros, axis=1, block_size=3)
        steps = x.astype(np.float32) - zeros.astype(np.float32).repeat(3, 1)
        want.append(steps * factors.repeat(3, 1))
    for opt_level in (0, 3):
        np.testing.assert_array_equal(g.compile(opt_level=opt_level).run({}), want)


def test_gathering_from_a_narrow_table():
    g = Graph(21, ids=i64(4, 0, -1))
    options = {"block_size": 16, "domain": "com.microsoft"}
    g("GatherBlockQuantized", narrow(ml_dtypes.int4, 5, 32), "ids", scales(5, 2), **options)
    table = narrow(ml_dtypes.uint4, 32, 5), "ids", scales(2, 5), narrow(ml_dtypes.uint4, 2, 5)
    g("GatherBlockQuantized", *table, gather_axis=1, quantize_axis=0, **options)
    g.check()


@pytest.mark.parametrize("op", ["Transpose", "Identity"])
def test_no_other_use(op):
    g = Graph(21)
    g(op, narrow(ml_dtypes.int4, 2, 2))
    g.refused("of type INT4, which can only be cast or dequantized")
