"""Winograd convolution against ONNX Runtime, in every arrangement that the cost model can pick."""

import numpy as np
import pytest

import tilewright as tw
from tests.guard_pages import guarded
from tests.models import assert_close, check, make_model, node, normal, reference
from tilewright.passes.schedule.winograd import costs
from tilewright.passes.schedule.winograd.costs import Layer, WinogradTiles, choose_tiles
from tilewright.target import parse_target


def _layer(shape, channels, filters, residual=False, **attributes):
    """Channels-last at both ends, so that the kernel touches the caller's own memory."""
    nodes = [
        node("Transpose", "x", "planes", perm=[0, 3, 1, 2]),
        node("Conv", "planes w b", "sums", **attributes),
        node("Add", "sums planes", "z") if residual else node("Identity", "sums", "z"),
        node("Relu", "z", "r"),
        node("Transpose", "r", "y", perm=[0, 2, 3, 1]),
    ]
    weights = {"w": normal(filters, channels, 3, 3, scale=0.1), "b": normal(filters)}
    return make_model(nodes, {"x": (*shape, channels)}, weights)


@pytest.mark.parametrize(
    ("tiles", "shape", "channels", "filters", "pads", "bits"),
    [
        (WinogradTiles(4, 5, 16, True), (2, 9, 11), 19, 19, [1, 1, 1, 1], 256),
        (WinogradTiles(4, 7, 32, False), (1, 14, 5), 150, 37, [0, 2, 1, 0], 512),
        (WinogradTiles(2, 6, 8, False), ("n", "h", "w"), 12, 12, [1, 1, 1, 1], 128),
        (WinogradTiles(4, 4, 16, True), ("n", "h", 7), 5, 20, [0, 0, 0, 0], 256),
    ],
)
def test_tiles_keep_the_meaning(monkeypatch, tiles, shape, channels, filters, pads, bits):
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", "off")
    monkeypatch.setattr(costs, "choose_tiles", lambda *_: tiles)
    model = _layer(shape, channels, filters, channels == filters, pads=pads)
    lib = tw.compile(model, f"llvm -vector-width={bits}")
    assert "winograd" in lib.get_graph_json()
    for sizes in ({"n": 1, "h": 3, "w": 4}, {"n": 3, "h": 13, "w": 9}):
        x = normal(*(sizes.get(dim, dim) for dim in shape), channels)
        for end in (False, True):
            assert_close(lib.run({"x": guarded(x, end)}), reference(model, {"x": x}), 1e-5)


def test_the_switch_keeps_a_nan_in_its_windows():
    model, x = _layer((1, 24, 24), 48, 48, pads=[1] * 4), normal(1, 24, 24, 48)
    assert "winograd" in tw.compile(model).get_graph_json()
    check(model, {"x": x}, opt_levels=[3], tolerance=1e-5)
    x[0, 5, 6, 0] = np.nan
    (y,) = tw.compile(model, "llvm -winograd=off").run({"x": x})
    assert np.isnan(y).sum() == np.isnan(y[0, 4:7, 5:8]).sum() == 9 * 48
    (y,) = tw.compile(model).run({"x": x})
    assert np.isnan(y[0, 4:7, 5:8]).all()
    assert np.isnan(y).sum() == np.isnan(y[0, :12, :12]).sum()


def test_weights_that_are_arguments_are_transformed_once():
    model, x = _layer((1, 24, 24), 48, 48, pads=[1] * 4), normal(1, 24, 24, 48)
    lib, params = tw.detach_params(tw.compile(model, keep_params_as_input=True))
    vm = tw.VirtualMachine(lib, tw.cpu())
    (y,) = vm["main"](tw.tensor(x), *vm["transform_params"](*params["main"]))
    assert "winograd" in lib.get_source()
    assert_close([y.numpy()], reference(model, {"x": x}), 1e-5)


@pytest.mark.parametrize(
    ("layer", "size"),
    [
        (Layer(1, 56, 56, 64, 64), 4),
        (Layer(1, 7, 7, 512, 512), 2),  # Larger tiles would spend their time reading weights.
        (Layer(1, 2, 2, 512, 512), None),
        (Layer(1, 224, 224, 3, 16), None),  # The transforms would cost more than the products.
    ],
)
@pytest.mark.parametrize("cpu", ["znver3", "znver5 -l2-cache-kb=1024"])
def test_the_size_is_chosen_by_cost(layer, size, cpu):
    target = parse_target(f"llvm -mcpu={cpu} -mtriple=x86_64-linux -num-cores=2")
    tiles = choose_tiles(layer, target)
    assert (tiles and tiles.size) == size
