"""What the binding patterns make of hand-written kernels runs, and gives the right answers."""

from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tests.models import normal

TEXT = (Path(__file__).parents[3] / "lit_tests/passes/gpu/binding.mlir").read_text()


@pytest.mark.cuda
def test_bound_kernels_keep_their_meaning():
    lib = tw.build(TEXT, "cuda")

    def last_after(name, *arrays):
        tensors = [tw.tensor(x, tw.cuda()) for x in arrays]
        lib[name](*tensors)
        return tensors[-1].numpy()

    x, row, zeros = normal(131, 8), normal(131), np.zeros(131, np.float32)
    np.testing.assert_allclose(last_after("rows", x, zeros), x.sum(1), atol=1e-5)
    np.testing.assert_array_equal(last_after("in_order", row), np.full(131, row[0]))
    np.testing.assert_array_equal(last_after("with_scratch", x[:4]), x[:4, ::-1])
    for taken in (False, True):
        got = last_after("in_a_branch", np.array(taken), row, zeros)
        np.testing.assert_array_equal(got, row if taken else zeros)
