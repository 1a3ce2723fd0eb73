"""Modules keep one copy of equal weights, and only of equal ones."""

import numpy as np

import tilewright as tw
from tests.models import assert_close, make_model, node, normal
from tilewright.tools.shared_weights import with_shared_weights


def test_only_equal_weights_are_shared():
    x, w = normal(4096), normal(4096, seed=1)
    other = w.copy()
    other[1] += 1  # The sample that finds candidates skips this element.
    models = (make_model([node("Add", "x w", "y")], {"x": x}, {"w": y}) for y in (w, w, other))
    first, second, third = (with_shared_weights(tw.compile(model)) for model in models)
    (kept,), (same,), (changed,) = (lib.artifact.weights for lib in (first, second, third))
    assert np.shares_memory(kept, same)
    assert not np.shares_memory(kept, changed)
    del first, kept, same
    assert_close([*second.run({"x": x}), *third.run({"x": x})], [x + w, x + other])
