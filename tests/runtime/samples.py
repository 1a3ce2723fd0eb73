"""Small models that the runtime's tests share. Each is compiled once for a process."""

from functools import cache

import numpy as np
import onnx

import tilewright as tw
from tests.models import make_model, node, normal

IMAGE = (1, 3, 8, 8)


def network_weights(seed: int = 0) -> dict[str, np.ndarray]:
    return {
        "filter": normal(8, 3, 3, 3, seed=seed, scale=0.3),
        "scale": normal(8, seed=seed + 1),
        "shift": normal(8, seed=seed + 2),
        "mean": normal(8, seed=seed + 3),
        "variance": 1 + normal(8, seed=seed + 4) ** 2,
        "dense": normal(512, 10, seed=seed, scale=0.05),
        "bias": normal(10, seed=seed),
    }


def network_model(seed: int = 0) -> onnx.ModelProto:
    nodes = [
        node("Conv", "image filter", "conv", pads=[1, 1, 1, 1]),
        node("BatchNormalization", "conv scale shift mean variance", "norm"),
        node("Relu", "norm", "relu"),
        node("Flatten", "relu", "flat"),
        node("Gemm", "flat dense bias", "logits"),
        node("Softmax", "logits", "classes"),
    ]
    return make_model(nodes, {"image": IMAGE}, network_weights(seed))


@cache
def network(seed: int = 0, opt_level: int = 3, target: str = "llvm") -> tw.Module:
    return tw.compile(network_model(seed), target, opt_level=opt_level)


def arithmetic_model() -> onnx.ModelProto:
    nodes = [node("Add", "a b", "sum"), node("Mul", "a b", "product")]
    return make_model(nodes, {"a": ("n", 4), "b": ("n", 4)}, outputs=["sum", "product"])


@cache
def arithmetic(target: str = "llvm") -> tw.Module:
    """`a + b` and `a * b`, for any number of rows of 4."""
    return tw.compile(arithmetic_model(), target)


@cache
def nonzero(target: str = "llvm") -> tw.Module:
    """One output whose shape depends on the data, and then one whose shape does not."""
    nodes = [node("NonZero", "x", "where"), node("Neg", "x", "negated")]
    return tw.compile(make_model(nodes, {"x": ("n",)}, outputs=["where", "negated"]), target)


@cache
def lookup(target: str = "llvm") -> tw.Module:
    """Rows of `np.eye(5)`. An index out of range fails at run time."""
    nodes = [node("Gather", "table ids", "rows")]
    return tw.compile(
        make_model(nodes, {"ids": ("int64", ("n",))}, {"table": np.eye(5, dtype="f")}), target
    )


def executor(lib: tw.Module) -> tw.GraphModule:
    return tw.GraphModule(lib["default"](lib.device))


def unaligned(array: np.ndarray, offset: int = 1) -> np.ndarray:
    """A copy that starts `offset` bytes after a cache line."""
    copy = np.asarray(tw.empty(array.nbytes + offset, "uint8"))[offset:].view(array.dtype)
    copy[:] = array.ravel()
    return copy.reshape(array.shape)
