"""Gives integer products the narrow operands that the target's dot-product instruction takes.

With `x = a - dx` and `w = b - dw`, for narrow `a` and `b`, a sum of `x * w` over `n` terms is
`sum(a * b) - dx * sum(b) - dw * sum(a) + n * dx * dw`. That holds in wrapping arithmetic too, so
the result is exact. An instruction that saturates is chosen only for weights too small to do so.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from tilewright import dtypes
from tilewright.dialects import relax
from tilewright.dialects import symbolic as sym
from tilewright.dialects.relax import Builder, dtype_of, shape_of, tensor_of
from tilewright.dialects.relax.tensor import replaced
from tilewright.dialects.symbolic import Dim
from tilewright.passes.graph.fold_constants import FoldingBuilder
from tilewright.passes.graph.rewriting import (
    TablePattern,
    apply_table,
    is_uniform,
    operands,
    producer,
)
from tilewright.target import Target, parse_target

_GROUP = 4
"""Sums are padded to a multiple of this, which every CPU has an instruction for."""


@dataclass(frozen=True)
class _Centered:
    """`cast(values) - zero`, in int32."""

    values: SSAValue
    zero: SSAValue | None

    def narrowed(self, b: Builder, dtype: str) -> "_Centered":
        """The same numbers, from values of another type."""
        source = dtype_of(self.values)
        if dtype == "int16":
            wide = b.cast(self.values, dtype)
            zero = self.zero and b.cast(self.zero, dtype)
            return _Centered(b.apply("sub", wide, zero) if zero else wide, None)
        if dtype == source:
            return self
        shift = 128 if dtype == "uint8" else -128
        zero = b.apply("add", self.zero, shift) if self.zero else b.scalar(shift, "int32")
        array = relax.array_of(zero)
        flipped = b.cast(b.apply("xor", self.values, 0x80), dtype)
        return _Centered(flipped, None if array is not None and not array.any() else zero)


def _match(value: SSAValue, summed: Callable[[int], bool]) -> _Centered | None:
    """The zero point must fit the type, and not vary along the summed axes (from the end)."""
    x, *zero = operands(value, "sub") or [value]
    cast = producer(x, relax.CastOp)
    if not cast or x.type != value.type or dtype_of(x) != "int32":
        return None
    if (dtype := dtype_of(cast.inputs[0])) not in dtypes.BYTES:
        return None
    for z in zero:
        array, source = relax.array_of(z), producer(z, relax.CastOp)
        fits = array is not None and (array.astype(dtype) == array).all()
        if not (fits or (source and dtype_of(source.inputs[0]) == dtype)):
            return None
        if not is_uniform(z, summed):
            return None
    return _Centered(cast.inputs[0], zero[0] if zero else None)


def _narrowed(
    b: Builder, x: _Centered, w: _Centered, target: Target
) -> tuple[_Centered, _Centered, dict[str, object]]:
    """The operands for the best instruction that is exact on them, and their product's options."""
    w, given = w.narrowed(b, "int8"), dtype_of(x.values)
    if target.gpu:  # Its tensor cores take bytes of either sign.
        return x, w, {"dtype": "int32", "bound": 0}
    array = relax.array_of(w.values)
    bound = 128 if array is None else max(int(array.max(initial=1)), -int(array.min(initial=0)))
    exact = [dot for dot in target.dot_products_of("int8") if dot.is_exact(bound)]
    # Operands that an instruction takes as they are need no copy with their signs flipped.
    dot = next(iter([y for y in exact if y.fused and y.dtype == given] or exact), None)
    # Take the widest safe bound, so that the same code is right for other weights too.
    bound = max(filter(dot.is_exact, range(128))) if dot and dot.saturates else 0
    return x.narrowed(b, dot.dtype if dot else "int16"), w, {"dtype": "int32", "bound": bound}


def lengthened(b: Builder, x: SSAValue, axis: int, group: int = _GROUP) -> SSAValue:
    """With zeros added along an axis, up to a whole number of groups."""
    shape = shape_of(x)
    if not isinstance(extent := shape[axis], int) or extent % group == 0:
        return x
    none = [0] * len(shape)
    after = replaced(none, axis % len(shape), -extent % group)
    return b.emit(relax.PadOp, x, b.scalar(0, dtype_of(x)), before=none, after=after)


