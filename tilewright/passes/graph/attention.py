"""Finds attention: a product, a scale, masks, a softmax and another product."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from xdsl.ir import SSAValue

from tilewright.dialects import relax
from tilewright.dialects import symbolic as sym
from tilewright.dialects.relax import Builder, shape_of
from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir.expr import HALVES
from tilewright.passes.graph.rewriting import (
    TablePass,
    TablePattern,
    commuted,
    operands,
    producer,
    scaled,
)

_VIEWS = (relax.ReshapeOp, relax.TransposeOp, relax.BroadcastToOp)
_MAX_MASKS = 3


@dataclass(frozen=True)
class _Mask:
    value: SSAValue
    negated: bool
    batch: tuple[Dim, ...]
    """The leading axes of the scores that it was applied to, which reshapes may regroup."""


@dataclass(frozen=True)
class _Scores:
    product: relax.MatmulOp
    batch: tuple[Dim, ...]
    """What the leading axes of the query and the key broadcast to."""
    scale: float = 1.0
    masks: tuple[_Mask, ...] = ()
    fill: float | None = None


def _batch_of(x: SSAValue) -> tuple[Dim, ...]:
    """The axes before the last two, of which attention takes two."""
    return (1,) * (4 - len(shape_of(x))) + shape_of(x)[:-2]


def _ungrouped(x: SSAValue) -> SSAValue | None:
    """The operand of a reshape that only splits the batch from the heads, or merges them."""
    if not (op := producer(x, relax.ReshapeOp)):
        return None
    before, after = shape_of(op.inputs[0]), shape_of(x)
    same = before[-2:] == after[-2:] and sym.product(before[:-2]) == sym.product(after[:-2])
    return op.inputs[0] if same and 2 <= len(before) <= 4 else None


def _unspread(x: SSAValue) -> SSAValue | None:
    """The operand of a broadcast of the batch, or of a number of queries or keys that is open."""
    if not (op := producer(x, relax.BroadcastToOp)) or len(own := shape_of(op.inputs[0])) < 2:
        return None
    pairs = zip(own[-2:], shape_of(x)[-2:], strict=True)
    return op.inputs[0] if all(a == b or isinstance(a, sym.Sym) for a, b in pairs) else None


def _spread(scores: _Scores, before: SSAValue, after: SSAValue) -> _Scores | None:
    """What broadcasts in the scores does so in the query, the key and the masks just as well."""
    if any(x.batch != _batch_of(before) for x in (scores, *scores.masks)):
        return None
    masks = tuple(replace(mask, batch=_batch_of(after)) for mask in scores.masks)
    return replace(scores, batch=_batch_of(after), masks=masks)


def _match_scores(value: SSAValue, masks_left: int = _MAX_MASKS) -> _Scores | None:
    if not value.has_one_use():
        return None
    if product := producer(value, relax.MatmulOp):
        return _Scores(product, _batch_of(value))
    if source := _ungrouped(value):
        return _match_scores(source, masks_left)
    if source := _unspread(value):
        inner = _match_scores(source, masks_left)
        return inner and _spread(inner, source, value)
    if found := scaled(value):
        inner = _match_scores(found[0], 0)
        return inner and replace(inner, scale=inner.scale * found[1])
    steps: list[tuple[SSAValue, SSAValue, bool, float | None]] = []
    if masks_left:
        steps += [(x, mask, False, None) for x, mask in commuted(value, "add")]
        if choice := operands(value, "where"):
            sides = ((choice[1], choice[2], False), (choice[2], choice[1], True))
            steps += [
                (x, choice[0], negate, c)
                for x, y, negate in sides
                if (c := relax.scalar_of(y)) is not None
            ]
    for x, mask, negate, fill in steps:
        inner = _match_scores(x, masks_left - 1) if x.type == value.type else None
        if inner and (None in (fill, inner.fill) or fill == inner.fill):
            masks = (*inner.masks, _Mask(mask, negate, _batch_of(value)))
            return replace(inner, masks=masks, fill=inner.fill if fill is None else fill)
    return None


def _unguarded(weights: SSAValue) -> SSAValue | None:
    """`p`, if the value is `where(isnan(p), 0, p)`."""
    if not (choice := operands(weights, "where")):
        return None
    condition, fill, p = choice
    guards = relax.scalar_of(fill) == 0 and tuple(operands(condition, "isnan")) == (p,)
    return p if guards and p.uses.get_length() == 2 and p.type == weights.type else None


def _uncast(value: SSAValue) -> SSAValue:
    """A 16-bit model casts around its softmax, which attention computes in float32 anyway."""
    if (op := producer(value, relax.CastOp)) and op.optional.data and value.has_one_use():
        value = op.inputs[0] if relax.dtype_of(value) == "float32" else value
    if (op := producer(value, relax.CastOp)) and value.has_one_use() and op.inputs[0].has_one_use():
        kinds = {relax.dtype_of(value), relax.dtype_of(op.inputs[0])}
        if kinds in ({"float32", half} for half in HALVES):
            return op.inputs[0]
    return value


def _unscaled(b: Builder, x: SSAValue) -> tuple[SSAValue, float]:
    """A value without the constant factor that was applied to it, even before some views."""
    if (found := scaled(x)) and math.isfinite(found[1]):
        inner, scale = _unscaled(b, found[0])
        return inner, scale * found[1]
    if isinstance(view := x.owner, _VIEWS):
        inner, scale = _unscaled(b, view.inputs[0])
        if inner is not view.inputs[0]:
            return b.emit(type(view), inner, **view.options), scale
    return x, 1.0


def _grouping(scores: _Scores, value: SSAValue, last: tuple[Dim, ...]) -> tuple[Dim, ...]:
    """The batch and the heads. `last` is how the second product groups them.

    A mask that varies along just one of them decides, since another grouping would copy it.
    Otherwise they are kept apart if the values were, so that a projection is read in place.
    """
    for mask in scores.masks:
        if _batch_of(mask.value) not in ((1, 1), mask.batch):
            return mask.batch
    apart = _ungrouped(value) if _batch_of(value) == last else None
    return _batch_of(apart) if apart else last


def _stretched(b: Builder, x: SSAValue, shape: Sequence[Dim]) -> SSAValue:
    """`x` broadcast to a shape of four axes, but with its constant dimensions of 1 left so."""
    own = shape_of(x := b.with_rank(x, 4))
    wanted = tuple(1 if a == 1 else c for a, c in zip(own, shape, strict=True))
    return x if wanted == own else b.emit(relax.BroadcastToOp, x, shape=wanted)


def _regrouped(b: Builder, x: SSAValue, own: tuple[Dim, ...], batch: tuple[Dim, ...]) -> SSAValue:
    """`x` with its leading axes broadcast to `own`, and then reshaped to `batch`."""
    x = b.with_rank(x, 4)
    if shape_of(x)[:2] != own:
        x = b.emit(relax.BroadcastToOp, x, shape=own + shape_of(x)[2:])
    return b.reshape(x, batch + shape_of(x)[2:])


def _attention(b: Builder, op: relax.MatmulOp) -> SSAValue | None:
    regrouped, value = op.inputs
    spread = _unspread(regrouped)
    is_spread = spread and spread.has_one_use() and shape_of(spread)[-1] == shape_of(regrouped)[-1]
    grouped = spread if spread and is_spread else regrouped
    weights = _ungrouped(grouped) or grouped
    unguarded = _unguarded(weights)
    shape = shape_of(weights)
    softmax = producer(_uncast(unguarded or weights), relax.SoftmaxOp)
    if not softmax or softmax.axis.data != len(shape) - 1:
        return None
    if not (weights.has_one_use() and regrouped.has_one_use()):
        return None
    narrow = relax.dtype_of(weights) in HALVES
    logits = _uncast(softmax.inputs[0]) if narrow else softmax.inputs[0]
    scores = _match_scores(logits) if logits.type == weights.type else None
    if scores and grouped is not regrouped:
        scores = _spread(scores, grouped, regrouped)
    outer = shape_of(op.result)[:-1]
    if not scores or max(len(shape), len(outer) + 1) > 4 or outer != shape_of(regrouped)[:-1]:
        return None
    queries, keys = shape_of(regrouped)[-2:]
    batch = _grouping(scores, value, _batch_of(regrouped))

    def arranged(x: SSAValue, own: tuple[Dim, ...], perm: tuple[int, ...]) -> SSAValue:
        return b.transpose(_regrouped(b, b.cast(x, relax.dtype_of(weights)), own, batch), perm)

    def mask(m: _Mask) -> SSAValue:
        x = _unspread(m.value) or m.value
        x = b.apply("not", x) if m.negated else x
        own_keys = (1, *shape_of(x))[-1]  # If it is open, attention stretches that axis itself.
        x = _stretched(b, x, (*m.batch, queries, own_keys if sym.variables(own_keys) else keys))
        fits = m.batch == batch or _batch_of(x) == (1, 1)
        return b.transpose(x if fits else _regrouped(b, x, m.batch, batch), (0, 1, 3, 2))

    (query, q_scale), (key, k_scale) = (_unscaled(b, x) for x in scores.product.inputs)
    depth = shape_of(query)[-1]
    query = _stretched(b, query, (*scores.batch, queries, depth))
    key = _stretched(b, key, (*scores.batch, depth, keys))
    y = b.emit(
        relax.AttentionOp,
        arranged(query, scores.batch, (0, 2, 1, 3)),
        arranged(key, scores.batch, (0, 3, 1, 2)),
        arranged(value, _batch_of(regrouped), (0, 2, 1, 3)),
        *map(mask, scores.masks),
        scale=scores.scale * q_scale * k_scale,
        fill=-math.inf if scores.fill is None else scores.fill,
        guard=int(unguarded is not None),
    )
    return b.reshape(b.transpose(y, (0, 2, 1, 3)), shape_of(op.result))


class RecognizeAttention(TablePass):
    """Rewrites `softmax(q @ k * scale + mask) @ v`, in exporters' many forms, as attention."""

    name = "relax-recognize-attention"
    pattern = TablePattern([(relax.MatmulOp, _attention)])
