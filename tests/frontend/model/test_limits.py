from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import tilewright as tw
from benchmarks.long_graphs import FEED_SHAPE, FORMS
from tests.frontend.graphs import Graph, f32, i64, scalar
from tests.models import assert_close, check, make_model, node, normal, reference
from tilewright.dialects.relax import folding
from tilewright.frontend import import_model
from tilewright.frontend.model import limits


def nested_ifs(depth: int) -> onnx.ModelProto:
    model = make_model([node("Neg", "x", "y")], {"x": (2,), "c": ("bool", ())})
    inner = model.graph.node[0]
    for level in range(depth):
        inner.CopyFrom(node("If", "c", list(inner.output)))
        for name in ("else_branch", "then_branch"):
            graph = inner.attribute.add(name=name, type=onnx.AttributeProto.GRAPH).g
            graph.name = graph.output.add(name=f"{name}{level}").name
            graph.node.append(node("Neg" if name == "then_branch" else "Abs", "x", graph.name))
        inner = graph.node[0]
    return model


def calling(*bodies: list[int]) -> onnx.ModelProto:
    """Calls function 0. Each function applies those of the listed numbers in turn, and Neg."""
    model = make_model([node("Neg", "x", "y")], {"x": (2,)})
    model.graph.node[0].CopyFrom(node("F0", "x", "y", domain="local"))
    model.opset_import.append(helper.make_opsetid("local", 1))
    for number, body in enumerate(bodies):
        nodes = [node(f"F{k}", f"v{n}", f"v{n + 1}", domain="local") for n, k in enumerate(body)]
        nodes.append(node("Neg", f"v{len(body)}", "out"))
        model.functions.append(
            helper.make_function("local", f"F{number}", ["v0"], ["out"], nodes, model.opset_import)
        )
    return model


def test_subgraphs_nest_up_to_the_limit():
    lib = tw.compile(nested_ifs(limits.MOST_DEPTH).SerializeToString())
    for flag, want in ((True, [-1, 2]), (False, [1, 2])):
        assert lib.run({"x": f32(1, -2), "c": scalar(flag)})[0].tolist() == want
    for depth in (limits.MOST_DEPTH + 1, 2000):
        with pytest.raises(tw.Error, match="more than 30 deep, at If node"):
            tw.compile(nested_ifs(depth))


def test_functions_nest_up_to_the_limit():
    deepest = [[n] for n in range(1, limits.MOST_DEPTH)]
    assert tw.compile(calling(*deepest, [])).run({"x": f32(1, -2)})[0].tolist() == [1, -2]
    with pytest.raises(tw.Error, match="more than 30 deep, at F30 node"):
        tw.compile(calling(*deepest, [30], []))
    with pytest.raises(tw.Error, match="more than 30 deep"):  # Each is first met near the top.
        tw.compile(calling(list(range(40, 0, -1)), *([n + 1] for n in range(1, 40)), []))


@pytest.mark.parametrize("bodies", [[[0]], [[1], [2], [1]]])
def test_a_function_that_calls_itself(bodies):
    with pytest.raises(tw.Error, match=r"the function 'F\d' of the model calls itself"):
        tw.compile(calling(*bodies))


def test_nodes_are_counted_before_functions_are_inlined():
    with pytest.raises(tw.Error, match="more than 1,000,000 nodes"):
        tw.compile(calling(*([n] * 10 for n in range(1, 20)), []))


def test_rank():
    shape = (*[1] * (limits.MOST_AXES - 2), 2, 3)
    g = Graph(x=shape)
    y = g("Transpose", "x")
    assert_close(g.compile().run(g.feed()), [g.feed()["x"].T])
    g("Unsqueeze", y, i64(0))
    g.refused("Unsqueeze node .* has 33 axes, but at most 32")
    g.inputs["x"] = (1, *shape)
    g.refused("input 'x' has 33 axes")


def test_a_shape_whose_size_would_overflow():
    g = Graph(x=(4, 4))
    g("Tile", "x", i64(1 << 40, 1 << 40))
    g.refused(r"Tile node .* more than 2\^48 elements")


