"""How far results are from the reference's."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import cast

import numpy as np
import onnx

from tilewright import dtypes
from tilewright.dtypes import Array
from tilewright.runtime.program.listing import format_type

_TOLERANCES: dict[int, float] = {onnx.TensorProto.FLOAT16: 1e-2, onnx.TensorProto.BFLOAT16: 5e-2}
_TOLERANCE = 1e-4


@dataclass(frozen=True)
class Difference:
    name: str
    agrees: bool
    error: float | None
    """‖got − want‖ / ‖want‖, over the elements that are finite in both."""
    detail: str
    unmeasured: bool = False
    """Whether the mismatch is one that `error` does not show: of types, shapes, NaN or infinity."""


def default_tolerance(graph: onnx.GraphProto, in_bfloat16: bool = False) -> float:
    """That of the least precise type among a model's inputs, outputs, weights and products."""
    types = {x.type.tensor_type.elem_type for x in (*graph.input, *graph.output)}
    types.update(x.data_type for x in graph.initializer)
    types.update([onnx.TensorProto.BFLOAT16] * in_bfloat16)
    return max((_TOLERANCES.get(x, _TOLERANCE) for x in types), default=_TOLERANCE)


def _relative_error(got: Array, want: Array) -> float:
    if not (scale := max(np.abs(got).max(initial=0), np.abs(want).max(initial=0))):
        return 0.0
    got, want = got / scale, want / scale  # So that no square overflows.
    with np.errstate(divide="ignore"):
        return float(np.linalg.norm(got - want) / np.linalg.norm(want))


def _difference(name: str, got: Array, want: Array, tolerance: float) -> Difference:
    ours, theirs = (format_type(x.dtype.name, x.shape) for x in (got, want))
    if ours != theirs:
        return Difference(name, False, None, f"it is {ours}, not {theirs}", unmeasured=True)
    a, b = got.astype(np.float64).ravel(), want.astype(np.float64).ravel()
    finite = np.isfinite(a) & np.isfinite(b)
    error = _relative_error(a[finite], b[finite])

    def example(flat: int) -> str:
        index = [int(i) for i in np.unravel_index(flat, got.shape)]
        return f"element {index} is {got.flat[flat]!s}, not {want.flat[flat]!s}"

    # Integers, NaNs and infinities must be equal.
    floats = got.dtype.name in dtypes.FLOATS
    unequal = (got != want).ravel() & ~(np.isnan(a) & np.isnan(b)) & ~(finite & floats)
    if count := int(unequal.sum()):
        detail = f"{count} of {a.size} elements differ; {example(int(unequal.argmax()))}"
        return Difference(name, False, error, detail, unmeasured=floats)
    if error <= tolerance:
        return Difference(name, True, error, f"relative error {error:.2g}")
    worst = int(np.flatnonzero(finite)[np.abs(a[finite] - b[finite]).argmax()])
    return Difference(name, False, error, f"relative error {error:.2g}; {example(worst)}")


def differences(
    got: Mapping[str, Array], want: Mapping[str, object], tolerance: float
) -> list[Difference]:
    return [
        _difference(name, got[name], cast(Array, value), tolerance)
        if name in got and isinstance(value, np.ndarray)
        else Difference(name, False, None, "only ONNX Runtime has it, or it is no tensor", True)
        for name, value in want.items()
    ]
