"""`torch.compile`, against eager PyTorch. tests/test_package.py finds the backend by its name."""

import pytest

import tilewright as tw
from tests.conftest import require_module
from tests.models import assert_close, normal
from tilewright.compiler import driver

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
        lib = compile(*args, **options)
        if "main" in lib:  # The other is the checksum's kernel, which a process builds once.
            made.append(lib)
        return lib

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


def step_of_a_fused_optimizer(torch, net, x):
    with torch.enable_grad():
        net(x).square().sum().backward()
    torch.optim.AdamW(net.parameters(), lr=0.1, fused=True).step()


def new_statistics(torch, net, x):
    net.train()(x + 3)
    net.eval()


def write_through_data(torch, net, x):
    net[0].weight.data += 0.25


def swap_of_rows_through_numpy(torch, net, x):
    rows = net[-1].weight.detach().numpy()
    rows[[100, 101]] = rows[[101, 100]]


@pytest.mark.parametrize(
    "change",
    [step_of_a_fused_optimizer, new_statistics, write_through_data, swap_of_rows_through_numpy],
)
def test_a_change_that_pytorch_does_not_record_is_seen(torch, compiles, change):
    net, x = network(torch).append(torch.nn.Linear(36, 512)), torch.tensor(normal(2, 3, 5, 5))
    net[0].to(memory_format=torch.channels_last)
    for _ in range(2):
        compare(torch, net, x)
    assert [len(lib.inputs) for lib in compiles] == [1]
    change(torch, net, x)
    compare(torch, net, x)


def test_graphs_for_other_shapes_share_weights_and_each_sees_a_change(torch):
    from tilewright.torch_backend import backend

    graphs = []

    def keeping(graph, examples):
        graphs.append(backend(graph, examples))
        return graphs[-1]

    net = torch.nn.Linear(96, 192)
    compiled = torch.compile(net, backend=keeping, dynamic=False)
    for _ in range(2):
        for rows in (24, 48):
            x = torch.tensor(normal(rows, 96))
            assert_close([compiled(x).numpy()], [net(x).numpy()])
        first, second = (
            {x.ctypes.data for x in graph._variants[0].lib.artifact.weights} for graph in graphs
        )
        assert first == second
        net.weight.data[5, 7] += 1


def test_a_temporary_folder_that_cannot_be_written(torch, monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "absent"))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    with pytest.raises(tw.Error, match="set TMPDIR"):
        compare(torch, lambda x: x + 1, torch.ones(2))


def test_the_folder_of_a_killed_compile_is_removed(torch, monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    (left := tmp_path / ".tilewright-killed.unfinished").mkdir()
    (left / "lock").touch()
    compare(torch, lambda x: x + 1, torch.ones(2))
    assert not list(tmp_path.glob(".tilewright-*"))


def test_weights_that_dynamo_puts_in_the_graph_are_watched_too(torch):
    net, x = torch.nn.Linear(4, 3), torch.tensor(normal(2, 4))
    with torch._dynamo.config.patch(install_free_tensors=True):
        for _ in range(2):
            net.weight.data += 1
            compare(torch, net, x)


def test_weights_outside_host_memory_are_inputs(torch, compiles, monkeypatch):
    monkeypatch.setattr(torch.nn.Parameter, "is_cpu", False, raising=False)  # As on a GPU.
    net, x = torch.nn.Linear(4, 3), torch.tensor(normal(2, 4))
    for _ in range(2):
        net.weight.data += 1
        compare(torch, net, x)
    assert [len(lib.inputs) for lib in compiles] == [3]


def test_weights_that_are_read_once_are_inputs(torch, compiles):
    net = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.Linear(4, 3, bias=False))
    for ids in ([5], [5], [5, 2]):
        net[0].weight.data += 1
        compare(torch, net, torch.tensor(ids), dynamic=False)
    assert [len(lib.inputs) for lib in compiles] == [3, 2]


def test_frozen_weights_are_not_read_again(torch, compiles, monkeypatch):
    monkeypatch.setattr("tilewright.torch_backend.memory_digest", lambda *_: pytest.fail("read"))
    net, x = torch.nn.Linear(4, 3), torch.tensor(normal(2, 4))
    for _ in range(2):
        net.load_state_dict(torch.nn.Linear(4, 3).state_dict())
        compare(torch, net, x, options={"freeze": True})
    assert [len(lib.inputs) for lib in compiles] == [1, 1]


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


def test_a_float_that_cannot_be_an_input_is_compiled_in(torch, compiles):
    net = torch.nn.Sequential(torch.nn.LayerNorm(4), torch.nn.Dropout(0.1)).eval()
    for rows, epsilon in ((3, 1e-5), (5, 1e-5), (5, 0.5)):
        net[0].eps = epsilon
        compare(torch, net, torch.tensor(normal(rows, 4)), dynamic=True)
    assert len(compiles) == 2


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_write_to_a_result_shows_in_what_it_is_a_view_of(torch, dynamic):
    from tilewright.torch_backend import backend

    def function(x):
        y = x.T * 2
        return x[1:, 1], y[1], y.T[:, 1:], x + 1

    def after_writes(function, rows, skipped):
        x = torch.tensor(normal(rows + skipped, 4))[skipped:]
        results = function(x)
        for index, result in enumerate(results):
            result += 10**index
        return [y.numpy() for y in (x, *results)]

    compiled = torch.compile(function, backend=backend, dynamic=dynamic)
    for sizes in ((5, 2), (7 if dynamic else 5, 3)):
        assert_close(after_writes(compiled, *sizes), after_writes(function, *sizes))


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
