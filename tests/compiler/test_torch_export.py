"""`tw.compile` of a `torch.export` program, against PyTorch itself."""

import sys

import pytest

import tilewright as tw
from tests.conftest import require_module
from tests.models import assert_close, normal

pytestmark = pytest.mark.slow


@pytest.fixture
def torch():
    return require_module("torch")


def test_a_program_keeps_its_names_and_open_dimensions(torch, capfd):
    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = torch.nn.Linear(6, 5)

        def forward(self, rows, *, scale):
            y = self.linear(rows) * scale
            return {"soft": y.softmax(-1), "best": y.argmax(-1)}

    torch.manual_seed(0)
    net, scale = Net().eval(), torch.tensor(normal(5))
    shapes = {"rows": {0: torch.export.Dim("batch")}, "scale": None}
    program = torch.export.export(net, (torch.ones(2, 6),), {"scale": scale}, dynamic_shapes=shapes)
    lib = tw.compile(program)
    for rows in (normal(1, 6), normal(9, 6)):
        want = [y.detach().numpy() for y in net(torch.tensor(rows), scale=scale).values()]
        assert_close(lib.run({"rows": rows, "scale": scale}), want)
    assert capfd.readouterr() == ("", "")


def test_overwriting_a_whole_tensor_is_no_scatter(torch):
    class Net(torch.nn.Module):
        def forward(self, x):
            y = torch.zeros_like(x)
            y[:] = x + 1
            return y

    x, shapes = torch.tensor(normal(3, 4)), ({0: torch.export.Dim.AUTO},)
    lib = tw.compile(torch.export.export(Net(), (x,), dynamic_shapes=shapes))
    assert_close(lib.run({"x": x}), [x.numpy() + 1])
    assert len(lib.artifact.work) == 1


def test_what_cannot_be_compiled_says_what_to_do(torch, monkeypatch):
    class Bessel(torch.nn.Module):
        def forward(self, x):
            return torch.special.bessel_y1(x)

    x = torch.ones(3, 2)
    with pytest.raises(tw.Error, match=r"Bessel is a PyTorch module; pass torch\.export\.export"):
        tw.compile(Bessel())
    with pytest.raises(tw.Error, match=r"changes 'running_mean' in place.*eval\(\)"):
        tw.compile(torch.export.export(torch.nn.BatchNorm1d(2), (x,)))
    program = torch.export.export(Bessel(), (x,))
    with pytest.raises(tw.Error, match=r"cannot export the model to ONNX: .*bessel_y1"):
        tw.compile(program)
    with torch.device("meta"):
        large = torch.export.export(torch.nn.Linear(2, 1 << 28), (torch.ones(2),))
    with pytest.raises(tw.Error, match=r"2 GB.*torch\.onnx\.export"):
        tw.compile(large)
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(tw.Error, match="pip install 'onnxscript>="):
        tw.compile(program)
