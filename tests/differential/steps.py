"""Ways to extend a graph from a value `x`: arithmetic, views, indexing and control flow.

A step returns its last value. One that does not suit `x` raises `Unfit`, and another is drawn.
"""

from collections.abc import Callable

import numpy as np
import onnx
from onnx import helper

from tests.differential.graph import FEEDS, Dim, Value, dim_of, sizes_of
from tests.differential.grower import Grower, filled, finite, product
from tests.differential.oracle import need
from tests.differential.rounding import largest
from tests.models import describe
from tilewright import dtypes

Step = Callable[[Grower, Value], Value]
STEPS: dict[Step, float] = {}
"""Each step, and how often it is drawn."""

DTYPES = dict.fromkeys(dtypes.ALL, 1) | {"float32": 70, "float16": 5, "float64": 4, "bfloat16": 2}
DTYPES |= {"int64": 5, "int32": 5, "bool": 2}


def step(weight: float) -> Callable[[Step], Step]:
    def register(function: Step) -> Step:
        STEPS[function] = weight
        return function

    return register


def is_small(x: Value) -> bool:
    """ONNX leaves integer overflow open, and ONNX Runtime's reductions go through floats."""
    return x.is_float or (x.arrays[0].itemsize >= 4 and max(map(largest, x.arrays)) < 200)


def _shortest(dim: Dim) -> int:
    return min(sizes_of(dim))


def _away_from_zero(g: Grower, x: Value) -> Value:
    if x.exact and all((np.abs(array.astype(float)) < 0.2).sum() == 0 for array in x.arrays):
        return x
    need(is_small(x))
    return g("Add", g("Abs", x), 1)


@step(9)
def unary(g: Grower, x: Value) -> Value:
    if x.dtype == "bool":
        return g("Not", x)
    common = ["Relu", "Relu", "Neg", "Abs", "Sigmoid", "Tanh", "Erf", "Exp", "LeakyRelu"]
    rare = ["Floor", "Ceil", "Round", "Sign", "Sin", "Cos", "Atan", "Softplus", "Softsign", "Elu"]
    rare += ["Selu", "HardSigmoid", "HardSwish", "Gelu", "Mish", "IsNaN", "IsInf", "BitwiseNot"]
    op = g.choice(common if g.chance(0.65) else [*rare, "Identity"])
    need(op != "Exp" or max(map(largest, x.arrays)) < 5)
    return g(op, x)


@step(1.5)
def steep_function(g: Grower, x: Value) -> Value:
    need(x.is_float)
    return g(g.choice(["Sqrt", "Log", "Reciprocal"]), _away_from_zero(g, x))


@step(16)
def binary(g: Grower, x: Value) -> Value:
    ops = ["Add", "Add", "Mul", "Mul", "Sub", "Max", "Min"]
    if x.dtype == "bool":
        ops = ["And", "Or", "Xor"]
    elif not x.is_float:
        ops += ["BitwiseAnd", "BitwiseOr", "BitwiseXor"]
    return g(g.choice(ops), *g.sample([x, g.partner(x)], 2))


@step(2)
def divide(g: Grower, x: Value) -> Value:
    if g.chance(0.5):
        y = g.constant(g.choice([1, 2, 3, 7] + [-4] * (x.dtype[0] != "u")), x.dtype)
    else:
        y = _away_from_zero(g, g.partner(x))
    need(is_small(x) or y.constant)
    if not x.is_float and g.chance(0.5):
        return g("Mod", x, y, fmod=g.randrange(2))
    return g("Div", x, y)


@step(2.5)
def many_operands(g: Grower, x: Value) -> Value:
    match g.randrange(4):
        case 0:
            return g(g.choice(["Sum", "Mean", "Max"]), g.partner(x), x, g.partner(x))
        case 1:
            return g("Clip", x, g.choice([None, 0, 1]), g.choice([None, 1, 6]))
        case 2:
            need(x.is_float)
            slope = g.weight([g.choice([1, n]) for n in x.shape[1:]], x.dtype)
            need(x.exact or finite(slope))  # Otherwise a rounding error near 0 decides the result.
            return g("PRelu", x, slope)
        case _:
            need(is_small(x))
            return g("Pow", x, g.choice([1, 2, 2, 3]))


