"""Support vector machines, in the form that libsvm gives them."""

from collections.abc import Sequence

import numpy as np

from tilewright.dialects import relax
from tilewright.dialects import symbolic as sym
from tilewright.dialects.relax import Tensor, shape_of
from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir import Buffer, Expr, KernelBuilder, expr
from tilewright.dtypes import Array
from tilewright.frontend.building.node import Node, Value, operator
from tilewright.frontend.operators.ml import scores
from tilewright.frontend.operators.ml.attributes import matrix, numbers, samples
from tilewright.frontend.operators.ml.linear import affine

# libsvm's limits. Its probabilities are those of the round in which it stops, so they must match.
_LEAST_PROBABILITY, _MOST_ROUNDS, _RESIDUAL = 1e-7, 100, 0.005


def _squared_distances(k: KernelBuilder, out: Buffer, x: Buffer, vectors: Buffer) -> None:
    def term(row: Dim, column: Dim, feature: Dim) -> Expr:
        difference = x[row, feature] - vectors[feature, column]
        return difference * difference

    k.block(out, term, over=x.shape[1:])


def _similarities(n: Node, x: Value, count: int) -> Value:
    """The kernel function of each sample and each support vector."""
    kind = n.choice("kernel_type", "LINEAR", "POLY", "RBF", "SIGMOID")
    gamma, offset, degree = numbers(n, "kernel_params", "float32", 0, 3).tolist() or (0, 0, 0)
    vectors = matrix(n, "support_vectors", count)
    x = samples(n, x, "float32", vectors.shape[1])
    columns = n.constant(np.ascontiguousarray(vectors.T))
    if kind == "RBF":
        result = Tensor((shape_of(x)[0], count), "float32")
        (distances,) = n.kernel([result], _squared_distances, x, columns)
        return n.apply("exp", n.apply("mul", distances, -gamma))
    y = n.emit(relax.MatmulOp, x, columns)
    if kind == "LINEAR":
        return y
    y = n.apply("add", n.apply("mul", y, gamma), offset)
    return n.apply("pow", y, degree) if kind == "POLY" else n.apply("tanh", y)


@operator("ai.onnx.ml.SVMRegressor")
def svm_regressor(n: Node, x: Value) -> Value:
    x = _similarities(n, x, count) if (count := n.attr("n_supports", 0)) else x
    y = affine(n, x, matrix(n, "coefficients", 1), numbers(n, "rho", "float32", 1))
    if n.attr("one_class", 0):
        return n.apply("where", n.apply("lt", 0, y), 1, n.scalar(-1, "float32"))
    return y


def _pair_weights(n: Node, counts: Array) -> Array:
    """For each pair of classes, the weight of every support vector in its decision."""
    classes, owners = len(counts), np.repeat(np.arange(len(counts)), counts)
    given = numbers(n, "coefficients", "float32", (classes - 1) * len(owners))
    given = given.reshape(classes - 1, -1)
    first, second = np.triu_indices(classes, 1)
    of_second = np.where(owners == second[:, None], given[first], np.float32(0))
    return np.where(owners == first[:, None], given[second - 1], of_second)


def _votes(n: Node, decisions: Value, classes: int) -> Value:
    """How many of its pairs each class wins. A positive decision is for the pair's first class."""
    first, second = (np.eye(classes, dtype=np.float32)[i] for i in np.triu_indices(classes, 1))
    wins = n.cast(n.apply("lt", 0, decisions), "float32")
    return affine(n, wins, (first - second).T, second.sum(axis=0))


