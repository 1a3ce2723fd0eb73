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
    lib = tw.compile(model, f"llvm -vector-width={bits} -num-cores=2 -l2-cache-kb=512")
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
    [((200, 640), "llvm -strassen=off"), ((16, 640), "llvm"), (("n", 640), "llvm")],
)
def test_it_can_be_turned_off_and_needs_many_rows(shape, target):
    assert not _is_used(tw.compile(_layer(shape, 640)[0], target))


def test_its_result_may_be_joined_in_place():
    w, x = normal(640, 640), normal(200, 640)
    nodes = [node("MatMul", "x w", "sums"), node("Concat", "x sums", "y", axis=1)]
    lib = tw.compile(make_model(nodes, {"x": x.shape}, {"w": w}))
    assert _is_used(lib)
    assert len(kernels(lib)) == 1
    want = np.concatenate([x, x.astype(np.float64) @ w], axis=1).astype(np.float32)
    assert_close(lib.run({"x": x}), [want], 2e-6)
