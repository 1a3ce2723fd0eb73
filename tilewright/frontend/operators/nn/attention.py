"""Attention and rotary embedding, in the steps that the graph passes recognize and fuse."""

import math
from collections.abc import Sequence
from functools import partial, reduce

from tilewright.dialects import relax
from tilewright.dialects import symbolic as sym
from tilewright.dialects.relax import dtype_of, shape_of
from tilewright.dialects.relax.tensor import replaced
from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir import Buffer, Expr, expr
from tilewright.frontend.building.arguments import dims_of_rank
from tilewright.frontend.building.node import Node, Value, operator
from tilewright.frontend.model.loading import dtype_name
from tilewright.frontend.operators.tensor.indexing import check_indices


def _with_heads(n: Node, x: Value, heads: int) -> Value:
    """[batch, position, hidden] as [batch, position, head, depth]."""
    batch, length, hidden = dims_of_rank(n, x, 3, "an input whose heads are not split")
    fits = sym.equal(hidden % heads, 0) if heads > 0 else 0
    n.check(fits, "cannot split ", hidden, f" elements into {heads} heads")
    return n.reshape(x, (batch, length, heads, hidden // heads))


def split_heads(n: Node, x: Value, heads: int) -> Value:
    """[batch, position, hidden] as [batch, head, position, depth]."""
    return n.transpose(_with_heads(n, x, heads), (0, 2, 1, 3))


def merge_heads(n: Node, x: Value) -> Value:
    batch, heads, queries, depth = shape_of(x)
    return n.reshape(n.transpose(x, (0, 2, 1, 3)), (batch, queries, heads * depth))


def soft_capped(n: Node, scores: Value) -> Value:
    if (cap := n.attr("softcap", 0.0)) > 0:
        return n.apply("mul", n.apply("tanh", n.apply("div", scores, cap)), cap)
    return scores


def _cached(n: Node, past: Value | None, x: Value) -> Value:
    if past is None:
        return x
    past = n.conform(past, replaced(shape_of(x), 2, shape_of(past)[2]), "a past state")
    return n.emit(relax.ConcatOp, past, x, axis=2)


def _by_position(n: Node, shape: Sequence[Dim], offset: Dim, lengths: Value | None) -> Value | None:
    """Which keys each query sees, given causality, the sliding window and padding."""
    batch, _, queries, keys = shape
    behind = n.attr("left_window_size", -1)
    ahead = 0 if n.attr("is_causal", 0) else n.attr("right_window_size", -1)
    if lengths is None and behind < 0 and ahead < 0:
        return None

    def visible(i: Sequence[Dim], lengths: Buffer | None = None) -> Expr:
        key, last = expr.index(i[3]), lengths[i[0]] if lengths else None
        query = expr.index(i[2] + offset) if last is None else last + expr.index(i[2] - queries)
        tests = [
            *([] if last is None else [key < last]),
            *([key >= query - behind] if behind >= 0 else []),
            *([key <= query + ahead] if ahead >= 0 else []),
        ]
        return reduce(Expr.__and__, tests)

    given = [n.conform(n.cast(lengths, "int64"), [batch], "nonpad_kv_seqlen")] if lengths else []
    return n.compute((batch if lengths else 1, 1, queries, keys), "bool", visible, *given)


def _full_mask(n: Node, mask: Value, shape: Sequence[Dim], dtype: str) -> Value:
    """Keys past the end of a short mask are hidden."""
    mask = n.with_rank(mask if dtype_of(mask) == "bool" else n.cast(mask, dtype), 4)
    if (missing := shape[3] - shape_of(mask)[-1]) != 0:
        n.check(sym.at_least(missing, 0), "the mask ", shape_of(mask), " is longer than ", shape)
        hidden = n.scalar(0 if dtype_of(mask) == "bool" else -math.inf, dtype_of(mask))
        mask = n.emit(relax.PadOp, mask, hidden, before=[0] * 4, after=[0, 0, 0, missing])
    return n.broadcastable(mask, shape, "the mask")


def _unless_blind(n: Node, x: Value, masks: Sequence[Value]) -> Value:
    """Zero the rows of the queries that see no key. Any other NaN stays."""
    if not masks:
        return x
    seen = (
        m if dtype_of(m) == "bool" else n.apply("not", n.apply("eq", m, -math.inf)) for m in masks
    )
    sees = n.emit(relax.ReduceOp, reduce(partial(n.apply, "and"), seen), axes=[3], combiner="max")
    return n.apply("where", sees, x, 0)


@operator("Attention")
def attention(
    n: Node,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    lengths: Value | None = None,
) -> list[Value]:
    if (past_key is None) != (past_value is None) or (past_key and lengths):
        n.fail("past_key and past_value go together, and without nonpad_kv_seqlen")
    if merged := len(shape_of(q)) != 4:
        named = ((q, "q_num_heads"), (k, "kv_num_heads"), (v, "kv_num_heads"))
        q, k, v = (split_heads(n, x, n.attr(name)) for x, name in named)
    (batch, heads, queries, depth), (_, groups, new, _) = shape_of(q), shape_of(k)
    if not (isinstance(heads, int) and isinstance(groups, int) and isinstance(depth, int)):
        n.fail_on_open("the number and size of the heads must be known", heads, groups, depth)
    if heads % groups:
        n.fail(f"{heads} query heads cannot share {groups} key heads")
    k = _cached(n, past_key, n.conform(k, (batch, groups, new, depth), "the key"))
    v = _cached(n, past_value, n.conform(v, (batch, groups, new, shape_of(v)[-1]), "the value"))
    shape, dtype = (batch, heads, queries, shape_of(k)[2]), dtype_of(q)
    fitted = n.conform(v, replaced(shape_of(v), 2, shape[3]), "the value")
    keys, values = (n.repeat(x, 1, heads // groups) for x in (k, fitted))

    scale = n.attr("scale", 1 / math.sqrt(depth))
    # Scaling first keeps the products of 16-bit floats in range.
    raw = n.emit(relax.MatmulOp, n.apply("mul", q, scale), n.transpose(keys, (0, 1, 3, 2)))
    scores = capped = soft_capped(n, raw)
    given = mask and _full_mask(n, mask, shape, dtype)
    masks = [x for x in (given, _by_position(n, shape, shape[3] - new, lengths)) if x]
    for x in masks:
        hides = dtype_of(x) == "bool"
        scores = n.apply("where", x, scores, -math.inf) if hides else n.apply("add", scores, x)
    precision = n.attr("softmax_precision", None)
    wide = n.cast(
        scores, dtype_name(precision, f"the softmax of {n.label}") if precision else dtype
    )
    weights = n.cast(n.emit(relax.SoftmaxOp, wide, axis=3), dtype)
    if not (mask or lengths or n.attr("left_window_size", -1) >= 0):
        masks = []  # Every query sees the first key.
    y = _unless_blind(n, n.emit(relax.MatmulOp, weights, n.cast(values, dtype)), masks)
    y = merge_heads(n, y) if merged else y
    stages = raw, capped, scores, _unless_blind(n, weights, masks)
    if (stage := n.attr("qk_matmul_output_mode", 0)) not in range(len(stages)):
        n.fail(f"qk_matmul_output_mode is {stage}, but must be from 0 to {len(stages) - 1}")
    return [y, k, v, stages[stage]]


def _regrouped(n: Node, x: Value, rows: Dim, columns: Dim) -> Value:
    """`x` with its last axis transposed, as if that were a matrix."""
    matrices = n.reshape(x, (*shape_of(x)[:3], rows, columns))
    return n.reshape(n.transpose(matrices, (0, 1, 2, 4, 3)), shape_of(x))


@operator("RotaryEmbedding")
def rotary_embedding(
    n: Node, x: Value, cos: Value, sin: Value, positions: Value | None = None
) -> Value:
    original = shape_of(x)
    x, head_axis = (x, 1) if len(original) == 4 else (_with_heads(n, x, n.attr("num_heads")), 2)
    shape = shape_of(x)
    width: Dim = n.attr("rotary_embedding_dim", 0) or shape[3]
    half = width // 2
    fits = sym.equal(2 * half, width) * sym.at_least(shape[3], width)
    n.check(fits, "cannot rotate ", width, " of ", shape[3], " elements in pairs")
    if positions:
        sin = n.conform(sin, shape_of(cos), "the tensor of sines")
        check_indices(n, positions, shape_of(cos)[0])

    def angles(table: Value) -> Value:
        table = n.emit(relax.TakeOp, table, positions, axis=0) if positions else table
        own = [*shape_of(table := n.with_rank(table, 3))[:2], half]
        table = n.conform(table, own, "a tensor of angles")
        table = n.reshape(table, (*own[:head_axis], 1, *own[head_axis:]))
        table = n.broadcastable(table, (*shape[:3], half), "a tensor of angles")
        return n.emit(relax.ConcatOp, table, table, axis=3)

    y, interleaved = n.slice(x, 3, 0, 2 * half), n.attr("interleaved", 0)
    y = _regrouped(n, y, half, 2) if interleaved else y
    y = n.emit(relax.RotaryOp, y, angles(cos), angles(sin))
    y = _regrouped(n, y, 2, half) if interleaved else y
    rest = n.slice(x, 3, 2 * half, shape[3] - 2 * half)
    return n.reshape(
        y if 2 * half == shape[3] else n.emit(relax.ConcatOp, y, rest, axis=3), original
    )
