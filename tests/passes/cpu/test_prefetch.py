from tests.frontend.graphs import Graph, i64
from tests.models import normal


def test_the_gaps_between_distant_terms_are_not_fetched():
    """As when a classifier reads the last step of a long sequence."""
    g = Graph(x=(60, 40, 1000))
    g("MatMul", g("Gather", "x", i64(-1).reshape(()), axis=2), normal(40, 32))
    assert g.compile().get_source().count("call void @llvm.prefetch") < 20
    g.check(g.feed())
