"""Non-maximum suppression.

Nothing is sorted. Each pick is a pass of vector operations over a class's candidates, which finds
the best that is left and strikes out those that overlap it.
"""

import math
from collections.abc import Sequence
from functools import partial

from tilewright.dialects import relax
from tilewright.dialects import symbolic as sym
from tilewright.dialects.relax import Tensor, shape_of, tensor_of
from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir import Buffer, Expr, KernelBuilder, expr
from tilewright.frontend.arguments import dims_of_rank, extreme, one_number
from tilewright.frontend.node import HUGE, Node, Value, operator
from tilewright.frontend.selection import nonzero


def _edges(box: Sequence[Expr], centered: bool) -> list[Expr]:
    """The low edge on each of the two axes, and then the high ones."""
    if centered:
        return [box[axis] + box[axis + 2] * side for side in (-0.5, 0.5) for axis in (0, 1)]
    return [expr.apply(side, box[a], box[a + 2]) for side in ("min", "max") for a in (0, 1)]


def _overlap_exceeds(a: Sequence[Expr], b: Sequence[Expr], threshold: Expr) -> Expr:
    height, width = (
        expr.apply("min", a[axis + 2], b[axis + 2]) - expr.apply("max", a[axis], b[axis])
        for axis in (0, 1)
    )
    common = height * width
    union = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - common
    return (height > 0) & (width > 0) & (common / union > threshold)


def _pick(
    centered: bool,
    most: Dim,
    k: KernelBuilder,
    picks: Buffer,
    boxes: Buffer,
    scores: Buffer,
    eligible: Buffer,
    threshold: Buffer,
) -> None:
    """Each class's boxes in the order that they are kept, and then -1. It has `most` candidates."""
    batch, classes, count = scores.shape
    k.block(picks, lambda *_: expr.index(-1))
    with k.loop("class", batch * classes, "parallel") as task:
        b, c = sym.unflatten(task, (batch, classes), k.ranges)
        # A candidate that is struck out has the score NaN.
        left, edges = k.alloc("left", "float32", [most]), k.alloc("edges", "float32", (4, most))
        origins, best = k.alloc("origins", "int64", [most]), k.alloc("best", "int64", ())
        found, peak = k.alloc("found", "int64", ()), k.alloc("peak", "float32", ())
        winner, nan = k.alloc("winner", "float32", [4]), expr.const(math.nan, "float32")
        k.block(left, lambda *_: nan)
        k.block(edges, lambda *_: nan)
        k.store(found, (), expr.index(0))
        with k.loop("box", count) as box, k.when(eligible[b, c, box]):
            for side, edge in enumerate(_edges([boxes[b, box, j] for j in range(4)], centered)):
                k.store(edges, (side, found[()]), edge)
            k.store(left, [found[()]], scores[b, c, box])
            k.store(origins, [found[()]], expr.index(box))
            k.store(found, (), found[()] + 1)

        def place_of_peak(j: Dim) -> Expr:
            return expr.select(expr.apply("eq", left[j], peak[()]), expr.index(j), HUGE)

        def surviving(j: Dim) -> Expr:
            pair = [edges[side, j] for side in range(4)], [winner[side] for side in range(4)]
            return expr.select(_overlap_exceeds(*pair, threshold[()]), nan, left[j])

        k.store(best, (), expr.select(found[()] > 0, expr.index(0), HUGE))
        with k.loop("pick", picks.shape[2]) as turn, k.when(best[()] < HUGE):
            k.block(peak, lambda *j: left[j], over=[most], combiner="maxnum")
            k.block(best, place_of_peak, over=[most], combiner="min")
            with k.when(best[()] < HUGE):
                k.store(picks, (b, c, turn), origins[best[()]])
                k.store(left, [best[()]], nan)
                for side in range(4):
                    k.store(winner, [side], edges[side, best[()]])
                k.block(left, surviving)


@operator("NonMaxSuppression")
def non_max_suppression(
    n: Node,
    boxes: Value,
    scores: Value,
    limit: Value | None = None,
    overlap: Value | None = None,
    lowest: Value | None = None,
) -> Value:
    limit, overlap, lowest = (
        x if x and tensor_of(x).size != 0 else None for x in (limit, overlap, lowest)
    )
    batch, classes, count = dims_of_rank(n, scores, 3, "the tensor of scores")
    boxes = n.cast(n.conform(boxes, (batch, count, 4), "the tensor of boxes"), "float32")
    scores = n.cast(scores, "float32")
    overlap = one_number(n, overlap or n.scalar(0, "float32"), "float32", "iou_threshold")
    valid = n.apply("and", n.apply("le", 0, overlap), n.apply("le", overlap, 1))
    n.check(n.dim(valid, ""), "iou_threshold must be from 0 to 1")
    eligible = (
        n.apply("lt", one_number(n, lowest, "float32", "score_threshold"), scores)
        if lowest
        else n.apply("not", n.apply("isnan", scores))
    )
    candidates = n.emit(relax.ReduceOp, n.cast(eligible, "int64"), axes=[2], combiner="add")
    most = n.size(n.dim(extreme(n, candidates, "max"), ""))
    kept = n.size(sym.clamp(n.dim(limit, "max_output_boxes_per_class"), 0, most)) if limit else 0

    define = partial(_pick, bool(n.attr("center_point_box", 0)), most)
    result = Tensor((batch, classes, kept), "int64")
    (picks,) = n.kernel([result], define, boxes, scores, eligible, overlap)
    places = nonzero(n, n.apply("le", 0, picks))

    def element(i: Sequence[Dim], places: Buffer, picks: Buffer) -> Expr:
        box = picks[[places[axis, i[0]] for axis in range(3)]]
        return expr.select(expr.test([i[1] - 2]), box, places[i[1], i[0]])

    return n.compute((shape_of(places)[1], 3), "int64", element, places, picks)
