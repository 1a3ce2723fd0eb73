"""The estimate by which the pool decides how many threads a parallel loop gets."""

import pytest

from tilewright.backends.llvm.effort import effort_of_a_turn
from tilewright.compiler.pipeline import parse_module
from tilewright.dialects.tir.function import read_kernel


def row(length):
    return f"tir.for %j < {length} {{ %v = tir.load %x[%j]  tir.store %v, %y[%i, %j] }}"


def effort(body):
    buffers = "%x: !tir.buffer<[1000], f32>, %y: !tir.buffer<[1000, 1000], f32>"
    text = f"tir.func @f({buffers}) {{ tir.for %i < 1000 parallel {{ {body} }} }}"
    (function,) = parse_module(text).ops
    (loop,) = read_kernel(function).body
    return effort_of_a_turn(loop)


@pytest.mark.parametrize(
    ("length", "typical"), [("%i", 500), ("(%i + 3) floordiv 4", 125), ("min(8, 1000 - %i)", 8)]
)
def test_a_loop_whose_length_varies_counts_with_a_typical_one(length, typical):
    assert effort(row(length)) == effort(row(typical)) > 0


def test_a_branch_counts_as_its_longer_arm():
    branch = f"%c = tir.test (%i >= 999)  tir.if %c {{ {row(1)} }} else {{ {row(900)} }}"
    assert effort(branch) == effort(row(900))
