"""Vector loads that must not read all of their lanes."""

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
