"""Norms, activations and rotary embeddings: each spelling is found, and near misses are not."""

import math
from collections.abc import Callable

import numpy as np
import pytest

import tilewright as tw
from tests.models import check, normal
from tests.passes.ir import operations_after
from tests.passes.networks import Graph, in_float16

Form = Callable[[Graph, str], str]
LAYERS = ("layer_norm", "rms_norm", "gelu", "gelu_tanh", "silu", "rotary")
ROOT = math.sqrt(2 / math.pi)


def _erf_gate(g: Graph, x: str, divisor: float = 2**0.5) -> str:
    return g.Add(g.Erf(g.Div(x, divisor)), 1.0)


def _tanh_gate(g: Graph, x: str, cube: str, cubic: float = 0.044715) -> str:
    return g.Add(1.0, g.Tanh(g.Mul(ROOT, g.Add(x, g.Mul(cubic, cube)))))


def _factored_gate(g: Graph, x: str, one: float = 1.0) -> str:
    rest = g.Add(g.Mul(g.Mul(x, 0.044715), x), one)
    return g.Add(g.Tanh(g.Mul(g.Mul(x, 0.7978845608), rest)), 1.0)


def _root(g: Graph, x: str, axis: int = -1, power: float = 2.0) -> str:
    return g.Sqrt(g.Add(g.mean(g.Pow(x, power), axis), 1e-6))


def _normalized(g: Graph, x: str) -> str:
    return g.Div(x, _root(g, x))


def _rotary(g: Graph, x: str, cut: int = 5, negate: bool = True) -> str:
    low, high = g.Slice(x, [0], [cut], [2]), g.Slice(x, [cut], [(1 << 63) - 1], [2])
    turned = g.Concat(g.Neg(high) if negate else high, low, axis=-1)
    return g.Add(g.Mul(x, g.Cos("angle")), g.Mul(turned, g.Sin("angle")))


FORMS: list[tuple[str, Form]] = [
    ("gelu", Graph.gelu),
    ("gelu", lambda g, x: g.Mul(x, g.Mul(0.5, _erf_gate(g, x)))),
    ("gelu", lambda g, x: g.Mul(g.Mul(x, 0.5), g.Add(1.0, g.Erf(g.Mul(x, 0.5**0.5))))),
    ("gelu_tanh", lambda g, x: g.Mul(g.Mul(x, 0.5), _tanh_gate(g, x, g.Pow(x, 3.0)))),
    ("gelu_tanh", lambda g, x: g.Mul(0.5, g.Mul(x, _tanh_gate(g, x, g.Mul(x, g.Mul(x, x)))))),
    ("gelu_tanh", lambda g, x: g.Mul(g.Mul(x, 0.5), _factored_gate(g, x))),
    ("silu", lambda g, x: g.Mul(g.Mul(x, g.Sigmoid(x)), "angle")),
    ("layer_norm", lambda g, x: g.layer_norm(x, 10)),
    ("rms_norm", _normalized),
    ("rms_norm", lambda g, x: g.Mul(x, g.Div(1.0, _root(g, x)))),
    ("rms_norm", lambda g, x: g.Mul(g.Mul(x, g.Reciprocal(_root(g, x))), g.weight(10))),
    ("rotary", _rotary),
    # Centred along another axis, this is only an RMS norm of the difference.
    ("rms_norm", lambda g, x: _normalized(g, g.Sub(x, g.mean(x, 1)))),
]
NEAR_MISSES: list[Form] = [
    lambda g, x: g.Mul(g.Mul(x, _erf_gate(g, x, 1.4)), 0.5),
    lambda g, x: g.Mul(g.Mul(x, _erf_gate(g, x)), 0.501),
    lambda g, x: g.Mul(g.Mul("angle", _erf_gate(g, x)), 0.5),
    lambda g, x: g.Mul(g.Mul(x, 0.5), _tanh_gate(g, x, g.Pow(x, 3.0), 0.05)),
    lambda g, x: g.Mul(g.Mul(x, 0.5), _tanh_gate(g, x, g.Mul(x, x))),
    lambda g, x: g.Mul(g.Mul(x, 0.5), _factored_gate(g, x, 1.5)),
    lambda g, x: g.Mul(g.Mul(x, _erf_gate(g, x, float(np.float16(2**0.5)))), 0.5),
    lambda g, x: g.Mul(x, g.Sigmoid(g.Mul(x, 1.702))),
    lambda g, x: g.Div(x, _root(g, x, power=4.0)),
    lambda g, x: g.Div(g.Neg(x), _root(g, x)),
    lambda g, x: g.Mul(x, g.Div(2.0, _root(g, x))),
    lambda g, x: _rotary(g, x, cut=4),
    lambda g, x: _rotary(g, x, negate=False),
]


