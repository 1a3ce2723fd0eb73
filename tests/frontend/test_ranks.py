"""Inputs that declare no rank."""

import numpy as np
import pytest

import tilewright as tw
from tests.frontend.graphs import Graph, interpret
from tests.models import assert_close, normal, reference
from tilewright.frontend import import_model


def rankless(g: Graph):
    model = g.model()
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.ClearField("shape")
    del model.graph.value_info[:]
    return model


def functions(model):
    return [op.sym_name.data for op in import_model(model, {}).ops if op.name == "relax.func"]


def test_every_way_to_run_a_library_chooses_by_rank(tmp_path):
    g, weight = Graph(x=(2, 8)), normal(8, 16)
    g("Softmax", g("MatMul", "x", weight), axis=1)
    tw.compile(model := rankless(g)).export_library(tmp_path / "m.tar")
    lib = tw.load_module(tmp_path / "m.tar")
    assert sum(x.nbytes for x in lib.artifact.weights) == weight.nbytes
    executor = tw.GraphModule(lib["default"]())
    for shape in [(3, 8), (2, 3, 8), (1, 2, 1, 3, 8), (3, 8)]:
        want = reference(model, feed := {"x": normal(*shape)})
        assert_close(lib.run(feed), want)
        assert_close(interpret(lib, feed), want)
        executor.set_input(**feed)
        assert executor.get_output_shapes() == [want[0].shape]
        executor.run()
        assert_close([executor.get_output(0).numpy()], want)
    assert lib["time_kernels"]({"x": normal(2, 3, 8)}, 0).calls
    for run in (lib.run, lambda feed: executor.run(**feed)):
        with pytest.raises(tw.Error, match=r"no code for input 'x' of rank 1; .* input_shapes"):
            run({"x": normal(8)})
    feed = {"x": normal(1, 1, 2, 1, 3, 8)}
    six = tw.compile(model, input_shapes={"x": [None] * 6})
    assert_close(six.run(feed), reference(model, feed))


def test_a_model_that_suits_one_rank_has_one_function():
    g = Graph(x=(1, 2, 5, 5))
    g("Conv", "x", normal(3, 2, 3, 3))
    lib = tw.compile(model := rankless(g))
    assert (len(lib.artifact.program.functions), len(lib.inputs[0].shape)) == (1, 4)
    assert_close(lib.run(g.feed()), reference(model, g.feed()))


def test_inputs_need_not_have_equal_ranks():
    g = Graph(image=(1, 2, 5, 5), rows=(2, 3))
    g.outputs = [g("Conv", "image", normal(3, 2, 1, 1)), g("Gemm", "rows", normal(3, 2))]
    assert functions(rankless(g)) == ["main", "main_ranks_4_1"]
    g = Graph(a=(1,), b=(1,))
    g("Add", "a", "b")
    names = functions(rankless(g))
    assert len(names) == 16
    assert {"main_ranks_5_5", "main_ranks_0_0", "main_ranks_2_1"} < set(names)


def test_the_refusal_names_the_furthest_node_and_advises_shapes_only_if_ranks_matter():
    g = Graph(x=(1, 2, 5, 5))
    g("Gemm", g("Conv", "x", normal(3, 2, 3, 3)), normal(3, 3), name="head")
    with pytest.raises(tw.Error, match=r"input_shapes. With 'x' of rank 4, Gemm node 'head'"):
        tw.compile(rankless(g))
    g = Graph(x=np.array(["text"], object))
    g("Identity", "x")
    with pytest.raises(tw.Error, match=r"^input 'x' has the element type STRING.*ort.install"):
        tw.compile(rankless(g))