def weight_bytes(lib: tw.Module) -> int:
    return sum(weight.nbytes for weight in lib.artifact.weights)


def test_a_huge_constant_is_left_unfolded():
    g = Graph(x=(1,))
    g("Add", "x", g("Range", scalar(0.0), scalar(4e6), scalar(1.0)))
    lib = g.compile()
    assert weight_bytes(lib) < 100
    assert_close(lib.run({"x": f32(1)}), [np.arange(1, 4e6 + 1, dtype=np.float32)], tolerance=0)


def test_a_constant_larger_than_memory_fails_only_when_it_is_needed():
    g = Graph(x=(1,))
    g("Add", "x", g("ConstantOfShape", i64(1 << 23, 1 << 23)))
    lib = g.compile()
    with pytest.raises(tw.Error, match="281474976710656 bytes"):
        lib.run({"x": f32(1)})


def test_folding_stops_in_a_chain_that_doubles_a_constant(monkeypatch):
    monkeypatch.setattr(folding, "_LARGE_BYTES", 1 << 16)
    g, x = Graph(x=(1,)), normal(64)
    for _ in range(12):
        x = g("Concat", x, x, axis=0)
    g("Add", "x", x)
    assert weight_bytes(g.check()) == 1 << 16


def test_a_dimension_does_not_double_with_each_node():
    g, x = Graph(x=("n", 2)), "x"
    for _ in range(16):
        x = g("Concat", g("Slice", x, i64(2), i64(1 << 40)), "x", axis=0)
    size = g("Shape", x, end=1)
    for _ in range(24):
        size = g("Abs", g("Sub", size, i64(3)))
    g.outputs = [g("Add", x, g("Neg", g("Neg", x))), g("Expand", f32(1), size)]
    check(g.model(), *(g.feed(n=n) for n in (0, 1, 9)), opt_levels=[3])


@pytest.mark.slow
def test_a_concat_of_more_parts_than_a_kernel_takes():
    g = Graph(x=(2, "n"), y=(2, 1))
    g("Concat", *["x", "y", "x", "x"] * 33, axis=1)
    check(g.model(), g.feed(n=3), opt_levels=[3])


def test_a_host_program_of_many_steps():
    g = Graph(x=("n", 2))
    for _ in range(150):
        g("Add", g("Concat", "x", "x", axis=0), normal(2, seed=len(g.nodes)))
    lib = g.compile()
    for feed in (g.feed(n=0), g.feed(n=3)):
        assert_close(lib.run(feed), reference(g.model(), feed))


def test_a_vector_too_long_for_llvm():
    text = """tir.func @copy(%x: !tir.buffer<[n], f32>, %y: !tir.buffer<[n], f32>) {
      tir.for %lane < min(n, 70000) vectorized(70000) {
        %v = tir.load %x[%lane]
        tir.store %v, %y[%lane]
      }
    }"""
    with pytest.raises(tw.Error, match="more than 1024 lanes"):
        tw.build(text)


def test_a_compile_that_runs_out_of_memory():
    model = make_model([node("Add", "x w", "y")], {"x": (1,)})
    parts = numpy_helper.from_array(f32(1), "w"), numpy_helper.from_array(i64(0))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [1 << 48]))
    with pytest.raises(tw.Error, match="not enough memory to compile"):
        tw.compile(model)


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_the_forms_of_long_graph_give_the_right_answer(form):
    model, feed = FORMS[form](40), {"x": normal(*FEED_SHAPE)}
    assert_close(tw.compile(model).run(feed), reference(model, feed))


def test_a_long_graph_in_reverse_order_needs_no_recursion():
    nodes = [node("Neg", f"x{n}", f"x{n + 1}") for n in reversed(range(3000))]
    module = import_model(make_model(nodes, {"x0": (2,)}, outputs=["x3000"]), {})
    assert sum(op.name == "relax.neg" for op in module.walk()) == 3000


def test_the_limits_are_the_documented_ones():
    text = (Path(__file__).parents[3] / "docs" / "models.md").read_text()
    for limit in (limits.MOST_NODES, limits.MOST_DEPTH, limits.MOST_AXES):
        assert f"| {limit:,} |" in text
