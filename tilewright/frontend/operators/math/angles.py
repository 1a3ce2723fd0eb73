"""The phase of a spectrum, which exporters spell with Where, since ONNX has no atan2.

PyTorch's exporters both write `atan2(y, x)` as

    t = Atan(y / x)
    Where(x < 0, Where(y > 0, t + π, t - π), t)

That gives -π for y = 0 and x < 0, where atan2 gives π, and NaN at the origin. A real signal's
transform has y = 0 in its first and middle bins, and silence is at the origin. So for values that
come from a Fourier transform, each of the two Where nodes gives what atan2 does.
"""

import math

from xdsl.ir import Operation

from tilewright.dialects import relax
from tilewright.dialects.relax import tensor_of
from tilewright.frontend.building.node import Node, Value


def _origin(x: Value) -> Value:
    while isinstance(x.owner, relax.BroadcastToOp | relax.CastOp):
        x = x.owner.operands[0]
    return x


def _operands(x: Value, name: str) -> list[Value]:
    """Those of the operation that made `x`, if it has this name."""
    op = _origin(x).owner
    return list(op.operands) if isinstance(op, Operation) and op.name == f"relax.{name}" else []


def _number(n: Node, x: Value) -> float:
    """A known scalar, or else NaN."""
    array = n.session.value_of(x) if tensor_of(x).size == 1 else None
    return float(array.flat[0]) if array is not None and array.dtype != object else math.nan


def _adds(n: Node, x: Value, angle: float) -> bool:
    """Whether `x` is this angle, or something plus it, to the precision of a 16-bit float."""
    terms = [_number(n, term) for term in _operands(x, "add") or [x]]
    terms += [-_number(n, term) for term in _operands(x, "sub")[1:]]
    return any(math.isclose(term, angle, rel_tol=1e-3) for term in terms)


def _is_spectral(n: Node, x: Value) -> bool:
    pending, seen = [x], {x}
    while pending and seen.isdisjoint(n.session.spectra):
        if isinstance(owner := pending.pop().owner, Operation):
            pending += (found := {y for op in owner.walk() for y in op.operands} - seen)
            seen |= found
    return not seen.isdisjoint(n.session.spectra)


def where_with_phase(n: Node, condition: Value, a: Value, b: Value) -> Value:
    if not n.session.spectra or not (compared := _operands(condition, "lt")):
        return n.apply("where", condition, a, b)
    left, right = compared
    turns = _number(n, left) == 0 and _adds(n, a, math.pi) and _adds(n, b, -math.pi)
    if turns and _is_spectral(n, right):  # As in atan2, +0 is above the axis and -0 is below.
        condition = n.apply("or", condition, n.apply("lt", 0, n.apply("div", 1, right)))
    result = n.apply("where", condition, a, b)
    match [term for slope in _operands(b, "atan") for term in _operands(slope, "div")]:
        case y, x if _origin(x) is _origin(left) and _number(n, right) == 0 and _is_spectral(n, y):
            upright = n.apply("mul", n.cast(n.apply("sign", y), relax.dtype_of(b)), math.pi / 2)
            return n.apply("where", n.apply("eq", x, 0), upright, result)
        case _:
            return result
