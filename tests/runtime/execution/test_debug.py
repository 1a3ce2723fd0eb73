import json

import numpy as np
import pytest

import tilewright as tw
from tests.models import assert_close, make_model, node, normal
from tests.runtime import samples


def debugger(lib: tw.Module) -> tw.DebugGraphModule:
    return tw.DebugGraphModule(lib["debug_create"]("default", lib.device))


def test_it_gives_the_same_results_and_times_each_kernel(target: str) -> None:
    lib, feed = samples.network(target=target), {"image": normal(*samples.IMAGE)}
    kernels = [kernel["name"] for kernel in json.loads(lib.get_graph_json())["nodes"]]
    graph = debugger(lib)
    for _ in range(2):
        graph.run(**feed)
    np.testing.assert_array_equal(graph.get_output(0).numpy(), lib.run(feed)[0])
    for steps in (graph.get_steps(), graph.profile(3)):
        assert [step.name for step in steps] == kernels
        assert all(step.seconds > 0 for step in steps)
        assert any("Conv_conv" in name for step in steps for name in step.nodes)


def test_intermediates_survive_the_reuse_of_their_memory(target: str) -> None:
    nodes = [node("Neg", "x", "a"), node("Abs", "a", "b"), node("Sqrt", "b", "c")]
    nodes += [node("Neg", "c", "d")]
    graph = debugger(tw.compile(make_model(nodes, {"x": ("n",)}), target, opt_level=0))
    x = normal(7)
    graph.run(x=x)
    seen = [tensor.numpy() for tensor in graph.get_intermediates().values()]
    assert_close(seen, [-x, abs(x), np.sqrt(abs(x)), -np.sqrt(abs(x))])


def test_only_the_default_executor_exists() -> None:
    with pytest.raises(tw.Error, match="no executor 'other'"):
        samples.arithmetic()["debug_create"]("other", tw.cpu())
