"""Non-maximum suppression.

Nothing is sorted. A tournament gives out a class's candidates, the best first, until enough are
kept. Each is compared with those kept so far, a vector at a time.
"""

import math
from collections.abc import Sequence
from functools import partial

from tilewright.dialects import relax
from tilewright.dialects import symbolic as sym
from tilewright.dialects.relax import Tensor, shape_of, tensor_of
from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir import Buffer, Expr, KernelBuilder, expr
from tilewright.frontend.building.arguments import dims_of_rank, doublings, extreme, one_number
from tilewright.frontend.building.node import Node, Value, operator
from tilewright.frontend.operators.tensor.selection import nonzero

_BOXES_TOGETHER = 32
_NOBODY, _POSITION = expr.identity("max", "int64"), (1 << 32) - 1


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


class _Tournament:
    """A binary tree of maxima. A leaf's key holds its score, and below that its position."""

    def __init__(self, k: KernelBuilder, leaves: Dim, levels: Dim) -> None:
        self.k, self.leaves, self.levels = k, leaves, levels
        self.keys = k.alloc("keys", "int64", [2 * leaves + 2])
        k.block(self.keys, lambda *_: _NOBODY)

    def enter(self, leaf: Expr, score: Expr) -> None:
        bits = expr.bitcast(score, "int32")
        ordered = expr.cast(expr.select(bits < 0, -(bits & 0x7FFFFFFF), bits), "int64")
        key = expr.apply("shl", ordered, 32) | (_POSITION - leaf)
        self.k.store(self.keys, [leaf + expr.index(self.leaves)], key)

    def _play(self, node: Expr) -> None:
        self.k.store(
            self.keys, [node], expr.apply("max", self.keys[node * 2], self.keys[node * 2 + 1])
        )

    def start(self) -> None:
        with self.k.loop("node", sym.maximum(self.leaves - 1, 0)) as step:
            self._play(expr.index(self.leaves - 1 - step))

    @property
    def is_open(self) -> Expr:
        return self.keys[1] > _NOBODY

    def take(self) -> Expr:
        """Remove the winner, and return its leaf."""
        k, leaf = self.k, self.k.alloc("leaf", "int64", ())
        k.store(leaf, (), _POSITION - (self.keys[1] & _POSITION))
        k.store(self.keys, [node := leaf[()] + expr.index(self.leaves)], _NOBODY)
        with k.loop("level", self.levels) as level:
            self._play(expr.apply("shr", node, expr.index(level + 1)))  # Node 0 is a spare.
        return leaf[()]


def _pick(
    centered: bool,
    most: Dim,
    levels: Dim,
    k: KernelBuilder,
    picks: Buffer,
    boxes: Buffer,
    scores: Buffer,
    eligible: Buffer,
    threshold: Buffer,
) -> None:
    """Each class's boxes in the order that they are kept, and then -1. It has `most` candidates."""
    (batch, classes, count), limit = scores.shape, picks.shape[2]
    groups = sym.ceildiv(limit, _BOXES_TOGETHER)
    k.block(picks, lambda *_: expr.index(-1))
    with k.loop("class", batch * classes, "parallel") as task:
        b, c = sym.unflatten(task, (batch, classes), k.ranges)
        found, kept = (k.alloc(name, "int64", ()) for name in ("found", "kept"))
        origins, hit = k.alloc("origins", "int64", [most]), k.alloc("hit", "int32", ())
        edges = k.alloc("edges", "float32", (4, groups * _BOXES_TOGETHER))
        own, tournament = k.alloc("own", "float32", [4]), _Tournament(k, most, levels)
        k.block(edges, lambda *_: expr.const(math.nan, "float32"))  # These overlap nothing.
        k.store(found, (), expr.index(0))
        k.store(kept, (), expr.index(0))
        with k.loop("box", count) as box, k.when(eligible[b, c, box]):
            tournament.enter(found[()], scores[b, c, box])
            k.store(origins, [found[()]], expr.index(box))
            k.store(found, (), found[()] + 1)
        tournament.start()

        with k.loop("turn", most), k.when(tournament.is_open & (kept[()] < expr.index(limit))):
            best = origins[tournament.take()]
            for side, edge in enumerate(_edges([boxes[b, best, j] for j in range(4)], centered)):
                k.store(own, [side], edge)
            k.store(hit, (), expr.index(0))
            with k.loop("group", groups) as group:
                first = group * _BOXES_TOGETHER

                def overlaps(j: Dim) -> Expr:
                    pair = [edges[side, first + j] for side in range(4)], [own[s] for s in range(4)]
                    return _overlap_exceeds(*pair, threshold[()])

                with k.when((hit[()] < 1) & (expr.index(first) < kept[()])):
                    k.block(hit, overlaps, over=[_BOXES_TOGETHER], combiner="max")
            with k.when(hit[()] < 1):
                for side in range(4):
                    k.store(edges, (side, kept[()]), own[side])
                k.store(picks, (b, c, kept[()]), best)
                k.store(kept, (), kept[()] + 1)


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

    define = partial(_pick, bool(n.attr("center_point_box", 0)), most, doublings(n, most))
    result = Tensor((batch, classes, kept), "int64")
    (picks,) = n.kernel([result], define, boxes, scores, eligible, overlap)
    places = nonzero(n, n.apply("le", 0, picks))

    def element(i: Sequence[Dim], places: Buffer, picks: Buffer) -> Expr:
        box = picks[[places[axis, i[0]] for axis in range(3)]]
        return expr.select(expr.test([i[1] - 2]), box, places[i[1], i[0]])

    return n.compute((shape_of(places)[1], 3), "int64", element, places, picks)
