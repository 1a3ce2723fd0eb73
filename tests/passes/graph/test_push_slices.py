import numpy as np
import pytest

from tests.models import check, make_model, node, normal
from tests.passes.ir import module_after
from tilewright.dialects import relax

WEIGHTS = {
    "w": normal(32, 32),
    "packed": np.random.default_rng(0).integers(0, 256, (32, 1, 16), np.uint8),
    "scales": normal(32),
    "begin": [-1],
    "end": [1 << 40],
    "rows": [1],
    "axis": 1,
    "heads": [1, -1, 4, 8],
    "flat": [1, -1, 32],
    "pads": [0, 1, 0, 0, -1, 0],
}
LOW_BIT = {"domain": "com.microsoft", "K": 32, "N": 32, "bits": 4, "block_size": 32}
MIDDLES = {
    "low bits": (True, [node("MatMulNBits", "a packed scales", "b", **LOW_BIT)]),
    "a kernel of the importer's": (True, [node("Hardmax", "a", "b")]),
    "heads": (
        True,
        [
            node("Reshape", "a heads", "h"),
            node("Softmax", "h", "s"),
            node("Reshape", "s flat", "b"),
        ],
    ),
    "a running sum": (False, [node("CumSum", "a axis", "b")]),
    "a shift": (False, [node("Pad", "a pads", "b")]),
    "a triangle": (False, [node("Trilu", "a", "b")]),
    "a mean of rows": (False, [node("ReduceMean", "a rows", "m"), node("Sub", "a m", "b")]),
}


@pytest.mark.parametrize("rows", [1, 3])
def test_a_wide_product_for_the_last_rows(rows):
    nodes = [node("MatMul", "x w", "a"), node("Slice", "a begin end rows", "y")]
    weights = WEIGHTS | {"w": normal(32, 8192), "begin": [-rows]}
    feeds = ({"x": normal(1, n, 32)} for n in (0, 2, 5))
    check(make_model(nodes, {"x": (1, "n", 32)}, weights), *feeds, opt_levels=[3])


@pytest.mark.parametrize("middle", MIDDLES)
def test_only_row_wise_operations_are_passed(middle):
    passed, nodes = MIDDLES[middle]
    nodes = [node("MatMul", "x w", "a"), *nodes, node("Slice", "b begin end rows", "y")]
    model = make_model(nodes, {"x": (1, "n", 32)}, WEIGHTS)
    module = module_after("relax-push-slices", model)
    product = next(x for x in module.walk() if isinstance(x, relax.MatmulOp))
    assert isinstance(product.inputs[0].owner, relax.SliceOp) == passed
    check(model, {"x": normal(1, 5, 32)}, {"x": normal(1, 1, 32)}, opt_levels=[3])


def test_some_channels_of_a_depthwise_convolution_whose_weight_is_an_input():
    nodes = [node("Conv", "x k", "a", group=8), node("Slice", "a begin end rows", "y")]
    feeds = {"x": normal(1, 8, 6), "k": normal(8, 1, 3)}
    model = make_model(nodes, {name: x.shape for name, x in feeds.items()}, WEIGHTS)
    check(model, feeds, opt_levels=[3])


def test_attention_for_the_row_before_the_last():
    nodes = [
        node("MultiHeadAttention", "x x x", "a", domain="com.microsoft", num_heads=2),
        node("Slice", "a begin end rows", "y"),
    ]
    model = make_model(nodes, {"x": (1, "n", 8)}, WEIGHTS | {"begin": [-2], "end": [-1]})
    check(model, *({"x": normal(1, n, 8)} for n in (1, 2, 9)), opt_levels=[3])


@pytest.mark.parametrize(
    ("shape", "pads"), [((0, 6), [0, 1, 1, 1]), ((0, 6), [1, 0, 1, 0]), ((2, 0), [0, 3, 0, 3])]
)
def test_some_columns_of_an_empty_tensor_that_is_padded(shape, pads):
    nodes = [node("Pad", "x pads", "a"), node("Slice", "a begin end rows", "y")]
    model = make_model(nodes, {"x": shape}, WEIGHTS | {"pads": pads, "begin": [1], "end": [3]})
    check(model, {"x": normal(*shape)}, opt_levels=[3])


def test_some_copies_of_one_row_that_is_padded():
    """Every row of the result is the same, but the pads still set their number."""
    nodes = [node("Pad", "x pads", "a", mode="edge"), node("Slice", "a begin end rows", "y")]
    weights = WEIGHTS | {"pads": [0, 3, 0, 3], "begin": [1], "end": [3]}
    check(make_model(nodes, {"x": (2, 1)}, weights), {"x": normal(2, 1)}, opt_levels=[3])
