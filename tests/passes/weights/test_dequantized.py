"""Weights behind `DequantizeLinear` alone, against NumPy in float64."""

import numpy as np
import pytest
from onnx import TensorProto

import tilewright as tw
from tests.frontend.graphs import Graph, i64, kernels
from tests.frontend.operators.quantized.test_linear import scales
from tests.models import assert_close, normal

RANGES = {"INT8": (-128, 128), "UINT8": (0, 256), "INT4": (-8, 8), "UINT4": (0, 16)}
TOLERANCES = {"float32": 1e-5, "float16": 1e-3}


class Dequantizing(Graph):
    def __init__(self, **inputs):
        super().__init__(21, **inputs)
        self.narrow = []

    def integers(self, kind, shape):
        values = np.random.default_rng([*shape, 1]).integers(*RANGES[kind], shape)
        if kind.endswith("8"):
            return values.astype(kind.lower()), values
        low, high = (
            np.append(values & 15, [0] * (values.size % 2)).astype(np.uint8).reshape(-1, 2).T
        )
        tensor = TensorProto(name=f"narrow{len(self.narrow)}", dims=shape)
        tensor.data_type, tensor.raw_data = getattr(TensorProto, kind), (low | high << 4).tobytes()
        self.narrow.append(tensor)
        return tensor.name, values

    def weight(self, kind, shape, axis=None, block=0, zero=True, dtype="float32"):
        """Its name and its values."""
        spread = [n if a == axis or block else 1 for a, n in enumerate(shape)]
        if block:
            spread[axis] = -(-shape[axis] // block)
        own = spread if block else [] if axis is None else [shape[axis]]
        (codes, values), scale = self.integers(kind, shape), scales(*own, size=0.01).astype(dtype)
        offset, zeros = self.integers(kind, own) if zero else (None, 0 * scale)

        def stretched(x):
            x = np.reshape(x, spread).astype(np.float64)
            return x.take(np.arange(shape[axis]) // block, axis) if block else x

        name = self("DequantizeLinear", codes, scale, offset, axis=axis or 0, block_size=block)
        return name, (values - stretched(zeros)) * stretched(scale)

    def compile(self):
        (model := self.model()).graph.initializer.extend(self.narrow)
        return tw.compile(model)


def stored_bytes(lib):
    return sum(x.nbytes for x in lib.artifact.weights)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("INT8", {"axis": 1, "zero": False}),
        ("INT4", {"axis": 0, "block": 32}),
        pytest.param("UINT8", {}, marks=pytest.mark.slow),
        pytest.param("INT8", {"axis": 0, "block": 96}, marks=pytest.mark.slow),
        pytest.param("UINT4", {"axis": 1}, marks=pytest.mark.slow),
    ],
)
def test_products(kind, options):
    g = Dequantizing(x=("n", 240))
    name, w = g.weight(kind, (240, 122), **options)
    g("MatMul", "x", name)
    lib = g.compile()
    assert stored_bytes(lib) < w.size * (1.4 if kind.endswith("8") else 0.9)
    assert [name.endswith(f"_{kind[-1]}bit") for name in kernels(lib)] == [True]
    for x in (normal(rows, 240) for rows in (1, 2, 7, 16, 17, 101)):
        assert_close(lib.run({"x": x}), [(x @ w).astype(np.float32)], 1e-5)


@pytest.mark.parametrize(
    ("kind", "shape", "options"),
    [
        ("INT4", (256, 128), {"axis": 0, "block": 32, "dtype": "float16"}),
        ("INT4", (255, 127), {"axis": 1}),
        pytest.param(
            "INT8", (256, 128), {"axis": 0, "block": 32, "dtype": "float16"}, marks=pytest.mark.slow
        ),
        pytest.param("UINT4", (256, 127), {"axis": 0, "block": 32}, marks=pytest.mark.slow),
    ],
)
def test_products_with_float16_scales_or_odd_columns(kind, shape, options):
    dtype, bits = options.get("dtype", "float32"), int(kind[-1])
    g = Dequantizing(x=(dtype, ("n", shape[0])))
    name, w = g.weight(kind, shape, **options)
    g("MatMul", "x", name)
    lib = g.compile()
    assert stored_bytes(lib) < w.size * (bits / 8 + 0.4)
    for x in (normal(rows, shape[0]).astype(dtype) for rows in (1, 7, 33)):
        assert_close(lib.run({"x": x}), [(x @ w).astype(dtype)], TOLERANCES[dtype])


