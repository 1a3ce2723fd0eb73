"""`torch.compile`, against eager PyTorch. tests/test_package.py finds the backend by its name."""

import pytest

import tilewright as tw
from tests.conftest import require_module
from tests.models import assert_close, normal
from tilewright import driver

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::DeprecationWarning:torch"),
]


@pytest.fixture
def torch():
    module = require_module("torch")
    module.compiler.reset()
    module.manual_seed(0)
    with module.no_grad():
        yield module


@pytest.fixture
def compiles(monkeypatch):
    """Each library that the backend has compiled."""
    made, compile = [], driver.compile

    def counting(*args, **options):
        made.append(compile(*args, **options))
        return made[-1]

    monkeypatch.setattr(driver, "compile", counting)
    return made


def compare(torch, function, *args, **options):
    from tilewright.torch_backend import backend

    got, want = torch.compile(function, backend=backend, **options)(*args), function(*args)
    leaves = torch.utils._pytree.tree_leaves
    assert [type(x) for x in leaves(got)] == [type(x) for x in leaves(want)]
    assert_close(*([torch.as_tensor(x).numpy() for x in leaves(y)] for y in (got, want)))


def network(torch):
    nn = torch.nn
    net = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten())
    net[1].running_mean.normal_()
    return net.eval()


def test_each_module_has_its_own_weights_and_may_change_them(torch, compiles):
    first, second, x = network(torch), network(torch), torch.tensor(normal(2, 3, 5, 5))
    for net in (first, second, first, second):
        compare(torch, net, x)
    assert [len(lib.inputs) for lib in compiles] == [1, 1]
    for _ in range(4):
        first[1].running_mean.add_(0.5)
        compare(torch, first, x)
    assert [len(lib.inputs) for lib in compiles] == [1, 1, 1, 2]


def test_weights_that_are_not_frozen_are_read_in_each_call(torch, compiles):
    net, x = torch.nn.Linear(4, 3), torch.tensor(normal(4, 2)).T
    for _ in range(2):
        net.weight.data += 1  # PyTorch does not count this write.
        compare(torch, net, x, options={"freeze": False, "opt_level": 1})
    assert len(compiles) == 1


def test_open_sizes_numbers_and_a_break_in_the_graph(torch, compiles):
    def function(x, y, shift, scale):
        rows = x.shape[0] * 2
        both = torch.cat([x, y]).reshape(rows, -1) * scale + shift
        torch._dynamo.graph_break()
        return both.sum(0) / rows, rows + 1

    for n, scale in ((3, 0.5), (7, 0.5), (4, 1.5)):
        x, y = (torch.tensor(normal(n, 4, seed=seed)) for seed in range(2))
        compare(torch, function, x, y, 2, scale, dynamic=True)
        if n == 7:
            assert len(compiles) <= 3


def test_a_graph_with_no_inputs(torch):
    compare(torch, lambda: torch.arange(4) * 2)


def test_a_transformer_layer_works_by_the_advice_of_its_error(torch, monkeypatch):
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    x = torch.tensor(normal(2, 3, 8))
    with pytest.raises(tw.Error, match=r"set_fastpath_enabled\(False\)"):
        compare(torch, layer, x)
    monkeypatch.setattr(torch.backends.mha, "_is_fastpath_enabled", False)
    compare(torch, layer, x)


def test_mistakes(torch):
    net, x = torch.nn.Linear(4, 3), torch.ones(2, 4)
    with torch.enable_grad(), pytest.raises(tw.Error, match=r"no gradients.*torch\.no_grad"):
        compare(torch, net, x)
    with pytest.raises(tw.Error, match="no option 'level'; use freeze, opt_level"):
        compare(torch, net, x, options={"level": 2})
    with pytest.raises(tw.Error, match="in place"):
        compare(torch, lambda x: x.add_(1) * 2, x)
