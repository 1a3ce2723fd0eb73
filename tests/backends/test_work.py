"""Counted operations and accesses, against what the mathematics says."""

import math

import numpy as np
import pytest

import tilewright as tw
from tests.models import make_model, node
from tilewright.backends.work import describe_work
from tilewright.compiler.pipeline import parse_module
from tilewright.dialects import tir
from tilewright.runtime.program import work

TRIANGLE = """
tir.func @triangle(%x: !tir.buffer<[n, n], f64>, %y: !tir.buffer<[n], f64>, %z: !tir.buffer<[n], i32>) {
  tir.for %i < n {
    tir.for %task < (%i + 3) floordiv 4 {
      tir.for %j < min(4, %i - %task * 4) vectorized(4) {
        %v = tir.load %x[%i, %task * 4 + %j]
        %square = arith.mulf %v, %v : f64
        tir.store add %square, %y[%i]
      }
    }
    %late = tir.test (%i >= 5)
    tir.if %late {
      %old = tir.load %z[%i]
      %twice = arith.addi %old, %old : i32
      tir.store %twice, %z[%i]
    }
  }
}
"""  # noqa: E501

PRODUCT = """
tir.func @product(%a: !tir.buffer<[m, k], f32>, %b: !tir.buffer<[k, 32], f32>, %c: !tir.buffer<[m, 32], f32>) {
  tir.block "c" spatial(%i < m, %j < 32) reduce(%r < k) {
    %x = tir.load %a[%i, %r]
    %y = tir.load %b[%r, %j]
    %xy = arith.mulf %x, %y : f32
    tir.store add %xy, %c[%i, %j]
  }
}
"""  # noqa: E501


@pytest.mark.parametrize("n", [0, 1, 5, 6, 37])
def test_dependent_extents_and_branches(n, monkeypatch):
    monkeypatch.setattr(work, "_CHUNK", 7)
    kernel = tir.read_kernel(parse_module(TRIANGLE).ops.first)
    operations, accesses = describe_work(kernel).count([n])
    below, late = n * (n - 1) // 2, max(n - 5, 0)
    assert operations == {"float32": 0, "float64": 2 * below, "integer": late}
    assert accesses == {0: below, 1: below, 2: 2 * late}


def test_a_branch_on_indices_or_data_is_counted_by_its_indices():
    either = """%seen = tir.load %y[%i]
    %odd = arith.cmpf une, %seen, %seen : f64
    %either = arith.ori %late, %odd : i1
    tir.if %either"""
    kernel = tir.read_kernel(parse_module(TRIANGLE.replace("tir.if %late", either)).ops.first)
    assert describe_work(kernel).count([9])[1][2] == 2 * (9 - 5)


def test_a_scheduled_product_counts_its_tails_once():
    lib = tw.build(PRODUCT, "llvm -num-cores=3")
    for m, k in [(1, 1), (7, 13), (50, 301)]:
        shapes = {"a": (m, k), "b": (k, 32), "c": (m, 32)}
        inputs = {
            x.name: np.ones(shape, np.float32) for x, shape in zip(lib.inputs, shapes.values())
        }
        (call,) = lib["time_kernels"](inputs, 0).calls
        # Each block of 256 terms is added to a total.
        assert call.operations["float32"] == (2 * k + math.ceil(k / 256)) * m * 32


@pytest.mark.parametrize("weight", [1, 127])
def test_an_integer_product_counts_alike_on_any_instruction(weight):
    inputs = {"x": np.ones((24, 256), np.uint8)}
    weights = {"w": np.full((256, 64), weight, np.int8)}
    lib = tw.compile(make_model([node("MatMulInteger", "x w", "y")], inputs, weights))
    counted = sum(call.operations["integer"] for call in lib["time_kernels"](inputs, 0).calls)
    assert counted == pytest.approx(2 * 24 * 256 * 64, rel=0.05)


SHARED = """
tir.func @shared(%x: !tir.buffer<[n, n], f32>, %y: !tir.buffer<[n], f32>) {
  tir.for %round < 2 {
    tir.for %i < n parallel {
      tir.for %j < %i + %round {
        %v = tir.load %x[%i, %j]
        tir.store add %v, %y[%i]
      }
    }
  }
  tir.for %band < %num_threads parallel {
    tir.for %row < (n + %num_threads - 1) floordiv %num_threads + 2 {
      %own = tir.alloc : !tir.buffer<[1], f32, local>
      %w = tir.load %x[0, 0]
      tir.store %w, %own[0]
    }
  }
  tir.for %k < 3 {
    %u = tir.load %x[0, 0]
    %zero = arith.constant 0.0 : f32
    %rare = arith.cmpf olt, %u, %zero : f32
    tir.if %rare {
      tir.store add %u, %y[0]
    }
    tir.store %u, %y[0]
  }
}
"""


@pytest.mark.parametrize(
    ("threads", "triangles", "band"),
    [(1, 6 + 10, 6), (2, (1 + 3) + (2 + 4), 4), (64, 3 + 4, 3)],
)
def test_the_busiest_thread_has_whole_turns_with_their_halos(threads, triangles, band):
    counted = describe_work(tir.read_kernel(parse_module(SHARED).ops.first))
    assert counted.busiest([4], threads) == triangles + band + 3


def test_many_turns_are_dealt_out_to_within_one():
    counted = describe_work(tir.read_kernel(parse_module(SHARED).ops.first))
    even = 1000 * 1000 / 2 + 502 + 3
    assert even <= counted.busiest([1000], 2) <= even + 1000
    assert counted.busiest([0], 2) == 0 + 2 + 3