@step(3)
def choose(g: Grower, x: Value) -> Value:
    if x.dtype == "bool":
        y = g.partner(x, "float32")
        return g("Where", x, y, g.partner(y))
    y = g.partner(x)
    if g.chance(0.5):
        return g("Where", g.partner(x, "bool"), *g.sample([x, y], 2))
    ops = ["Greater", "GreaterOrEqual", "Less", "LessOrEqual"] + ["Equal"] * (x.exact and y.exact)
    condition = g(g.choice(ops), x, y)
    return g("Where", condition, x, g.partner(x)) if g.chance(0.6) else condition


@step(4)
def cast(g: Grower, x: Value) -> Value:
    dtype = g.choice([*DTYPES, *["float32"] * 5, "float16"])
    if x.is_float and "int" in dtype:  # Out of range, the result is undefined.
        info = np.iinfo(dtype)
        need(all(((a >= info.min) & (a <= min(info.max, 1e4))).all() for a in x.arrays))
    need(dtype != "bool" or x.exact)
    return g("Cast", x, to=helper.np_dtype_to_tensor_dtype(dtypes.to_numpy(dtype)))


@step(8)
def transpose(g: Grower, x: Value) -> Value:
    need(x.rank > 1)
    return g("Transpose", x, perm=g.sample(range(x.rank), x.rank))


