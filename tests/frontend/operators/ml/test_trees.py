from collections import defaultdict

import numpy as np
import pytest
from onnx import numpy_helper

from tests.frontend.builds import compare, on_each_build
from tests.frontend.graphs import f32, fails_and_recovers
from tests.frontend.operators.ml.graphs import MlGraph
from tests.models import assert_close, reference

MODES = [f"BRANCH_{x}" for x in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")]
# Few values, so that features often equal thresholds.
VALUES = f32(-np.inf, -1, -0.0, 0, 0.5, 1, 2, np.inf)


def trees(prefix, count, targets, modes=MODES[:1], each=None, low=-1.0, nan=False, leaves=9):
    """Trees of up to so many `leaves`, with weights for `each` of the targets."""
    rng, lists = np.random.default_rng(count), defaultdict(list)
    for tree in range(count):
        sizes = [int(rng.integers(1, leaves + 1))]
        for node, size in enumerate(sizes):
            lists["nodes_treeids"].append(tree * 2)
            lists["nodes_nodeids"].append(node)
            lists["nodes_featureids"].append(int(rng.integers(4)))
            lists["nodes_values"].append(float(rng.choice(VALUES)))
            lists["nodes_modes"].append(str(rng.choice(modes)) if size > 1 else "LEAF")
            lists["nodes_missing_value_tracks_true"].append(int(rng.integers(1 + nan)))
            lists["nodes_truenodeids"].append(len(sizes) * (size > 1))
            lists["nodes_falsenodeids"].append((len(sizes) + 1) * (size > 1))
            if size > 1:
                sizes += [left := int(rng.integers(1, size)), size - left]
                continue
            for target in rng.permutation(targets)[:each]:
                lists[f"{prefix}_treeids"].append(tree * 2)
                lists[f"{prefix}_nodeids"].append(node)
                lists[f"{prefix}_ids"].append(int(target))
                lists[f"{prefix}_weights"].append(rng.uniform(low, 1) / count)
    return dict(lists)


def rows(count, dtype="float32"):
    return {"x": np.random.default_rng(0).choice([*VALUES, np.nan], (count, 4)).astype(dtype)}


@on_each_build
def test_every_comparison_with_and_without_missing_values(build):
    g = MlGraph(x=("n", 4))
    for count, modes, nan in [(3, MODES[:1], False), (11, MODES[1:4], True), (43, MODES, True)]:
        g.ml(
            "TreeEnsembleRegressor",
            "x",
            n_targets=2,
            base_values=[1.0, 2],
            **trees("target", count, 2, modes, nan=nan),
        )
    compare(g, build, rows(1), rows(300))


@pytest.mark.parametrize("aggregate", ["AVERAGE", "MIN", "MAX"])
def test_leaves_that_have_some_of_the_targets(check, aggregate):
    g = MlGraph(x=("n", 4))
    for count, targets, each in [(2, 7, 1), (10, 3, 2)]:
        options = trees("target", count, targets, each=each)
        g.ml(
            "TreeEnsembleRegressor", "x", n_targets=targets, aggregate_function=aggregate, **options
        )
    lib = check(g, rows(50))
    assert [y.shape for y in lib.run(rows(0))] == [(0, 7), (0, 3)]


def test_classifiers(check):
    g = MlGraph(x=("n", 4))
    for labels, options in [
        ([7, 3, 5], trees("class", 9, 3, low=0)),
        ([7, 3, 5], trees("class", 9, 3, each=1) | {"base_values": [0.1, 0, 0.2]}),
        ([7, 3], trees("class", 5, 1, low=0)),
        ([7, 3], trees("class", 5, 1) | {"base_values": [0.1], "post_transform": "LOGISTIC"}),
    ]:
        g.ml("TreeEnsembleClassifier", "x", classlabels_int64s=labels, **options)
    check(g, rows(50))


def test_float64_thresholds_are_not_rounded():
    g, options = MlGraph(x=("float64", ("n", 4))), trees("target", 6, 1, MODES)
    thresholds = numpy_helper.from_array(np.array(options.pop("nodes_values")) + 1e-12)
    g.ml("TreeEnsembleRegressor", "x", n_targets=1, nodes_values_as_tensor=thresholds, **options)
    g.check({"x": rows(50, "float64")["x"] + np.tile([0, 1e-12, 2e-12, 0, 1e-12], 10)[:, None]})


def test_sets_of_categories(check):
    g = MlGraph(x=("n", 4))
    g.ml(
        "TreeEnsemble",
        "x",
        n_targets=2,
        tree_roots=[0],
        nodes_modes=numpy_helper.from_array(np.array([6, 1, 6], np.uint8)),
        nodes_featureids=[0, 1, 2],
        nodes_splits=numpy_helper.from_array(f32(0, 1, 0)),
        membership_values=numpy_helper.from_array(f32(2, 0, 5, np.nan, 1, np.nan)),
        nodes_missing_value_tracks_true=[1, 0, 0],
        nodes_truenodeids=[1, 0, 2],
        nodes_trueleafs=[0, 1, 1],
        nodes_falsenodeids=[2, 1, 3],
        nodes_falseleafs=[0, 1, 1],
        leaf_targetids=[0, 1, 0, 1],
        leaf_weights=numpy_helper.from_array(f32(1, 2, 3, 4)),
    )
    check(g, rows(100))


def test_too_few_features():
    g = MlGraph(x=("n", "features"))
    g.ml("TreeEnsembleRegressor", "x", n_targets=1, **trees("target", 6, 1))
    lib, feed = g.compile(), rows(3)
    assert_close(lib.run(feed), reference(g.model(), feed))
    fails_and_recovers(lib, feed, "reads feature 3, but the input has 2", x=feed["x"][:, :2].copy())


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("nodes_truenodeids", 0, "cycle"),
        ("nodes_truenodeids", 99, "a node that it does not have"),
        ("nodes_nodeids", 0, "the same id"),
        ("nodes_featureids", -1, "a feature"),
        ("nodes_modes", "BRANCH", "the mode 'BRANCH'"),
        ("target_ids", 1, "a target or class"),
        ("base_values", 1.0, "base_values has 2 elements"),
    ],
)
def test_tables_that_are_no_trees(name, value, message):
    g, options = MlGraph(x=(1, 4)), trees("target", 6, 1)
    options[name] = [value] * len(options.get(name, "ab"))
    g.ml("TreeEnsembleRegressor", "x", n_targets=1, **options)
    g.refused(message)
