from tests.frontend.builds import compare, on_each_build
from tests.frontend.graphs import Graph, scalar


@on_each_build
def test_windows_and_mel_banks(build):
    g = Graph(17, size=scalar(400), bands=scalar(80), top=scalar(7600.0))
    for name in ("Hann", "Hamming", "Blackman"):
        g(f"{name}Window", "size", periodic=0)
        g(f"{name}Window", scalar(33), output_datatype=11)
    g("MelWeightMatrix", "bands", "size", scalar(16000), scalar(20.0), "top")
    g("MelWeightMatrix", scalar(13), scalar(511), scalar(22050), scalar(0.0), scalar(8000.0))
    compare(g, build, g.feed(), {"size": scalar(7), "bands": scalar(2), "top": scalar(4000.0)})
