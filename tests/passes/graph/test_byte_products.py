"""Integer products against NumPy in int64, for the operands of every kind of instruction."""

import platform

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import tilewright as tw
from tests.guard_pages import guarded
from tests.models import make_model, node
from tilewright.target import DotProduct, Target

x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 host")


def _bytes(dtype, *shape, bound=None):
    """Half of them are at the ends of their range, where an instruction would saturate."""
    low, high = (-bound, bound) if bound else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    values = np.random.default_rng(shape).integers(2 * low - high, 2 * high - low, shape)
    return values.clip(low, high).astype(dtype)


def products():
    """A model with products of many kinds, its inputs, and its outputs."""
    nodes, feeds, weights, wanted = [], {}, {}, []

    def add(op, x, w, x_zero, w_zero, want, **attributes):
        n = len(nodes)
        nodes.append(node(op, f"x{n} w{n} a{n} b{n}", f"y{n}", **attributes))
        feeds.update({f"x{n}": x, f"a{n}": x_zero})
        weights.update({f"w{n}": w, f"b{n}": w_zero})
        wanted.append(want.astype(np.int32))

    for left, right, bound, depth in [
        ("uint8", "int8", 64, 40),
        ("uint8", "int8", 65, 12),
        ("int8", "uint8", None, 23),
    ]:
        x, w = _bytes(left, 2, 7, depth), _bytes(right, depth, 21, bound=bound)
        x_zero, w_zero = _bytes(left, 1).reshape(()), _bytes(right, 21) * (bound != 64)
        want = (x.astype(np.int64) - x_zero) @ (w.astype(np.int64) - w_zero)
        add("MatMulInteger", x, w, x_zero, w_zero, want)
    for left, right, bound, channels, groups in [
        ("uint8", "uint8", None, 3, 1),
        ("int8", "int8", 64, 8, 2),
        ("int8", "uint8", None, 10, 10),
    ]:
        x, w = (
            _bytes(left, 1, channels, 5, 6),
            _bytes(right, 10, channels // groups, 3, 2, bound=bound),
        )
        x_zero, w_zero = np.array(100, left), np.array(0 if bound else 3, right)
        padded = np.pad(x.astype(np.int64) - 100, [(0, 0), (0, 0), (1, 2), (0, 1)])
        windows = sliding_window_view(padded, (3, 2), (2, 3)).reshape(groups, -1, 6, 6, 3, 2)
        filters = (w.astype(np.int64) - w_zero).reshape(groups, 10 // groups, -1, 3, 2)
        want = np.einsum("gchwij,gfcij->gfhw", windows, filters).reshape(1, 10, 6, 6)
        add("ConvInteger", x, w, x_zero, w_zero, want, pads=[1, 0, 2, 1], group=groups)
    outputs = [f"y{n}" for n in range(len(nodes))]
    return make_model(nodes, feeds, weights, outputs), feeds, wanted


def _check(target):
    model, feeds, wanted = products()
    lib = tw.compile(model, target)
    for got, want in zip(lib.run({k: guarded(x, True) for k, x in feeds.items()}), wanted):
        np.testing.assert_array_equal(got, want, strict=True)
    return lib.get_source()


@pytest.mark.parametrize("bits", [128, 256, 512])
def test_results_are_exact(bits):
    _check(f"llvm -vector-width={bits}")


@x86
def test_only_small_weights_take_the_saturating_instruction():
    assert "pmadd.wd" in _check("llvm -mcpu=x86-64")
    for bound in (64, 65):
        weights = {"w": _bytes("int8", 8, 8, bound=bound)}
        model = make_model([node("MatMulInteger", "x w", "y")], {"x": ("uint8", (3, 8))}, weights)
        source = tw.compile(model, "llvm -mcpu=x86-64-v3").get_source()
        assert ("pmadd.ub.sw" in source) == (bound == 64)


@x86
@pytest.mark.parametrize(("cpu", "steps"), [("x86-64-v2", 1), ("x86-64-v3", 2)])
def test_a_deep_sum_takes_two_steps_in_a_turn_with_avx2(cpu, steps):
    def instructions(depth):
        x, w = _bytes("uint8", 4, depth), _bytes("int8", depth, 8)
        model = make_model([node("MatMulInteger", "x w", "y")], {"x": x}, {"w": w})
        lib = tw.compile(model, f"llvm -mcpu={cpu}")
        np.testing.assert_array_equal(lib.run({"x": guarded(x, True)})[0], x.astype(np.int64) @ w)
        return sum("call" in line and "pmadd" in line for line in lib.get_source().splitlines())

    assert instructions(128) == steps * instructions(64) > 0


@x86
def test_an_image_in_planes_is_interleaved_for_the_instruction():
    weights = {"w": _bytes("int8", 8, 3, 3, 3)}
    model = make_model([node("ConvInteger", "x w", "y")], {"x": ("uint8", (1, 3, 9, 9))}, weights)
    assert "pmadd.wd" in tw.compile(model, "llvm -mcpu=x86-64").get_source()


@pytest.mark.parametrize("width", [37, "width"])
def test_rows_of_any_length_are_interleaved_by_vectors(width):
    w, inputs = _bytes("int8", 8, 3, 1, 3, bound=64), {"x": ("uint8", (1, 3, 2, width))}
    nodes = [node("ConvInteger", "x w z", "y", pads=[0, 1, 0, 1])]
    lib = tw.compile(make_model(nodes, inputs, {"w": w, "z": np.array(9, "uint8")}))
    assert "scatter" not in lib.get_source()
    for length in [37] if width == 37 else [1, 14, 37]:
        x = _bytes("uint8", 1, 3, 2, length)
        windows = sliding_window_view(np.pad(x - np.int32(9), [(0, 0)] * 3 + [(1, 1)]), 3, 3)
        want = np.einsum("nchwj,fcj->nfhw", windows, w[:, :, 0].astype(np.int32))
        np.testing.assert_array_equal(lib.run({"x": guarded(x, True)})[0], want, strict=True)


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_the_operands_of_other_machines_instructions(monkeypatch, dtype):
    """In plain arithmetic, so that any host can run what the schedule makes for them."""
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", "off")
    monkeypatch.setattr(Target, "dot_products", [DotProduct(dtype, 4, fused=True)])
    monkeypatch.setattr("tilewright.backends.llvm.dot_products.match", lambda *_: None)
    _check("llvm -vector-width=128")


@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        ("x86_64-linux-gnu -mcpu=cascadelake", "vpdpbusd.512"),
        ("x86_64-linux-gnu -mcpu=alderlake", "vpdpbusd.256"),
        ("x86_64-linux-gnu -mcpu=skylake-avx512", "pmaddubs.w.512"),
        ("aarch64-linux-gnu -mcpu=neoverse-n1", "sdot"),
    ],
)
def test_other_machines_get_their_instruction(target, instruction):
    assert instruction in tw.compile(products()[0], f"llvm -mtriple={target}").get_source()
