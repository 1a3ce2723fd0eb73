"""Products with few columns, at sizes that neither the tiles nor the vectors divide."""

import numpy as np
import pytest

from tests.frontend.graphs import Graph
from tests.models import assert_close, normal, reference


@pytest.mark.parametrize(
    ("shape", "weight", "options"),
    [
        (("n", 33, "h", 11), (1, 33, 3, 3), {"pads": [1, 1, 1, 1]}),
        ((1, 20, 9, "h"), (3, 20, 2, 5), {"pads": [0, 2, 1, 2], "strides": [2, 1]}),
        ((2, 45, "h"), (2, 45, 3), {"dilations": [2]}),
        ((1, 1, 300), (1, 1, 70), {"strides": [2], "pads": [9, 0]}),
        ((1, 700, 4, 5), (1, 700, 4, 5), {"pads": [1, 1, 1, 1]}),
    ],
)
def test_a_convolution_to_few_channels(shape, weight, options):
    g = Graph(x=shape)
    g("Sigmoid", g("Conv", "x", normal(*weight, scale=0.02), normal(weight[0]), **options))
    lib = g.compile()
    for feed in (g.feed(n=2, h=23), g.feed(n=1, h=5)):
        feed["x"].flat[feed["x"].size // 7] = np.nan  # It must reach only its own windows.
        assert_close(lib.run(feed), reference(g.model(), feed))


@pytest.mark.parametrize("columns", [1, 4])
def test_a_matrix_product_with_few_columns(columns):
    g = Graph(x=("n", 131))
    g("MatMul", "x", normal(131, columns))
    g.check(*(g.feed(n=n) for n in (0, 1, 37, 1000)))


def test_padded_copies_that_are_moved_or_transposed():
    """One is made inside its reader's loop, and the other has the same shape when transposed."""
    g = Graph(line=(12, 4, "n"), image=(3, 3, 17, 3))
    g("Conv", "line", normal(1, 4, 2), pads=[1, 1])
    g("Conv", "image", normal(3, 3, 4, 2), pads=[0, 0, 2, 0])
    g.check(g.feed(n=9))
