"""Bare tir functions, which write to their arguments."""

from functools import cache

import numpy as np
import pytest

import tilewright as tw
from tests.runtime import samples

SOURCE = """
tir.func @double(%source: !tir.buffer<[n], f32>, %target: !tir.buffer<[n], f32>) {
  tir.block "target" spatial(%i < n) {
    %x = tir.load %source[%i]
    %y = arith.addf %x, %x : f32
    tir.store %y, %target[%i]
  }
}
tir.func @count(%a: !tir.buffer<[n], i64>) {
  tir.for %i < n - 1 {
    %x = tir.load %a[%i]
    %one = arith.constant 1 : i64
    %y = arith.addi %x, %one : i64
    tir.store %y, %a[%i + 1]
  }
}
"""


@cache
def built() -> tw.Module:
    return tw.build(SOURCE)


@pytest.mark.parametrize("length", [0, 1, 100_003])
def test_a_function_writes_to_the_callers_tensor(length: int) -> None:
    source, target = np.arange(length, dtype="float32")[::-1], tw.empty(length)
    assert built()["double"](source, target) == ()
    np.testing.assert_array_equal(target.numpy(), 2 * source)


def test_a_loop_that_reads_what_it_wrote_stays_in_order() -> None:
    counts = np.zeros(100_003, "int64")
    built()["count"](counts)
    np.testing.assert_array_equal(counts, np.arange(counts.size))


def test_a_function_is_found_through_an_import() -> None:
    host, counts = tw.Module.from_artifact(samples.arithmetic().artifact), tw.tensor([5, 0, 0])
    host.import_module(built())
    host.get_function("count", query_imports=True)(counts)
    assert counts.numpy().tolist() == [5, 6, 7]


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (lambda block: block[3:7], "is written to, but overlaps argument"),
        (lambda block: block[4::2], "is used in place, so it must be contiguous"),
        (lambda block: np.broadcast_to(block[4:8], 4), "is read-only"),
        (lambda block: block[4:8].tolist(), "cannot share the memory"),
        (lambda block: block[4:9], "dimension 'n' is 4 in .* but 5 in"),
    ],
)
def test_a_target_that_cannot_be_written_in_place_is_refused(target, message: str) -> None:
    block = np.ones(12, "float32")
    with pytest.raises(tw.Error, match=message):
        built()["double"](block[:4], target(block))
    assert (block == 1).all()


def test_run_needs_a_main_function() -> None:
    with pytest.raises(tw.Error, match="no function 'main'; call one of 'double', 'count'"):
        built().run({})
