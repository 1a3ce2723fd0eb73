"""Graphs, sizes and arguments at the ends of their ranges."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pytest

import tilewright as tw
from tests.models import check, make_model, node, normal


def test_a_chain_of_reflections_does_not_fuse_into_one_enormous_index() -> None:
    nodes = [node("Pad", f"x{n} pads", f"x{n + 1}", mode="reflect") for n in range(24)]
    model = make_model(nodes, {"x0": ("n", 8)}, {"pads": [1, 1, 1, 1]})
    check(model, {"x0": normal(3, 8)}, opt_levels=[3])


def test_a_concat_of_more_inputs_than_a_fusion_takes() -> None:
    nodes = [node("Add", f"x c{n}", f"part{n}") for n in range(40)]
    nodes.append(node("Concat", [f"part{n}" for n in range(40)], "y", axis=1))
    model = make_model(nodes, {"x": ("n", 3)}, {f"c{n}": normal(3, seed=n) for n in range(40)})
    check(model, {"x": normal(2, 3)}, opt_levels=[3])


@pytest.mark.parametrize("shape", [("n", "m"), (1 << 40, "m")])
def test_no_kernel_loops_over_the_rows_of_an_empty_result(shape: tuple[int | str, str]) -> None:
    lib = tw.compile(make_model([node("Softmax", "x", "y")], {"x": shape}))
    (y,) = lib.run({"x": np.zeros((1 << 40, 0), np.float32)})
    assert y.shape == (1 << 40, 0)


def test_a_dimension_beyond_64_bits_is_refused() -> None:
    with pytest.raises(tw.Error, match="input_shapes gives 'x'"):
        tw.compile(
            make_model([node("Relu", "x", "y")], {"x": ("n",)}), input_shapes={"x": [1 << 63]}
        )


@pytest.mark.parametrize("path", [None, 3, "a\0.tar"])
def test_what_cannot_name_a_file_is_refused(path: Any) -> None:
    lib = tw.compile(make_model([node("Relu", "x", "y")], {"x": (2,)}))
    takers: list[Callable[[Any], object]] = [tw.compile, tw.load_module, tw.load_param_dict]
    for take in (*takers, tw.tensor_cache.load, lib.export_library):
        with pytest.raises(tw.Error, match=r"path|null character"):
            take(path)


def test_only_a_dictionary_of_weights_is_saved() -> None:
    weights: Any = [normal(2)]
    with pytest.raises(tw.Error, match="pass a dictionary"):
        tw.save_param_dict(weights)
