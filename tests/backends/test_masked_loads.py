"""Padded reads whose vectors take more than one register."""

from tests.models import check, make_model, node, normal


def test_a_row_that_ends_one_lane_into_the_second_register():
    conv = node("Conv", "x w", "y", pads=[2, 1, 2, 1])
    x = normal(1, 2, 15, 9)
    model = make_model([conv], {"x": x}, {"w": normal(1, 2, 5, 3)})
    check(model, {"x": x}, opt_levels=[3], target="llvm -vector-width=512")
