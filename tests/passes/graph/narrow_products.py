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


def random_products(seed: int) -> Case:
    """A few convolutions and matrix products of random shapes, all of one input."""
    rng = np.random.default_rng(seed)

    def pick(*options: int) -> int:
        return int(rng.choice(options))

    rank, channels = pick(1, 2, 2, 3), pick(3, 6, 18, 20, 32)
    plane = [pick(5, 8, 9) for _ in range(rank - 1)] + [pick(16, 17, 22, 24)]
    nodes, weights = [], {"flat": np.int64([-1])}
    for n in range(2):
        groups = pick(*(x for x in (1, 1, 2, 3) if channels % x == 0))
        window = [pick(1, 2, 3) for _ in plane]
        # The transforms of Winograd's algorithm are exact too, for weights so small.
        weights[f"filters{n}"] = integers(groups * pick(2, 7, 33), channels // groups, *window) // 4
        steps = {name: [pick(1, 1, 2) for _ in plane] for name in ("strides", "dilations")}
        pads = [pick(0, 1) for _ in range(2 * rank)]
        nodes.append(node("Conv", f"x filters{n}", f"conv{n}", group=groups, pads=pads, **steps))
        batch = (channels, 1)[: n * (rank - 1)]
        weights[f"w{n}"] = integers(*batch, plane[-1], pick(2, 5, 16, 50))
        nodes.append(node("MatMul", f"x w{n}", f"product{n}"))
    shape = (pick(1, 2), channels, *plane)
    declared = [
        f"open{n}" if n != 1 and n <= rank and pick(0, 1) else x for n, x in enumerate(shape)
    ]
    model = make_model(_joined(nodes, [x.output[0] for x in nodes]), {"x": declared}, weights)
    return model, [{"x": integers(*shape)}]