def _ones(b: Builder, dtype: str, shape: list[Dim]) -> SSAValue:
    one = b.reshape(b.scalar(1, dtype), [1] * len(shape))
    return b.emit(relax.BroadcastToOp, one, shape=tuple(shape))


def _corrected(
    b: Builder,
    products: SSAValue,
    zeros: tuple[SSAValue | None, SSAValue | None],
    sums: tuple[Callable[[], SSAValue], Callable[[], SSAValue]],
    terms: int,
) -> SSAValue:
    (dx, dw), (sum_x, sum_w) = zeros, sums
    if dx:
        centered = b.apply("sub", sum_w(), b.apply("mul", dw, terms)) if dw else sum_w()
        products = b.apply("sub", products, b.apply("mul", dx, centered))
    return b.apply("sub", products, b.apply("mul", dw, sum_x())) if dw else products


def _matmul(b: Builder, op: relax.MatmulOp, target: Target) -> SSAValue | None:
    x, w = _match(op.inputs[0], lambda a: a == -1), _match(op.inputs[1], lambda a: a == -2)
    if not x or not w or not isinstance(depth := shape_of(op.inputs[0])[-1], int) or not depth:
        return None
    x, w, exact = _narrowed(b, x, w, target)
    product = partial(b.emit, relax.MatmulOp, **exact)

    def row_sums() -> SSAValue:
        last = len(shape_of(x.values)) - 1
        return b.emit(relax.ReduceOp, b.cast(x.values, "int32"), axes=[last], combiner="add")

    return _corrected(
        b,
        product(lengthened(b, x.values, -1), lengthened(b, w.values, -2)),
        (x.zero, w.zero),
        (row_sums, lambda: product(_ones(b, "int8", [1, depth]), w.values)),
        depth,
    )


def _conv(b: Builder, op: relax.ConvOp, target: Target) -> SSAValue | None:
    filters, *window = shape_of(op.inputs[1])
    x, w = _match(op.inputs[0], lambda _: True), _match(op.inputs[1], lambda a: a >= -len(window))
    options, terms, rank = op.options, sym.product(window), len(window) - 1
    if not x or not w or options["layout"] != "channels_first":
        return None
    if not isinstance(terms, int) or not terms:
        return None
    # A dot product cannot take the few channels of a depthwise filter, nor correct each group for
    # the weights' zero point. Then a lane multiplies one byte by one 16-bit weight.
    symmetric = dtype_of(w.values) == "int8" and not w.zero
    in_lanes = options["groups"] > 1 and (window[0] % _GROUP != 0 or not symmetric)
    if in_lanes:
        w, exact = w.narrowed(b, "int16"), {"dtype": "int32"}
    else:
        x, w, exact = _narrowed(b, x, w, target)
    pixels, pads = x.values, options["pads"]
    if x.zero and any(pad != 0 for pad in pads):
        fill = b.cast(b.reshape(x.zero, ()), dtype_of(pixels))
        amounts = {"before": [0, 0, *pads[:rank]], "after": [0, 0, *pads[rank:]]}
        pixels, pads = b.emit(relax.PadOp, pixels, fill, **amounts), [0] * len(pads)

    def conv(weights: SSAValue) -> SSAValue:
        inputs = (y if in_lanes else lengthened(b, y, 1) for y in (pixels, weights))
        return b.emit(relax.ConvOp, *inputs, **options | exact | {"pads": pads})

    def per_filter(y: SSAValue) -> SSAValue:
        return b.reshape(y, (tensor_of(y).size, *[1] * rank))

    def filter_sums() -> SSAValue:
        rows, ones = b.reshape(w.values, (filters, terms)), _ones(b, "int8", [terms, 1])
        return per_filter(b.emit(relax.MatmulOp, rows, ones, dtype="int32"))

    zeros = (x.zero and b.reshape(x.zero, ()), w.zero and per_filter(w.zero))
    sums = (lambda: conv(_ones(b, "int8", [1, *window])), filter_sums)
    return _corrected(b, conv(w.values), zeros, sums, terms)


@dataclass(frozen=True)
class ByteProducts(ModulePass):
    """Multiplies 8-bit tensors as they are, and accounts for their zero points afterwards."""

    name = "relax-byte-products"
    target: str = "llvm"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        target = parse_target(self.target)
        table = [
            (relax.MatmulOp, partial(_matmul, target=target)),
            (relax.ConvOp, partial(_conv, target=target)),
        ]
        apply_table(op, TablePattern(table, FoldingBuilder))
