import runpy
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest

import tilewright as tw
from tests.frontend.graphs import Graph, kernels
from tests.models import assert_close, normal
from tilewright.frontend.building.node import OPERATORS

EXAMPLE = str(Path(__file__).parent.parent / "examples" / "custom_operator.py")


@pytest.fixture(autouse=True)
def private_registry():
    with mock.patch.dict(OPERATORS):
        yield


def model(*inputs, results=1, opset=18, **attributes):
    g = Graph(opset, x=("n", 4), ids=("int64", (4,)))
    g("Mine", *inputs or "x", domain="test", results=results, **attributes)
    return g.model()


def run(lib, x):
    return lib.run({"x": x, "ids": np.arange(4)})


def lagged(x):
    shaped = x + np.sin(0.5 * x.astype(np.float64)) ** 2 / 0.5
    rows = [np.correlate(row, row, "full")[len(row) - 1 :][:4] for row in shaped]
    return np.array(rows, np.float32)


def test_the_example(capsys):
    runpy.run_path(EXAMPLE, run_name="__main__")
    printed = np.array([capsys.readouterr().out.split()], np.float32)
    assert_close([printed], [lagged(np.array([[1, -2, 3, 0.5, -1, 2]]))])


@pytest.mark.cuda
@pytest.mark.slow
def test_the_example_on_a_gpu():
    lib = tw.compile(onnx.parser.parse_model(runpy.run_path(EXAMPLE)["MODEL"]), "cuda")
    assert_close(lib.run({"x": (x := normal(3, 70))}), [lagged(x)])


def test_calls_fuse_and_have_their_own_opset():
    @tw.register_operator("test", "Mine", opset=13)
    def mine(op, x, absent=None, shift=None):
        rows, columns = op.shape(x)
        halves = op.call("Split", op.call("Add", x, shift), [1, 3], axis=1, outputs=2)
        flat = op.call(
            "Reshape", op.call("com.microsoft.QuickGelu", x, alpha=0.0), [rows * columns]
        )
        return [*halves, op.call("Clip", flat, None, 0.25)]

    lib = tw.compile(model("x", None, shift := normal(4), results=3, opset=9))
    x = normal(3, 4)
    assert_close(run(lib, x), [*np.split(x + shift, [1], 1), np.minimum(x.ravel() / 2, 0.25)])
    assert sum("sigmoid" in name and "min" in name for name in kernels(lib)) == 1


def test_a_formula_combines_elements_with_numbers_and_dimensions():
    @tw.register_operator("test", "Mine")
    def mine(op, x):
        def term(index, x):
            column, row = index
            value = x[row, column]
            return (1 - 2 * value + 3 / (4 + -value * value) - value) / x.shape[0]

        return op.compute([4], term, x, over=op.shape(x)[:1])

    x = normal(3, 4, scale=0.5)
    assert_close(run(tw.compile(model()), x), [(1 - 3 * x + 3 / (4 - x * x)).mean(0)])


def test_the_cache_never_holds_a_custom_operator(private_compile_cache):
    for factor in (2.0, 3.0):
        tw.register_operator("test", "Mine")(lambda op, x, *, c=factor: op.call("Mul", x, c))
        assert_close(run(tw.compile(model()), x := normal(2, 4)), [x * np.float32(factor)])
    assert not list(private_compile_cache.iterdir())
    plain = Graph(x=(2,))
    plain("Neg", "x")
    plain.compile()
    assert len(list(private_compile_cache.iterdir())) == 1


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda op, x: x, "it cannot have 2 inputs"),
        (lambda op, x, ids: op.fail("no good"), "Mine node 'Mine_Mine0': no good"),
        (lambda op, x, ids: op.attr("size"), "the attribute 'size' is missing"),
        (lambda op, x, ids: None, "must return what `call` or `compute` gave, not None"),
        (lambda op, x, ids: op.call("Magic", x), "it calls Magic, which is not supported"),
        (lambda op, x, ids: op.call("Add", x, ids), "'Mine_Mine0/Mine': element types differ"),
        (lambda op, x, ids: op.call("Add", x, "one"), "not 'one'"),
        (lambda op, x, ids: op.compute([-1], lambda i, x: x[i], x), "must not be negative"),
        (lambda op, x, ids: op.compute([4], lambda i, x: x[i], x), "rank 2 takes as many"),
        (lambda op, x, ids: op.compute([4], lambda i, x: i[0], x), "must compute on its inputs"),
        (lambda op, x, ids: op.compute([4], lambda i, x: max(x[0, 0], 0), x), "has no value"),
        (lambda op, x, ids: op.compute([4], lambda i, y: y[i] or y[0], ids), "has no value"),
        (lambda op, x, ids: op.compute([4], lambda i, y: y[i] * (y[i] != 0), ids), "has no value"),
        (lambda op, x, ids: op.compute([4], lambda i, y: y[i], np.ones(4)), "each the node's"),
        (lambda op, *xs: op.compute([4], lambda i, x, y: x[0, 0] * y[i], *xs), "mixes element"),
    ],
)
def test_mistakes_in_an_operator(function, message):
    tw.register_operator("test", "Mine")(function)
    with pytest.raises(tw.Error, match=message):
        tw.compile(model("x", "ids"))


