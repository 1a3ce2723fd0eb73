import numpy as np
import pytest

from tests.frontend.graphs import Graph, fails_and_recovers
from tests.models import normal


def test_conv_padding_forms():
    g, w = Graph(x=(2, 3, 9, 10)), normal(5, 3, 3, 2)
    g("Conv", "x", w, normal(5))
    g("Conv", "x", w, pads=[0, 2, 3, 1], strides=[2, 1])
    g("Conv", "x", w, pads=[2, 1, 2, 1], dilations=[2, 3])
    for mode in ("VALID", "SAME_UPPER", "SAME_LOWER"):
        g("Conv", "x", w, auto_pad=mode, strides=[2, 3])
    g.check()


def test_conv_groups_and_ranks():
    g = Graph(x=(1, 6, 7, 8), line=(2, 4, 17), cube=(1, 2, 5, 4, 6), w=(4, 6, 1, 1))
    g("Conv", "x", normal(4, 3, 3, 3), normal(4), group=2, pads=[1] * 4)
    g("Conv", "x", normal(6, 1, 3, 3), group=6, pads=[1] * 4, strides=[2, 2])
    g("Conv", "x", normal(12, 1, 2, 2), group=6, dilations=[2, 2])
    g("Conv", "x", "w", strides=[2, 2])
    g("Conv", "line", normal(3, 4, 5), pads=[1, 3], strides=[2], dilations=[2])
    g("Conv", "cube", normal(3, 2, 2, 3, 2), pads=[1, 0, 1, 0, 1, 1], strides=[1, 2, 2])
    g.check()


def test_windows_over_open_dimensions():
    g = Graph(19, x=("n", 3, "h", "w"))
    g("Conv", "x", normal(4, 3, 3, 3), auto_pad="SAME_UPPER", strides=[2, 2])
    g("Conv", "x", normal(4, 3, 3, 3), name="valid")
    g("ConvTranspose", "x", normal(3, 2, 3, 3), strides=[2, 2], pads=[1] * 4)
    g("MaxPool", "x", kernel_shape=[2, 3], strides=[2, 2], ceil_mode=1, results=2)
    g("AveragePool", "x", kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4, ceil_mode=1)
    g("GlobalAveragePool", "x")
    lib = g.check(*(g.feed(n=n, h=h, w=w) for n, h, w in [(1, 3, 3), (2, 8, 21), (3, 13, 4)]))
    message = r"Conv node 'valid': the input \[1, 3, 2, 5\] is smaller than the window \[3, 3\]"
    fails_and_recovers(lib, g.feed(n=1, h=4, w=4), message, x=normal(1, 3, 2, 5))


def test_conv_transpose():
    g, w = Graph(x=(2, 4, 5, 6), line=(1, 4, 7), cube=(1, 4, 2, 3, 2)), normal(4, 3, 3, 2)
    g("ConvTranspose", "x", w, normal(3), dilations=[2, 1])
    g("ConvTranspose", "x", w, strides=[2, 3], pads=[1, 0, 2, 1], output_padding=[1, 2])
    g("ConvTranspose", "x", w, normal(6), strides=[3, 2], dilations=[2, 2], group=2)
    g("ConvTranspose", "x", w, strides=[2, 2], output_shape=[10, 11])
    g("ConvTranspose", "x", w, strides=[2, 1], auto_pad="SAME_UPPER")
    g("ConvTranspose", "x", w, strides=[2, 1], auto_pad="SAME_LOWER")
    g("ConvTranspose", "line", normal(4, 1, 4), strides=[2], pads=[1, 1], group=4)
    g("ConvTranspose", "cube", normal(4, 2, 2, 2, 2), strides=[2, 2, 2])
    g.check()


def test_conv_transpose_takes_a_nan_only_where_its_window_reaches():
    x = normal(1, 2, 5, 4)
    x[0, 0, 1, 1], x[0, 1, 4, 3] = np.nan, np.inf
    g = Graph(x=x, w=(2, 3, "k", 2))
    g("ConvTranspose", "x", normal(2, 3, 3, 3), strides=[2, 2])
    g("ConvTranspose", "x", normal(2, 1, 1, 5), strides=[3, 4], dilations=[1, 2], group=2)
    g("ConvTranspose", "x", "w", strides=[2, 3], dilations=[1, 2])
    g.check(g.feed(k=3), g.feed(k=1) | {"x": normal(1, 2, 5, 4)})


def test_pools():
    g = Graph(19, x=(2, 3, 7, 8), line=(1, 2, 11), cube=(1, 2, 4, 5, 3))
    window = {"kernel_shape": [3, 2], "strides": [2, 3]}
    for op in ("MaxPool", "AveragePool"):
        g(op, "x", **window, pads=[1, 0, 2, 1], ceil_mode=1)
        g(op, "x", **window, auto_pad="SAME_LOWER")
        g(op, "x", **window, dilations=[2, 2], pads=[1] * 4)
        g(op, "line", kernel_shape=[4], strides=[2], ceil_mode=1)
        g(op, "cube", kernel_shape=[2, 2, 2])
    g("AveragePool", "x", **window, pads=[1] * 4, count_include_pad=1)
    g("LpPool", "x", **window, p=3)
    for op in ("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"):
        g(op, "x")
    g("LRN", "x", size=3, alpha=0.5)
    g.check()


def test_max_pool_gives_the_first_of_equal_maxima():
    g = Graph(x=np.round(normal(2, 2, 6, 7)) - 1, cube=(1, 2, 3, 4, 5))
    for order in (0, 1):
        g("MaxPool", "x", kernel_shape=[3, 2], pads=[1] * 4, storage_order=order, results=2)
    g("MaxPool", "x", kernel_shape=[2, 2], dilations=[2, 1], strides=[2, 2], ceil_mode=1, results=2)
    g("MaxPool", "cube", kernel_shape=[2, 2, 2], storage_order=1, results=2)
    g.check()


@pytest.mark.parametrize(
    ("op", "weight", "attributes", "message"),
    [
        ("Conv", (2, 4, 3, 3), {}, r"the input has the shape \[1, 3, 5, 5\], but needs \[1, 4,"),
        ("Conv", (2, 3, 3), {}, "does not suit an input of rank 4"),
        ("Conv", (2, 3, 3, 3), {"strides": [0, 1]}, "must be at least 1"),
        ("Conv", (2, 3, 3, 3), {"auto_pad": "SAME"}, "auto_pad='SAME' is not supported"),
        ("ConvTranspose", (3, 1, 2, 2), {"pads": [4] * 4}, "must not be negative"),
        ("ConvTranspose", (3, 1, 2, 2), {"group": 2}, "cannot split 3 channels"),
    ],
)
def test_errors_name_the_node(op, weight, attributes, message):
    g = Graph(x=(1, 3, 5, 5))
    g(op, "x", normal(*weight), name="culprit", **attributes)
    g.refused(f"{op} node 'culprit': .*{message}")
