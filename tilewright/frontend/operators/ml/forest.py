"""Evaluating decision trees. The trees are tables, so the code does not grow with them.

A branch on data is mispredicted half the time, so a step down a tree has none: it adds the result
of its comparison to a position in the table. Several trees take their steps together, so that
their loads overlap. A leaf leads to itself, and waits there for the others.
"""

from functools import partial

import numpy as np

from tilewright.dialects import relax
from tilewright.dialects import symbolic as sym
from tilewright.dialects.relax import Tensor, dtype_of, shape_of
from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir import Buffer, Expr, KernelBuilder, expr
from tilewright.dtypes import Array
from tilewright.frontend.building.node import Node, Value

LEQ, LT, GTE, GT, EQ, NEQ, MEMBER = range(7)
"""A branch's comparisons, as `TreeEnsemble` numbers them."""

_TREES_TOGETHER = 8  # Their positions fit in a CPU's registers.
_TASK_ROWS = 128  # A task takes all its rows through some trees while those are in the cache.
_PARTS = 4  # The trees are divided, so that a few rows still make several tasks.

# The columns of the table. The tag has two flags, and above them a leaf's number.
_FEATURE, _THRESHOLD, _NEXT, _TAG = range(4)
_NAN_PASSES, _ONLY_EQUAL, _FLAG_BITS = 1, 2, 2


class Forest:
    """Trees as ONNX describes them. A root or child is a branch's number, or `~leaf` for a leaf."""

    roots: Array
    leaves: int
    # For each branch:
    features: Array
    modes: Array
    thresholds: Array
    nan_is_true: Array
    if_true: Array
    if_false: Array
    # For each weight:
    weights: Array
    leaf_ids: Array
    target_ids: Array


def _depth(n: Node, forest: Forest) -> int:
    """The most branches on one path."""
    level, depth = np.ones(len(forest.modes), np.bool_), 0
    while count := np.count_nonzero(level):
        children = np.concatenate([forest.if_true[level], forest.if_false[level]])
        level, depth = np.zeros_like(level), depth + 1
        level[children[children >= 0]] = True
        if np.count_nonzero(level) == count:
            n.fail("its nodes form a cycle, and so are no trees")
    return depth


def _table(forest: Forest, roots: Array, dtype: str) -> Array:
    """A row for each root, then two for each branch: where it leads if its test fails or passes.

    Every test is `x <= threshold`, or `x == threshold`. The other comparisons swap the children, or
    move the threshold down to the next float.
    """
    modes, thresholds = forest.modes, forest.thresholds.astype(dtype)
    is_swapped = np.isin(modes, (GTE, GT, NEQ))
    with np.errstate(over="ignore"):
        below = np.where(thresholds == -np.inf, np.nan, np.nextafter(thresholds, -np.inf))
    thresholds = np.where(np.isin(modes, (LT, GTE)), below, thresholds)
    nan_passes = (forest.nan_is_true | (modes == NEQ)) != is_swapped
    tags = nan_passes * _NAN_PASSES + np.isin(modes, (EQ, NEQ)) * _ONLY_EQUAL
    children = np.column_stack([forest.if_false, forest.if_true])
    children[is_swapped] = children[is_swapped, ::-1]

    nodes = np.concatenate([roots, children.ravel()])
    table = np.zeros((len(nodes), 4), dtype.replace("float", "int"))
    limits = table.view(dtype)[:, _THRESHOLD]
    limits[:], table[:, _NEXT], table[:, _TAG] = np.nan, np.arange(len(nodes)), ~nodes << _FLAG_BITS
    rows = np.flatnonzero(nodes >= 0)
    branches = nodes[rows]
    limits[rows], table[rows, _FEATURE] = thresholds[branches], forest.features[branches]
    table[rows, _NEXT], table[rows, _TAG] = len(roots) + 2 * branches, tags[branches]
    return table


def _leaf_tables(forest: Forest, targets: int, combiner: str) -> list[Array]:
    """Each leaf's weight for every target. If most are missing: those it has, and their targets."""
    order = np.argsort(forest.leaf_ids, kind="stable")
    leaves, ids, weights = forest.leaf_ids[order], forest.target_ids[order], forest.weights[order]
    places = np.arange(len(leaves)) - np.searchsorted(leaves, leaves)
    width, neutral = places.max(initial=0) + 1, expr.identity(combiner, "float64").value
    is_sparse = 2 * width < targets
    values = np.full((forest.leaves + 1, width if is_sparse else targets), neutral, weights.dtype)
    if not is_sparse:
        {"add": np.add, "min": np.minimum, "max": np.maximum}[combiner].at(
            values, (leaves, ids), weights
        )
        return [values]
    owners = np.zeros(values.shape, np.int32)
    values[leaves, places], owners[leaves, places] = weights, ids
    return [values, owners]


