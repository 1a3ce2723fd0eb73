"""Build a ResNet-18 with seeded weights, compile it, run it and print its latency.

python examples/demo.py
"""

import math
import statistics
import time

import numpy as np
import onnx
from onnx import helper, numpy_helper

import tilewright as tw

IMAGE = (1, 3, 224, 224)
CLASSES = 1000


class Builder:
    """Collects nodes and weights. Each method returns the name of its result."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[onnx.TensorProto] = []
        self.random = np.random.default_rng(0)

    def add(self, op: str, *inputs: str, **attributes: object) -> str:
        name = f"{op}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name

    def weight(self, *shape: int, mean: float = 0.0, deviation: float = 0.1) -> str:
        values = mean + deviation * self.random.standard_normal(shape, dtype=np.float32)
        self.weights.append(numpy_helper.from_array(values, f"weight_{len(self.weights)}"))
        return self.weights[-1].name

    def conv_norm(self, x: str, before: int, after: int, size: int, stride: int) -> str:
        kernel = self.weight(after, before, size, size, deviation=1 / math.sqrt(before) / size)
        x = self.add("Conv", x, kernel, strides=[stride] * 2, pads=[size // 2] * 4)
        scale, bias, mean, variance = (self.weight(after, mean=m) for m in (1, 0, 0, 1))
        return self.add("BatchNormalization", x, scale, bias, mean, variance)

    def residual_block(self, x: str, before: int, after: int) -> str:
        stride = 1 if before == after else 2
        y = self.add("Relu", self.conv_norm(x, before, after, 3, stride))
        y = self.conv_norm(y, after, after, 3, 1)
        shortcut = x if before == after else self.conv_norm(x, before, after, 1, stride)
        return self.add("Relu", self.add("Add", y, shortcut))


def resnet18() -> onnx.ModelProto:
    net = Builder()
    x = net.add("Relu", net.conv_norm("image", 3, 64, 7, 2))
    x = net.add("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    before = 64
    for after in (64, 64, 128, 128, 256, 256, 512, 512):
        x, before = net.residual_block(x, before, after), after
    x = net.add("Flatten", net.add("GlobalAveragePool", x))
    logits = net.add("Gemm", x, net.weight(CLASSES, before), net.weight(CLASSES), transB=1)
    graph = helper.make_graph(
        net.nodes,
        "resnet18",
        [helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, IMAGE)],
        [helper.make_tensor_value_info(logits, onnx.TensorProto.FLOAT, (1, CLASSES))],
        net.weights,
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def main() -> None:
    model = resnet18()
    print(f"ResNet-18 with seeded weights: {len(model.graph.node)} nodes")

    start = time.perf_counter()
    lib = tw.compile(model)
    print(f"Compiled in {time.perf_counter() - start:.2f} s")

    feeds = {"image": np.random.default_rng(1).standard_normal(IMAGE, dtype=np.float32)}
    (logits,) = lib.run(feeds)
    print(f"Top class {logits.argmax()}, with logit {logits.max():.3f}")

    times = []
    for _ in range(50):
        start = time.perf_counter()
        lib.run(feeds)
        times.append(time.perf_counter() - start)
    print(f"Latency {statistics.median(times) * 1e3:.2f} ms on {tw.num_threads()} threads")


if __name__ == "__main__":
    main()
