import numpy as np

from tests.frontend.graphs import fails_and_recovers, i64
from tests.frontend.operators.microsoft.graphs import Microsoft
from tests.models import normal


def test_rotary_embedding(check):
    g = Microsoft(x=(2, "s", 24), split=(2, 3, "s", 8), at=("int64", (2, "s")), first=i64(4))
    whole, part = ([f(normal(9, pairs)) for f in (np.cos, np.sin)] for pairs in (4, 2))
    g("RotaryEmbedding", "x", "at", *whole)
    g("RotaryEmbedding", "x", "first", *whole, interleaved=1)
    g("RotaryEmbedding", "split", "at", *whole, interleaved=1)
    g("RotaryEmbedding", "x", "at", *part, num_heads=3, rotary_embedding_dim=4)
    g("RotaryEmbedding", "split", "first", *part, num_heads=3, rotary_embedding_dim=4)
    good = g.feed(s=3) | {"at": i64([8, 0, 2], [1, 1, 5])}
    lib = check(g, good, g.feed(s=1) | {"at": i64([3], [0])})
    fails_and_recovers(lib, good, "position 9 is out of range", first=i64(7))
    fails_and_recovers(lib, good, "position -1 is out of range", at=good["at"] - 1)
