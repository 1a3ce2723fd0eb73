"""Every stage of a compile is text that means the same when it is read back."""

import re
from dataclasses import replace
from pathlib import Path

import onnx
import pytest

import tilewright as tw
from tests.models import assert_close, make_model, node, normal, reference
from tests.passes.ir import stages, text_of
from tests.passes.networks import residual_network, transformer_block
from tests.passes.pass_table import PAGE, current_page
from tilewright.compiler import pipeline
from tilewright.compiler.pipeline import parse_module
from tilewright.dialects import relax, tir
from tilewright.dialects import symbolic as sym
from tilewright.dtypes import Array
from tilewright.passes.lower.threads import InsertBarriers
from tilewright.passes.pipelines import PASSES
from tilewright.passes.schedule.kernels import rewrite_kernels
from tilewright.target import parse_target


def awkward_names() -> tuple[onnx.ModelProto, dict[str, Array]]:
    x, w, y = 'in "0"\n', "größe\\重み", "%0/out:1"
    nodes = [
        node("MatMul", [x, w], ["a b"], name="/層/MatMul\t"),
        node("Reshape", ["a b", "@shape"], [y], name='"'),
    ]
    model = make_model(
        nodes, {x: ("mod", "%i0", "長 + 1", 5)}, {w: normal(5, 7), "@shape": [-1, 2]}
    )
    return model, {x: normal(2, 3, 4, 5)}


@pytest.mark.parametrize(
    "make",
    [residual_network, pytest.param(transformer_block, marks=pytest.mark.slow), awkward_names],
)
def test_the_ir_after_each_pass_can_be_read_back(make) -> None:
    model, feeds = make()
    want, last = reference(model, feeds), ""
    for name, module in stages(model):
        if (text := text_of(module)) == last:
            continue
        parsed, last = parse_module(text), text
        parsed.verify()
        assert text_of(parsed) == text, name
        # One module of each kind: a graph, a graph of kernels, and a host program.
        if name in ("import", "relax-fuse", "vm-plan-memory"):
            assert text_of(parse_module(text_of(module, generic=True))) == text, name
            relax.attach_weights(parsed, relax.weight_table(module))
            assert_close(tw.compile(parsed).run(feeds), want)


def test_a_weight_of_the_wrong_shape_is_refused() -> None:
    parsed = parse_module(text_of(next(stages(awkward_names()[0]))[1]))
    with pytest.raises(tw.Error, match=r"should be <\[5, 7\], f32>, not float32\[7, 5\]"):
        relax.attach_weights(parsed, {"größe\\重み": normal(7, 5)})


def test_every_pass_has_a_lit_test() -> None:
    root = Path(__file__).parents[2]
    tests = "\n".join(path.read_text() for path in (root / "lit_tests").rglob("*.mlir"))
    tested = set(re.findall(r"[\w-]+", " ".join(re.findall(r"RUN: tilewright-opt .*", tests))))
    assert PASSES.keys() - tested == set()


def test_the_page_of_passes_is_current() -> None:
    assert PAGE.read_text() == current_page(), "run python -m tests.passes.pass_table"


def test_every_compile_verifies_before_code_generation(monkeypatch):
    def racing(kernel):
        x, i = kernel.params[-1], sym.var("%i")
        return replace(
            kernel, body=(tir.For("%i", 7, "parallel", (tir.Store(x, (i + 1,), x[i]),)),)
        )

    monkeypatch.setattr(pipeline, "VERIFY_EACH_PASS", False)
    monkeypatch.setattr(InsertBarriers, "apply", lambda _, __, op: rewrite_kernels(op, racing))
    with pytest.raises(tw.Error, match=r"(?s)before code generation.*carries a dependence"):
        tw.compile(make_model([node("Relu", "x", "y")], {"x": (8,)}))


@pytest.mark.parametrize("trees", [False, True])
def test_a_callback_sees_trees_only_if_it_asks(trees):
    seen = set()

    def watch(_, module):
        funcs = [op for op in module.ops if isinstance(op, tir.FuncOp)]
        seen.update((func.tree is not None, not func.body.block.ops) for func in funcs)

    model = make_model([node("Relu", "x", "y")], {"x": (8,)})
    pipeline.compile_model(model, parse_target("llvm"), {}, 3, after_pass=watch, trees=trees)
    assert seen == {(trees, trees)}
