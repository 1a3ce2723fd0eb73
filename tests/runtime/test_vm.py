"""Every behaviour is asked of the native host program, the stepping interpreter and the GPU."""

from functools import cache

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import tilewright as tw
from tests.models import assert_close, make_model, node, normal, reference
from tests.runtime import samples
from tilewright.runtime.program.listing import format_expr
from tilewright.runtime.program.program import evaluate

every_way = pytest.mark.parametrize(
    ("target", "stepping"),
    [("llvm", False), ("llvm", True), pytest.param("cuda", True, marks=pytest.mark.cuda)],
    ids=["native", "stepping", "cuda"],
)


def floats(name: str, shape: list[int | None]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)


def scalar(name: str, dtype: int) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, dtype, [])


def branch_model() -> onnx.ModelProto:
    twice = helper.make_graph([node("Concat", "x x", "t", axis=0)], "a", [], [floats("t", [None])])
    negated = helper.make_graph([node("Neg", "x", "e")], "b", [], [floats("e", [None])])
    choice = node("If", "flag", "y", then_branch=twice, else_branch=negated)
    return make_model([choice], {"flag": ("bool", ()), "x": ("n",)})


def loop_model() -> onnx.ModelProto:
    steps = [
        node("Identity", "go", "more"),
        node("Add", "sum x", "next"),
        node("Neg", "sum", "row"),
    ]
    body = helper.make_graph(
        steps,
        "body",
        [scalar("i", TensorProto.INT64), scalar("go", TensorProto.BOOL), floats("sum", [3])],
        [scalar("more", TensorProto.BOOL), floats("next", [3]), floats("row", [3])],
    )
    loop = node("Loop", "trips yes x", "total rows", body=body)
    return make_model([loop], {"trips": ("int64", ()), "x": (3,)}, {"yes": True})


def views_model() -> onnx.ModelProto:
    """Outputs that are an input, a view of one, a constant, and a view of another output."""
    nodes = [
        node("Identity", "x", "same"),
        node("Reshape", "x flat", "view"),
        node("Reshape", "table flat", "constant"),
        node("Relu", "x", "relu"),
        node("Reshape", "relu flat", "again"),
    ]
    outputs = ["same", "view", "constant", "relu", "again"]
    return make_model(nodes, {"x": ("n", 2)}, {"flat": [-1], "table": normal(2, 2)}, outputs)


def nonzero_model() -> onnx.ModelProto:
    return make_model([node("Relu", "x", "r"), node("NonZero", "r", "y")], {"x": ("n", "m")})


CASES = {
    samples.network_model: [{"image": normal(*samples.IMAGE, seed=seed)} for seed in (0, 1)],
    samples.arithmetic_model: [{"a": normal(n, 4), "b": normal(n, 4, seed=1)} for n in (5, 0, 999)],
    views_model: [{"x": normal(n, 2)} for n in (3, 1)],
    nonzero_model: [{"x": normal(*shape)} for shape in ((2, 3), (40, 50), (1, 1))],
    branch_model: [{"flag": np.array(flag), "x": normal(4)} for flag in (True, False)],
    loop_model: [{"trips": np.array(trips), "x": normal(3)} for trips in (1, 100, 2)],
}


@cache
def compiled(make, target: str = "llvm") -> tw.Module:
    return tw.compile(make(), target)


@pytest.mark.parametrize("make", CASES)
def test_the_interpreter_and_the_native_program_agree(make) -> None:
    native, stepping = (
        [vm["main"](*map(tw.tensor, feed.values())) for feed in CASES[make]]
        for vm in (tw.VirtualMachine(compiled(make), stepping=way) for way in (False, True))
    )
    for feed, first, second in zip(CASES[make], native, stepping):
        assert type(first) is type(second) is tuple
        got = [tensor.numpy() for tensor in first]
        assert_close([tensor.numpy() for tensor in second], got, tolerance=0)
        assert_close(got, reference(make(), feed))


