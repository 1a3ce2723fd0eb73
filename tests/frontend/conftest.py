import pytest

from tests import models


@pytest.fixture
def target():
    """`tests.frontend.graphs.on_both_targets` overrides it."""
    return "llvm"


@pytest.fixture
def check(target):
    """Compares a `Graph` with ONNX Runtime, with one compile where `Graph.check` takes two."""

    def compare(graph, *feeds, tolerance=1e-4):
        model, lib = graph.model(), graph.compile(target=target)
        for feed in feeds or [graph.feed()]:
            models.assert_close(lib.run(feed), models.reference(model, feed), tolerance)
        return lib

    return compare
