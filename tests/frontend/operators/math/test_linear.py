import numpy as np
import pytest

from tests.frontend.graphs import Graph, fails_and_recovers
from tests.models import assert_close, normal


def test_matmul_ranks_and_types():
    whole = (normal(3, 5) * 9).astype("int32")
    g = Graph(v=(5,), m=(3, 5), stack=(2, 1, 5, 7), whole=whole, wide=whole.astype("float64"))
    g("MatMul", "v", "v")
    g("MatMul", "m", "v")
    g("MatMul", "v", "stack")
    g("MatMul", normal(4, 3, 5), "stack")
    g("MatMul", "stack", normal(7, 19))
    g("MatMul", "whole", whole.T)
    g("MatMul", "wide", g("Transpose", "wide"))
    g.check()


def test_gemm():
    g = Graph(a=(3, 5), c=(3, 1))
    g("Gemm", "a", normal(5, 7))
    g("Gemm", "a", normal(7, 5), normal(7), transB=1)
    g("Gemm", normal(5, 3), "a", "c", transA=1, transB=1, alpha=0.5, beta=-2.0)
    g.check()


def test_gemm_of_any_rank():
    g, b, c = Graph(29, a=(2, 5, 3), v=(5,)), normal(5, 7), normal(7)
    g("Gemm", "a", b, c, transA=1)
    g("Gemm", "v", b, transA=1)
    a, v = g.feed().values()
    assert_close(g.compile().run(g.feed()), [a.swapaxes(1, 2) @ b + c, v @ b])


def test_gemm_scales_integers_by_a_fraction():
    x = np.array([[2, 4], [6, 8]])
    g = Graph(x=x)
    g("Gemm", "x", "x", alpha=0.5)
    assert_close(g.compile().run(g.feed()), [x @ x // 2])


def test_open_dimensions_may_be_empty_or_broadcast():
    g = Graph(a=("p", "m", "k"), b=("q", "j", "n"))
    g("MatMul", "a", "b", name="product")
    sizes = [(2, 2, 3, 4, 5), (1, 3, 1, 9, 17), (3, 1, 7, 0, 2), (2, 2, 0, 3, 2)]
    feeds = [g.feed(p=p, q=q, m=m, k=k, j=k, n=n) for p, q, m, k, n in sizes]
    message = r"MatMul node 'product': the right operand has the shape \[2, 3, 5\], but needs"
    fails_and_recovers(g.check(*feeds), feeds[0], message, b=normal(2, 3, 5))


def test_einsum():
    g = Graph(m=(3, 4), square=(4, 4), q=("n", 2, 3, 4), v=(4,), thin=(1, 2, 5, 4))
    g("Einsum", "m", equation="ji")
    g("Einsum", "m", equation="ij -> j")
    g("Einsum", "square", equation="ii->i")
    g("Einsum", "square", equation="ii")
    g("Einsum", "v", "v", equation="i,j->ji")
    g("Einsum", "m", "square", "v", equation="ij,jk,k->i")
    g("Einsum", "q", "q", equation="bhid,bhjd->bijh")
    g("Einsum", "q", "thin", equation="...id,...jd->...ij")
    g("Einsum", "q", "m", equation="...ij,ij")
    g("Einsum", "q", "square", equation="abcd,de->ea")
    g.check(g.feed(n=1), g.feed(n=3))


@pytest.mark.parametrize(
    ("equation", "message"),
    [
        ("ij->i", "1 terms for 2 inputs"),
        ("ijk,ij", "does not suit an input of rank 2"),
        ("i1,ij", "not a valid term"),
        ("ij,jk", "cannot broadcast"),
        ("ij,ij->k", "no input has"),
    ],
)
def test_bad_equations(equation, message):
    g = Graph(x=(2, 3))
    g("Einsum", "x", "x", equation=equation, name="culprit")
    g.refused(f"Einsum node 'culprit': .*{message}")


def test_before_opset_29_gemm_takes_a_squeezed_batch_of_one_as_a_row():
    g = Graph(x=("n", 3, 1))
    g("Gemm", g("Squeeze", "x"), normal(4, 3), normal(4), transB=1)
    g.check(g.feed(n=1), g.feed(n=2))


@pytest.mark.parametrize("shape", [(), (1, 2, 2, 3)])
def test_before_opset_29_gemm_takes_only_matrices(shape):
    g = Graph(28, x=shape)
    g("Gemm", "x", normal(3, 4))
    g.refused("before opset 29, the left operand must have rank 2")
