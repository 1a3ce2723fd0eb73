from itertools import product

import numpy as np
import pytest

from tests.frontend.builds import compare, on_each_build
from tests.frontend.graphs import Graph, i64


@on_each_build
@pytest.mark.slow
def test_counts_and_weights(build):
    rng = np.random.default_rng(0)
    grams = [rng.permutation([*product(range(-1, 4), repeat=n)])[: 3 * n * n] for n in (1, 2, 3)]
    pool = {
        "pool_int64s": [int(token) for table in grams for token in table.flat],
        "ngram_counts": [0, 3, 27],
        "ngram_indexes": rng.permutation(42).tolist(),
        "weights": rng.uniform(1, 2, 42).tolist(),
    }
    g = Graph(x=("int32", ["n", "tokens"]))
    for x, mode, least, most, skips in (
        ("x", "TF", 1, 3, 2),
        ("x", "IDF", 2, 2, 0),
        (g("Reshape", "x", i64(-1)), "TFIDF", 2, 3, 100),
    ):
        lengths = {"min_gram_length": least, "max_gram_length": most, "max_skip_count": skips}
        g("TfIdfVectorizer", x, mode=mode, **lengths, **pool)
    compare(g, build, *({"x": rng.integers(-2, 5, s, np.int32)} for s in ((3, 60), (2, 2), (1, 1))))
