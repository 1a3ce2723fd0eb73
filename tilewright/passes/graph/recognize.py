"""Finds the norms, activations and embeddings that exporters spell out in small steps."""

import math
from collections.abc import Iterator
from typing import cast

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from tilewright import dtypes
from tilewright.dialects import relax
from tilewright.dialects.attributes import within
from tilewright.dialects.relax import ELEMENTWISE, Builder, shape_of
from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir import expr
from tilewright.passes.graph.rewriting import (
    TablePass,
    TablePattern,
    commuted,
    functions,
    operands,
    producer,
    scalar_operand,
    scaled,
)

# Exporters spread an activation's factors over at most this many products.
_PRODUCT_DEPTH = 3
_TANH_SCALE, _TANH_CUBIC = math.sqrt(2 / math.pi), 0.044715
_EXACT = 1e-6  # The relative error of a float32 constant that was written with few digits.


def _given_type(x: SSAValue) -> str:
    """The type that the model's constants near `x` may have had before they were widened."""
    if (dtype := relax.dtype_of(x)) != "float32":
        return dtype
    module = cast(ModuleOp, x.owner.get_toplevel_object())
    values = (y for f in functions(module) for op in within(f) for y in op.operands)
    return "float16" if "float16" in map(relax.dtype_of, values) else dtype


def _close(number: float, wanted: float, x: SSAValue) -> bool:
    """Whether a factor of `x` stands for `wanted`. In 16 bits it or its reciprocal is rounded."""
    if math.isclose(number, wanted, rel_tol=_EXACT):
        return True
    return any(
        math.isclose(number, rounded, rel_tol=_EXACT) and _given_type(x) == dtype
        for dtype in expr.HALVES
        for rounded in (expr.const(wanted, dtype).value, 1 / expr.const(1 / wanted, dtype).value)
    )


def _factors(
    value: SSAValue, whole: SSAValue | None, depth: int = _PRODUCT_DEPTH
) -> tuple[float, list[SSAValue]]:
    """A product's constant and its other factors. `whole` is not taken apart."""
    if value is not whole and depth:
        if found := scaled(value):
            constant, rest = _factors(found[0], whole, depth - 1)
            return constant * found[1], rest
        if whole and scalar_operand(value, "pow") == (whole, 3):  # It is kept in 16 bits.
            return 1.0, [whole] * 3
        if pair := operands(value, "mul"):
            (a, left), (b, right) = (_factors(x, whole, depth - 1) for x in pair)
            return a * b, left + right
    return 1.0, [value]


def _is_product(value: SSAValue, constant: float, x: SSAValue, *others: SSAValue) -> bool:
    found, factors = _factors(value, x)
    return _close(found, constant, x) and sorted(map(id, factors)) == sorted(map(id, (x, *others)))


def _gelu_inputs(curve: SSAValue) -> Iterator[tuple[str, SSAValue]]:
    """The `x` for which `curve` is the erf or the tanh inside a GELU of `x`."""
    for argument in operands(curve, "erf"):
        if (found := scaled(argument)) and _close(found[1], math.sqrt(0.5), curve):
            yield "gelu", found[0]
    for argument in operands(curve, "tanh"):
        if (found := scaled(argument)) and _close(found[1], _TANH_SCALE, curve):
            for x, cubic in commuted(found[0], "add"):
                if _is_product(cubic, _TANH_CUBIC, x, x, x):
                    yield "gelu_tanh", x
        # The same polynomial with `x` factored out.
        for linear, rest in commuted(argument, "mul"):
            found, shifted = scaled(linear), scalar_operand(rest, "add")
            if found and shifted and _close(found[1], _TANH_SCALE, curve) and shifted[1] == 1:
                x = found[0]
                if _is_product(shifted[0], _TANH_CUBIC, x, x):
                    yield "gelu_tanh", x


def _gelu(b: Builder, op: relax.TensorOp) -> SSAValue | None:
    for gate in _factors(op.result, None)[1]:
        if (shifted := scalar_operand(gate, "add")) and shifted[1] == 1:
            for name, x in _gelu_inputs(shifted[0]):
                if x.type == op.result.type and _is_product(op.result, 0.5, x, gate):
                    return b.apply(name, x)
    return None


def _silu(b: Builder, op: relax.TensorOp) -> SSAValue | None:
    for x, gate in commuted(op.result, "mul"):
        if tuple(operands(gate, "sigmoid")) == (x,):
            return b.apply("silu", x)
    return None


def _hard_swish(b: Builder, op: relax.TensorOp) -> SSAValue | None:
    """The 6 that ends it becomes a factor, since a division takes longer than all the rest."""
    found = scalar_operand(op.result, "div")
    if not found or found[1] != 6 or relax.dtype_of(op.result) != "float32":
        return None
    for gate in (found[0], *operands(found[0], "mul")):
        if (clipped := scalar_operand(gate, "min")) and clipped[1] == 6:
            return b.apply("mul", found[0], 1 / 6)
    return None


