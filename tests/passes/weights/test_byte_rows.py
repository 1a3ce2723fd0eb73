from dataclasses import dataclass

import numpy as np
import pytest

import tilewright as tw
from tests.frontend.graphs import kernels
from tests.frontend.operators.microsoft.graphs import Microsoft
from tests.guard_pages import guarded
from tests.models import assert_close, normal, reference
from tilewright.target import parse_target

FEATURES = set(parse_target("llvm").features)
pytestmark = pytest.mark.skipif(
    not FEATURES & {"ssse3", "dotprod"}, reason="no dot-product instruction"
)
AVX2 = pytest.param(
    "llvm -mcpu=x86-64-v3", marks=pytest.mark.skipif("avx2" not in FEATURES, reason="no AVX2")
)


def _packed(values, bits):
    count = 8 // bits
    values = np.pad(values, [(0, 0), (0, -values.shape[1] % count)])
    fields = values.reshape(len(values), -1, count) << np.arange(count) * bits
    return fields.sum(-1).astype(np.uint8)


@dataclass
class Product:
    depth: int
    width: int
    block: int = 32
    bits: int = 4
    zeros: str | None = None
    scales: str = "float32"
    level: int = 4

    def add_to(self, g, x):
        rng, blocks = np.random.default_rng(self.width), -(-self.depth // self.block)
        codes = rng.integers(0, 1 << self.bits, (self.width, blocks * self.block))
        codes[0] = (1 << self.bits) - 1  # With a row of equal values, the largest possible sums.
        scales = normal(self.width, blocks).astype(self.scales).astype(np.float32)
        zeros, given = np.full(scales.shape, 1 << self.bits - 1), []
        if self.zeros:
            zeros = rng.integers(0, 1 << self.bits, scales.shape)
            zeros = zeros if self.zeros == "packed" else (zeros + 0.25).astype(np.float32)
            given = [_packed(zeros, self.bits) if self.zeros == "packed" else zeros]
        centered = codes.reshape(self.width, blocks, -1) - zeros[..., None].astype(np.float64)
        self.weight = (centered * scales[..., None]).reshape(self.width, -1)[:, : self.depth].T
        packed = _packed(codes, self.bits).reshape(self.width, blocks, -1)
        sizes = {"K": self.depth, "N": self.width, "block_size": self.block, "bits": self.bits}
        return g("MatMulNBits", x, packed, scales, *given, **sizes, accuracy_level=self.level)

    def of_rounded(self, x):
        terms = min(self.block, 32)
        groups = np.pad(x, [(0, 0), (0, -self.depth % terms)]).reshape(len(x), -1, terms)
        peaks = np.abs(groups).max(-1, keepdims=True)
        codes = np.rint(groups * (np.float32(127) / np.where(peaks, peaks, 1)))
        rounded = (codes.astype(np.float64) * peaks / 127).reshape(len(x), -1)
        return (rounded[:, : self.depth] @ self.weight).astype(np.float32)


def _rows(count, depth):
    x = normal(count, depth, seed=count) * np.exp(normal(count, depth))
    x[1:2], x[2:3], x[3:4, :32] = 3, -3, 0
    return x


def _check(product, target):
    g = Microsoft(x=("n", product.depth))
    product.add_to(g, "x")
    lib = g.compile(target=target)
    for count in (1, 5, 67):
        x = _rows(count, product.depth)
        rounds = "round_rows" in kernels(lib)
        want = product.of_rounded(x) if rounds else (x @ product.weight).astype(np.float32)
        assert_close(lib.run({"x": x}), [want], 1e-5)
    assert not rounds or any(x in lib.get_source() for x in ("vpdpbusd", "pmadd", "sdot"))
    return rounds


@pytest.mark.parametrize("target", ["llvm", AVX2])
def test_products_of_rounded_rows(target):
    assert _check(Product(100, 37), target)
    assert _check(Product(40, 70, block=16, bits=2, zeros="packed", scales="float16"), target)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["llvm", AVX2, "llvm -vector-width=128"])
