"""Float16 models whose steps leave float16's range, against NumPy in float64."""

from collections import Counter

import numpy as np
import pytest
from onnx import TensorProto

from tests.frontend.graphs import Graph, i64, kernels, on_both_targets
from tests.models import assert_close, normal
from tests.passes import networks
from tests.passes.ir import module_after
from tilewright.dialects import relax
from tilewright.dialects.tir import expr

LEAST = np.array(-65504, np.float16)


def _halves(*shape, scale=1.0, seed=0):
    return normal(*shape, scale=scale, seed=seed).astype(np.float16)


def _check(g, *wanted, **options):
    for opt_level in (0, 3):
        got = g.compile(opt_level=opt_level, **options).run(g.feed())
        assert_close(got, [np.asarray(x).astype(np.float16) for x in wanted], 1e-3)


def test_squares_and_their_sums_do_not_overflow():
    g = Graph(x=(x := _halves(3, 64, scale=300)))
    squares, wide = g("Mul", "x", "x"), x.astype(np.float64)
    g("Div", "x", g("Sqrt", g("ReduceSum", squares, i64(1))))
    g("Sqrt", g("ReduceMean", g("Transpose", squares), i64(0), keepdims=0))
    g("Sqrt", g("ReduceSumSquare", g("GatherElements", "x", i64(*range(64))[None], axis=1)))
    norms = np.linalg.norm(wide, axis=1, keepdims=True)
    _check(g, wide / norms, norms[:, 0] / 8, norms[:1])


def test_a_kernel_of_the_importer_carries_a_large_value():
    g = Graph(x=(x := _halves(4, 4, scale=300)))
    g("Sqrt", g("CumSum", g("Trilu", g("Mul", "x", "x")), np.array(1)))
    _check(g, np.sqrt(np.triu(x.astype(np.float64) ** 2).cumsum(1)))


@pytest.mark.parametrize("constant", [False, True])
def test_two_masks_add_up_to_a_finite_one(constant):
    g = Graph(x=_halves(2, 5), **({} if constant else {"mask": LEAST}))
    mask = LEAST if constant else "mask"
    g("Softmax", g("Add", g("Mul", "x", np.zeros((), np.float16)), g("Add", mask, mask)))
    _check(g, np.full((2, 5), 0.2))


def test_a_cast_to_float16_rounds():
    g = Graph(x=np.float32([1e5, 2049, 1]))
    g("Div", g("Cast", "x", to=TensorProto.FLOAT16), np.float16([4, 1, 3]))
    g("Sub", g("Cast", "x", to=TensorProto.FLOAT16), np.float16([0, 2048, 0]))
    _check(g, [np.inf, 2048, 1 / 3], [np.inf, 0, 1])


def test_an_output_is_rounded_but_its_other_readers_are_not():
    g = Graph(x=np.float16([300, 2]))
    g.outputs = [squares := g("Mul", "x", "x"), g("Sqrt", squares)]
    _check(g, [np.inf, 4], [300, 2])


def test_tables_and_matrices_stay_narrow():
    table, ids = _halves(50, 32), i64(3, 49)
    g = Graph(ids=ids)
    g("MatMul", g("Relu", g("Gather", table, "ids")), g("Transpose", table))
    _check(g, np.maximum(table[ids], 0).astype(np.float64) @ table.T)
    assert {x.dtype for x in g.compile().artifact.program.weights} == {"float16"}


def test_attention_is_found_behind_the_casts_around_its_softmax():
    q, k, v = (_halves(1, 2, 6, 6, seed=seed) for seed in range(3))
    g = Graph(q=q, k=k, v=v)
    weights = g("Softmax", g("Cast", g("MatMul", "q", "k"), to=TensorProto.FLOAT))
    g("MatMul", g("Cast", weights, to=TensorProto.FLOAT16), "v")
    powers = np.exp(q.astype(np.float64) @ k)
    _check(g, powers / powers.sum(-1, keepdims=True) @ v)
    assert any("attention" in name for name in kernels(g.compile()))


