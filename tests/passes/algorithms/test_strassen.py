"""Strassen's algorithm against NumPy in float64."""

import numpy as np
import pytest

import tilewright as tw
from tests.frontend.graphs import kernels
from tests.guard_pages import guarded
from tests.models import assert_close, make_model, node, normal


def _layer(shape, columns):
    weights = {"w": normal(shape[-1], columns), "b": normal(columns)}
    nodes = [node("MatMul", "x w", "sums"), node("Add", "sums b", "y")]
    return make_model(nodes, {"x": shape}, weights), weights


def _is_used(lib):
    return any("strassen" in name for name in kernels(lib))


@pytest.mark.parametrize(
    ("shape", "columns", "bits"),
    [(("n", 197, 640), 736, 512), ((3, 90, 656), 688, 128), ((3, 345, 384), 400, 256)],
)
def test_seven_products_keep_the_meaning(shape, columns, bits):
    model, weights = _layer(shape, columns)
    lib = tw.compile(model, f"llvm -strassen=on -vector-width={bits} -l2-cache-kb=512")
    assert _is_used(lib)
    x = normal(3, *shape[1:])
    want = (x.astype(np.float64) @ weights["w"] + weights["b"]).astype(np.float32)
    assert_close(lib.run({"x": guarded(x, True)}), [want], 2e-6)
    x[1, -1, 0] = x[1, 2, 0] = np.nan
    spoiled = np.isnan(lib.run({"x": x})[0])
    assert spoiled[1, [2, -1]].all()
    assert not spoiled[[0, 2]].any()
    assert spoiled.any(axis=2).sum() <= 4


@pytest.mark.parametrize(
    ("shape", "target"),
    [((200, 640), "llvm"), ((16, 640), "llvm -strassen=on"), (("n", 640), "llvm -strassen=on")],
)
def test_it_has_to_be_asked_for_and_needs_many_rows(shape, target):
    assert not _is_used(tw.compile(_layer(shape, 640)[0], target))


def test_its_result_may_be_joined_in_place():
    w, x = normal(640, 640), normal(200, 640)
    nodes = [node("MatMul", "x w", "sums"), node("Concat", "x sums", "y", axis=1)]
    lib = tw.compile(make_model(nodes, {"x": x.shape}, {"w": w}), "llvm -strassen=on")
    assert _is_used(lib)
    assert len(kernels(lib)) == 1
    want = np.concatenate([x, x.astype(np.float64) @ w], axis=1).astype(np.float32)
    assert_close(lib.run({"x": x}), [want], 2e-6)


@pytest.mark.parametrize("poison", [1e6, np.nan])
def test_by_default_a_row_does_not_reach_its_neighbour(poison):
    lib, x = tw.compile(_layer((128, 768), 768)[0]), normal(128, 768)
    (clean,) = lib.run({"x": x})
    x[0, 5] = poison
    np.testing.assert_array_equal(lib.run({"x": x})[0][1:], clean[1:])