@step(7)
def reshape(g: Grower, x: Value) -> Value:
    """Regroups a run of axes."""
    start = g.randint(0, x.rank)
    stop = min(x.rank, start + g.choice([1, 2, 2, 3]))
    total = sizes_of(product(x.shape[start:stop]))
    factor = g.choice([n for n in range(1, 10) if not any(size % n for size in total)])
    parts = [dim_of(size // factor for size in total), *[factor] * (factor > 1 or g.chance(0.3))]
    shape = [*x.shape[:start], *g.sample(parts, len(parts)), *x.shape[stop:]]
    if not filled(x):
        return g("Reshape", x, g.integers(shape), allowzero=1)
    opened = [axis for axis, dim in enumerate(shape) if not isinstance(dim, int)]
    if g.chance(0.5):
        shape[:start] = [0] * start
    if g.chance(0.6):
        shape[g.choice(opened or range(len(shape)))] = -1
    return g("Reshape", x, g.integers(shape))


@step(3)
def change_rank(g: Grower, x: Value) -> Value:
    if 1 in x.shape and g.chance(0.6):
        return g.with_axes("Squeeze", x, [x.shape.index(1)], 13)
    if g.chance(0.4):
        return g("Flatten", x, axis=g.axis(x))
    return g.with_axes("Unsqueeze", x, [g.randint(-x.rank - 1, x.rank)], 13)


@step(6)
def slice_(g: Grower, x: Value) -> Value:
    need(x.rank)
    axes, bounds = g.sample(range(x.rank), min(x.rank, g.choice([1, 1, 2]))), []
    for axis in axes:
        half, stride = max(sizes_of(x.shape[axis])) // 2, g.choice([1, 1, 1, 2, 3, -1, -1, -2])
        low = g.choice([0, 1, g.randint(0, half), -half - 1, -(2**63)])
        high = g.choice([2**63 - 1, 2**63 - 1, -1, half + 1, g.randint(0, 2 * half + 2)])
        bounds.append((low, high, stride) if stride > 0 else (high, low, stride))
    starts, ends, strides = zip(*bounds)
    return g("Slice", x, g.integers(starts), g.integers(ends), *map(g.constant, (axes, strides)))


@step(5)
def concat(g: Grower, x: Value) -> Value:
    axis = g.axis(x) % x.rank

    def resized(shape: list[Dim], dim: Dim) -> list[Dim]:
        return [*shape[:axis], dim, *shape[axis + 1 :]]

    def part() -> Value:
        alike = [y for y in g.values if (y.dtype, y.rank) == (x.dtype, x.rank)]
        if g.chance(0.5):
            return g.choice([x, *(y for y in alike if resized(y.shape, 0) == resized(x.shape, 0))])
        return g.weight(resized(x.shape, g.choice([0, g.size(), g.size(), g.open_size()])), x.dtype)

    parts = [x, *(part() for _ in range(g.choice([1, 1, 2])))]
    return g("Concat", *g.sample(parts, len(parts)), axis=axis)


@step(2.5)
def split(g: Grower, x: Value) -> Value:
    axis = g.axis(x)
    first = g.randint(0, _shortest(x.shape[axis]))
    lengths = [first, dim_of(size - first for size in sizes_of(x.shape[axis]))]
    if g.opset >= 18 and g.chance(0.4):
        parts = g("Split", x, results=2, axis=axis, num_outputs=2)
    elif g.opset >= 13:
        parts = g("Split", x, g.integers(lengths), results=2, axis=axis)
    else:
        need(isinstance(lengths[1], int))
        parts = g("Split", x, results=2, axis=axis, split=lengths)
    g.shuffle(parts)
    g.values.append(parts[0])
    return parts[1]


@step(3)
def pad(g: Grower, x: Value) -> Value:
    mode = g.choice(["constant"] * 4 + ["edge", "reflect"] + ["wrap"] * (g.opset >= 19))
    need(x.rank and (mode == "constant" or filled(x)))
    amounts = [0] * 2 * x.rank
    for position in g.choices(range(2 * x.rank), k=g.randint(1, 4)):
        length = _shortest(x.shape[position % x.rank])
        if mode == "constant":
            amounts[position] = g.choice([1, 1, 2, 3, -1 if length > 2 else 0])
        else:
            amounts[position] = g.randint(0, min(3, length - 1))
    return g("Pad", x, g.integers(amounts), g.choice([None, 0, 2]), mode=mode)


@step(3)
def repeat(g: Grower, x: Value) -> Value:
    if x.rank and g.chance(0.3):
        return g("Tile", x, g.integers([g.choice([1, 1, 2, 3]) for _ in x.shape]))
    shape = [g.size() if dim == 1 else g.choice([1, dim]) for dim in x.shape]
    return g("Expand", x, g.integers([g.choice([2, 3, g.open_size()])] * g.chance(0.4) + shape))


@step(1.5)
def rearrange(g: Grower, x: Value) -> Value:
    if x.rank == 4 and g.chance(0.7):
        if g.chance(0.5):
            return g("SpaceToDepth", x, blocksize=2)
        return g("DepthToSpace", x, blocksize=2, mode=g.choice(["DCR", "CRD"]))
    need(x.rank >= 2)
    return g("Trilu", x, g.constant(g.randint(-2, 2)), upper=g.randrange(2))


def _indices(g: Grower, shape: list[Dim], length: Dim, dtype: str = "int64") -> Value:
    need(_shortest(length))
    if all(isinstance(dim, int) for dim in shape) and g.chance(0.5):
        return g.constant(g.numbers.integers(-_shortest(length), _shortest(length), shape), dtype)
    shapes = ([sizes_of(dim)[feed] for dim in shape] for feed in range(FEEDS))
    return g.given([g.numbers.integers(-n, n, s, dtype) for n, s in zip(sizes_of(length), shapes)])


@step(5)
def gather(g: Grower, x: Value) -> Value:
    axis, dtype = g.axis(x), g.choice(["int64", "int64", "int32"])
    if g.chance(0.25):
        shape = x.shape
        shape[axis] = g.size()
        return g("GatherElements", x, _indices(g, shape, x.shape[axis], dtype), axis=axis)
    if g.chance(0.2):
        depth = g.randint(1, x.rank)
        return g("GatherND", x, _indices(g, [g.size(), depth], min(map(_shortest, x.shape))))
    shape = g.choice([[], [1], [g.size()], [2, 3], [g.open_size()]])
    return g("Gather", x, _indices(g, shape, x.shape[axis], dtype), axis=axis)


@step(1.5)
def scatter(g: Grower, x: Value) -> Value:
    axis = g.axis(x)
    if g.chance(0.5):
        length = _shortest(x.shape[0])
        rows = np.array(g.sample(range(length), g.randint(0, length)), "int64").reshape(-1, 1)
        return g("ScatterND", x, g.constant(rows), g.weight([len(rows), *x.shape[1:]], x.dtype))
    shape, reduction = x.shape, {"reduction": "add"} if g.opset >= 16 and is_small(x) else {}
    shape[axis] = 3 if reduction else 1  # Without a reduction, no index may repeat.
    indices = _indices(g, shape, x.shape[axis])
    return g("ScatterElements", x, indices, g.weight(shape, x.dtype), axis=axis, **reduction)


@step(2.5)
def select(g: Grower, x: Value) -> Value:
    need(x.exact and finite(x))
    axis = g.axis(x)
    match g.randrange(4):
        case 0:
            need(length := _shortest(x.shape[axis]))
            k = g.integers([g.randint(1, length)])
            return g.choice(g("TopK", x, k, results=2, axis=axis, largest=g.randrange(2)))
        case 1:
            return g("NonZero", x)
        case 2:
            return g("Compress", x, g.weight([x.shape[axis]], "bool"), axis=axis)
        case _:
            need(filled(x))
            last = {"select_last_index": g.randrange(2)} if g.opset >= 12 else {}
            return g(g.choice(["ArgMax", "ArgMin"]), x, axis=axis, keepdims=g.randrange(2), **last)


def _subgraph(nodes: list[onnx.NodeProto], inputs: list, outputs: list[str]) -> onnx.GraphProto:
    return helper.make_graph(nodes, "inner", inputs, [onnx.ValueInfoProto(name=x) for x in outputs])


@step(1)
def branch(g: Grower, x: Value) -> Value:
    """The branches differ in shape."""
    need(x.dtype != "bfloat16")
    a, b, axis = g.name(), g.name(), g.axis(x)
    return g(
        "If",
        g.weight([], "bool") if g.chance(0.3) else g.input([], "bool"),
        captures=[x],
        then_branch=_subgraph(
            [helper.make_node(g.choice(["Neg", "Identity"]), [x.name], [a])], [], [a]
        ),
        else_branch=_subgraph([helper.make_node("Concat", [x.name] * 2, [b], axis=axis)], [], [b]),
    )


@step(1)
def recurrence(g: Grower, x: Value) -> Value:
    """A cell over the rows of `x`, whose weight and count of turns are passed along as state."""
    need(x.dtype == "float32" and x.rank >= 2 and filled(x) and finite(x))
    need(x.exact and max(map(largest, x.arrays)) < 5)  # Each turn would add to its error.
    turn, going, time, w, h, still, later, same, row, square, product, total, new, out = (
        g.name() for _ in range(14)
    )
    one, width = g.constant(1, "int64"), x.shape[-1]
    body = _subgraph(
        [
            helper.make_node("Identity", [going], [still]),
            helper.make_node("Identity", [w], [same]),
            helper.make_node("Add", [time, one.name], [later]),
            helper.make_node("Gather", [x.name, g.choice([turn, time])], [row]),
            helper.make_node("MatMul", [w, w], [square]),
            helper.make_node("MatMul", [row, g.choice([w, square])], [product]),
            helper.make_node("Add", [product, h], [total]),
            helper.make_node("Tanh", [total], [new]),
            helper.make_node("Identity", [new], [out]),
        ],
        [
            describe(turn, ("int64", ())),
            describe(going, ("bool", ())),
            describe(time, ("int64", ())),
            describe(w, (x.dtype, [None] * 2)),
            describe(h, (x.dtype, [None] * (x.rank - 1))),
        ],
        [still, later, same, new, out],
    )
    turns = g.given([np.array(g.randint(1, length)) for length in sizes_of(x.shape[0])])
    weight = g.weight([width, width], x.dtype, max(sizes_of(width)) ** -0.5)
    state = g.constant(0, "int64"), weight, g.weight(x.shape[1:], x.dtype)
    need(finite(*state))
    results = g("Loop", turns, g.constant(True), *state, results=4, captures=[x, one], body=body)
    return g.choice(results[2:])


@step(1)
def loop(g: Grower, x: Value) -> Value:
    need(x.dtype != "bfloat16" and filled(x))
    turn, going, carried, still, updated, stacked = (g.name() for _ in range(6))
    body = _subgraph(
        [
            helper.make_node("Identity", [going], [still]),
            helper.make_node(g.choice(["Add", "Max"]), [carried, x.name], [updated]),
            helper.make_node("Identity", [carried], [stacked]),
        ],
        [
            describe(turn, ("int64", ())),
            describe(going, ("bool", ())),
            describe(carried, (x.dtype, [None] * x.rank)),
        ],
        [still, updated, stacked],
    )
    turns = g.given([np.array(g.randint(1, 3)) for _ in range(FEEDS)])
    start = g.weight(x.shape, x.dtype)
    return g.choice(g("Loop", turns, g.constant(True), start, results=2, captures=[x], body=body))
