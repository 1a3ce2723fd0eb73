"""Small random CNNs on images of open size. A small cache puts most of them in bands."""

import random

import numpy as np
import pytest

import tilewright as tw
from tests.guard_pages import guarded
from tests.models import assert_close, normal, reference
from tests.passes.networks import Graph


def _layer(r: random.Random, g: Graph, x: str, channels: int) -> tuple[str, int]:
    size, filters = r.choices([1, 2, 3, 3, 5], k=2), r.choice([4, 16, 20])
    pads = [(n - 1) // 2 for n in size] + [n // 2 for n in size]
    window = {"pads": pads, "strides": r.choices([1, 1, 2], k=2)}
    match r.randrange(9):
        case 0 | 1:
            x = g.Conv(x, g.weight(filters, channels, *size), g.weight(filters), **window)
            return g.Div(g.Mul(x, g.Clip(g.Add(x, 3.0), 0.0, 6.0)), 6.0), filters
        case 2 | 3:
            x = g.Conv(x, g.weight(channels, 1, *size), group=channels, **window)
        case 4:
            wide = g.Relu(g.Conv(x, g.weight(filters, channels, 1, 1)))
            x = g.Add(x, g.Conv(wide, g.weight(channels, filters, 1, 1)))
        case 5:
            return g.ConvTranspose(x, g.weight(channels, filters, 2, 2), strides=[2, 2]), filters
        case 6:
            x = g.Resize(x, "", np.array([1, 1, 2, r.choice([1, 2])], np.float32), mode="nearest")
        case 7:
            x = r.choice([g.MaxPool, g.AveragePool])(x, kernel_shape=size, **window)
        case _:
            gate = g.Conv(g.GlobalAveragePool(x), g.weight(channels, channels, 1, 1))
            x = g.Mul(x, g.Sigmoid(gate))
    return x, channels


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(24))
def test_against_onnx_runtime(seed: int) -> None:
    r, g = random.Random(seed), Graph()
    shape = ("n", r.choice([1, 3, 8]), r.choice(["h", "h", 70]), r.choice(["w", "w", 50]))
    x, channels = "x", shape[1]
    for _ in range(r.randint(2, 4)):
        x, channels = _layer(r, g, x, channels)
    model = g.model({"x": shape}, x)
    lib = tw.compile(model, f"llvm -l2-cache-kb={r.choice([32, 128, 512])}")
    for sizes in ({"n": 1, "h": 1, "w": 1}, {"n": 2, "h": r.randint(2, 40), "w": r.randint(2, 40)}):
        x = normal(*(sizes.get(dim, dim) for dim in shape))
        assert_close(lib.run({"x": guarded(x, sizes["n"] == 1)}), reference(model, {"x": x}), 2e-5)
