"""A random forest, of the size and form that scikit-learn and skl2onnx give by default."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.engines import ONNXRUNTIME, TILEWRIGHT
from benchmarks.measure import Options, side_by_side
from benchmarks.report import Row
from benchmarks.session import start
from benchmarks.zoo import Workload

_TREES, _LEAVES, _FEATURES, _CLASSES = 100, 600, 30, 3
_BATCHES = (1, 100, 10_000)


def forest(options: Options) -> Iterator[Row]:
    """A forest of 100 trees with 600 leaves each, against ONNX Runtime."""
    rng = np.random.default_rng(0)
    with TemporaryDirectory() as folder, ExitStack() as stack:
        _write_forest(model := Path(folder, "model.onnx"), rng)
        workers = {
            engine.name: stack.enter_context(start(engine, model, options.threads))
            for engine in (TILEWRIGHT, ONNXRUNTIME)
        }
        for rows in _BATCHES:
            workload = Workload(Path(folder, f"{rows}.npz"))
            np.savez(workload.path, x=rng.random((rows, _FEATURES), np.float32))
            yield {"rows": rows} | side_by_side(workers, workload, options)


def _grow(lists: dict[str, list[object]], tree: int, rng: np.random.Generator) -> None:
    """Cut the unit cube into boxes. A box gets leaves in proportion to its volume."""
    nodes = [(np.zeros(_FEATURES), np.ones(_FEATURES), _LEAVES)]
    for number, (low, high, leaves) in enumerate(nodes):
        feature, left = int(rng.integers(_FEATURES)), int(rng.integers(1, max(leaves, 2)))
        threshold = low[feature] + (high - low)[feature] * left / leaves
        entries: dict[str, object] = {
            "nodes_treeids": tree,
            "nodes_nodeids": number,
            "nodes_featureids": feature,
            "nodes_values": threshold,
            "nodes_modes": "BRANCH_LEQ" if leaves > 1 else "LEAF",
            "nodes_truenodeids": len(nodes) * (leaves > 1),
            "nodes_falsenodeids": (len(nodes) + 1) * (leaves > 1),
        }
        for name, value in entries.items():
            lists[name].append(value)
        if leaves > 1:
            is_cut = np.arange(_FEATURES) == feature
            nodes.append((low, np.where(is_cut, threshold, high), left))
            nodes.append((np.where(is_cut, threshold, low), high, leaves - left))
        else:
            lists["class_treeids"] += [tree] * _CLASSES
            lists["class_nodeids"] += [number] * _CLASSES
            lists["class_ids"] += range(_CLASSES)
            lists["class_weights"] += (rng.dirichlet([1] * _CLASSES) / _TREES).tolist()


def _write_forest(path: Path, rng: np.random.Generator) -> None:
    import onnx.parser

    lists = defaultdict[str, list[object]](list, classlabels_int64s=[*range(_CLASSES)])
    for tree in range(_TREES):
        _grow(lists, tree, rng)
    model = onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["": 17, "ai.onnx.ml": 3]>
        forest (float[n, {_FEATURES}] x) => (int64[n] label, float[n, {_CLASSES}] scores)
        {{ label, scores = ai.onnx.ml.TreeEnsembleClassifier(x) }}""")
    model.graph.node[0].attribute.extend(onnx.helper.make_attribute(*x) for x in lists.items())
    path.write_bytes(model.SerializeToString())
