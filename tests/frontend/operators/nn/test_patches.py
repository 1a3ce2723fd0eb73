import numpy as np
import pytest

import tilewright as tw
from tests.frontend.builds import compare, on_each_build
from tests.frontend.graphs import Graph, i64
from tests.models import normal


@on_each_build
def test_columns_to_image(build):
    g = Graph(x=("n", "depth", "blocks"), image=i64(0, 0), block=i64(0, 0), fixed=(2, 36, 20))
    g("Col2Im", "x", "image", "block", strides=[2, 3], dilations=[1, 2], pads=[1, 0, 2, 1])
    g("Col2Im", "fixed", i64(9, 15), i64(3, 4), strides=[2, 3], pads=[0, 1, 0, 0])
    feeds = [
        {
            "x": normal(2, 18, 12),
            "image": i64(7, 9),
            "block": i64(3, 2),
            "fixed": normal(2, 36, 20),
        },
        {"x": normal(1, 2, 3), "image": i64(2, 1), "block": i64(1, 1), "fixed": normal(2, 36, 20)},
    ]
    lib = compare(g, build, *feeds)
    with pytest.raises(tw.Error, match=r"has the shape \[2, 18, 12\], but needs \[2, 18, 15\]"):
        lib.run(feeds[0] | {"image": i64(8, 9)})
    with pytest.raises(tw.Error, match=r"shape \[0, 2\] must be positive"):
        lib.run(feeds[0] | {"block": i64(0, 2)})


@on_each_build
def test_unpooling(build):
    g = Graph(x=("n", 3, "h", 8), shift=i64(0))
    window = {"kernel_shape": [2, 3], "strides": [2, 1], "pads": [0, 1, 0, 1]}
    peaks, places = g("MaxPool", "x", results=2, **window)
    g("MaxUnpool", peaks, g("Add", places, "shift"), **window)
    g("MaxUnpool", peaks, places, g("Shape", "x"), **window)
    lib = compare(g, build, feed := g.feed(n=2, h=6), g.feed(n=1, h=2))
    for shift in (-300, 300):
        with pytest.raises(tw.Error, match="but must be from 0 to 287"):
            lib.run(feed | {"shift": np.array([shift])})
