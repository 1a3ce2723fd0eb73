"""`llvm -precision=bfloat16`, against ONNX Runtime in float32."""

import platform

import ml_dtypes
import numpy as np
import pytest

import tilewright as tw
from tests.guard_pages import guarded
from tests.models import assert_close, make_model, node, normal, reference
from tests.passes.graph.narrow_products import attention, exact_products, integers, random_products
from tilewright.target import DotProduct, Target, parse_target

TARGET = "llvm -precision=bfloat16"
x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 host")


@pytest.fixture
def with_instruction(monkeypatch):
    """A host that lacks one runs the same schedule in plain arithmetic."""
    if not parse_target(TARGET).dot_products_of("bfloat16"):
        monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", "off")
        monkeypatch.setattr(Target, "dot_products", [DotProduct("bfloat16", 2, fused=True)])
        monkeypatch.setattr(Target, "native_halves", ())
        monkeypatch.setattr("tilewright.backends.llvm.dot_products.match", lambda *_: None)


def _rounded(x):
    return x.astype(ml_dtypes.bfloat16).astype(np.float32)


def _check(case, tolerance, target=TARGET):
    model, feeds = case
    lib = tw.compile(model, target)
    for feed in feeds:
        got = lib.run({name: guarded(x, True) for name, x in feed.items()})
        assert_close(got, reference(model, feed), tolerance)
    return lib


def _dense(w, rows="n"):
    return make_model([node("MatMul", "x w", "y")], {"x": (rows, len(w))}, {"w": w})


@pytest.mark.parametrize(
    "option",
    ["", *(pytest.param(f"-vector-width={n}", marks=pytest.mark.slow) for n in (128, 256))],
)
def test_what_bfloat16_holds_is_multiplied_exactly(with_instruction, option):
    _check(exact_products(), 0, f"{TARGET} {option}")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_random_shapes(with_instruction, seed):
    _check(random_products(seed), 0)


def test_attention(with_instruction):
    _check(attention(), 1e-2)


def test_operands_round_to_nearest_and_a_nan_stays_in_its_row(with_instruction):
    x, w = normal(9, 2501), normal(2501, 17)
    x[3, 0], x[5, -1] = np.nan, np.inf
    assert_close(tw.compile(_dense(w), TARGET).run({"x": x}), [_rounded(x) @ _rounded(w)], 1e-5)


def test_without_the_instruction_only_weights_are_rounded():
    x, w = normal(9, 64), normal(64, 17)
    lib = tw.compile(_dense(w), f"{TARGET} -mcpu=generic")
    assert_close(lib.run({"x": x}), [x @ _rounded(w)], 1e-5)
    assert [x.dtype.name for x in lib.artifact.weights] == ["bfloat16"]


def test_without_the_instruction_a_weight_on_the_left_is_rounded_too():
    w, x = normal(19, 64), normal(64, 17)
    model = make_model([node("MatMul", "w x", "y")], {"x": x.shape}, {"w": w})
    lib = tw.compile(model, f"{TARGET} -mcpu=generic")
    assert_close(lib.run({"x": x}), [_rounded(w) @ x], 1e-5)
    assert sum(y.nbytes for y in lib.artifact.weights) == w.nbytes // 2


def test_a_float16_model_with_a_weight_on_the_left():
    w, x = normal(19, 64).astype(np.float16), normal(64, 17).astype(np.float16)
    model = make_model([node("MatMul", "w x", "y")], {"x": x}, {"w": w})
    _check((model, [{"x": x}]), 2e-3, f"{TARGET} -mcpu=generic")


def test_winograd_in_float32_takes_rounded_weights():
    conv, shape = node("Conv", "x w", "y", pads=[1] * 4), (1, 32, 24, 24)
    model = make_model([conv], {"x": shape}, {"w": integers(32, 32, 3, 3)})
    lib = _check((model, [{"x": integers(*shape)}]), 1e-4, f"{TARGET} -mcpu=generic")
    assert "winograd" in lib.get_source()


@pytest.mark.parametrize("shape", [(2, 64, 41, 39), (1, 200, 13, 14)])
def test_winograd_in_bfloat16_keeps_a_pixel_in_its_windows(with_instruction, shape):
    """The numbers are so small that their transforms are exact too."""
    conv, x = node("Conv", "x w", "y", pads=[1] * 4), integers(*shape)
    model = make_model([conv], {"x": shape}, {"w": integers(124, shape[1], 3, 3) // 4})
    x[0, 1, 4, 7] = np.nan
    lib = _check((model, [{"x": x}]), 0)
    assert "winograd" in lib.get_source()
    assert {weight.dtype.name for weight in lib.artifact.weights} == {"bfloat16"}


def test_a_skip_connection_is_rounded_only_on_its_way_to_a_product(with_instruction):
    nodes = [
        node("Sin", "x", "a"),
        node("MatMul", "a w", "b"),
        node("Add", "a b", "sum"),
        node("Relu", "sum", "c"),
        node("MatMul", "c w", "d"),
        node("Add", "c d", "y"),
    ]
    x, w = normal(5, 32), np.eye(32, dtype=np.float32)[::-1]
    a = _rounded(np.sin(x))
    c = np.maximum(a + a @ w, 0)
    lib = tw.compile(make_model(nodes, {"x": x.shape}, {"w": w}), TARGET)
    # The last sum is an output, so it needs all of `c`, which in turn needs all of `a`.
    exact = np.maximum(np.sin(x) + a @ w, 0)
    assert_close(lib.run({"x": x}), [exact + _rounded(exact) @ w], 1e-6)
    lib = tw.compile(make_model(nodes[:-1], {"x": x.shape}, {"w": w}), TARGET)
    assert_close(lib.run({"x": x}), [_rounded(c) @ w], 1e-6)


@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        ("x86_64-linux-gnu -mcpu=znver4", "dpbf16ps.512"),
        ("aarch64-linux-gnu -mattr=+bf16", "bfmmla"),
    ],
)
def test_only_the_option_brings_the_instruction(target, instruction):
    model = _dense(normal(32, 16), rows=6)
    assert instruction in tw.compile(model, f"{TARGET} -mtriple={target}").get_source()
    assert instruction not in tw.compile(model, f"llvm -mtriple={target}").get_source()


@x86
@pytest.mark.slow
def test_a_library_of_levels_gets_one_with_the_instruction(tmp_path):
    x, w = integers(9, 64), integers(64, 48)
    lib = tw.compile(_dense(w), f"{TARGET} -mcpu=x86-64-v2,x86-64-v4")
    levels = [level.artifact for level in lib.artifact.levels.each]
    assert ["dpbf16ps" in level.source for level in levels] == [True, False, False]
    assert ["avx512bf16" in level.machine.features for level in levels] == [True, False, False]
    assert [weight.dtype.name for weight in lib.artifact.weights] == ["bfloat16"]
    lib.export_library(tmp_path / "model.so")
    assert_close(tw.load_module(tmp_path / "model.so").run({"x": x}), [x @ w], 0)
