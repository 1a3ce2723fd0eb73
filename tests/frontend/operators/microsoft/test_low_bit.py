import numpy as np
import pytest

from tests.frontend.graphs import i64, on_both_targets
from tests.frontend.operators.microsoft.graphs import Microsoft
from tests.frontend.operators.quantized.test_linear import integers, scales
from tests.models import assert_close, normal, reference


def n_bits(g, x, depth, width, block, bits, *others):
    blocks = -(-depth // block)
    weight = integers("uint8", width, blocks, block * bits // 8), scales(width, blocks)
    sizes = {"K": depth, "N": width, "block_size": block, "bits": bits}
    return g("MatMulNBits", x, *weight, *others, **sizes)


@pytest.mark.slow
@on_both_targets
def test_products(check):
    g = Microsoft(x=(2, "n", 96), short=("n", 40))
    n_bits(g, "x", 96, 19, 32, 4)
    n_bits(g, "x", 96, 32, 32, 4, integers("uint8", 32 * 2), None, normal(32))
    n_bits(g, "x", 96, 7, 16, 4, normal(7, 6) + 8)
    n_bits(g, "x", 96, 7, 32, 4, None, np.arange(96, dtype=np.int32) % 3)
    n_bits(g, "x", 96, 7, 32, 8, integers("uint8", 7, 3))
    n_bits(g, "short", 40, 16, 16, 2, integers("uint8", 16, 1))
    n_bits(g, "short", 40, 5, 64, 4)
    check(g, g.feed(n=5), g.feed(n=1))


def test_weights_are_not_stored_as_floats():
    g = Microsoft(x=("n", 256))
    n_bits(g, "x", 256, 128, 32, 4)
    lib = g.compile()
    assert sum(x.nbytes for x in lib.artifact.weights) < 256 * 128
    assert "matmul_4bit" in lib.get_graph_json()


def test_gathering(check):
    g = Microsoft(ids=("int64", ("b", "s")))
    for bits in (2, 4, 8):
        table = integers("uint8", 9, 48 * bits // 8), "ids", scales(9, 3)
        g("GatherBlockQuantized", *table, bits=bits, block_size=16)
        zeros = integers("uint8", 9, -(-3 * bits // 8))
        g("GatherBlockQuantized", *table, zeros, bits=bits, block_size=16)
    check(g, {"ids": i64([0, 8, -2], [9, 3, -10])})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bits": 3}, "bits must be 2, 4 or 8"),
        ({"block_size": 24}, "a power of two"),
        ({"N": 5}, r"the weight has the shape \[4, 2, 8\], but needs \[5, 16\]"),
        ({"K": 31}, r"the left operand has the shape \[1, 32\], but needs \[1, 31\]"),
        ({"weight_prepacked": 1}, "not prepacked"),
    ],
)
def test_refusals(options, message):
    g = Microsoft(x=(1, 32))
    sizes = {"K": 32, "N": 4, "block_size": 16} | options
    g("MatMulNBits", "x", integers("uint8", 4, 2, 8), scales(4, 2), **sizes)
    g.refused(message)


@pytest.mark.parametrize("kind", [0, 1])
def test_bitsandbytes_weights(check, kind):
    g, rng = Microsoft(x=("n", 21)), np.random.default_rng(0)
    weight = rng.integers(0, 256, 53, np.uint8), rng.random(7, np.float32)
    g("MatMulBnb4", "x", *weight, K=21, N=5, block_size=16, quant_type=kind)
    check(g, g.feed(n=1), g.feed(n=9), tolerance=1e-6)

    # ONNX Runtime ignores transB on the CPU, so it only gives the weight.
    (transposed,) = reference(g.model(), {"x": np.eye(21, dtype=np.float32)})
    g = Microsoft(x=(x := normal(2, 3, 5)))
    g("MatMulBnb4", "x", *weight, K=21, N=5, block_size=16, quant_type=kind, transB=0)
    assert_close(g.compile().run({"x": x}), [x @ transposed.T], 1e-6)
