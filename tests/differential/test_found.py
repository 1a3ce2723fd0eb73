"""Shrunk forms of random graphs that once failed."""

import numpy as np
import pytest

from tests.frontend.graphs import Graph, f32, i64


def test_attention_with_no_heads():
    g = Graph(13, q=(1, 0, 7, 19), k=(1, 0, 19, 3), v=(1, 0, 3, 4))
    scores = g("Where", np.array([True, False, False]), g("MatMul", "q", "k"), -100.0)
    g("MatMul", g("Softmax", scores), "v")
    g.check()


def test_an_epilogue_with_two_empty_axes():
    g = Graph(x=(3, 2, 1, 1))
    g("Add", g("Slice", "x", i64(1, 1), i64(0, 2), i64(2, 3), i64(-1, 1)), "x")
    g.check()


def test_an_infinite_exponential_is_infinite_inside_a_sum():
    g = Graph(x=f32(np.inf, 1, 100), y=f32(np.inf, 2, 3e38))
    g("Sub", "y", g("Exp", "x"))
    g.check()


def test_a_concatenation_is_joined_in_place_a_second_time():
    """What is remembered of a kernel from one compile must hold for its equal in the next."""
    for op in ("Softmax", "LogSoftmax"):
        g = Graph(x=(96, 96), y=(96, 96))
        g("Concat", g(op, "x"), g("Neg", "y"), axis=1)
        g.check()


@pytest.mark.slow
def test_indices_of_hundreds_of_terms():
    """Strides are products of the padded sizes, which are sums."""
    g = Graph(x=(2, 3, 2, 3, 2), pads=i64(0, 1, -1, 0, 2, 1, 0, 0, -1, 1), y=tuple("abcdefghi"))
    g("Neg", g("Pad", "x", "pads"))
    g("Pad", "y", i64(*[1] * 9, *[0] * 9))
    g.check(g.feed(**dict(zip("abcdefghi", [1, 2] * 5))))
