"""One build on teams of every size: the same bits, and work for every thread."""

import numpy as np
import onnxruntime
import pytest

import tilewright as tw
from tests.frontend.graphs import kernels
from tests.models import assert_close, make_model, node, normal, reference
from tilewright.dialects import symbolic as sym
from tilewright.passes.algorithms.winograd import costs
from tilewright.passes.algorithms.winograd.costs import WinogradTiles
from tilewright.passes.cpu import teams

TEAMS = (1, 2, 3, 16, 64)


def _at(e, threads):
    return sym.substitute(e, {"%num_threads": threads})


def _check_on_every_team(model, lib, x, folder, least_bound):
    lib.export_library(folder / "m.tar")
    results = []
    for threads in TEAMS:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        results += tw.InferenceSession(folder / "m.tar", options).run(None, {"x": x})
    assert len({y.tobytes() for y in results}) == 1
    (want,) = reference(model, {"x": x})
    finite = np.isfinite(want)
    np.testing.assert_array_equal(np.isfinite(results[0]), finite)
    assert_close([results[0][finite]], [want[finite]], 1e-5)
    calls = lib["time_kernels"]({"x": x}, 0, (1, 16)).calls
    alone, shared = (sum(call.busiest[n] for call in calls) for n in (1, 16))
    assert alone / shared >= least_bound


@pytest.mark.parametrize("rows", [203, "n"])
def test_a_product_whose_sums_go_in_blocks(tmp_path, rows):
    model = make_model([node("MatMul", "x w", "y")], {"x": (rows, 700)}, {"w": normal(700, 40)})
    lib = tw.compile(model, "llvm -l2-cache-kb=64")
    _check_on_every_team(model, lib, normal(203, 700), tmp_path, 11)


@pytest.mark.parametrize(("rows", "depth"), [(451, 48), ("n", 48), ("n", 700)])
def test_a_product_whose_rows_go_in_groups(tmp_path, rows, depth):
    nodes = [node("MatMul", "x w", "product"), node("Add", "product more", "y")]
    weights = {"w": normal(depth, 500), "more": normal(451 if rows == 451 else 1, 500)}
    lib = tw.compile(
        model := make_model(nodes, {"x": (rows, depth)}, weights), "llvm -l2-cache-kb=64"
    )
    _check_on_every_team(model, lib, normal(451, depth), tmp_path, 12)


@pytest.mark.parametrize(
    ("tiles", "threads", "height"),
    [(15, 2, 15), (16, 2, 8), (25, 2, 13), (77, 2, 13), (77, 16, 77)],
)
def test_a_group_is_an_even_share_or_everything(tiles, threads, height):
    assert _at(teams.tiles_in_a_group(tiles, 8, 16), threads) == height


def test_a_short_line_shares_out_its_filters(monkeypatch, tmp_path):
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", "off")
    monkeypatch.setattr(costs, "choose_tiles", lambda *_: WinogradTiles(4, 12, 32, True))
    model = make_model([node("Conv", "x w", "y")], {"x": (1, 32, "n")}, {"w": normal(250, 32, 5)})
    _check_on_every_team(model, tw.compile(model), normal(1, 32, 50), tmp_path, 6)


@pytest.mark.parametrize("tiles", [WinogradTiles(4, 24, 32, True), WinogradTiles(2, 1, 16, False)])
def test_winograd_with_tiles_that_its_guard_redoes(monkeypatch, tmp_path, tiles):
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", "off")
    monkeypatch.setattr(costs, "choose_tiles", lambda *_: tiles)
    x = normal(1, 16, 41, 46)
    x[0, 3, 7, 9], x[0, 0, 30, 44], x[0, 5, 20, 20] = np.nan, 1e4, -np.inf
    conv = node("Conv", "x w", "y", pads=[1] * 4)
    model = make_model([conv], {"x": x.shape}, {"w": normal(32, 16, 3, 3)})
    lib = tw.compile(model)
    assert any("winograd" in name for name in kernels(lib))
    _check_on_every_team(model, lib, x, tmp_path, 8)


def test_bands_with_a_window(tmp_path):
    nodes = [
        node("Conv", "x w", "sums", pads=[1] * 4),
        node("MaxPool", "sums", "y", kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4),
    ]
    model = make_model(nodes, {"x": ("n", 3, 93, 30)}, {"w": normal(16, 3, 3, 3)})
    lib = tw.compile(model, "llvm -l2-cache-kb=48")
    assert any(name.startswith("banded") for name in kernels(lib))
    _check_on_every_team(model, lib, normal(3, 3, 93, 30), tmp_path, 8)


def test_a_kernel_is_told_the_size_of_its_team(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_NUM_THREADS", "3")
    lib = tw.build("""
    tir.func @size(%y: !tir.buffer<[100000], i64>) {
      tir.for %i < 100000 parallel {
        %n = tir.index %num_threads
        tir.store %n, %y[%i]
      }
    }""")
    y = tw.tensor(np.zeros(100000, np.int64))
    lib["size"](y)
    assert set(y.numpy()) == {3}


def test_the_code_does_not_depend_on_the_number_of_cores():
    nodes = [node("Conv", "x w", "a", pads=[1] * 4), node("Conv", "a v", "y")]
    weights = {"w": normal(32, 32, 3, 3), "v": normal(64, 32, 1, 1)}
    model = make_model(nodes, {"x": (1, 32, 20, 20)}, weights)
    few, many = (tw.compile(model, f"llvm -num-cores={n}").get_source() for n in (1, 64))
    assert few == many


@pytest.mark.parametrize("threads", [*TEAMS, 1000])
def test_large_tasks_waste_less_than_a_tile_in_each_round(threads):
    for tiles, most in [(1, 4), (28, 7), (345, 4), (1000, 1)]:
        height = _at(teams.tiles_in_a_large_task(tiles, most), threads)
        rounds = sym.ceildiv(sym.ceildiv(tiles, height), threads)
        assert 1 <= height <= most
        assert rounds * height < tiles / threads + rounds


@pytest.mark.parametrize(
    ("images", "threads", "height"),
    [(1, 1, 56), (1, 2, 28), (1, 64, 1), (4, 2, 56), (3, 2, 28), (8, 64, 7), (99, 2, 56)],
)
def test_a_band_is_as_high_as_an_even_share_allows(images, threads, height):
    assert _at(teams.rows_in_a_band(56, images), threads) == height
