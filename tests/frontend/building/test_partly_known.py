from tests.frontend.graphs import Graph, i64


def test_only_what_data_cannot_change_stays_known(check):
    g = Graph(x=(4, 1, 1), count=("int64", (1,)))
    shape = g("Concat", i64(-1, 3), "count", axis=0)
    g("Expand", "x", g("Where", g("Equal", shape, -1), 1, shape))
    lib = check(g, *(g.feed() | {"count": i64(count)} for count in (5, -1, 0)))
    assert lib.outputs[0].shape[:2] == (4, 3)