def test_other_blocks_and_zero_points(target):
    assert _check(Product(300, 9, block=256, zeros="float"), target)
    assert _check(Product(70, 3, block=64, zeros="packed"), target)
    # Products with whole bytes could saturate `pmaddubsw`, so they stay in float32 there.
    fused = parse_target(target).dot_products[0].fused
    assert _check(Product(96, 33, bits=8), target) == fused
    assert _check(Product(96, 33, bits=8, zeros="packed"), target) == fused


@pytest.fixture(scope="module")
def siblings():
    g, products = Microsoft(x=("n", 96)), [Product(96, 40), Product(96, 8), Product(96, 7, level=1)]
    for product in products:
        product.add_to(g, "x")
    return g.model(), products, g.compile()


def test_only_level_4_rounds_and_only_once(siblings):
    _, products, lib = siblings
    assert kernels(lib).count("round_rows") == 1
    x = _rows(9, 96)
    assert_close(lib.run({"x": x})[2:], [(x @ products[2].weight).astype(np.float32)], 1e-5)


def test_as_accurate_as_onnx_runtime(siblings):
    model, products, lib = siblings
    x = _rows(64, 96)
    results = lib.run({"x": x})[0], reference(model, {"x": x})[0]
    ours, theirs = (np.linalg.norm(y - x @ products[0].weight) for y in results)
    assert ours <= 1.01 * theirs


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e30])
def test_a_result_depends_only_on_its_row(siblings, value):
    _, products, lib = siblings
    x = _rows(70, 96)
    x[5, 40] = value
    y = lib.run({"x": x})[0]
    for row in (4, 6, 69):
        np.testing.assert_array_equal(y[row], lib.run({"x": x[row, None]})[0][0])
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(y[5], x[5, 40] * products[0].weight[40], rtol=1e-5, atol=1e20)


def test_tiny_and_no_rows(siblings):
    _, products, lib = siblings
    x = _rows(5, 96)
    assert_close([lib.run({"x": x * 2.0**-100})[0] * 2.0**100], [products[0].of_rounded(x)], 1e-5)
    assert np.abs(lib.run({"x": x * 2.0**-140})[0]).max() < 1e-30
    assert lib.run({"x": x[:0]})[0].shape == (0, 40)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(40,), (1, 1, 40), (3, 23, 40), (0, 40)])
def test_fixed_rows_stay_inside_their_buffers(shape):
    g, x = Microsoft(x=shape), normal(*shape)
    g("Relu", (product := Product(40, 19)).add_to(g, "x"), domain="")
    rows = x.reshape(-1, 40)
    want = np.maximum(product.of_rounded(rows), 0) if x.size else np.zeros((0, 19), np.float32)
    got = g.compile().run({"x": guarded(x, True)})
    assert_close(got, [want.reshape(*shape[:-1], 19)], 1e-5)


@pytest.mark.slow
def test_float16():
    g, x = Microsoft(x=("float16", ("n", 64))), _rows(6, 64).astype(np.float16)
    (product := Product(64, 24, scales="float16")).add_to(g, "x")
    g.constants = {
        k: y.astype(np.float16) if y.dtype == np.float32 else y for k, y in g.constants.items()
    }
    want = product.of_rounded(x.astype(np.float32)).astype(np.float16)
    assert_close(g.compile().run({"x": x}), [want], 1e-3)


@pytest.mark.slow
@pytest.mark.cuda
def test_a_gpu_rounds_nothing():
    g, x = Microsoft(x=("n", 64)), _rows(5, 64)
    (product := Product(64, 24)).add_to(g, "x")
    want = (x @ product.weight).astype(np.float32)
    assert_close(g.compile(target="cuda").run({"x": x}), [want], 1e-5)


@pytest.mark.slow
def test_several_levels_in_one_library():
    if "avx2" not in FEATURES:
        pytest.skip("no AVX2")
    g = Microsoft(x=("n", 64))
    (product := Product(64, 40)).add_to(g, "x")
    lib, x = tw.compile(g.model(), "llvm -mcpu=x86-64,x86-64-v3"), _rows(5, 64)
    assert any("vpdpbusd" in level.artifact.source for level in lib.artifact.levels.each)
    assert_close(lib.run({"x": x}), [product.of_rounded(x)], 1e-5)
