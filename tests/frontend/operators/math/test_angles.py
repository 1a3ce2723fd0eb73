import numpy as np
import pytest

from tests.frontend.builds import on_each_build
from tests.frontend.graphs import Graph, f32, scalar
from tests.models import normal, reference


def torchscript(g, y, x):
    t = g("Atan", g("Div", y, x))
    left = g("Where", g("Greater", y, 0.0), g("Add", t, np.pi), g("Sub", t, np.pi))
    return g("Where", g("Less", x, 0.0), left, t)


def torch_export(g, y, x):
    angle = torchscript(g, y, x)
    return g("Where", g("IsNaN", angle), 0.0, angle)


def added_turn(g, y, x):
    turn = g("Where", g("Greater", y, 0.0), np.pi, -np.pi)
    return g("Add", g("Atan", g("Div", y, x)), g("Where", g("Less", x, 0.0), turn, 0.0))


def parts(g, z):
    return [g("Gather", z, scalar(part), axis=-1) for part in (1, 0)]


def assert_phase(got, spectrum):
    """A bin that is nearly 0 has no phase to speak of."""
    clear = np.abs(spectrum) > 0.1
    assert (spectrum[..., 0].real < -0.1).any()
    np.testing.assert_allclose(got[clear], np.angle(spectrum)[clear], atol=1e-3)


@on_each_build
@pytest.mark.parametrize("opt_level", [0, 3])
def test_the_phase_of_a_spectrogram(build, opt_level):
    g = Graph(17, x=(2, "samples"))
    y, x = parts(g, g("STFT", "x", scalar(20), None, scalar(20)))
    g.outputs = [form(g, y, x) for form in (torchscript, torch_export, added_turn)]
    g.outputs += [torchscript(g, g("Neg", y), x), y]
    signal = np.stack([normal(400), -np.abs(normal(400, seed=1))])
    lib = g.compile(opt_level=opt_level, **build)
    *phases, conjugate, imaginary = lib.run({"x": signal})
    want = np.fft.rfft(signal.reshape(2, 20, 20).astype(float))
    for got in phases:
        assert_phase(got, want)
    assert_phase(conjugate, want.conj())
    assert not imaginary[..., [0, -1]].any()
    for got in lib.run({"x": np.zeros((2, 40), np.float32)})[:2]:
        np.testing.assert_array_equal(got, 0)


@pytest.mark.parametrize(
    ("length", "given"),
    [
        (600, 1),
        pytest.param(600, 2, marks=pytest.mark.slow),
        pytest.param(2 * 521, 1, marks=pytest.mark.slow),
        pytest.param("n", 2, marks=pytest.mark.slow),
    ],
)
def test_the_phase_of_a_long_transform(length, given):
    """By factors and as a convolution, of a real signal that may be stored as a complex one."""
    g = Graph(17, x=(16, length, given))
    torchscript(g, *parts(g, g("DFT", "x")))
    signal = g.feed(n=50)["x"]
    signal[..., 1:] = 0
    want = np.fft.rfft(signal[..., 0].astype(float))
    assert_phase(g.compile().run({"x": signal})[0][:, : want.shape[1]], want)


def test_all_else_keeps_the_meaning_that_onnx_gives_it():
    g = Graph(17, signal=(1, 16, 1), y=(3,), x=(3,))
    y, _ = parts(g, g("DFT", "signal"))
    g.outputs = [torchscript(g, "y", "x"), g("Where", g("Greater", y, 0.0), 1.0, -1.0)]
    feed = g.feed() | {"y": f32(0, 0, 1), "x": f32(-1, 0, -1)}
    angles, signs = g.compile().run(feed)
    np.testing.assert_allclose(angles, reference(g.model(), feed)[0], rtol=1e-6)
    assert signs[0, 0] == signs[0, 8] == -1