@on_both_targets
@pytest.mark.parametrize("op", ["SkipLayerNormalization", "SkipSimplifiedLayerNormalization"])
def test_a_residual_may_pass_the_largest_float16(op, target):
    x = np.abs(_halves(1, 2, 16, scale=5000)) + np.float16(30000)
    g = Graph(x=x, skip=x)
    g(op, "x", "skip", np.ones(16, np.float16), domain="com.microsoft")
    total = 2 * x.astype(np.float64)
    total -= total.mean(-1, keepdims=True) * (op == "SkipLayerNormalization")
    _check(g, total / np.sqrt((total**2).mean(-1, keepdims=True)), target=target)


def test_attributes_are_not_rounded():
    x, w = _halves(2, 8, scale=1000), _halves(8, 8, scale=1000, seed=1)
    g = Graph(x=x, small=(small := _halves(2, 8, scale=1e-6)))
    g("Gemm", "x", w, alpha=1e-8)
    g("Mul", g("Gemm", "small", w, alpha=1e5), np.float16([0.5]))
    g("LeakyRelu", g("Neg", g("Mul", "x", "x")), alpha=1e-8)
    wide = x.astype(np.float64)
    _check(g, wide @ w * 1e-8, small.astype(np.float64) @ w * 5e4, wide**2 * -1e-8)


def test_a_size_that_is_computed_in_float16_is_not_rounded():
    g = Graph(x=np.ones(683, np.float16))
    size = g("Mul", g("Cast", g("Shape", "x"), to=TensorProto.FLOAT16), np.float16([3]))
    g("ConstantOfShape", g("Cast", g("Floor", size), to=TensorProto.INT64))
    assert [x.shape for x in g.compile().outputs] == [(2049,)]


def _convolutions():
    g = networks.Graph()
    x = g.Relu(g.batch_norm(g.Conv("x", g.weight(64, 64, 3, 3), pads=[1] * 4), 64))
    x = g.Clip(g.Conv(x, g.weight(512, 64, 1, 1), g.weight(512)), 0.0, 6.0)
    x = g.HardSwish(g.Conv(x, g.weight(512, 1, 3, 3), group=512, pads=[1] * 4))
    g.Add(g.Conv(x, g.weight(64, 512, 1, 1)), "x")
    return g.model({"x": ("n", 64, "height", "width")}), "winograd"


def _transformer():
    g = networks.Graph()
    q, k, v = (
        g.heads(g.linear("x", 128, 128), 4, 32, perm)
        for perm in [(0, 2, 1, 3), (0, 2, 3, 1), (0, 2, 1, 3)]
    )
    x = g.Transpose(g.MatMul(g.Softmax(g.Div(g.MatMul(q, k), 32**0.5)), v), perm=[0, 2, 1, 3])
    x = g.layer_norm(g.Add(g.linear(g.Reshape(x, [0, 0, 128]), 128, 128), "x"), 128)
    g.Add(g.linear(g.gelu(g.linear(x, 128, 256)), 256, 128), x)
    return g.model({"x": (1, 100, 128)}), "gelu"


@pytest.mark.parametrize("keep_io_types", [False, True])
@pytest.mark.parametrize("network", [_convolutions, _transformer])
def test_a_converted_model_runs_the_kernels_of_its_original(network, keep_io_types):
    """It has only its casts more, and products of many rows read float32 weights."""

    def steps(model):
        module = module_after("tir-narrow-weights", model)
        with relax.KernelTable(module) as table:
            called = [table.kernel_of(call) for call in table.calls()]
        words = (word for kernel in called for word in kernel.name.split("_"))
        sums = [x.store.value for kernel in called for x in kernel.blocks if x.store.factors]
        assert "float16" not in {node.dtype for node in expr.walk(*sums)}
        return Counter(x for x in words if x not in ("cast", "fused") and not x.isdigit())

    model, algorithm = network()
    assert algorithm in (original := steps(model))
    assert steps(networks.in_float16(model, keep_io_types)) == original
