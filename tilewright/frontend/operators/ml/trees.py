"""The three operators for ensembles of trees, each read into a `Forest`."""

from collections.abc import Sequence

import numpy as np

from tilewright.dialects.relax import dtype_of
from tilewright.dtypes import Array
from tilewright.frontend.building.arguments import float_dtype
from tilewright.frontend.building.node import Node, Value, operator
from tilewright.frontend.operators.ml import scores
from tilewright.frontend.operators.ml.attributes import numbers, samples
from tilewright.frontend.operators.ml.forest import EQ, MEMBER, Forest, evaluate

_LEAF = -1
_MODES = {
    b"BRANCH_LEQ": 0, b"BRANCH_LT": 1, b"BRANCH_GTE": 2, b"BRANCH_GT": 3, b"BRANCH_EQ": 4,
    b"BRANCH_NEQ": 5, b"LEAF": _LEAF,
}  # fmt: skip


def _rows(n: Node, x: Value) -> Value:
    return samples(n, x, "float64" if dtype_of(x) == "float64" else "float32")


def _nan_is_true(n: Node, count: int) -> Array:
    flags = numbers(n, "nodes_missing_value_tracks_true", "int64", 0, count)
    return flags != 0 if flags.size else np.zeros(count, np.bool_)


def _listed_by_ids(n: Node, prefix: str, dtype: str) -> Forest:
    """Trees whose nodes are named by a tree's id and a node's. Each tree's first is its root."""
    if unknown := set(names := n.attr("nodes_modes")) - _MODES.keys():
        n.fail(f"the mode {min(unknown).decode(errors='replace')!r} is not supported")
    modes = np.fromiter(map(_MODES.get, names), np.int64, count := len(names))
    trees, ids, features, if_true, if_false = (
        numbers(n, f"nodes_{name}ids", "int64", count)
        for name in ("tree", "node", "feature", "truenode", "falsenode")
    )
    is_branch = modes != _LEAF
    numbered = np.where(is_branch, np.cumsum(is_branch) - 1, -np.cumsum(~is_branch))
    order = np.argsort(keys := (trees << 32) + ids)
    if not np.diff(keys := keys[order]).all():
        n.fail("two nodes of one tree have the same id")

    def find(trees: Array, ids: Array) -> Array:
        places = np.searchsorted(keys, wanted := (trees << 32) + ids).clip(max=count - 1)
        if (keys[places] != wanted).any():
            n.fail("it refers to a node that it does not have")
        return numbered[order[places]]

    forest = Forest()
    forest.roots = numbered[np.sort(np.unique(trees, return_index=True)[1])]
    forest.leaves = count - int(is_branch.sum())
    forest.features, forest.modes = features[is_branch], modes[is_branch]
    forest.thresholds = numbers(n, "nodes_values", dtype, count)[is_branch]
    forest.nan_is_true = _nan_is_true(n, count)[is_branch]
    forest.if_true = find(trees[is_branch], if_true[is_branch])
    forest.if_false = find(trees[is_branch], if_false[is_branch])
    weights = numbers(n, f"{prefix}_weights", dtype)
    owner_trees, owner_ids, targets = (
        numbers(n, f"{prefix}_{name}ids", "int64", len(weights)) for name in ("tree", "node", "")
    )
    owners = find(owner_trees, owner_ids)
    used = owners < 0  # Old converters gave weights to branches too, which count for nothing.
    forest.weights, forest.leaf_ids, forest.target_ids = weights[used], ~owners[used], targets[used]
    return forest


def _with_base(n: Node, y: Value, base: Array) -> Value:
    return n.cast(n.apply("add", y, n.constant(base)) if base.size else y, "float32")


@operator("ai.onnx.ml.TreeEnsembleRegressor")
def tree_regressor(n: Node, x: Value) -> Value:
    x, targets = _rows(n, x), n.attr("n_targets")
    aggregate = n.choice("aggregate_function", "SUM", "AVERAGE", "MIN", "MAX")
    y = evaluate(n, _listed_by_ids(n, "target", dtype_of(x)), x, targets, aggregate)
    y = _with_base(n, y, numbers(n, "base_values", "float64", 0, targets))
    return scores.transformed(n, y, scores.post_transform(n))


