"""Whole networks against ONNX Runtime: small ones built here, and the nine that onnx ships."""

import math
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from tests.models import check, make_model, node, normal, reference
from tests.passes.networks import transformer_block
from tilewright.dtypes import Array

LIGHT = Path(onnx.__file__).parent / "backend" / "test" / "data" / "light"
LIGHT_NAMES = [
    "bvlc_alexnet",
    "densenet121",
    "inception_v1",
    "inception_v2",
    "resnet50",
    "shufflenet",
    "squeezenet",
    "vgg19",
    "zfnet512",
]


def seeded_weight(op: str, operand: int, shape: tuple[int, ...], seed: int) -> Array:
    """Random values for one operand of `op`, scaled so that activations keep their size."""
    match op, operand:
        case "Conv", 1:
            return normal(*shape, seed=seed, scale=math.sqrt(2 / math.prod(shape[1:])))
        case "Gemm", 1:
            return normal(*shape, seed=seed, scale=math.sqrt(2 / shape[-1]))
        case ("BatchNormalization", 1) | ("Mul", _):
            return 0.9 + normal(*shape, seed=seed, scale=0.1)
        case "BatchNormalization", 4:
            return 1 + np.abs(normal(*shape, seed=seed, scale=0.2))
        case _:
            return normal(*shape, seed=seed, scale=0.05)


