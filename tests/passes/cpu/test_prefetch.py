import platform

import pytest

from tests.frontend.graphs import Graph, i64
from tests.models import normal


def test_the_gaps_between_distant_terms_are_not_fetched():
    """As when a classifier reads the last step of a long sequence."""
    g = Graph(x=(60, 40, 1000))
    g("MatMul", g("Gather", "x", i64(-1).reshape(()), axis=2), normal(40, 32))
    assert g.compile().get_source().count("call void @llvm.prefetch") < 20
    g.check(g.feed())


@pytest.mark.skipif(platform.machine() != "x86_64", reason="The target must be one that can run")
def test_a_large_result_is_right_where_tiles_share_a_panel_and_fetch_their_strips():
    """Every prefetch applies to this target. Rows end inside a cache line."""
    g = Graph(x=("batch", "length", 9))
    g("Softmax", g("MatMul", "x", normal(9, 1100)))
    feeds = [g.feed(batch=batch, length=length) for batch, length in [(1, 1), (3, 67)]]
    g.check(*feeds, target="llvm -mcpu=x86-64 -l2-cache-kb=256")
