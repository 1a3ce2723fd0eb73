"""Folded weights go by their names, so unlike ones must not come to share a name."""

import numpy as np

from tests.models import check, make_model, node, normal


def test_a_row_and_a_column_of_a_square_weight_stay_apart() -> None:
    nodes = [
        node("Gather", "w index", "row", axis=0),
        node("Gather", "w index", "column", axis=1),
        node("Add", "x row", "y"),
        node("Add", "x column", "z"),
    ]
    model = make_model(nodes, {"x": (20,)}, {"w": normal(20, 20), "index": 2}, ["y", "z"])
    check(model, {"x": normal(20)})


def test_a_weight_scaled_by_the_dimensions_of_two_open_shapes_stays_apart() -> None:
    def scaled(x: str, result: str) -> list:
        return [
            node("Shape", x, f"{x}_shape"),
            node("Gather", f"{x}_shape axis", f"{x}_depth"),
            node("Cast", f"{x}_depth", f"{x}_scale", to=1),
            node("Mul", f"w {x}_scale", f"{x}_weight"),
            node("Add", f"x {x}_weight", result),
        ]

    inputs, weights = {"a": ("n", 3), "b": ("n", 5), "x": (40,)}, {"w": normal(40), "axis": 1}
    model = make_model([*scaled("a", "y"), *scaled("b", "z")], inputs, weights, ["y", "z"])
    feed = {"a": np.zeros((2, 3), np.float32), "b": np.zeros((2, 5), np.float32), "x": normal(40)}
    check(model, feed)