@pytest.mark.parametrize(
    ("kind", "columns", "options"),
    [
        ("INT8", 96, {"axis": 1, "block": 32, "dtype": "float16"}),
        ("INT4", 96, {"axis": 0}),
        ("UINT4", 95, {"axis": 1, "block": 32}),
        pytest.param(
            "INT4", 96, {"axis": 1, "block": 32, "dtype": "float16"}, marks=pytest.mark.slow
        ),
    ],
)
def test_lookups(kind, columns, options):
    dtype, bits = options.get("dtype", "float32"), int(kind[-1])
    g = Dequantizing(ids=(ids := i64(0, 1, 6, 299, -1)))
    name, w = g.weight(kind, (301, columns), **options)
    g("Gather", name, "ids")
    lib = g.compile()
    assert stored_bytes(lib) < w.size * (bits / 8 + 0.2)
    assert_close(lib.run({"ids": ids}), [w[ids].astype(dtype)], TOLERANCES[dtype])


def test_a_weight_that_the_model_casts_to_float16_is_rounded():
    g = Dequantizing(ids=(ids := i64(5, 200)))
    name, w = g.weight("INT8", (300, 64), axis=0)
    g("Gather", g("Cast", g("Cast", name, to=TensorProto.FLOAT16), to=TensorProto.FLOAT), "ids")
    want = w[ids].astype(np.float32).astype(np.float16).astype(np.float32)
    assert_close(g.compile().run({"ids": ids}), [want], 0)


@pytest.mark.parametrize("shape", [(), (5,), (3, 1), (3, 3, 5), (0, 3)])
def test_rows_that_end_within_a_byte(shape):
    g = Dequantizing(x=(x := normal(1)))
    name, values = g.integers("INT4", shape)
    g("Add", g("Cast", name, to=TensorProto.FLOAT), "x")
    assert_close(g.compile().run({"x": x}), [values.astype(np.float32) + x], 0)


def test_a_table_that_is_also_the_last_layer():
    g, ids = Dequantizing(ids=("int64", (1, "n"))), i64([5, -1, 0])
    name, w = g.weight("UINT4", (300, 64), axis=1, block=32)
    g("Gemm", g("Squeeze", g("Gather", name, "ids"), i64(0)), name, transB=1)
    lib = g.compile()
    assert stored_bytes(lib) < 2 * w.size
    assert_close(lib.run({"ids": ids}), [(w[ids[0]] @ w.T).astype(np.float32)], 1e-5)
    with pytest.raises(tw.Error, match="range"):
        lib.run({"ids": i64([300])})


def test_negative_indices_count_from_the_end_of_a_sliced_table():
    g = Dequantizing(ids=(ids := i64(-1, 3, -200)))
    name, w = g.weight("INT8", (300, 64), axis=0)
    g("Gather", g("Slice", name, i64(0), i64(280)), "ids")
    assert_close(g.compile().run({"ids": ids}), [w[:280][ids].astype(np.float32)], 1e-5)


@pytest.mark.parametrize("bits", [4, 8])
def test_a_pointwise_convolution_of_few_pixels(bits):
    g = Dequantizing(x=(x := normal(1, 128, 3, 5)))
    name, w = g.weight(f"INT{bits}", (160, 128, 1, 1), axis=0)
    g("Relu", g("Conv", "x", name, strides=[2, 2]))
    want = np.einsum("nchw,fc->nfhw", x[..., ::2, ::2], w[..., 0, 0]).clip(0)
    lib = g.compile()
    assert stored_bytes(lib) < w.size * (bits / 8 + 0.4)
    assert_close(lib.run({"x": x}), [want.astype(np.float32)], 1e-5)


@pytest.mark.slow
def test_other_weights_are_not_dequantized_in_each_run():
    g = Dequantizing(x=(x := normal(2, 130)), ids=(ids := i64(129, 3)))
    along_the_sum, a = g.weight("INT8", (130, 130), axis=0)
    across_rows, b = g.weight("UINT8", (130, 130), axis=0, block=32)
    g("MatMul", "x", along_the_sum)
    g("Gather", across_rows, "ids")
    lib, want = g.compile(), [y.astype(np.float32) for y in (x @ a, b[ids])]
    assert not any("dequantize" in name for name in kernels(lib))
    assert_close(lib.run({"x": x, "ids": ids}), want, 1e-5)


def test_small_weights_are_not_lost_beside_their_zero_point():
    """One outlier leaves the other codes of a tensor near zero."""
    g, codes = Dequantizing(x=("n", 512)), normal(512, 64).round().astype(np.int8)
    g("MatMul", "x", g("DequantizeLinear", codes, np.float32(0.25)))
    lib = g.compile()
    assert any("8bit" in name for name in kernels(lib))
    for rows in (1, 5):
        x = np.full((rows, 512), 0.7, np.float32)
        assert_close(lib.run({"x": x}), [(x @ (codes / 4)).astype(np.float32)], 2e-6)
