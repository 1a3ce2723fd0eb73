import numpy as np

from tests.frontend.graphs import Graph
from tests.models import normal


def test_a_kernel_goes_with_its_last_call():
    """Or it would get a function of its own, which fails to compile if it lacks a size."""
    g = Graph(x=(2, 3, "n"))
    halved = g("Conv", "x", normal(4, 3, 3), strides=[2], pads=[1, 1])
    needless = g("GatherElements", halved, g("Cast", g("Sign", halved), to=7), axis=1)
    g("Where", np.array(False), needless, halved)
    assert [x.name for x in g.check(g.feed(n=5)).artifact.program.functions] == ["main"]
