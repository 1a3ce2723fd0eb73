"""Function bodies: those of ONNX's own operators, and those that a model brings."""

import numpy as np
import onnx
import pytest

import tilewright as tw
from tests.frontend.graphs import Graph, i64
from tests.models import assert_close, check, make_model, node, normal
from tilewright.frontend.functions import EXPANDED


@pytest.mark.parametrize("opset", [9, 12, 21])
def test_each_opset_has_its_own_body(opset):
    g = Graph(opset, x=("n", 3, 2, 5), labels=("int64", ["n", 2, 5]))
    g("Shrink", "x", bias=0.25)
    g("MeanVarianceNormalization", "x")
    g("MeanVarianceNormalization", "x", axes=[1, 3])
    if opset >= 12:
        g("NegativeLogLikelihoodLoss", "x", "labels", normal(3) ** 2, ignore_index=1)
        g("SoftmaxCrossEntropyLoss", "x", "labels", reduction="none", results=2)
    if opset >= 18:
        g("CenterCropPad", "x", i64(5, 2), axes=[0, -1])
    labels = np.random.default_rng(0).integers(3, size=(8, 2, 5))
    check(
        g.model(),
        *({"x": normal(n, 3, 2, 5), "labels": labels[:n]} for n in (2, 8)),
        opt_levels=[3],
    )


def test_every_listed_operator_has_a_body_in_each_of_its_versions():
    schemas = [x for x in onnx.defs.get_all_schemas_with_history() if x.name in EXPANDED]
    assert {x.name for x in schemas} == set(EXPANDED)
    assert all(x.has_function or x.has_context_dependent_function for x in schemas)


def test_errors_name_the_node_that_was_expanded():
    g = Graph(x=(2, 3), labels=i64(0, 2))
    g("NegativeLogLikelihoodLoss", "x", "labels", name="loss")
    with pytest.raises(tw.Error, match="'loss/NegativeLogLikelihoodLoss': index 3 is out of range"):
        g.compile().run({"x": normal(2, 3), "labels": i64(0, 3)})


@pytest.mark.parametrize(
    ("opset", "op", "count", "attributes", "message"),
    [
        (18, "Shrink", 2, {}, "it cannot have 2 inputs"),
        (18, "CenterCropPad", 1, {}, "it cannot have 1 inputs"),
        (18, "SwiGLU", 2, {}, "the operator is newer than the model's opset, 18"),
        (29, "Pack", 1, {"bits": 3}, "unsupported type: tensor.float."),
        (29, "GeGLU", 2, {"approximately": "tanh"}, "no attribute"),
        (18, "SoftmaxCrossEntropyLoss", 2, {"reduction": "max"}, "reduction='max'"),
    ],
)
def test_a_node_that_does_not_suit_its_schema_is_refused(opset, op, count, attributes, message):
    model = make_model([node("Neg", "x", "y")], {"x": (2, 3)}, {"k": i64(0, 1)}, opset=opset)
    model.graph.node[0].CopyFrom(node(op, ["x", "k"][:count], "y", name="it", **attributes))
    with pytest.raises(tw.Error, match=f"{op} node 'it': .*{message}"):
        tw.compile(model)


LOCAL = """
<ir_version: 10, opset_import: ["": 18, "mine": 1]>
main (float[n, 3] x, bool flag) => (float[n, 3] a, float[n, 3] b, float[n, 3] c, float[n, 3] d) {
    a = mine.Leak(x)
    b = mine.Twice <slope = 0.25> (x)
    c = mine.Bounded(x, , a)
    d = mine.Either <slope = 2.0> (flag, x)
}
<domain: "mine", opset_import: ["": 18]>
Leak <slope: float = 0.5> (x) => (y) { y = LeakyRelu <alpha: float = @slope> (x) }
<domain: "mine", opset_import: ["": 18, "mine": 1]>
Twice <slope> (x) => (y) {
    a = mine.Leak <slope: float = @slope> (x)
    y = mine.Leak(a)
}
<domain: "mine", opset_import: ["": BOUNDED]>
Bounded (x, low, high) => (y) {
    top = ReduceL1 <keepdims = 0> (high)
    y = Clip(x, low, top)
}
<domain: "mine", opset_import: ["": 18, "mine": 1]>
Either <slope> (flag, x) => (y) {
    y = If(flag) <
        then_branch = yes () => (float[n, 3] r) { r = mine.Leak <slope: float = @slope> (x) },
        else_branch = no () => (float[n, 3] r) { r = Neg(x) }
    >
}
"""


@pytest.mark.parametrize("opset", [18, 13, 21])
def test_local_functions_nest_and_take_defaults_whatever_their_opset(opset):
    lib = tw.compile(onnx.parser.parse_model(LOCAL.replace("BOUNDED", str(opset))))
    x = normal(4, 3)

    def leak(slope):
        return np.where(x < 0, x * np.float32(slope), x)

    want = [leak(0.5), leak(0.125), np.minimum(x, np.abs(leak(0.5)).sum()), leak(2)]
    assert_close(lib.run({"x": x, "flag": np.array(True)}), want)


def test_what_a_local_function_lacks_is_listed_for_each_call():
    with pytest.raises(tw.Error, match=r"not supported: Leaking \(4×\)"):
        tw.compile(onnx.parser.parse_model(LOCAL.replace("BOUNDED", "18").replace("yRelu", "ing")))
