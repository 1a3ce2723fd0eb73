"""One row times a matrix, against ONNX Runtime, and how it reads its weights."""

import numpy as np
import pytest

import tilewright as tw
from tests.models import assert_close, check, make_model, node, normal, reference

pytestmark = pytest.mark.cuda


def test_sizes_that_nothing_divides():
    shapes = [(701, 90), (33, 7), (20, 600), (40000, 6)]
    nodes = [node("MatMul", f"x{n} w{n}", f"a{n}") for n in range(len(shapes))]
    nodes += [node("Relu", f"a{n}", f"y{n}") for n in range(len(shapes))]
    nodes.append(node("Gemm", "x0 given", "y4", transB=1))
    feeds = {f"x{n}": normal(1, depth) for n, (depth, _) in enumerate(shapes)}
    feeds["given"] = normal(12, 701)
    weights = {f"w{n}": normal(*shape) for n, shape in enumerate(shapes)}
    model = make_model(nodes, feeds, weights, [f"y{n}" for n in range(5)])
    check(model, feeds, target="cuda", opt_levels=[3])


def packed_product(x, y, bits, depth, columns, zeros):
    """A MatMulNBits node and its weights."""
    random, blocks = np.random.default_rng(bits), -(-depth // 32)
    weights = {
        f"{y}.codes": random.integers(256, size=(columns, blocks, 4 * bits), dtype=np.uint8),
        f"{y}.scales": normal(columns * blocks),
    }
    if zeros:
        size = columns * -(-blocks * bits // 8)
        weights[f"{y}.zeros"] = random.integers(256, size=size, dtype=np.uint8)
    sizes = {"K": depth, "N": columns, "bits": bits, "block_size": 32}
    return node("MatMulNBits", [x, *weights], y, domain="com.microsoft", **sizes), weights


def test_weights_are_read_in_whole_sectors(launched):
    packed, weights = packed_product("x", "packed", 4, 576, 64, zeros=False)
    nodes = [node("MatMul", "x w", "y"), node("MatMul", "half h", "z"), packed]
    weights |= {"w": normal(576, 64), "h": normal(576, 64).astype(np.float16)}
    feeds = {"x": normal(1, 576), "half": normal(1, 576).astype(np.float16)}
    model = make_model(nodes, feeds, weights, ["y", "z", "packed"])
    lib = tw.compile(model, "cuda")
    assert_close(lib.run(feeds), reference(model, feeds), 2e-3)
    counts = launched().values()
    assert len(counts) == 3  # So nothing is dequantized first.
    assert min(x.used_share for x in counts) > 0.9
    assert max(x.conflict_overhead for x in counts) == 0


@pytest.mark.slow
@pytest.mark.parametrize(("bits", "depth", "columns"), [(2, 96, 40), (4, 200, 27), (8, 64, 12)])
def test_packed_weights_for_any_number_of_rows(bits, depth, columns):
    packed, weights = packed_product("x", "a", bits, depth, columns, zeros=True)
    model = make_model([packed, node("Relu", "a", "y")], {"x": ("n", depth)}, weights)
    feeds = [{"x": normal(rows, depth)} for rows in (1, 5)]
    check(model, *feeds, target="cuda", opt_levels=[3])
