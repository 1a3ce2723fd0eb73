"""A kernel's result in the memory of its input."""

import pytest

from tests.frontend.graphs import Graph, instructions, scalar
from tests.models import normal
from tilewright.runtime.program import program


def works_in_place(lib):
    *_, last = instructions(lib, program.Call)
    return len({(x.base, x.offset) for x in last.tensors}) < len(last.tensors)


def logits(width=300):
    g = Graph(x=("n", "m", 8))
    return g, g("MatMul", "x", normal(8, width))


def checked(g):
    return g.check(*(g.feed(n=n, m=m) for n, m in [(1, 1), (3, 50), (0, 2)]))


@pytest.mark.parametrize("width", [5, 300, 5000])
def test_a_softmax_overwrites_its_logits(width):
    g, y = logits(width)
    g("Softmax", g("Softmax", y))
    assert works_in_place(checked(g))


@pytest.mark.parametrize("reader", ["output", "later node"])
def test_but_not_logits_that_are_needed_again(reader):
    g, y = logits()
    weights = g("Softmax", y)
    g.outputs = [weights, y if reader == "output" else g("Mul", y, weights)]
    checked(g)


@pytest.mark.parametrize(("op", "axis"), [("Softmax", 1), ("LogSoftmax", -1)])
def test_nor_does_a_kernel_that_goes_by_columns_or_reads_while_it_writes(op, axis):
    g, y = logits()
    g(op, y, axis=axis)
    assert not works_in_place(checked(g))


def test_nor_one_whose_input_comes_from_outside_its_loop():
    g, y = logits()
    h = g.inner(i=scalar(0), going=scalar(True))
    g("Loop", 3, None, body=h.returning("going", h("Softmax", y)))
    g.check(g.feed(n=2, m=3))
