"""A split reduction is joined in its own launch, with the same result whichever block is last."""

import re

import numpy as np
import pytest

import tilewright as tw
from tests.models import assert_close, make_model, node, normal, reference


@pytest.mark.cuda
def test_one_launch_and_the_same_bits_in_any_order(simulator, monkeypatch):
    nodes = [
        node("Conv", "x w bias", "c", pads=[1] * 4),
        node("Relu", "c", "y"),
        node("MatMul", "a b", "z"),
        node("Conv", "half filters", "h"),
    ]
    weights = {"w": normal(40, 64, 3, 3), "bias": normal(40), "b": normal(500, 70)}
    feeds = {"x": normal(1, 64, 7, 7), "a": normal(37, 500)}
    # Sums of small whole numbers are exact in float16.
    feeds["half"] = np.sign(normal(1, 512, 3, 3)).astype(np.float16)
    weights["filters"] = np.sign(normal(24, 512, 1, 1)).astype(np.float16)
    model = make_model(nodes, feeds, weights, ["y", "z", "h"])
    lib = tw.compile(model, "cuda")
    assert lib.get_source().count("= tw_arrive(") == 3
    # The last block reads what others wrote, which `__restrict__` would promise never happens.
    assert set(re.findall(r"(const )?\w+\* __restrict__", lib.get_source())) == {"const "}
    assert {len(kernel.threads) for kernel in lib.artifact.program.kernels} == {1}
    runs = []
    for order in ("forward", "reverse", "mixed"):  # Each run needs the counters back at 0.
        monkeypatch.setenv("CUDA_SIM_ORDER", order)
        runs.append(lib.run(feeds))
    assert_close(runs[0], reference(model, feeds))
    for outputs in runs[1:]:
        for got, want in zip(outputs, runs[0], strict=True):
            np.testing.assert_array_equal(got, want)
