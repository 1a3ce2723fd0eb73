"""Small networks, in the forms that exporters write."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from tests.models import Input, make_model, node, normal
from tilewright.dtypes import Array

Operand = str | float | Sequence[int] | Array
"""A value's name, a float32 scalar, a list of int64s or any other constant."""


class Graph:
    """Builds a model an operator at a time: `g.Add(g.Relu("x"), 1.0)`."""

    def __init__(self, opset: int = 18) -> None:
        self.opset = opset
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[str, Array] = {}

    def __getattr__(self, operator: str):
        def add(*operands: Operand, **attributes: Any) -> str:
            inputs = [x if isinstance(x, str) else self._constant(x) for x in operands]
            self.nodes.append(node(operator, inputs, [f"v{len(self.nodes)}"], **attributes))
            return self.nodes[-1].output[0]

        return add

    def _constant(self, value: Operand) -> str:
        name = f"c{len(self.constants)}"
        self.constants[name] = np.asarray(value, np.float32 if isinstance(value, float) else None)
        return name

    def weight(self, *shape: int) -> Array:
        return normal(*shape, seed=len(self.nodes) + 1, scale=0.3)

    def mean(self, x: str, axis: int = -1) -> str:
        return self.ReduceMean(x, [axis]) if self.opset >= 18 else self.ReduceMean(x, axes=[axis])

    def linear(self, x: str, inputs: int, outputs: int, bias: bool = True) -> str:
        y = self.MatMul(x, self.weight(inputs, outputs))
        return self.Add(self.weight(outputs), y) if bias else y

    def heads(self, x: str, count: int, depth: int, perm: Sequence[int] = (0, 2, 1, 3)) -> str:
        return self.Transpose(self.Reshape(x, [0, 0, count, depth]), perm=perm)

    def layer_norm(self, x: str, width: int) -> str:
        centred = self.Sub(x, self.mean(x))
        deviation = self.Sqrt(self.Add(self.mean(self.Pow(centred, 2.0)), 1e-5))
        return self.Add(self.Mul(self.Div(centred, deviation), self.weight(width)), 0.25)

    def gelu(self, x: str) -> str:
        return self.Mul(self.Mul(x, self.Add(self.Erf(self.Div(x, 2**0.5)), 1.0)), 0.5)

    def batch_norm(self, x: str, channels: int) -> str:
        scale, bias, mean, variance = normal(4, channels, seed=len(self.nodes))
        return self.BatchNormalization(x, scale, bias, mean, np.abs(variance) + 0.5)

    def model(self, inputs: Mapping[str, Input], *outputs: str) -> onnx.ModelProto:
        return make_model(self.nodes, inputs, self.constants, outputs or None, self.opset)


def residual_network() -> tuple[onnx.ModelProto, dict[str, Array]]:
    g = Graph()
    stem = g.Conv("x", g.weight(8, 3, 3, 3), g.weight(8), pads=[1] * 4, strides=[2, 2])
    x = g.Relu(g.batch_norm(stem, 8))
    x = g.Relu(g.Add(g.batch_norm(g.Conv(x, g.weight(8, 8, 1, 1)), 8), x))
    g.Gemm(g.Flatten(g.GlobalAveragePool(x)), g.weight(5, 8), g.weight(5), transB=1)
    return g.model({"x": (1, 3, 9, 9)}), {"x": normal(1, 3, 9, 9)}


def transformer_block() -> tuple[onnx.ModelProto, dict[str, Array]]:
    """BERT's layer as opset 11 has it, with open batch and length."""
    g = Graph(11)
    q, v = (g.heads(g.linear("x", 8, 8), 2, 4) for _ in range(2))
    k = g.heads(g.linear("x", 8, 8), 2, 4, perm=(0, 2, 3, 1))
    mask = g.Mul(g.Sub(1.0, g.Unsqueeze("mask", axes=[1, 2])), -10000.0)
    weights = g.Softmax(g.Add(g.Div(g.MatMul(q, k), 2.0), mask), axis=3)
    mixed = g.Reshape(g.Transpose(g.MatMul(weights, v), perm=(0, 2, 1, 3)), [0, 0, 8])
    g.gelu(g.linear(g.layer_norm(g.Add(mixed, "x"), 8), 8, 8))
    feeds = {"x": normal(2, 11, 8), "mask": (normal(2, 11) > -1).astype(np.float32)}
    return g.model({"x": ("batch", "length", 8), "mask": ("batch", "length")}), feeds


def in_float16(model: onnx.ModelProto, keep_io_types: bool) -> onnx.ModelProto:
    """A copy of a model, as ONNX Runtime's converter writes it."""
    from onnxruntime.transformers.onnx_model import OnnxModel

    converted = OnnxModel(onnx.shape_inference.infer_shapes(model))
    converted.convert_float_to_float16(use_symbolic_shape_infer=False, keep_io_types=keep_io_types)
    converted.topological_sort()
    return converted.model