def _couple(k: KernelBuilder, out: Buffer, beats: Buffer) -> None:
    """The p that sums to 1 and minimizes pᵀQp, by method 2 of Wu, Lin and Weng (2004).

    `beats[row, i, j]` is the probability of class i, given that the class is i or j.
    """
    classes = sym.constant_term(out.shape[1])
    with k.loop("row", out.shape[0], "parallel") as row:
        q, p = k.alloc("q", "float32", (classes, classes)), k.alloc("p", "float32", [classes])
        qp = k.alloc("qp", "float32", [classes])
        pqp, worst, step = (k.alloc(name, "float32", ()) for name in ("pqp", "worst", "step"))
        k.block(q, lambda *i: -beats[row, i[1], i[0]] * beats[row, i[0], i[1]])
        with k.loops((classes, classes)) as (i, j):
            k.store(q, (i, i), q[i, i] + beats[row, j, i] * beats[row, j, i])
        k.block(p, lambda *_: expr.const(1 / classes, "float32"))
        k.store(worst, (), expr.const(1, "float32"))
        is_unsettled = worst[()] >= _RESIDUAL / classes
        with k.loop("round", _MOST_ROUNDS), k.when(is_unsettled):
            k.block(qp, lambda *i: q[i] * p[i[1]], over=[classes])
            k.block(pqp, lambda *i: p[i] * qp[i], over=[classes])
            k.block(
                worst, lambda *i: expr.apply("abs", qp[i] - pqp[()]), over=[classes], combiner="max"
            )
            with k.when(is_unsettled), k.loop("class", classes) as i:
                k.store(step, (), (pqp[()] - qp[i]) / q[i, i])
                change, total = step[()], 1 + step[()]
                k.store(p, [i], p[i] + change)
                k.store(
                    pqp, (), (pqp[()] + change * (change * q[i, i] + 2 * qp[i])) / total / total
                )
                with k.loop("other", classes) as j:
                    k.store(qp, [j], (qp[j] + change * q[i, j]) / total)
                    k.store(p, [j], p[j] / total)
        with k.loop("class", classes) as i:
            k.store(out, (row, i), p[i])


def _probabilities(n: Node, decisions: Value, classes: int) -> Value:
    first, second = np.triu_indices(classes, 1)
    slope, offset = (n.constant(numbers(n, f"prob_{x}", "float32", len(first))) for x in "ab")
    p = n.apply("sigmoid", n.apply("neg", n.apply("add", n.apply("mul", decisions, slope), offset)))
    p = n.apply("min", n.apply("max", p, _LEAST_PROBABILITY), 1 - _LEAST_PROBABILITY)
    pairs = np.zeros((classes, classes), np.int64)
    pairs[first, second] = pairs[second, first] = np.arange(len(first))

    def beats(at: Sequence[Dim], p: Buffer, pairs: Buffer) -> Expr:
        row, i, j = at
        own = p[row, pairs[i, j]]
        return expr.select(
            expr.test([j - i - 1]), own, expr.select(expr.test([i - j - 1]), 1 - own, 0)
        )

    rows = shape_of(p)[0]
    table = n.compute((rows, classes, classes), "float32", beats, p, n.constant(pairs))
    return n.kernel([Tensor((rows, classes), "float32")], _couple, table)[0]


@operator("ai.onnx.ml.SVMClassifier")
def svm_classifier(n: Node, x: Value) -> list[Value]:
    labels, transform = scores.class_labels(n, "classlabels_ints"), scores.post_transform(n)
    classes = len(labels)
    counts = numbers(n, "vectors_per_class", "int64", 0, classes)
    if classes < 2 or (counts < 0).any():
        n.fail("it needs two classes or more, and vectors_per_class must not be negative")
    if not counts.any():
        y = affine(n, x, matrix(n, "coefficients", classes), numbers(n, "rho", "float32")[:1])
        return [scores.best_label(n, y, labels), scores.transformed(n, y, transform)]
    similarities, weights = _similarities(n, x, int(counts.sum())), _pair_weights(n, counts)
    y = affine(n, similarities, weights, numbers(n, "rho", "float32", len(weights)))
    label = scores.best_label(n, _votes(n, y, classes), labels)
    if n.attr("prob_a", None):
        return [label, scores.transformed(n, _probabilities(n, y, classes), transform)]
    if classes == 2:
        return [label, scores.both_classes(n, y, transform, transform == "NONE")]
    return [label, scores.transformed(n, y, transform)]
