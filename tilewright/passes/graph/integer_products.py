"""Products of dequantized 8-bit tensors become integer products, which are scaled afterwards.

Dequantizing sinks through whatever only picks elements, until it meets a product or the
quantizing that undoes it. Quantizing rises through a concatenation, which then joins bytes.
This runs before folding, which would turn the weights into floats.
"""

from dataclasses import dataclass, replace

from xdsl.ir import SSAValue

from tilewright import dtypes
from tilewright.dialects import relax
from tilewright.dialects import symbolic as sym
from tilewright.dialects.relax import Builder, dtype_of, shape_of, tensor_of
from tilewright.dialects.symbolic import Dim
from tilewright.passes.graph.rewriting import (
    TablePass,
    TablePattern,
    is_uniform,
    operands,
    producer,
)

# A longer sum of products of differences of bytes could overflow int32.
_MAX_DEPTH = (2**31 - 1) // 255**2
# Between these, a scale times a byte is a normal float32, so dividing by it gives the byte back.
_SMALLEST_SCALE, _LARGEST_SCALE = 1e-30, 1e30


@dataclass(frozen=True)
class _Quantized:
    """`(cast(integers) - cast(zero)) * scale`"""

    integers: SSAValue
    zero: SSAValue | None
    scale: SSAValue

    @property
    def is_per_tensor(self) -> bool:
        return not any(x and shape_of(x) for x in (self.zero, self.scale))

    @property
    def is_reversible(self) -> bool:
        scale = _number(self.scale)
        return self.is_per_tensor and _SMALLEST_SCALE < (scale or 0) < _LARGEST_SCALE

    def centered(self, b: Builder, dtype: str) -> SSAValue:
        x = b.cast(self.integers, dtype)
        return b.apply("sub", x, b.cast(self.zero, dtype)) if self.zero else x

    def floats(self, b: Builder) -> SSAValue:
        return b.apply("mul", self.centered(b, "float32"), self.scale)


def _number(x: SSAValue | None) -> float | None:
    """A constant scalar's value. A zero point that is left out is 0."""
    while x and (view := producer(x, relax.ReshapeOp)):
        x = view.inputs[0]
    return relax.scalar_of(x) if x else 0


def _bytes_behind(x: SSAValue) -> SSAValue | None:
    op = producer(x, relax.CastOp)
    return op.inputs[0] if op and dtype_of(op.inputs[0]) in dtypes.BYTES else None


def _match(value: SSAValue) -> _Quantized | None:
    if dtype_of(value) != "float32" or not (factors := operands(value, "mul")):
        return None
    x, *offset = map(_bytes_behind, operands(factors[0], "sub") or factors[:1])
    if not x or shape_of(x) != shape_of(value):
        return None
    if not all(zero and dtype_of(zero) == dtype_of(x) for zero in offset):
        return None
    return _Quantized(x, offset[0] if offset else None, factors[1])


def _sink_transpose(b: Builder, op: relax.TransposeOp) -> SSAValue | None:
    if not (q := _match(op.inputs[0])):
        return None
    perm = op.options["perm"]

    def moved(x: SSAValue) -> SSAValue:
        return b.transpose(b.with_rank(x, len(perm)), perm) if shape_of(x) else x

    return _Quantized(moved(q.integers), q.zero and moved(q.zero), moved(q.scale)).floats(b)


def _sink(b: Builder, op: relax.TensorOp) -> SSAValue | None:
    if not (q := _match(op.inputs[0])) or not q.is_per_tensor:
        return None
    return replace(q, integers=b.emit(type(op), q.integers, *op.inputs[1:], **op.options)).floats(b)


def _sink_max_pool(b: Builder, op: relax.PoolOp) -> SSAValue | None:
    q = _match(op.inputs[0])
    # A window that holds only padding gives -inf, which no byte stands for.
    axes = zip(op.pads.data, op.size.data * 2, op.dilations.data * 2, strict=True)
    filled = all(pad == 0 or (d == 1 and sym.nonnegative(size - pad - 1)) for pad, size, d in axes)
    return _sink(b, op) if q and q.is_reversible and filled and op.combiner.data == "max" else None


