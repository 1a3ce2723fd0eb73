"""The models that the tests of files and of the C API export, with inputs for them."""

import platform

import numpy as np
import onnx
import pytest

from tests.models import make_model, node, normal
from tests.runtime.samples import IMAGE, network_model
from tilewright.dtypes import Array

Case = tuple[onnx.ModelProto, list[dict[str, Array]]]

_GLIBC = tuple(int(part) for part in platform.libc_ver()[1].split(".") if part)
runs_released_files = pytest.mark.skipif(
    platform.machine() != "x86_64" or _GLIBC < (2, 34),
    reason="the files were made for x86-64 and glibc 2.34",
)
cpu_only = pytest.mark.parametrize("target", ["llvm"], indirect=True)
X86_LEVELS = "llvm -mcpu=x86-64-v2,x86-64-v3,x86-64-v4"


def classifier() -> Case:
    """Convolution, batch norm, dense and softmax layers."""
    return network_model(), [{"image": normal(*IMAGE)}]


def dynamic(seed: int = 0) -> Case:
    """A dense layer over any number of rows."""
    model = make_model(
        [node("MatMul", "x w", "product"), node("Add", "product b", "y"), node("Relu", "y", "z")],
        {"x": ("n", 6)},
        {"w": normal(6, 5, seed=seed), "b": normal(5, seed=seed)},
    )
    return model, [{"x": normal(rows, 6)} for rows in (3, 1, 70, 0)]


def low_bit_product() -> Case:
    """A dense layer of 4-bit weights that allows 8-bit activations, and rows that those hold."""
    rng, sizes = np.random.default_rng(0), {"K": 64, "N": 19, "block_size": 32, "accuracy_level": 4}
    nodes = [node("MatMulNBits", "x w scales", "y", domain="com.microsoft", **sizes)]
    weights = {"w": rng.integers(0, 256, (19, 2, 16), np.uint8), "scales": normal(19, 2)}
    x = rng.integers(-127, 128, (11, 64)).astype(np.float32)
    x[:, ::32] = 127
    return make_model(nodes, {"x": ("n", 64)}, weights), [{"x": x}]


def integer_product() -> Case:
    """A quantized dense layer, for which CPUs have different instructions."""
    nodes = [
        node("DynamicQuantizeLinear", "x", "bytes scale zero"),
        node("MatMulInteger", "bytes w zero", "sums"),
        node("Cast", "sums", "y", to=1),
    ]
    w = np.random.default_rng(0).integers(-64, 64, (20, 19), np.int8)
    return make_model(nodes, {"x": ("n", 20)}, {"w": w}), [{"x": normal(11, 20)}]