def test_mistakes_in_registering():
    with pytest.raises(tw.Error, match="Relu is built in"):
        tw.register_operator("ai.onnx", "Relu")
    with pytest.raises(tw.Error, match="takes a domain and a name"):
        tw.register_operator("test", print)
    with pytest.raises(tw.Error, match="opset must be from 7"):
        tw.register_operator("test", "Mine", opset=3)
    with pytest.raises(tw.Error, match="must be a function"):
        tw.register_operator("test", "Mine")(None)


def test_an_attribute_that_the_function_never_asks_for():
    tw.register_operator("test", "Mine")(lambda op, x: op.call("Mul", x, op.attr("alpha", 1.0)))
    with pytest.raises(tw.Error, match=r"test.Mine has no attribute 'Alpha' \(it has alpha\)"):
        tw.compile(model(Alpha=2.0))
    tw.register_operator("test", "Mine")(lambda op, x: op.call("Softmax", x, axes=[0]))
    with pytest.raises(tw.Error, match="Softmax at opset 21 has no attribute 'axes'"):
        tw.compile(model())


def test_an_operator_that_calls_itself_without_end():
    def in_python(op, x):
        return in_python(op, x)

    tw.register_operator("test", "Other")(lambda op, x: op.call("test.Mine", x))
    for function, culprits in (
        (lambda op, x: op.call("test.Mine", x), "test.Mine"),
        (lambda op, x: op.call("test.Other", x), "test.Mine or test.Other"),
        (in_python, "test.Mine"),
    ):
        tw.register_operator("test", "Mine")(function)
        with pytest.raises(tw.Error, match=f"the function of {culprits} calls itself"):
            tw.compile(model())


def test_an_operator_that_calls_itself_a_few_times():
    @tw.register_operator("test", "Mine")
    def doubled(op, x):
        times = op.attr("times")
        return op.call("test.Mine", op.call("Add", x, x), times=times - 1) if times else x

    assert_close(run(tw.compile(model(times=3)), x := normal(2, 4)), [8 * x])


@pytest.mark.parametrize(
    "choice", [lambda i, n: i == 0, lambda i, n: i % 2, lambda i, n: n - 1 - i != 0]
)
def test_python_cannot_choose_by_an_index(choice):
    def element(index, x):
        return x[index] if choice(index[0], x.shape[0]) else -x[index]

    tw.register_operator("test", "Mine")(lambda op, x: op.compute(op.shape(x), element, x))
    with pytest.raises(tw.Error, match="an index or element has no value while compiling"):
        tw.compile(model())


def test_arithmetic_on_indices():
    def element(index, x):
        (row, column), rows = index, x.shape[0]
        return x[rows - 1 - row, (-column + 2 * row) % 4] * (column // 2 + rows)

    tw.register_operator("test", "Mine")(lambda op, x: op.compute(op.shape(x), element, x))
    x, (row, column) = normal(3, 4), np.indices((3, 4))
    want = x[2 - row, (2 * row - column) % 4] * (column // 2 + 3).astype(np.float32)
    assert_close(run(tw.compile(model()), x), [want])
