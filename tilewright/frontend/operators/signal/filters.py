"""The windows and the mel filter bank of a spectrogram. Both are computed in float64."""

import math
from collections.abc import Sequence

from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir import Buffer, Expr, expr
from tilewright.frontend.building.arguments import one_number, result_dtype, size_from
from tilewright.frontend.building.formulas import real
from tilewright.frontend.building.node import Node, Value, operator

_MEL_KNEE_HERTZ = 700


def _cosine_sum(n: Node, size: Value, mean: float, *amplitudes: float) -> Value:
    length = size_from(n, size, 0, "the size")
    period = real(length if n.attr("periodic", 1) else length - 1, "float64")

    def element(i: Sequence[Dim]) -> Expr:
        angle = real(i[0], "float64") * math.tau / period
        terms = (expr.apply("cos", angle * k) * a for k, a in enumerate(amplitudes, 1))
        return sum(terms, expr.const(mean, "float64"))

    return n.compute([length], result_dtype(n, "output_datatype", "float32"), element)


@operator("HannWindow")
def hann_window(n: Node, size: Value) -> Value:
    return _cosine_sum(n, size, 0.5, -0.5)


@operator("HammingWindow")
def hamming_window(n: Node, size: Value) -> Value:
    if n.opset < 29:
        return _cosine_sum(n, size, 25 / 46, -21 / 46)
    return _cosine_sum(n, size, n.attr("alpha", 0.54), -n.attr("beta", 0.46))


@operator("BlackmanWindow")
def blackman_window(n: Node, size: Value) -> Value:
    return _cosine_sum(n, size, 0.42, -0.5, 0.08)


@operator("MelWeightMatrix")
def mel_weight_matrix(
    n: Node, mel_bins: Value, dft_length: Value, sample_rate: Value, lowest: Value, highest: Value
) -> Value:
    """Triangles whose corners are evenly spaced in mels, and then rounded down to whole bins."""
    bands = size_from(n, mel_bins, 0, "num_mel_bins")
    length = size_from(n, dft_length, 0, "dft_length")
    rate = real(size_from(n, sample_rate, 1, "sample_rate"), "float64")

    def corner(i: Sequence[Dim], *edges: Buffer) -> Expr:
        low, high = (expr.apply("log1p", edge[()] / _MEL_KNEE_HERTZ) for edge in edges)
        pitch = low + real(i[0], "float64") * ((high - low) / real(bands + 2, "float64"))
        hertz = expr.apply("expm1", pitch) * _MEL_KNEE_HERTZ
        return expr.apply("floor", real(length + 1, "float64") * hertz / rate)

    def element(i: Sequence[Dim], corners: Buffer) -> Expr:
        here, (left, peak, right) = real(i[0], "float64"), (corners[i[1] + j] for j in range(3))
        slope = expr.select(
            here < peak, (here - left) / (peak - left), (right - here) / (right - peak)
        )
        return expr.select(expr.apply("eq", here, peak), 1, expr.apply("max", slope, 0))

    edges = (one_number(n, edge, "float64", "an edge frequency") for edge in (lowest, highest))
    corners = n.compute([bands + 2], "float64", corner, *edges)
    dtype = result_dtype(n, "output_datatype", "float32")
    return n.compute((length // 2 + 1, bands), dtype, element, corners)
