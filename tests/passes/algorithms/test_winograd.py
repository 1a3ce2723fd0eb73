"""Winograd convolution against ONNX Runtime, in every arrangement that the cost model can pick."""

import numpy as np
import pytest

import tilewright as tw
from tests.guard_pages import guarded
from tests.models import assert_close, make_model, node, normal, reference
from tilewright.dialects import symbolic as sym
from tilewright.passes.algorithms.winograd import costs
from tilewright.passes.algorithms.winograd.costs import Layer, WinogradTiles, choose_tiles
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


def _assert_each_pixel_close(got, want):
    np.testing.assert_array_equal(got[~np.isfinite(want)], want[~np.isfinite(want)])
    got, want = (np.where(np.isfinite(want), x, 0).astype(np.float64) for x in (got, want))
    assert (np.linalg.norm(got - want, axis=1) <= 5e-5 * np.linalg.norm(want, axis=1)).all()


@pytest.mark.parametrize(
    ("tiles", "plane"),
    [(WinogradTiles(4, 5, 16, True), (13, 10)), (WinogradTiles(2, 6, 32, False), ("h", "w"))],
)
def test_an_extreme_value_stays_in_its_windows(monkeypatch, tiles, plane):
    monkeypatch.setattr(costs, "choose_tiles", lambda *_: tiles)
    w = normal(40, 19, 3, 3, scale=0.1)
    w[:, 1, 1, 1:] = w[:, 1, 2] = 0  # Such a causal filter must not see the value at all.
    model = make_model([node("Conv", "x w", "y", pads=[1] * 4)], {"x": (2, 19, *plane)}, {"w": w})
    lib, rng = tw.compile(model, "llvm -vector-width=256"), np.random.default_rng(0)
    assert "winograd" in lib.get_graph_json()
    for poison in (np.nan, np.inf, -np.inf, -3.4e38, 1e20, 1e6, -9999, 500):
        for channel in (0, 1, 1, 18):
            x = normal(2, 19, 13, 10)
            x[1, channel, rng.integers(13), rng.integers(10)] = poison
            _assert_each_pixel_close(lib.run({"x": x})[0], reference(model, {"x": x})[0])


@pytest.mark.parametrize(
    ("tiles", "window", "plane"),
    [
        (WinogradTiles(4, 5, 16, True), (5,), ("w",)),
        (WinogradTiles(2, 6, 32, False), (7, 1), (11, 3)),
        (WinogradTiles(4, 6, 8, True), (1, 3), (3, 11)),
    ],
)
def test_filters_along_one_axis(monkeypatch, tiles, window, plane):
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", "off")
    monkeypatch.setattr(costs, "choose_tiles", lambda *_: tiles)
    conv = node("Conv", "x w", "y", pads=[n - 1 for n in window] + [0] * len(window))
    model = make_model([conv], {"x": (2, 19, *plane)}, {"w": normal(21, 19, *window, scale=0.1)})
    lib, rng = tw.compile(model, "llvm -vector-width=256"), np.random.default_rng(0)
    assert "winograd" in lib.get_graph_json()
    for poison in (0, np.nan, np.inf, 1e20, 1e6, -9999, 500, 100):
        x = normal(2, 19, *(30 if dim == "w" else dim for dim in plane))
        x.flat[rng.integers(x.size)] = poison
        _assert_each_pixel_close(lib.run({"x": x})[0], reference(model, {"x": x})[0])


def test_loud_filters_do_not_hide_the_error_of_quiet_ones():
    w, x = normal(48, 48, 3, 3, scale=0.05), normal(1, 48, 24, 24)
    w[::4] *= 1000
    w[::4, 0] = 0
    model = make_model([node("Conv", "x w", "y", pads=[1] * 4)], {"x": x.shape}, {"w": w})
    x[0, 0, 9, 10] = 1e5
    got, want = tw.compile(model).run({"x": x})[0], reference(model, {"x": x})[0]
    _assert_each_pixel_close(got[:, 1::4], want[:, 1::4])


def test_the_weights_are_kept_once():
    lib = tw.compile(_layer((1, 24, 24), 48, 48, pads=[1] * 4), "llvm -vector-width=256")
    assert "winograd" in lib.get_graph_json()
    assert sum(np.prod(x.shape) for x in lib.artifact.program.weights) < 2 * 36 * 48 * 48


def test_it_can_be_turned_off():
    model = _layer((1, 24, 24), 48, 48, pads=[1] * 4)
    assert "winograd" not in tw.compile(model, "llvm -winograd=off").get_graph_json()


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
        (Layer(1, 2000, 1, 256, 256, taps=(5, 1)), 4),
        (Layer(1, sym.var("tokens"), 1, 256, 256, taps=(5, 1)), None),
    ],
)
@pytest.mark.parametrize("cpu", ["znver3", "znver5 -l2-cache-kb=1024"])
def test_the_size_is_chosen_by_cost(layer, size, cpu):
    target = parse_target(f"llvm -mcpu={cpu} -mtriple=x86_64-linux")
    tiles = choose_tiles(layer, target)
    assert (tiles and tiles.size) == size


@pytest.mark.parametrize("images", [1, sym.var("n")])
def test_only_a_layer_of_few_tiles_is_shared_step_by_step(images):
    target = parse_target("llvm -mcpu=x86-64-v4 -mtriple=x86_64-linux")
    assert not choose_tiles(Layer(images, 7, 7, 512, 512), target).rows_first
    assert choose_tiles(Layer(images, 224, 224, 64, 64), target).rows_first
