"""Indices have 32 bits only where no term of one can overflow."""

import re

import numpy as np
import pytest

import tilewright as tw
from tests.models import make_model, node, normal
from tilewright.dialects import symbolic as sym
from tilewright.dialects.tir import Buffer, For, Store, expr
from tilewright.dialects.tir.index_width import fits_32_bits

I, N, M = map(sym.var, ("%i", "n", "m"))  # noqa: E741


def filling(size, index):
    store = Store(Buffer("out", "float32", (size,)), (index,), expr.const(0, "float32"))
    return For("%i", size, "blocks", (store,), 1)


def transposing(side):
    return filling(side * side, I % side * side + I // side)


def test_terms_count_even_if_they_cancel():
    assert fits_32_bits(transposing(512)) == 0
    assert fits_32_bits(transposing(2048)) < 0


def test_open_sizes_give_a_condition():
    condition = fits_32_bits(filling(N * M * 64, I))
    assert sym.substitute(condition, {"n": 1, "m": 1 << 23}) >= 0
    assert sym.substitute(condition, {"n": 1 << 13, "m": 1 << 12}) < 0


def test_a_branch_may_settle_the_condition():
    launch = filling(N * M * 64, I)
    assert fits_32_bits(launch, [N * M - 1, 1000 - N * M]) == 0
    assert fits_32_bits(launch, [N * M - 1, (1 << 25) - N * M]) != 0
    assert fits_32_bits(launch, [N - 1, 1000 - N]) != 0


@pytest.mark.cuda
def test_a_lane_times_a_huge_stride_has_64_bits():
    """No tensor has 2 ** 30 elements, but a warp reads `t` at up to 62 times a row's length."""
    rows = 36_000_000
    nodes = [node("MatMul", "x w", "y"), node("Transpose", "t", "u"), node("Add", "y u", "z")]
    model = make_model(nodes, {"x": (rows, 8), "t": (8, rows)}, {"w": normal(8, 8)})
    source = tw.compile(model, "cuda").get_source()
    assert f"lane_ * {2 * rows}" in source
    assert re.findall(r"const (.*) lane_ = ", source) == ["long long"]


@pytest.mark.cuda
def test_a_large_transpose_with_open_and_fixed_sizes():
    x = normal(2048, 2048)
    nodes = [node("Transpose", "fixed", "y"), node("Transpose", "open", "z")]
    model = make_model(nodes, {"fixed": x, "open": ("n", "m")}, outputs=["y", "z"])
    for result in tw.compile(model, "cuda").run({"fixed": x, "open": x}):
        np.testing.assert_array_equal(result, x.T)
