import numpy as np
import pytest

import tilewright as tw
from tests.models import normal
from tilewright.llm.sampling import Sampler

LOGITS = normal(403, scale=2)
DRAWS = 2000


class Evenly:
    """Draws that cover 0 to 1 evenly, so each token's share of them is its probability."""

    def __init__(self):
        self.random = iter((np.arange(DRAWS) + 0.5) / DRAWS).__next__


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"),
    [(1, 0, 1), (0.5, 5, 1), (2, 0, 0.6), (3, 10, 0.7), (1, 99, 0), (1e-40, 0, 1)],
)
def test_tokens_are_drawn_with_their_probabilities(temperature, top_k, top_p):
    order = np.argsort(-LOGITS)[: top_k or None]
    shares = np.exp((LOGITS[order].astype(np.float64) - LOGITS.max()) / temperature)
    before = (shares.cumsum() - shares) / shares.sum()
    shares[1:][before[1:] >= top_p] = 0
    want = np.bincount(order, shares / shares.sum(), len(LOGITS))
    sampler = Sampler(temperature, top_k, top_p, 1, Evenly())
    got = np.bincount([sampler.choose(LOGITS, ()) for _ in range(DRAWS)], None, len(LOGITS))
    np.testing.assert_allclose(got / DRAWS, want, atol=1.01 / DRAWS)


def test_the_penalty_lowers_logits_of_either_sign():
    sampler = Sampler(0, 0, 1, 2, Evenly())
    assert sampler.choose(np.float32([3, 2, 1]), {0}) == 1
    assert sampler.choose(np.float32([-2, -3, -5]), {0}) == 1


def test_nan_is_an_error():
    with pytest.raises(tw.Error, match="the logit nan"):
        Sampler(0, 0, 1, 1, Evenly()).choose(np.float32([1, np.nan]), ())
