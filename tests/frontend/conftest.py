from functools import partial

import pytest

from tests import models


def _check(target, graph, *feeds, tolerance=1e-4):
    model, lib = graph.model(), graph.compile(target=target)
    for feed in feeds or [graph.feed()]:
        models.assert_close(lib.run(feed), models.reference(model, feed), tolerance)
    return lib


@pytest.fixture(params=["llvm", pytest.param("cuda", marks=[pytest.mark.cuda, pytest.mark.slow])])
def check(request):
    """Compares a `Graph` with ONNX Runtime, in one test on the CPU and in another on a GPU."""
    return partial(_check, request.param)
