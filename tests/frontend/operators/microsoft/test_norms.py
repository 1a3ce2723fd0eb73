import numpy as np
import pytest

from tests.frontend.graphs import fails_and_recovers, on_both_targets, scalar
from tests.frontend.operators.microsoft.graphs import Microsoft, i32
from tests.frontend.operators.quantized.test_linear import integers, scales
from tests.models import normal

GAMMA, BETA, BIAS = (normal(20, seed=seed) for seed in range(3))


@on_both_targets
def test_skip_and_simplified_norms(check):
    g = Microsoft(x=(2, "s", 20), skip=(2, "s", 20), shared=("s", 20))
    g.outputs = [
        *g("SkipLayerNormalization", "x", "skip", GAMMA, BETA, BIAS, results=4),
        g("SkipLayerNormalization", "x", "shared", GAMMA, epsilon=0.1),
        *g("SkipSimplifiedLayerNormalization", "x", "skip", GAMMA, BIAS, results=4),
        *g("SimplifiedLayerNormalization", "x", GAMMA, epsilon=0.1, domain="", results=2),
    ]
    check(g, g.feed(s=3), g.feed(s=1))


def test_embedding_norm(check):
    g = Microsoft(**dict.fromkeys(("ids", "kinds", "mask"), ("int32", ("b", "s"))))
    g.inputs["at"] = "int32", (1, "s")
    words, places, kinds = (normal(rows, 20) for rows in (11, 4, 2))
    g(
        "EmbedLayerNormalization",
        "ids",
        "kinds",
        words,
        places,
        kinds,
        GAMMA,
        BETA,
        "mask",
        results=3,
    )
    g(
        "EmbedLayerNormalization",
        "ids",
        None,
        words,
        places,
        None,
        GAMMA,
        BETA,
        None,
        "at",
        results=2,
    )
    mask = i32([1, 1, 1], [1, 0, 0])
    good = {
        "ids": i32([3, 10, 0], [7, 1, 1]),
        "kinds": 1 - mask,
        "mask": mask,
        "at": i32([3, 0, 1]),
    }
    lib = check(g, good)
    longer = {name: np.tile(x, 2) for name, x in good.items()}
    fails_and_recovers(lib, good, "index 11 is out of range", ids=good["ids"] + 1)
    fails_and_recovers(lib, good, "6 tokens exceed the 4 places", **longer)


@pytest.mark.slow
def test_quantized_embedding_norm(check):
    g = Microsoft(ids=i32([3, 10, 0], [7, 1, 1]), mask=i32([1, 1, 1], [1, 0, 0]))
    tables = [integers("uint8", *shape, 20) for shape in ([11], [4], [2], [], [])]
    parameters = [*map(scalar, scales(5).tolist()), *map(np.array, integers("uint8", 5))]
    g("QEmbedLayerNormalization", "ids", "mask", *tables, "mask", *parameters, results=2)
    check(g)
