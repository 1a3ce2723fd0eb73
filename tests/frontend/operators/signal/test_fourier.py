import numpy as np
import pytest

import tilewright as tw
from tests.frontend.builds import compare, on_each_build, run_guarded
from tests.frontend.graphs import Graph, scalar
from tests.models import assert_close, normal


def transformed(x, length=None, axis=1, inverse=0, onesided=0):
    """NumPy's answer, which it computes in float64."""
    z = x[..., 0].astype(float) + 1j * x[..., 1] if x.shape[-1] == 2 else x[..., 0].astype(float)
    y = getattr(np.fft, "i" * inverse + "r" * onesided + "fft")(z, length, axis)
    return np.stack([y] if inverse and onesided else [y.real, y.imag], -1).astype(x.dtype)


@on_each_build
@pytest.mark.slow
def test_fixed_lengths(build):
    """One product, two factors, three, and a prime; cropped, padded, and both odd and even."""
    g = Graph(17, real=("n", 700, 2, 1), complex=("n", 300, 2))
    cases = [
        ("real", 9, {"onesided": 1}),
        ("real", 1000, {"onesided": 1}),
        ("complex", 15, {"inverse": 1, "onesided": 1}),
        ("complex", None, {"inverse": 1, "onesided": 1}),
        ("complex", 4096, {"inverse": 1}),
        ("complex", 521, {}),
    ]
    for name, length, options in cases:
        g("DFT", name, length and scalar(length), **options)

    def by_numpy(_, feed):
        return [transformed(feed[name], length, **options) for name, length, options in cases]

    compare(g, build, g.feed(n=3), g.feed(n=0), tolerance=2e-6, reference=by_numpy)


@on_each_build
@pytest.mark.slow
def test_length_and_axis_at_run_time(build):
    g = Graph(20, x=("a", "b", 3, 1), length=scalar(1), axis=scalar(0))
    g("DFT", "x", "length", "axis", onesided=1)
    lib = g.compile(**build)
    for shape, length, axis in (
        ((5, 4), 1, 0),
        ((2, 64), 64, 1),
        ((1, 2), 7, -2),
        ((1, 9), 10007, 1),
    ):
        feed = {"x": normal(*shape, 3, 1), "length": scalar(length), "axis": scalar(axis)}
        want = transformed(feed["x"], length, axis % 4, onesided=1)
        assert_close(run_guarded(lib, feed), [want], 1e-6)
    with pytest.raises(tw.Error, match="the axis is -1, but must be one of the first 3"):
        lib.run(feed | {"axis": scalar(-1)})
    with pytest.raises(tw.Error, match="length must be positive, not -5"):
        lib.run(feed | {"length": scalar(-5)})


@on_each_build
def test_spectrograms(build):
    g = Graph(17, x=("b", "samples"), z=("b", "samples", 2), step=scalar(3))
    g("STFT", "x", scalar(16), g("HannWindow", scalar(40)))
    g("STFT", "z", "step", None, scalar(8), onesided=0)
    lib = compare(g, build, g.feed(b=2, samples=205), g.feed(b=1, samples=40), tolerance=1e-4)
    assert not lib.run(g.feed(b=1, samples=99))[0][:, :, [0, -1], 1].any()
    with pytest.raises(tw.Error, match="a frame of 40 samples does not fit a signal of 39"):
        lib.run(g.feed(b=1, samples=39))
    with pytest.raises(tw.Error, match="frame_step must be at least 1, not 0"):
        lib.run(g.feed(b=1, samples=50) | {"step": scalar(0)})
