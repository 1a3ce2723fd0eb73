"""From a model's raw scores, with a row for each sample, to its labels and probabilities."""

import math

from tilewright.dialects import relax
from tilewright.dialects.relax import shape_of
from tilewright.dtypes import Array
from tilewright.frontend.building.delegation import posing_as
from tilewright.frontend.building.node import Node, Value
from tilewright.frontend.operators.ml.attributes import numbers, refuse_strings
from tilewright.frontend.operators.tensor.selection import arg_extreme

TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")
"""In the order in which `TreeEnsemble` numbers them."""

_WINITZKI = 0.147  # The constant of his approximation to the inverse of erf.
_NEARLY_ZERO = 1e-7


def post_transform(n: Node) -> str:
    return n.choice("post_transform", *TRANSFORMS)


def _probit(n: Node, p: Value) -> Value:
    """Good to about three digits. ONNX's reference and ONNX Runtime use the same approximation."""
    x = n.apply("sub", n.apply("mul", p, 2), 1)
    log = n.apply("log", n.apply("mul", n.apply("sub", 1, x), n.apply("add", 1, x)))
    v = n.apply("add", n.apply("mul", log, 0.5), 2 / (math.pi * _WINITZKI))
    root = n.apply("sqrt", n.apply("sub", n.apply("mul", v, v), n.apply("div", log, _WINITZKI)))
    size = n.apply("sqrt", n.apply("mul", n.apply("relu", n.apply("sub", root, v)), 2))
    return n.apply("mul", n.apply("sign", x), size)


def transformed(n: Node, scores: Value, transform: str) -> Value:
    """As in ONNX Runtime, a single column is changed only by PROBIT."""
    if transform == "PROBIT":
        return _probit(n, scores)
    if transform == "NONE" or shape_of(scores)[1] == 1:
        return scores
    if transform == "LOGISTIC":
        return n.apply("sigmoid", scores)
    if transform == "SOFTMAX_ZERO":
        is_zero = n.apply("le", n.apply("abs", scores), _NEARLY_ZERO)
        scores = n.apply("where", is_zero, -math.inf, scores)
    return n.emit(relax.SoftmaxOp, scores, axis=1)


def both_classes(n: Node, score: Value, transform: str, is_margin: bool) -> Value:
    """Two columns from the second class's score, which is a signed margin or a probability."""
    is_margin = is_margin or transform == "LOGISTIC"
    other = n.apply("neg", score) if is_margin else n.apply("sub", 1, score)
    pair = n.emit(relax.ConcatOp, other, score, axis=1)
    return pair if transform.startswith("SOFTMAX") else transformed(n, pair, transform)


def class_labels(n: Node, name: str) -> Array:
    refuse_strings(n)
    if not (labels := numbers(n, name, "int64")).size:
        n.fail(f"the attribute {name!r} is missing")
    return labels


def best_label(n: Node, scores: Value, labels: Array) -> Value:
    """The label of each row's highest score. The first wins a tie."""
    best = arg_extreme(posing_as(n, "ArgMax", axis=1, keepdims=0), scores)
    return n.emit(relax.TakeOp, n.constant(labels), best, axis=0)


def label_above(n: Node, score: Value, threshold: float, labels: Array) -> Value:
    """The second label where a single column of scores exceeds a threshold, else the first."""
    first, second = (n.scalar(int(label), "int64") for label in labels)
    above = n.apply("lt", threshold, n.reshape(score, shape_of(score)[:1]))
    return n.apply("where", above, second, first)
