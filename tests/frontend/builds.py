"""Runs a test of a `Graph` on the CPU and, in the slow suite, on the GPU."""

import pytest

from tests import models
from tests.frontend.graphs import Feed, Graph
from tests.guard_pages import guarded
from tilewright import Module

on_each_build = pytest.mark.parametrize(
    "build",
    [
        pytest.param({}, id="cpu"),
        pytest.param({"target": "cuda"}, id="cuda", marks=[pytest.mark.cuda, pytest.mark.slow]),
    ],
)


def run_guarded(lib: Module, feed: Feed) -> list:
    """Run with a guard page before each input, and then with one after it."""
    lib.run({name: guarded(x, at_end=False) for name, x in feed.items()})
    return lib.run({name: guarded(x) for name, x in feed.items()})


def compare(
    g: Graph, build: dict, *feeds: Feed, tolerance: float = 1e-5, reference=models.reference
) -> Module:
    model, lib = g.model(), g.compile(**build)
    for feed in feeds or [g.feed()]:
        results = zip(
            model.graph.output, run_guarded(lib, feed), reference(model, feed), strict=True
        )
        for output, got, want in results:
            try:
                models.assert_close([got], [want], tolerance)
            except AssertionError as error:
                error.add_note(str({name: x.shape for name, x in feed.items()}))
                error.add_note("".join(str(x) for x in g.nodes if output.name in x.output))
                raise
    return lib
