"""Linear models."""

import numpy as np

from tilewright.dialects import relax
from tilewright.dtypes import Array
from tilewright.frontend.building.node import Node, Value, operator
from tilewright.frontend.operators.ml import scores
from tilewright.frontend.operators.ml.attributes import matrix, numbers, samples


def affine(n: Node, x: Value, weights: Array, offsets: Array) -> Value:
    """A column for each row of the weights. There may be no offsets."""
    x = samples(n, x, "float32", weights.shape[1])
    y = n.emit(relax.MatmulOp, x, n.constant(np.ascontiguousarray(weights.T)))
    return n.apply("add", y, n.constant(offsets)) if offsets.size else y


def _linear(n: Node, x: Value, columns: int) -> Value:
    weights = matrix(n, "coefficients", columns)
    return affine(n, x, weights, numbers(n, "intercepts", "float32", 0, columns))


@operator("ai.onnx.ml.LinearRegressor")
def linear_regressor(n: Node, x: Value) -> Value:
    return scores.transformed(n, _linear(n, x, n.attr("targets", 1)), scores.post_transform(n))


@operator("ai.onnx.ml.LinearClassifier")
def linear_classifier(n: Node, x: Value) -> list[Value]:
    labels, transform = scores.class_labels(n, "classlabels_ints"), scores.post_transform(n)
    columns = len(n.attr("intercepts", labels))
    y = _linear(n, x, columns)
    if (columns, len(labels)) == (1, 2):
        return [scores.label_above(n, y, 0, labels), scores.both_classes(n, y, transform, False)]
    if columns != len(labels):
        n.fail(f"it has {columns} intercepts for {len(labels)} classes")
    label = (
        scores.best_label(n, y, labels) if columns > 1 else scores.label_above(n, y, 0, np.r_[:2])
    )
    return [label, scores.transformed(n, y, transform)]