def _sink_concat(b: Builder, op: relax.ConcatOp) -> SSAValue | None:
    parts = [q for q in map(_match, op.inputs) if q and q.is_per_tensor]
    forms = {(dtype_of(q.integers), _number(q.zero), _number(q.scale)) for q in parts}
    if len(parts) != len(op.inputs) or len(forms) != 1 or None in forms.pop():
        return None
    joined = b.emit(relax.ConcatOp, *(q.integers for q in parts), **op.options)
    return replace(parts[0], integers=joined).floats(b)


def _quantize_parts(b: Builder, op: relax.TensorOp) -> SSAValue | None:
    steps, zero = op.inputs
    if not (pair := operands(steps, "div")) or not (whole := producer(pair[0], relax.ConcatOp)):
        return None
    if shape_of(pair[1]) or shape_of(zero) or not pair[0].has_one_use():
        return None
    parts = [b.apply("quantize", b.apply("div", x, pair[1]), zero) for x in whole.inputs]
    return b.emit(relax.ConcatOp, *parts, **whole.options)


def _round_trip(b: Builder, op: relax.TensorOp) -> SSAValue | None:
    """Quantizing what was dequantized with the same scale and zero point."""
    if not (pair := operands(op.inputs[0], "div")):
        return None
    q, zero = _match(pair[0]), _number(op.inputs[1])
    if not q or not q.is_reversible or q.integers.type != op.result.type or zero is None:
        return None
    return q.integers if (_number(pair[1]), zero) == (_number(q.scale), _number(q.zero)) else None


def _operands(op: relax.TensorOp, depth: Dim) -> tuple[_Quantized, _Quantized] | None:
    left, right = map(_match, op.inputs)
    return (left, right) if left and right and sym.bounds(depth)[1] <= _MAX_DEPTH else None


def _product(b: Builder, op: relax.TensorOp, left: _Quantized, right: _Quantized) -> SSAValue:
    sums = b.emit(type(op), left.centered(b, "int32"), right.centered(b, "int32"), **op.options)
    return b.apply("mul", b.cast(sums, "float32"), b.apply("mul", left.scale, right.scale))


def _matmul(b: Builder, op: relax.MatmulOp) -> SSAValue | None:
    if not (pair := _operands(op, shape_of(op.inputs[0])[-1])):
        return None
    left, right = pair
    if is_uniform(left.scale, lambda a: a == -1) and is_uniform(right.scale, lambda a: a == -2):
        return _product(b, op, left, right)
    return None


def _conv(b: Builder, op: relax.ConvOp) -> SSAValue | None:
    _, *window = shape_of(op.inputs[1])
    if not (pair := _operands(op, sym.product(window))):
        return None
    x, w = pair
    if shape_of(x.scale) or not is_uniform(w.scale, lambda a: a >= -len(window)):
        return None
    if shape_of(w.scale):
        spatial = len(window) - 1 if op.layout.data == "channels_first" else 0
        w = replace(w, scale=b.reshape(w.scale, (tensor_of(w.scale).size, *[1] * spatial)))
    return _product(b, op, x, w)


class IntegerProducts(TablePass):
    """Multiplies dequantized 8-bit tensors as integers, and keeps them 8-bit through views."""

    name = "relax-integer-products"
    pattern = TablePattern(
        [
            (relax.TransposeOp, _sink_transpose),
            *((kind, _sink) for kind in (relax.ReshapeOp, relax.SliceOp, relax.TakeOp)),
            (relax.PoolOp, _sink_max_pool),
            (relax.ConcatOp, _sink_concat),
            *((relax.ELEMENTWISE["quantize"], x) for x in (_round_trip, _quantize_parts)),
            (relax.MatmulOp, _matmul),
            (relax.ConvOp, _conv),
        ]
    )
