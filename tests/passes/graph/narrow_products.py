"""Models for dot-product instructions. Each has one input and one output, for run_model.c."""

import numpy as np

from tests.models import make_model, node, normal
from tests.runtime.deployed import Case


def integers(*shape: int) -> np.ndarray:
    """Small enough for bfloat16 and int8 to hold them, and float32 the sums of their products."""
    return np.random.default_rng(shape).integers(-40, 41, shape).astype(np.float32)


def _joined(nodes, names):
    flat = [node("Reshape", f"{x} flat", f"{x}.flat") for x in names]
    return [*nodes, *flat, node("Concat", [f"{x}.flat" for x in names], "y", axis=0)]


def exact_products() -> Case:
    """Products of many kinds, at sizes that no tile and no group of terms divides."""
    nodes = [
        node("MatMul", "x w", "dense"),
        node("Transpose", "x", "turned", perm=(0, 1, 3, 2)),
        node("MatMul", "x turned", "square"),
        node("MatMul", "left turned", "from_left"),
        node("Conv", "x filters", "conv", pads=(1, 0, 1, 2), strides=(1, 2)),
        node("Conv", "x parts", "grouped", group=3),
        node("ReduceMax", "x outer", "row"),
        node("MatMul", "row w", "one_row"),
    ]
    weights = {
        "w": integers(19, 21),
        "left": integers(5, 19),
        "filters": integers(11, 18, 3, 2),
        "parts": integers(15, 6, 2, 2),
        "outer": np.int64([0, 1, 2]),
        "flat": np.int64([-1]),
    }
    nodes = _joined(nodes, ["dense", "square", "from_left", "conv", "grouped", "one_row"])
    model = make_model(nodes, {"x": ("n", 18, 7, 19)}, weights)
    return model, [{"x": integers(n, 18, 7, 19)} for n in (1, 2)]


def byte_products() -> Case:
    """Rows of either sign, in sums that eight terms at a time divide, and that only four do."""
    nodes, names = [], []
    weights = {"flat": np.int64([-1]), "one": np.float32(1), "axis": np.int64([1])}
    for dtype in ("int8", "uint8"):
        weights[dtype] = np.array(90 if dtype == "uint8" else -3, dtype)
        nodes.append(node("QuantizeLinear", f"x one {dtype}", f"x{dtype}"))
        for depth in (40, 20):
            name = f"{dtype}.{depth}"
            weights |= {f"w{name}": np.int8(3 * integers(depth, 19))}
            weights |= {f"start{name}": np.int64([0]), f"end{name}": np.int64([depth])}
            nodes += [
                node("Slice", f"x{dtype} start{name} end{name} axis", f"rows{name}"),
                node("MatMulInteger", f"rows{name} w{name} {dtype}", f"sums{name}"),
                node("Cast", f"sums{name}", name, to=1),
            ]
            names.append(name)
    model = make_model(_joined(nodes, names), {"x": ("n", 40)}, weights)
    return model, [{"x": 3 * integers(n, 40)} for n in (1, 15, 22)]


def attention() -> Case:
    """Over an open number of tokens, with a depth that vectors do not divide."""
    nodes = [
        node("Transpose", "x", "keys", perm=(0, 1, 3, 2)),
        node("Mul", "x scales", "queries"),
        node("MatMul", "queries keys", "scores"),
        node("Softmax", "scores", "weights"),
        node("Sin", "x", "values"),
        node("MatMul", "weights values", "y"),
    ]
    model = make_model(nodes, {"x": (1, 2, "n", 20)}, {"scales": normal(20, scale=0.2)})
    return model, [{"x": normal(1, 2, n, 20)} for n in (1, 5, 101)]
