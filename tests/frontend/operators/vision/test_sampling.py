from itertools import product

import numpy as np
import pytest

from tests.frontend.builds import compare, on_each_build, run_guarded
from tests.frontend.graphs import Graph, i64
from tests.models import normal

PADDINGS = ("zeros", "border", "reflection")
WILD = np.array([np.nan, np.inf, -np.inf, 1e30, -1e30, 3e9], np.float32)


@on_each_build
@pytest.mark.slow
def test_grid_sample_in_every_mode(build):
    g = Graph(20, x=("n", 11, "h", "w"), grid=("n", "p", 5, 2))
    for number, (mode, padding) in enumerate(product(("linear", "nearest", "cubic"), PADDINGS)):
        g("GridSample", "x", "grid", mode=mode, padding_mode=padding, align_corners=number % 2)
    feeds = [g.feed(n=2, h=6, w=9, p=7), g.feed(n=1, h=2, w=3, p=1), g.feed(n=0, h=2, w=2, p=3)]
    lib = compare(g, build, *feeds)
    # Whatever the grid holds, only the image is read, and zeros stay zeros beside an infinity.
    wild = {"x": np.full((1, 11, 1, 2), np.inf, "f"), "grid": np.resize(WILD, (1, 3, 5, 2))}
    assert not np.any(run_guarded(lib, wild)[::3])


@on_each_build
@pytest.mark.slow
def test_volumes_and_affine_grids(build):
    g = Graph(20, x=(2, 3, 4, 5, 6), theta=(2, 3, 4), size=i64(2, 3, 3, 2, 7), flat=(2, 2, 3))
    grid = g("AffineGrid", "theta", "size")
    g("GridSample", "x", grid, padding_mode="reflection")
    g("AffineGrid", "flat", i64(2, 1, 5, 9), align_corners=1)
    compare(g, build)


@on_each_build
def test_deformable_convolution(build):
    g = Graph(19, x=("n", 12, "h", 7), offsets=("n", 36, "p", 4), mask=("n", 18, "p", 4))
    window = {"strides": [1, 2], "dilations": [2, 1], "pads": [1, 0, 2, 1], "offset_group": 3}
    g("DeformConv", "x", normal(4, 6, 3, 2), "offsets", normal(4), "mask", group=2, **window)
    g("DeformConv", "x", normal(5, 12, 3, 2), "offsets", **window)
    lib = compare(g, build, g.feed(n=2, h=6, p=5), g.feed(n=1, h=2, p=1))
    wild = g.feed(n=1, h=2, p=1) | {"offsets": np.resize(WILD, (1, 36, 1, 4))}
    assert not run_guarded(lib, wild)[1].any()


def test_no_offsets_make_a_plain_convolution_in_any_rank():
    g = Graph(19, x=(1, 2, 4, 5, 3))
    w = normal(3, 2, 2, 3, 2)
    g("DeformConv", "x", w, np.zeros((1, 36, 3, 3, 2), "f")), g("Conv", "x", w)
    np.testing.assert_allclose(*g.compile().run(g.feed()), atol=1e-5)


def test_refusals():
    g = Graph(20, x=(1, 1, 0, 2), grid=(1, 1, 1, 2))
    g("GridSample", "x", "grid")
    g.refused(r"the image \[1, 1, 0, 2\] is empty")
    g = Graph(20, x=(1, 1, 2, 2), grid=(1, 1, 1, 3))
    g("GridSample", "x", "grid")
    g.refused(r"the grid has the shape \[1, 1, 1, 3\], but needs \[1, 1, 1, 2\]")