class Network:
    """Builds a classifier of 3-channel images, a layer at a time."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.weights: dict[str, Array] = {"zero": np.float32(0), "six": np.float32(6)}
        self.channels = {"image": 3}

    def add(self, op: str, *operands: str | tuple[int, ...], **attributes: object) -> str:
        """An operand is a value's name, or the shape of a new weight."""
        result, names = f"t{len(self.nodes)}", list(operands)
        for index, shape in enumerate(operands):
            if isinstance(shape, tuple):
                names[index] = f"{result}.{index}"
                self.weights[names[index]] = seeded_weight(op, index, shape, len(self.weights))
        self.nodes.append(node(op, names, result, **attributes))
        self.channels[result] = operands[1][0] if op == "Conv" else self.channels[operands[0]]
        return result

    def conv_norm(self, x: str, channels: int, size: int, stride: int = 1, group: int = 1) -> str:
        kernel = (channels, self.channels[x] // group, size, size)
        x = self.add("Conv", x, kernel, strides=[stride] * 2, pads=[size // 2] * 4, group=group)
        return self.add("BatchNormalization", x, *[(channels,)] * 4)

    def classify(self, x: str, shape: tuple[int | str, ...]) -> onnx.ModelProto:
        features = self.add("Flatten", self.add("GlobalAveragePool", x))
        self.add("Gemm", features, (10, self.channels[x]), (10,), transB=1)
        return make_model(self.nodes, {"image": shape}, self.weights, opset=17)


def small_resnet(shape: tuple[int | str, ...]) -> onnx.ModelProto:
    """A stem, a basic block, a strided one with a projection, and a bottleneck."""
    net = Network()

    def conv_relu(x: str, *arguments: int) -> str:
        return net.add("Relu", net.conv_norm(x, *arguments))

    def join(x: str, y: str) -> str:
        return net.add("Relu", net.add("Add", x, y))

    x = conv_relu("image", 16, 7, 2)
    x = net.add("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    x = join(net.conv_norm(conv_relu(x, 16, 3), 16, 3), x)
    x = join(net.conv_norm(conv_relu(x, 40, 3, 2), 40, 3), net.conv_norm(x, 40, 1, 2))
    x = join(net.conv_norm(conv_relu(conv_relu(x, 10, 1), 10, 3), 40, 1), x)
    return net.classify(x, shape)


def small_mobilenet(shape: tuple[int | str, ...]) -> onnx.ModelProto:
    """Inverted residual blocks, some of whose widths fill no whole vector."""
    net = Network()

    def conv_clip(x: str, *arguments: int) -> str:
        return net.add("Clip", net.conv_norm(x, *arguments), "zero", "six")

    x = conv_clip("image", 8, 3, 2)
    for channels, stride in [(8, 1), (12, 2), (12, 1), (24, 2), (24, 1)]:
        wide = 3 * net.channels[x]
        y = net.conv_norm(conv_clip(conv_clip(x, wide, 1), wide, 3, stride, wide), channels, 1)
        x = net.add("Add", x, y) if stride == 1 else y
    return net.classify(conv_clip(x, 64, 1), shape)


@pytest.mark.parametrize("build", [small_resnet, small_mobilenet])
@pytest.mark.parametrize(
    "shape",
    [(1, 3, 64, 64), pytest.param((2, 3, 45, 39), marks=pytest.mark.slow)],
    ids=["square", "odd"],
)
def test_small_network(build, shape: tuple[int, ...]) -> None:
    check(build(shape), {"image": normal(*shape)})


@pytest.mark.parametrize("build", [small_resnet, small_mobilenet])
def test_small_network_with_open_batch(build) -> None:
    feeds = [{"image": normal(batch, 3, 32, 32)} for batch in (1, 3)]
    check(build(("batch", 3, 32, 32)), *feeds, opt_levels=[3])


@pytest.mark.cuda
@pytest.mark.slow
@pytest.mark.parametrize("build", [small_resnet, small_mobilenet])
def test_small_network_on_cuda(build) -> None:
    feeds = [{"image": normal(batch, 3, 45, 39)} for batch in (1, 3)]
    check(build(("batch", 3, 45, 39)), *feeds, opt_levels=[3], target="cuda")


@pytest.mark.cuda
@pytest.mark.slow
def test_transformer_block_on_cuda_at_two_shapes() -> None:
    model, feeds = transformer_block()
    longer = {"x": normal(1, 131, 8), "mask": np.ones((1, 131), np.float32)}
    check(model, feeds, longer, target="cuda")


@pytest.mark.slow
@pytest.mark.parametrize("build", [small_resnet, small_mobilenet])
def test_small_network_with_open_image_size(build) -> None:
    feeds = [{"image": normal(*shape)} for shape in [(1, 3, 32, 32), (3, 3, 21, 50)]]
    check(build(("batch", 3, "height", "width")), *feeds)


def light_network(name: str) -> onnx.ModelProto:
    """One of onnx's networks, with seeded weights for its uniform ones and no final softmax."""
    model = onnx.load(LIGHT / f"light_{name}.onnx")
    graph = model.graph
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    shapes = {name: value.shape for name, value in constants.items() if value.dtype.kind == "f"}
    for filler in [n for n in graph.node if n.op_type == "ConstantOfShape"]:
        shapes[filler.output[0]] = tuple(map(int, constants[filler.input[0]]))
    nodes = [n for n in graph.node if n.op_type != "ConstantOfShape"]
    if nodes[-1].op_type == "Softmax":
        nodes.pop()

    users = {value: (n, index) for n in nodes for index, value in enumerate(n.input)}
    for seed, weight in enumerate(name for name in shapes if name in users):
        user, operand = users[weight]
        while user.op_type in ("Reshape", "Unsqueeze"):
            user, operand = users[user.output[0]]
        constants[weight] = seeded_weight(user.op_type, operand, shapes[weight], seed)

    (image,) = (value.name for value in graph.input if value.name not in constants)
    used = {name: value for name, value in constants.items() if name in users}
    return make_model(nodes, {image: (1, 3, 224, 224)}, used, opset=model.opset_import[0].version)


@pytest.mark.slow
@pytest.mark.parametrize("name", LIGHT_NAMES)
def test_light_network(name: str) -> None:
    model = light_network(name)
    feeds, other = ({model.graph.input[0].name: normal(1, 3, 224, 224, seed=s)} for s in (0, 1))

    # If the image hardly reached the output, a wrong early layer would pass the comparison.
    (logits,), (other_logits,) = reference(model, feeds), reference(model, other)
    assert np.linalg.norm(logits - other_logits) > 1e-3 * np.linalg.norm(logits)

    check(model, feeds, opt_levels=[3])