def _step(x: Buffer, row: Dim, table: Buffer, node: Expr, flags: int) -> Expr:
    """The node after `node`. Only the `flags` that some branch has cost anything."""
    value, tag = x[row, expr.cast(table[node, _FEATURE], "int64")], table[node, _TAG]
    threshold = expr.bitcast(table[node, _THRESHOLD], x.dtype)
    passes = value <= threshold
    if flags & _ONLY_EQUAL:
        passes &= (value >= threshold) | expr.apply("eq", tag & _ONLY_EQUAL, 0)
    if flags & _NAN_PASSES:
        passes |= expr.apply("ne", value, value) & expr.apply("ne", tag & _NAN_PASSES, 0)
    return expr.cast(table[node, _NEXT], "int64") + expr.cast(passes, "int64")


def _walk(
    groups: int,
    together: int,
    depth: int,
    flags: int,
    combiner: str,
    k: KernelBuilder,
    out: Buffer,
    x: Buffer,
    table: Buffer,
    weights: Buffer,
    owners: Buffer | None = None,
) -> None:
    """`out[part, row]` combines the leaves that the row reaches in that part's groups of trees."""
    parts, rows, targets = out.shape
    tasks = sym.ceildiv(rows, _TASK_ROWS), parts
    with k.loop("task", sym.product(tasks), "parallel") as task:
        block, part = sym.unflatten(task, tasks, k.ranges)
        first, count = block * _TASK_ROWS, sym.minimum(rows - block * _TASK_ROWS, _TASK_ROWS)
        nodes = k.alloc("nodes", "int64", [together])
        moved, following = k.alloc("moved", "int64", ()), k.alloc("following", "int64", ())
        with k.loop("row", count) as row, k.loop("target", targets) as target:
            k.store(out, (part, first + row, target), expr.identity(combiner, out.dtype))
        with (
            k.loop("group", sym.ceildiv(groups - part, parts)) as group,
            k.loop("row", count) as row,
        ):
            with k.loop("tree", together, "unrolled") as tree:
                k.store(nodes, [tree], expr.index((group * parts + part) * together + tree))
            k.store(moved, (), expr.index(1))
            with k.loop("level", depth), k.when(expr.apply("ne", moved[()], 0)):
                k.store(moved, (), expr.index(0))
                with k.loop("tree", together, "unrolled") as tree:
                    k.store(following, (), _step(x, first + row, table, nodes[tree], flags))
                    k.store(moved, (), moved[()] | (following[()] - nodes[tree]))
                    k.store(nodes, [tree], following[()])
            with (
                k.loop("column", weights.shape[1]) as column,
                k.loop("tree", together, "unrolled") as tree,
            ):
                leaf = expr.apply("shr", expr.cast(table[nodes[tree], _TAG], "int64"), _FLAG_BITS)
                target = column if owners is None else expr.cast(owners[leaf, column], "int64")
                at, weight = (
                    (part, first + row, target),
                    expr.cast(weights[leaf, column], out.dtype),
                )
                k.store(out, at, expr.apply(combiner, out[at], weight))


def _check(n: Node, forest: Forest, x: Value, targets: int) -> None:
    def within(ids: Array, first: int, end: int, what: str) -> None:
        if ((ids < first) | (ids >= end)).any():
            n.fail(f"it refers to {what} that it does not have")

    if not len(forest.roots) or targets < 1:
        n.fail("it needs at least one tree and one target")
    for ids in (forest.roots, forest.if_true, forest.if_false):
        within(ids, -forest.leaves, len(forest.modes), "a node")
    within(forest.target_ids, 0, targets, "a target or class")
    within(forest.features, 0, 1 << 31, "a feature")
    last, width = int(forest.features.max(initial=0)), shape_of(x)[1]
    n.check(sym.at_least(width, last + 1), f"it reads feature {last}, but the input has ", width)


def evaluate(n: Node, forest: Forest, x: Value, targets: int, aggregate: str) -> Value:
    """The SUM, AVERAGE, MIN or MAX over the trees, for each row of `x` and each target.

    The result is float64, so that a tie of votes does not depend on the order of the trees.
    """
    _check(n, forest, x, targets)
    combiner, trees = {"MIN": "min", "MAX": "max"}.get(aggregate, "add"), len(forest.roots)
    groups = sym.constant_term(sym.ceildiv(trees, _TREES_TOGETHER))
    together = sym.constant_term(sym.ceildiv(trees, groups))
    # The last group is filled up with a spare leaf, which has no weights.
    roots = np.append(forest.roots, np.full(groups * together - trees, ~forest.leaves))
    table = _table(forest, roots, dtype_of(x))
    flags = int(np.bitwise_or.reduce(table[:, _TAG])) & (_NAN_PASSES | _ONLY_EQUAL)
    define = partial(_walk, groups, together, _depth(n, forest), flags, combiner)
    shape = (shape_of(x)[0], targets)
    tables = map(n.constant, (table, *_leaf_tables(forest, targets, combiner)))
    (parts,) = n.kernel([Tensor((min(groups, _PARTS), *shape), "float64")], define, x, *tables)
    y = n.reshape(n.emit(relax.ReduceOp, parts, axes=[0], combiner=combiner), shape)
    if combiner != "add":  # A target that no leaf has a weight for is 0.
        return n.apply("where", n.apply("eq", y, expr.identity(combiner, "float64").value), 0, y)
    return n.apply("div", y, trees) if aggregate == "AVERAGE" else y