def _model(forms: list[Form], opset: int):
    g = Graph(opset)
    # Each form gets an input of its own, or they would share their common parts.
    outputs = [form(g, g.Add("x", 0.125 * n + 0.125)) for n, form in enumerate(forms)]
    return g.model({"x": ("batch", "length", 10), "angle": ("length", 10)}, *outputs)


def _layers(forms: list[Form], opset: int) -> dict[str, int]:
    found = operations_after("relax-recognize-layers", _model(forms, opset))
    return {name: found[name] for name in LAYERS if found[name]}


@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize(("layer", "form"), FORMS, ids=[layer for layer, _ in FORMS])
def test_a_spelling_becomes_one_operation(layer: str, form: Form, opset: int) -> None:
    assert _layers([form], opset) == {layer: 1}


@pytest.mark.parametrize("keep_io_types", [False, True])
@pytest.mark.parametrize("target", ["llvm", "cuda -arch=sm_80"])
def test_the_spellings_in_float16(keep_io_types: bool, target: str) -> None:
    def found(forms: list[Form]) -> list[int]:
        model = in_float16(_model(forms, 18), keep_io_types)
        counts = operations_after("relax-recognize-layers", model, target)
        return [counts["gelu"], counts["gelu_tanh"]]

    assert found([form for name, form in FORMS if name.startswith("gelu")]) == [3, 3]
    assert found(NEAR_MISSES[:6]) == [0, 0]


def test_a_float16_gelu_beside_kernels_that_are_written_as_operations() -> None:
    g, seen = Graph(18), {}
    model = g.model({"x": (9, 10), "ids": np.zeros(3, np.int64)}, g.gelu(g.Gather("x", "ids")))
    tw.compile(in_float16(model, False), after_pass=lambda name, ir: seen.update({name: str(ir)}))
    assert "relax.gelu(" in seen["relax-recognize-layers"]


def test_near_misses_are_left_alone() -> None:
    assert _layers(NEAR_MISSES, 18) == {}


@pytest.mark.parametrize("forms", [[form for _, form in FORMS], NEAR_MISSES], ids=["hit", "miss"])
def test_the_answers_stay_the_same(forms: list[Form]) -> None:
    feeds = ({"x": normal(b, n, 10, scale=2), "angle": normal(n, 10)} for b, n in [(2, 7), (1, 2)])
    check(_model(forms, 11), *feeds, opt_levels=[3], tolerance=1e-5)


def test_a_layer_norm_survives_a_large_mean() -> None:
    g = Graph()
    g.layer_norm("x", 64)
    check(g.model({"x": (3, 64)}), {"x": normal(3, 64) + np.float32(300)}, opt_levels=[3])


@pytest.mark.parametrize(("first", "entry", "products"), [(0, 1, 0), (1, 1, 1), (0, np.inf, 1)])
def test_a_product_with_one_hot_rows_is_a_lookup(first, entry, products) -> None:
    g, table = Graph(), normal(7, 20)
    table[3, 4] = entry
    g.MatMul(g.Cast(g.Equal("x", np.arange(first, first + 7)), to=1), table)
    x = np.array([0, 6, 7, -1, 3, -(1 << 40), 1 << 40, 2]).reshape(2, 4, 1)
    model = g.model({"x": x})
    assert operations_after("relax-recognize-layers", model)["matmul"] == products
    check(model, {"x": x}, opt_levels=[3])


@pytest.mark.parametrize(("top", "divisions"), [(6.0, 0), (5.0, 1)])
def test_hard_swish_does_not_divide(top, divisions) -> None:
    g = Graph()
    g.Div(g.Mul("x", g.Clip(g.Add("x", 3.0), 0.0, top)), 6.0)
    model = g.model({"x": (3, 20)})
    assert operations_after("relax-recognize-layers", model)["div"] == divisions
    check(model, {"x": normal(3, 20, scale=4)}, opt_levels=[3])
