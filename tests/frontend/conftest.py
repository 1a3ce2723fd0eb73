import pytest

from tests import models


@pytest.fixture(params=["llvm", pytest.param("cuda", marks=[pytest.mark.cuda, pytest.mark.slow])])
def check(request):
    """`Graph.check`, in one test on the CPU and in another on a GPU."""

    def on_gpu(graph, *feeds, tolerance=1e-4):
        model = graph.model()
        lib = graph.compile(target="cuda")
        for feed in feeds or [graph.feed()]:
            models.assert_close(lib.run(feed), models.reference(model, feed), tolerance)
        return lib

    return on_gpu if request.param == "cuda" else lambda graph, *a, **k: graph.check(*a, **k)