@pytest.mark.cuda
@pytest.mark.parametrize("make", CASES)
def test_the_gpu_runs_the_same_programs(make) -> None:
    lib, gpu = compiled(make, "cuda"), tw.cuda()
    main = tw.VirtualMachine(lib, gpu)["main"]
    graph = tw.CudaGraphModule(lib["cuda_graph_create"](gpu))
    feeds = CASES[make] * 2  # The second time, launches are remembered and graphs replayed.
    results = [main(*(tw.tensor(x, gpu) for x in feed.values())) for feed in feeds]
    for feed, tensors in zip(feeds, results):
        want = reference(make(), feed)
        assert {tensor.device for tensor in tensors} == {gpu}
        assert_close([tensor.numpy() for tensor in tensors], want)
        graph.run(**feed)
        assert_close([graph.get_output(index).numpy() for index in range(len(want))], want)


def test_they_fail_with_the_same_message(target: str) -> None:
    messages = []
    for lib, stepping in ((samples.lookup(), False), (samples.lookup(target), True)):
        main = tw.VirtualMachine(lib, stepping=stepping)["main"]
        with pytest.raises(tw.Error, match="Gather_rows") as failure:
            main([1, -6])
        messages.append(str(failure.value))
        assert main([-5])[0].numpy().tolist() == [[1, 0, 0, 0, 0]]
    assert messages[0] == messages[1]


@every_way
def test_results_share_nothing_with_inputs_or_weights(stepping: bool, target: str) -> None:
    main = tw.VirtualMachine(compiled(views_model, target), stepping=stepping)["main"]
    x = tw.tensor(normal(3, 2), target)
    for tensor in main(x):
        tensor.copyfrom(np.zeros(tensor.shape, tensor.dtype))
    assert_close([t.numpy() for t in main(x)], reference(views_model(), {"x": normal(3, 2)}))


@every_way
def test_one_module_holds_several_functions(stepping: bool, target: str) -> None:
    whole = tw.compile(samples.network_model(), target, keep_params_as_input=True)
    lib, params = tw.detach_params(whole)
    vm, feed = tw.VirtualMachine(lib, stepping=stepping), {"image": normal(*samples.IMAGE)}
    packed = vm["transform_params"](*params["main"])
    got = vm["main"](feed["image"], *packed)
    assert_close([got[0].numpy()], reference(samples.network_model(), feed))


def test_mistakes_are_errors(target: str) -> None:
    vm = tw.VirtualMachine(samples.arithmetic(target), tw.device(target))
    with pytest.raises(tw.Error, match="'main' got 1 tensors, but takes 2; pass 'a', 'b'"):
        vm["main"](normal(1, 4))
    with pytest.raises(tw.Error, match="no function 'other'; use one of main"):
        vm["other"]
    with pytest.raises(tw.Error, match="cannot run a ModelProto"):
        tw.VirtualMachine(samples.arithmetic_model(), tw.device(target))


def test_time_evaluator_passes_its_arguments(target: str) -> None:
    timer = tw.VirtualMachine(samples.lookup(target)).time_evaluator(
        "main", tw.device(target), 2, repeat=3
    )
    assert len(timer([0]).results) == 3
    with pytest.raises(tw.Error, match="Gather_rows"):
        timer([5])


def test_the_listing_shows_calls_and_control_flow() -> None:
    text = tw.VirtualMachine(compiled(branch_model)).as_text()
    assert text.startswith("function main(%flag: bool[], %x: float32[n]) -> (y: float32[")
    then, otherwise = text.split("\n  if ")[1].split("\n  else:\n")
    assert "    call " in then
    assert "neg" in otherwise
    assert "\n  while " in tw.VirtualMachine(compiled(loop_model)).as_text()


@pytest.mark.parametrize(
    ("expr", "text", "value"),
    [
        (("mul", ("add", "n", 1), 4), "(n + 1) * 4", 32),
        (("mul", 3, ("floordiv", "n", 2)), "3 * (n // 2)", 9),
        (("floordiv", ("mul", "n", -1), 2), "n * -1 // 2", -4),
        (("floordiv", "n", ("min", 0, "n")), "n // min(0, n)", 7),
        (("add", ("mul", "n", 2**62), -1), f"n * {2**62} + -1", 2**63 - 2),
    ],
)
def test_expressions(expr, text: str, value: int) -> None:
    assert (format_expr(expr), evaluate(expr, {"n": 7})) == (text, value)