@operator("ai.onnx.ml.TreeEnsembleClassifier")
def tree_classifier(n: Node, x: Value) -> list[Value]:
    labels, transform = scores.class_labels(n, "classlabels_int64s"), scores.post_transform(n)
    x = _rows(n, x)
    forest = _listed_by_ids(n, "class", dtype_of(x))
    # With two classes, converters list only the second one's score, and list it under class 0.
    is_binary = len(labels) == 2 and not forest.target_ids.any()
    columns = 1 if is_binary else len(labels)
    base = numbers(n, "base_values", "float64", 0, 1, columns)
    y = evaluate(n, forest, x, columns, "SUM")
    y = _with_base(n, y, np.pad(base, (0, base.size and columns - base.size)))
    if not is_binary:
        return [scores.best_label(n, y, labels), scores.transformed(n, y, transform)]
    is_margin = transform == "LOGISTIC" or bool((forest.weights < 0).any())
    label = scores.label_above(n, y, 0 if is_margin else 0.5, labels)
    return [label, scores.both_classes(n, y, transform, is_margin)]


def _expand_sets(n: Node, forest: Forest) -> None:
    """Turn each test for membership of a set into a chain of tests for equality."""
    heads, values = (
        np.flatnonzero(forest.modes == MEMBER),
        numbers(n, "membership_values", "float64"),
    )
    ends = np.isnan(values)
    sets = (np.cumsum(ends) - ends)[~ends]
    if len(heads) != ends.sum() + (~ends[-1:]).sum():
        n.fail(f"membership_values must hold {len(heads)} sets, with NaN after each")
    # Each head stays as a test that only NaN can pass, and leads to its set's chain.
    owners, added = heads[sets], len(forest.modes) + np.arange(len(sets))
    is_first, is_last = np.diff(sets, prepend=-1) != 0, np.diff(sets, append=-1) != 0
    otherwise = np.where(is_last, forest.if_false[owners], added + 1)
    forest.if_false = np.append(forest.if_false, otherwise)
    forest.thresholds = np.append(forest.thresholds, values[~ends])
    forest.features, forest.modes, forest.nan_is_true, forest.if_true = (
        np.append(column, column[owners])
        for column in (forest.features, forest.modes, forest.nan_is_true, forest.if_true)
    )
    forest.if_false[owners[is_first]], forest.thresholds[heads] = added[is_first], np.nan
    forest.modes[forest.modes == MEMBER] = EQ


def _numbered_choice(n: Node, name: str, default: int, choices: Sequence[str]) -> str:
    if not 0 <= (number := int(n.attr(name, default))) < len(choices):
        n.fail(f"{name} is {number}, but must be from 0 to {len(choices) - 1}")
    return choices[number]


@operator("ai.onnx.ml.TreeEnsemble")
def tree_ensemble(n: Node, x: Value) -> Value:
    dtype, rows, forest = float_dtype(n, x, "the input"), _rows(n, x), Forest()
    forest.modes = numbers(n, "nodes_modes", "int64")
    count = len(forest.modes)

    def children(side: str) -> Array:
        ids = numbers(n, f"nodes_{side}nodeids", "int64", count)
        return np.where(numbers(n, f"nodes_{side}leafs", "int64", count), ~ids, ids)

    if ((forest.modes < 0) | (forest.modes > MEMBER)).any():
        n.fail(f"nodes_modes must be from 0 to {MEMBER}")
    forest.roots = numbers(n, "tree_roots", "int64")
    forest.features = numbers(n, "nodes_featureids", "int64", count)
    forest.thresholds = numbers(n, "nodes_splits", "float64", count)
    forest.nan_is_true = _nan_is_true(n, count)
    forest.if_true, forest.if_false = children("true"), children("false")
    forest.weights = numbers(n, "leaf_weights", dtype_of(rows))
    forest.leaves = len(forest.weights)
    forest.leaf_ids = np.arange(forest.leaves)
    forest.target_ids = numbers(n, "leaf_targetids", "int64", forest.leaves)
    _expand_sets(n, forest)
    aggregate = _numbered_choice(n, "aggregate_function", 1, ("AVERAGE", "SUM", "MIN", "MAX"))
    y = n.cast(evaluate(n, forest, rows, n.attr("n_targets"), aggregate), dtype_of(rows))
    transform = _numbered_choice(n, "post_transform", 0, scores.TRANSFORMS)
    return n.cast(scores.transformed(n, y, transform), dtype)