def _embedding(b: Builder, op: relax.MatmulOp) -> SSAValue | None:
    """A product of one-hot rows and a table, as JAX writes it, only looks up the table's rows."""
    hot, table = op.inputs
    flags = producer(hot, relax.CastOp)
    if not flags or len(shape_of(table)) != 2 or relax.dtype_of(table) != relax.dtype_of(op.result):
        return None
    (count, _), rows = shape_of(table), shape_of(hot)[:-1]
    for index, places in commuted(flags.inputs[0], "eq"):
        numbers, entries = relax.array_of(places), relax.array_of(table)
        if (
            numbers is not None
            and entries is not None
            and relax.dtype_of(index) in ("int32", "int64")
            and relax.dtype_of(table) in dtypes.FLOATS
            and shape_of(index) == (*rows, 1)
            and numbers.shape[-1:] == (count,) != (0,)
            and np.array_equal(numbers.reshape(-1), np.arange(len(entries)))
            and np.isfinite(entries).all()  # Or else the zeros would make NaN of it.
        ):
            inside = b.apply("and", b.apply("le", 0, index), b.apply("lt", index, len(entries)))
            taken = b.emit(relax.TakeOp, table, b.reshape(index, rows), axis=0)
            return b.apply("where", inside, taken, 0)
    return None


def _reduced(value: SSAValue, combiner: str) -> tuple[SSAValue, tuple[Dim, ...]] | None:
    op = producer(value, relax.ReduceOp)
    return (op.inputs[0], op.axes.data) if op and op.combiner.data == combiner else None


def _log_softmax(b: Builder, op: relax.TensorOp) -> SSAValue | None:
    shifted, logarithm = op.inputs
    for total in operands(logarithm, "log"):
        summed, pair = _reduced(total, "add"), operands(shifted, "sub")
        if (
            summed
            and pair
            and len(axes := summed[1]) == 1
            and tuple(operands(summed[0], "exp")) == (shifted,)
            and _reduced(pair[1], "max") == (pair[0], axes)
        ):
            return b.emit(relax.LogSoftmaxOp, pair[0], axis=axes[0])
    return None


def _quotients(value: SSAValue) -> Iterator[tuple[SSAValue, SSAValue]]:
    if pair := operands(value, "div"):
        yield pair[0], pair[1]
    for x, inverse in commuted(value, "mul"):
        if (pair := operands(inverse, "div")) and relax.scalar_of(pair[0]) == 1:
            yield x, pair[1]


def _rms_norm(b: Builder, op: relax.TensorOp) -> SSAValue | None:
    for x, root in _quotients(op.result):
        for variance in operands(root, "sqrt"):
            squares, epsilon = scalar_operand(variance, "add") or (variance, 0.0)
            mean = _reduced(squares, "mean")
            if mean and x.type == op.result.type and tuple(operands(mean[0], "mul")) == (x, x):
                return b.emit(relax.RmsNormOp, x, axes=mean[1], epsilon=epsilon)
    return None


def _layer_norm(b: Builder, op: relax.RmsNormOp) -> SSAValue | None:
    pair = operands(op.inputs[0], "sub")
    if pair and _reduced(pair[1], "mean") == (pair[0], op.axes.data):
        return b.emit(relax.LayerNormOp, pair[0], **op.options)
    return None


def _is_half(value: SSAValue, x: SSAValue, second: bool) -> bool:
    *leading, length = shape_of(x)
    wanted = ((*[0] * len(leading), length // 2 * second), {1}, (*leading, length // 2))
    op = producer(value, relax.SliceOp)
    return bool(
        op and op.inputs[0] is x and (op.starts.data, set(op.steps.data), op.shape.data) == wanted
    )


def _is_rotated(value: SSAValue, x: SSAValue) -> bool:
    op = producer(value, relax.ConcatOp)
    if (
        not op
        or value.type != x.type
        or len(op.inputs) != 2
        or op.axis.data != len(shape_of(x)) - 1
    ):
        return False
    negated = operands(op.inputs[0], "neg")
    return bool(negated) and _is_half(negated[0], x, True) and _is_half(op.inputs[1], x, False)


def _rotary(b: Builder, op: relax.TensorOp) -> SSAValue | None:
    if relax.dtype_of(op.result) not in dtypes.FLOATS:
        return None
    for straight, turned in commuted(op.result, "add"):
        for x, cos in commuted(straight, "mul"):
            for rotated, sin in commuted(turned, "mul"):
                if x.type == op.result.type and _is_rotated(rotated, x):
                    return b.emit(relax.RotaryOp, x, cos, sin)
    return None


class RecognizeLayers(TablePass):
    """Shortens a spelled-out norm, activation, log-softmax, and rotary or one-hot embedding."""

    name = "relax-recognize-layers"
    pattern = TablePattern(
        [
            *(
                (ELEMENTWISE[name], rewrite)
                for name in ("mul", "div")
                for rewrite in (_gelu, _rms_norm)
            ),
            (ELEMENTWISE["mul"], _silu),
            (ELEMENTWISE["div"], _hard_swish),
            (relax.MatmulOp, _embedding),
            (ELEMENTWISE["sub"], _log_softmax),
            (ELEMENTWISE["add"], _rotary),
            (relax.RmsNormOp, _layer_norm),
        ]
    )
