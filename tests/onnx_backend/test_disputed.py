"""The node tests whose expected outputs are wrong. Each is held to an independent answer."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from tests.models import reference
from tests.onnx_backend.known import DISPUTED
from tests.onnx_backend.node_suite import cases
from tilewright import onnx_backend


def inverse_dft(case, x, *_):
    """The middle bin of a real input is real. The test has a float32 FFT's noise there."""
    assert not x[..., 1].any()
    y = np.fft.ifft(x[..., 0].astype(np.float64), axis=1)
    return np.stack([y.real, y.imag], -1)


def average_pool(case, x):
    """The node has no pads, so `count_include_pad` can change nothing.

    The test also counts the taps that `ceil_mode` lets hang over the end. ONNX Runtime does not.
    """
    assert "pads" not in [attribute.name for attribute in case.model.graph.node[0].attribute]
    longer = np.pad(x[0, 0].astype(np.float64), (0, 1), constant_values=np.nan)
    windows = sliding_window_view(longer, (9, 9, 9))[::3, ::3, ::3, ::2, ::2, ::2]
    y = np.nanmean(windows, (3, 4, 5))[None, None]
    np.testing.assert_allclose(reference(case.model, {"x": x})[0], y, atol=1e-6)
    return y


@pytest.mark.parametrize("name", sorted(DISPUTED))
def test_the_exact_answer_is_ours_and_would_fail_the_test(name):
    case = cases()[name]
    ((feed, (expected,)),) = case.data_sets
    exact = (inverse_dft if "dft" in name else average_pool)(case, *feed)
    (got,) = onnx_backend.run_model(case.model, feed)
    np.testing.assert_allclose(got, exact, case.rtol, case.atol)
    assert not np.allclose(exact, expected, case.rtol, case.atol)
