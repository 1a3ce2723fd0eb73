"""What the graph passes do to a CNN: folded batch norms, one layout throughout, epilogues."""

import numpy as np

import tilewright as tw
from tests.models import assert_close, check, normal, reference
from tests.passes.ir import module_after, operations_after
from tests.passes.networks import Graph, residual_network
from tilewright.dialects import relax


def test_every_level_gives_the_same_answer() -> None:
    check(*residual_network(), opt_levels=[0, 1, 2, 3], tolerance=1e-5)


def test_batch_norms_fold_into_the_weights() -> None:
    model, _ = residual_network()
    assert operations_after("relax-simplify", model)["mul"] == 2
    assert operations_after("relax-fold-scales", model)["mul"] == 0


def test_bias_residual_and_activation_are_the_epilogue() -> None:
    module = module_after("relax-find-views", residual_network()[0])
    names = [op.callee.data for op in module.walk() if isinstance(op, relax.CallTirOp)]
    fused = [name[name.index("conv") :] for name in names if "conv" in name]
    assert fused == ["conv_add_relu", "conv_add_add_relu"]


def test_scales_that_cannot_fold_are_kept() -> None:
    g = Graph()

    def conv() -> str:
        return g.Conv("x", g.weight(4, 4, 1, 1))

    shared = conv()
    infinite = np.array([1, np.inf, 2, 3], np.float32).reshape(4, 1, 1)
    outputs = [
        shared,
        g.Mul(shared, g.weight(4, 1, 1)),
        g.Mul(conv(), g.weight(4)),  # As long as the channels, but along the width.
        g.Mul(conv(), infinite),
        g.Mul(g.Relu(conv()), g.weight(4, 1, 1)),
    ]
    model = g.model({"x": (1, 4, 4, 4)}, *outputs)
    assert operations_after("relax-fold-scales", model)["mul"] == 4
    check(model, {"x": normal(1, 4, 4, 4)}, opt_levels=[3])


def test_the_layout_is_carried_through_whatever_lies_between_convolutions() -> None:
    g = Graph()
    x = g.Conv("x", g.weight(6, 3, 1, 1))
    excited = g.Mul(x, g.Sigmoid(g.GlobalAveragePool(x)))
    x = g.Concat(excited, g.PRelu(x, g.weight(6, 1, 1)), axis=1)
    x = g.Pad(g.Slice(x, [1, 1], [11, 6], [1, 3]), [0, 0, 1, 0, 0, 0, 0, 2], 0.5)
    x = g.MaxPool(g.Softmax(x, axis=1), kernel_shape=[2, 2])
    g.Conv(x, g.weight(10, 1, 3, 3), group=10)
    model = g.model({"x": ("batch", 3, 5, 7)})
    assert operations_after("relax-channels-last", model)["transpose"] == 2
    check(model, {"x": normal(2, 3, 5, 7)}, opt_levels=[3])


def test_layouts_that_disagree_still_meet() -> None:
    g = Graph()
    x = g.Conv("x", g.weight(4, 4, 1, 1))
    shuffled = g.Transpose(g.Reshape(x, [1, 2, 2, 4, 4]), perm=(0, 2, 1, 3, 4))
    outputs = [
        g.Add(x, "x"),
        g.Add(x, g.Transpose(x, perm=(0, 1, 3, 2))),
        g.Add(x, g.weight(4, 4)),
        g.Mul(x, g.weight(2, 1, 1, 1, 4)),
        g.Conv(g.Reshape(shuffled, [1, 4, 4, 4]), g.weight(4, 2, 1, 1), group=2),
        g.Flatten(x),
    ]
    check(g.model({"x": (1, 4, 4, 4)}, *outputs), {"x": normal(1, 4, 4, 4)}, opt_levels=[3])


def test_the_layout_is_carried_through_upsampling() -> None:
    g = Graph()
    fine = g.Conv("x", g.weight(16, 3, 1, 1))
    coarse = g.Conv(fine, g.weight(16, 16, 2, 2), strides=[2, 2])
    scales = np.array([1, 1, 2, 2], np.float32)
    x = g.Add(fine, g.Resize(coarse, "", scales, mode="nearest"))
    x = g.Relu(g.ConvTranspose(x, g.weight(16, 9, 2, 3), g.weight(18), strides=[2, 3], group=2))
    g.Conv(x, g.weight(2, 18, 1, 1))
    model = g.model({"x": ("batch", 3, 6, 4)})
    # One at each end, and one that interleaves the transposed convolution's pixels.
    assert operations_after("relax-dce", model)["transpose"] == 3
    check(model, {"x": normal(2, 3, 6, 4)}, opt_levels=[1, 3])


def test_windows_skip_the_rows_that_are_padding() -> None:
    g = Graph()
    x = g.Conv("x", g.weight(20, 3, 3, 3), pads=[1] * 4)
    x = g.Conv(x, g.weight(20, 1, 5, 5), group=20, pads=[4, 2, 3, 2], strides=[2, 1])
    g.MaxPool(x, kernel_shape=[3, 3], pads=[1] * 4)
    lib = tw.compile(model := g.model({"x": ("n", 3, "h", "w")}))
    for shape in ((1, 3, 1, 1), (2, 3, 2, 8), (1, 3, 9, 21)):
        x = normal(*shape)
        assert_close(lib.run({"x": x}), reference(model, {"x": x}), 1e-5)
