"""A probe must really do the work that its rate is worked out from."""

import numpy as np
import pytest

import tilewright as tw
from tilewright.target import parse_target
from tilewright.tools.profiling import probes

TURNS, ROWS = 3, 5
SIZES = {"sizes": np.empty((TURNS, ROWS, 0), np.float32)}


@pytest.fixture(params=["llvm", pytest.param("cuda", marks=pytest.mark.cuda)])
def machine(request):
    return parse_target(f"{request.param} -num-cores=2")


def starts(sums):
    return np.broadcast_to(np.arange(sums.shape[1])[:, None], sums.shape)


def test_multiply_adds(machine):
    lib = tw.compile(probes.multiply_adds(machine, "float64"), machine.text, opt_level=0)
    (sums,) = lib.run(SIZES)
    want = starts(sums) * (1 + probes.GROWTH) ** (TURNS * ROWS)
    np.testing.assert_allclose(sums, want, rtol=1e-12)
    (call,) = lib["time_kernels"](SIZES, 0).calls
    assert call.operations["float64"] == 2 * TURNS * ROWS * sums.size


def test_reads(machine):
    module, row_bytes = probes.reads(machine)
    lib = tw.compile(module, machine.text, opt_level=0)
    (sums,) = lib.run(SIZES)
    np.testing.assert_array_equal(sums, starts(sums) + TURNS * ROWS)
    table = lib["time_kernels"](SIZES, 0).calls[-1].arguments[1]
    assert table.touched == ROWS * row_bytes
