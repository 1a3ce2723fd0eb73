import numpy as np
import pytest

import tilewright as tw
from tests.frontend.builds import compare, on_each_build, run_guarded
from tests.frontend.graphs import Graph, f32, i64
from tests.models import normal


def regions(count: int, channels: int) -> dict:
    """Some hang over the image's edges, and the last two are empty and far larger than it."""
    rng = np.random.default_rng(count)
    corners = rng.uniform(-6, 24, (count, 2))
    boxes = np.hstack([corners, corners + rng.uniform(0, 20, (count, 2))]).astype("f")
    boxes[-2:] = np.array([[3, 4, 3, 4], [-301, -207, 409, 255]])[:count]
    return {"x": normal(2, channels, 9, 13), "boxes": boxes, "images": rng.integers(0, 2, count)}


def graph(opset: int = 16) -> Graph:
    return Graph(opset, x=(2, "c", 9, 13), boxes=("r", 4), images=("int64", ["r"]))


@on_each_build
def test_align_and_pool(build):
    g, bins = graph(), {"output_height": 3, "output_width": 2, "spatial_scale": 0.5}
    g("RoiAlign", "x", "boxes", "images", **bins)
    g("RoiAlign", "x", "boxes", "images", mode="max", **bins)
    g("RoiAlign", "x", "boxes", "images", sampling_ratio=2, **bins)
    listed = g("Concat", g("Unsqueeze", g("Cast", "images", to=1), i64(1)), "boxes", axis=1)
    g("MaxRoiPool", "x", listed, pooled_shape=[2, 3], spatial_scale=0.5)
    lib = compare(g, build, regions(20, 5), regions(3, 300), regions(0, 5), tolerance=1e-4)

    # No region makes it read outside the image, or take longer than the image's size allows.
    wild = np.resize(f32(np.nan, -1e30, 5, np.inf, 1e30, -np.inf, 2), (7, 4))
    feed = regions(7, 5)
    assert run_guarded(lib, feed | {"boxes": wild})[0].shape == (7, 5, 3, 2)
    with pytest.raises(tw.Error, match="batch index is 2, but must be from 0 to 1"):
        lib.run(feed | {"images": np.full(7, 2)})


@pytest.mark.slow
def test_opset_10_does_not_shift_by_half_a_pixel():
    g = graph(10)
    g("RoiAlign", "x", "boxes", "images", output_height=2, output_width=2)
    compare(g, {}, regions(9, 3), tolerance=1e-4)


def test_the_mean_of_a_large_bin_is_accurate():
    g = Graph(x=np.full((1, 1, 400, 400), 0.1, np.float32))
    g("RoiAlign", "x", f32(1, 1, 398, 398)[None], i64(0))
    np.testing.assert_allclose(g.compile().run(g.feed())[0], 0.1, rtol=2e-5)
