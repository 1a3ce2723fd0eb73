"""Vector loads that must not read all of their lanes."""

import numpy as np
import pytest

from tests.frontend.graphs import Graph
from tests.guard_pages import guarded
from tests.models import check, make_model, node, normal


def test_a_row_that_ends_one_lane_into_the_second_register():
    conv = node("Conv", "x w", "y", pads=[2, 1, 2, 1])
    x = normal(1, 2, 15, 9)
    model = make_model([conv], {"x": x}, {"w": normal(1, 2, 5, 3)})
    check(model, {"x": x}, opt_levels=[3], target="llvm -vector-width=512")


def test_an_open_last_axis_that_may_be_broadcast():
    model = make_model([node("Sub", "x z", "y")], {"x": (3, "n"), "z": (3, "m")})
    lengths = [(37, 37), (1, 37), (37, 1), (1, 1), (0, 1), (5, 5)]
    feeds = ({"x": guarded(normal(3, n)), "z": guarded(normal(3, m, seed=1))} for n, m in lengths)
    check(model, *feeds, opt_levels=[3])


@pytest.mark.parametrize("columns", [19, 23, 29])
def test_a_transpose_whose_last_tile_lacks_some_columns(columns):
    model = make_model([node("Transpose", "x", "y")], {"x": ("n", columns)})
    check(model, *({"x": guarded(normal(n, columns))} for n in (1, 16, 37)), opt_levels=[3])


def test_the_last_vector_of_a_reflected_row_of_open_length():
    pad = node("Pad", "x pads", "y", mode="reflect")
    model = make_model([pad], {"x": (2, "n")}, {"pads": np.array([0, 3, 0, 2])})
    check(model, *({"x": guarded(normal(2, n))} for n in (4, 11, 12, 40)), opt_levels=[3])


def test_a_load_keeps_its_mask_although_its_user_has_the_same_one():
    """With AVX-512, the padded copy read whole vectors, which reach past the end of the input."""
    g = Graph(x=(7, 1, "h", 7))
    g("Conv", g("Add", g("Mul", "x", 0.25), 1.5), normal(1, 1, 3, 3), pads=[1] * 4)
    check(g.model(), {"x": guarded(normal(7, 1, 3, 7))}, opt_levels=[3])
