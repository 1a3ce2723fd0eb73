"""Kernels give the same answers after xDSL's own `cse`, `dce` and loop-invariant code motion."""

from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tests.models import assert_close, make_model, node, normal
from tilewright.compiler import parse_module

TEXT = (Path(__file__).parents[2] / "lit_tests/dialects/tir_effects.mlir").read_text()
STOCK = "cse,tir-licm,cse,dce"


def loads(x, y):
    x[0] *= 2
    y[0] = x[0]
    y[1] += (x[0] + x[1]) * (y[1] % 2)
    y[2] = y[1]


def barrier(x, y):
    y[0] = 2 * x[0]


def same_names(x, y):
    y[:] = np.arange(8) ** 2 + np.arange(8)[::-1]


def dead(x, y):
    y[:] = x


def invariants(x, y):
    for i, j in np.ndindex(2, 4):
        y[j] += (3 * i if i >= 1 else j) + (y[0] if i >= j else 3)


def test_written_kernels_keep_their_meaning():
    lib = tw.compile(parse_module(TEXT), pipeline=lambda passes: [STOCK, *passes])
    for reference in (loads, barrier, same_names, dead, invariants):
        x, y = np.arange(5, 13), np.arange(20, 28)
        tensors = tw.tensor(x.copy()), tw.tensor(y.copy())
        lib[reference.__name__](*tensors)
        reference(x, y)
        np.testing.assert_array_equal([t.numpy() for t in tensors], [x, y], reference.__name__)


@pytest.mark.parametrize("target", ["llvm", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_scheduled_kernels_keep_their_meaning(target):
    x, w = normal(5, 20), normal(20, 19, seed=1)
    nodes = [node("MatMul", "x w", "p"), node("Softmax", "p", "y")]
    model, texts = make_model(nodes, {"x": ("n", 20)}, {"w": w}), {}
    lib = tw.compile(
        model,
        target,
        pipeline=lambda passes: [*passes, STOCK],
        after_pass=lambda name, module: texts.update({name: str(module)}),
    )
    assert texts["dce"] != texts["vm-plan-memory"]
    e = np.exp(x.astype(np.float64) @ w)
    assert_close(lib.run({"x": x}), [(e / e.sum(1, keepdims=True)).astype(np.float32)])
