"""Graphs of any length, in the forms that make a careless compiler quadratic."""

from collections.abc import Callable

import numpy as np
import onnx
from onnx import helper, numpy_helper

from benchmarks.zoo import Array

FEED_SHAPE = (2, 8, 4, 4)


class _Graph:
    """Has one input, `x`, whose first dimension is open."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self._weights: list[onnx.TensorProto] = []
        self._random = np.random.default_rng(0)

    def __call__(self, op: str, *inputs: str | Array, **attributes: object) -> str:
        names = [x if isinstance(x, str) else self._constant(x) for x in inputs]
        self.nodes.append(helper.make_node(op, names, [f"v{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def _constant(self, array: Array) -> str:
        self._weights.append(numpy_helper.from_array(array, f"w{len(self._weights)}"))
        return self._weights[-1].name

    def normal(self, *shape: int) -> Array:
        return np.asarray(self._random.normal(0, 0.05, shape), np.float32)

    def model(self, output: str) -> onnx.ModelProto:
        x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ("n", *FEED_SHAPE[1:]))
        y = helper.make_tensor_value_info(output, onnx.TensorProto.FLOAT, None)
        graph = helper.make_graph(self.nodes, "long", [x], [y], self._weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)


def chain(count: int) -> onnx.ModelProto:
    """Elementwise operations whose scalars all differ, so that no two kernels are equal."""
    g, x = _Graph(), "x"
    while len(g.nodes) < count:
        x = g("Abs", g("Add", g("Mul", g("Neg", x), g.normal() + np.float32(1)), g.normal()))
    return g.model(x)


def stack(count: int) -> onnx.ModelProto:
    """Residual convolutions, and then as many residual matrix products."""
    g, x = _Graph(), "x"
    while len(g.nodes) < count // 2:
        y = g("Relu", g("Conv", x, g.normal(8, 8, 3, 3), g.normal(8), pads=[1] * 4))
        x = g("Tanh", g("Add", x, y))
    x = g("Reshape", x, np.int64([-1, 16]))
    while len(g.nodes) < count:
        y = g("Relu", g("Add", g("MatMul", x, g.normal(16, 16)), g.normal(16)))
        x = g("Tanh", g("Add", x, y))
    return g.model(x)


def fan(count: int) -> onnx.ModelProto:
    """Branches from one value, which are all live until one Concat joins them."""
    g, ends = _Graph(), []
    x = g("Reshape", "x", np.int64([-1, 16]))
    while len(g.nodes) < count - 1:
        ends.append(g("Relu", g("MatMul", x, g.normal(16, 16))))
        ends.append(g("Softmax", g("Mul", x, g.normal(16))))
    return g.model(g("Concat", *ends, axis=1))


def shapes(count: int) -> onnx.ModelProto:
    """Reshapes whose sizes are computed from an open dimension, as exporters write them."""
    g, x = _Graph(), "x"
    while len(g.nodes) < count:
        rows = g("Gather", g("Shape", x), np.int64([0]))
        width = np.int64([2 + 2 * (len(g.nodes) // 10 % 2)])
        rows = g("Div", g("Mul", g("Sub", g("Add", rows, width), width), width), width)
        x = g("Reshape", x, g("Concat", rows, width, np.int64([-1]), axis=0))
        x = g("Tanh", g("Add", x, g.normal()))
    return g.model(x)


FORMS: dict[str, Callable[[int], onnx.ModelProto]] = {
    form.__name__: form for form in (chain, stack, fan, shapes)
}
