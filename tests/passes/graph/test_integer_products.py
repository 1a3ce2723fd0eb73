import numpy as np
import onnx
import pytest
from xdsl.context import Context

import tilewright as tw
from tests import models
from tests.frontend.graphs import Graph, i64, scalar
from tests.frontend.operators.quantized.test_linear import integers, scales
from tilewright.dialects import relax
from tilewright.frontend import import_model
from tilewright.passes.graph.integer_products import IntegerProducts


def types_after_the_pass(model, *kinds):
    module = import_model(model, {})
    IntegerProducts().apply(Context(), module)
    return [relax.dtype_of(op.result) for op in module.walk() if isinstance(op, kinds)]


def weight(g, *shape, axis=None, dtype="int8"):
    own = () if axis is None else (shape[axis],)
    pair = scales(*own, size=0.01), integers(dtype, *own)
    return g("DequantizeLinear", integers(dtype, *shape), *pair, axis=axis or 0)


def test_products_of_dequantized_tensors():
    g = Graph(a=("uint8", (3, 24)), image=("int8", (1, 4, 6, 5)), rows=("uint8", ("n", 4)))
    a = g("DequantizeLinear", "a", 0.03, scalar(100, "uint8"))
    image = g("DequantizeLinear", "image", 0.02, scalar(-7, "int8"))
    bias = g("DequantizeLinear", np.arange(6, dtype=np.int32) * 99, 0.001)
    g("MatMul", a, weight(g, 24, 6, dtype="uint8"))
    g("MatMul", a, weight(g, 24, 6, axis=1))
    g("Gemm", a, weight(g, 6, 24, axis=0), bias, transB=1, alpha=0.5)
    g("MatMul", a, g("Transpose", a))
    g("Conv", image, weight(g, 6, 2, 3, 3, axis=0), bias, group=2, pads=[1] * 4)
    g("Conv", image, weight(g, 6, 4, 1, 1))
    # These scales vary along the sum, and a sum of open length could overflow.
    g("MatMul", a, weight(g, 24, 6, axis=0))
    g("Conv", image, weight(g, 6, 4, 1, 1, axis=1))
    g("MatMul", g("Transpose", rows := g("DequantizeLinear", "rows", 0.1)), rows)
    found = types_after_the_pass(g.model(), relax.MatmulOp, relax.ConvOp)
    assert found == ["int32"] * 6 + ["float32"] * 3
    feed = {"a": integers("uint8", 3, 24), "image": integers("int8", 1, 4, 6, 5)}
    models.check(g.model(), feed | {"rows": integers("uint8", 3, 4)}, opt_levels=[3])


@pytest.mark.parametrize(("scale", "pooled"), [(0.03, "uint8"), (-0.03, "float32")])
def test_pooling_and_views_between_pairs_stay_bytes(scale, pooled):
    g = Graph(x=integers("uint8", 2, 3, 6, 6))
    pair = scale, scalar(77, "uint8")
    y = g("MaxPool", g("DequantizeLinear", "x", *pair), kernel_shape=[3, 3], pads=[1] * 4)
    y = g("Gather", g("Reshape", g("Transpose", y), i64(36, 6)), i64(3, 35, 0))
    g("QuantizeLinear", y, *pair)
    assert types_after_the_pass(g.model(), relax.PoolOp) == [pooled]
    assert bool(types_after_the_pass(g.model(), relax.CastOp)) == (scale < 0)
    g.check()


@pytest.mark.slow
@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_a_network_from_the_static_quantizer(form, tmp_path):
    from onnxruntime import quantization

    g = Graph(x=(2, 3, 12, 12))
    w = [models.normal(8, c, 3, 3, scale=0.2) for c in (3, 8)]
    y = g("Relu", g("Conv", "x", w[0], models.normal(8), pads=[1] * 4))
    y = g("MaxPool", y, kernel_shape=[2, 2], strides=[2, 2])
    y = g("Add", y, g("Conv", y, w[1], pads=[1] * 4))
    y = g("Flatten", g("GlobalAveragePool", y))
    g("Gemm", y, models.normal(10, 8), models.normal(10), transB=1)
    feeds = iter([feed := g.feed()])

    class Reader(quantization.CalibrationDataReader):
        def get_next(self):
            return next(feeds, None)

    quantization.quantize_static(
        g.model(),
        path := tmp_path / "quantized.onnx",
        Reader(),
        quant_format=quantization.QuantFormat[form],
        activation_type=quantization.QuantType.QUInt8,
        per_channel=True,
        reduce_range=True,
    )
    model = onnx.load(path)
    assert types_after_the_pass(model, relax.MatmulOp, relax.ConvOp) == ["int32"] * 3
    # A sum that lies at a tie may round the other way, by one step of 255.
    models.assert_close(tw.compile(model).run(feed), models.reference(model, feed), 0.01)
