"""Modules, executors and tensors do on a server what they do in process."""

import copy
import gc
import pickle
from functools import cache
from unittest import mock

import numpy as np
import pytest

import tilewright as tw
from tests import stateful
from tests.compiler.test_build import ADD
from tests.conftest import require_tool
from tests.models import assert_close, normal, reference
from tests.runtime.rpc.processes import connect, listening
from tests.runtime.samples import IMAGE, arithmetic, lookup, network, network_model, nonzero
from tilewright import dtypes
from tilewright.runtime.rpc.connection import Connection

FEEDS = {"image": normal(*IMAGE)}
EXCHANGE = Connection.exchange


@pytest.fixture(scope="module")
def gpu_remote():
    """Only a process that starts during a cuda test has the simulator."""
    with listening() as server, connect(server) as session:
        yield session


@pytest.fixture
def far(request, target):
    """A session, and its device for the target."""
    name = getattr(request, "param", "remote")
    session = request.getfixturevalue(
        "gpu_remote" if (name, target) == ("remote", "cuda") else name
    )
    return session, session.device(target)


both_sessions = pytest.mark.parametrize("far", ["remote", "local"], indirect=True)


@cache
def want(seed=0):
    return reference(network_model(seed), FEEDS)


@pytest.fixture(scope="module", params=[".so", ".tar"])
def files(request, target, tmp_path_factory):
    """The network with its weights, and without."""
    if request.param == ".so":
        require_tool("cc")
    folder = tmp_path_factory.mktemp("exported")
    paths = [folder / f"{name}{request.param}" for name in ("whole", "code")]
    network(target=target).export_library(paths[0])
    network(target=target).remove_params().export_library(paths[1])
    return paths


@both_sessions
def test_every_way_to_run_an_exported_model(far, files):
    session, device = far
    session.upload(files[0])
    lib = session.load_module(files[0])
    image = tw.tensor(FEEDS["image"], device)
    assert lib.device == image.device == device
    assert_close(lib.run(FEEDS), want())

    (classes,) = tw.VirtualMachine(lib, device)["main"](image)
    assert classes.device == device
    assert_close([classes.numpy()], want())

    graph = tw.GraphModule(lib["default"](device))
    graph.set_input("image", FEEDS["image"])
    graph.run()
    assert_close([graph.get_output(0).numpy()], want())

    raw = lib["default"](device)
    raw["set_input"]("image", image)
    raw["run"]()
    assert_close([raw["get_output"](0).numpy()], want())


@both_sessions
def test_weights_come_apart_from_the_code(far, files, target):
    session, device = far
    session.upload(files[1])
    graph = tw.GraphModule(session.load_module(files[1].name)["default"](device))
    with pytest.raises(tw.Error, match="weights are missing"):
        graph.run(**FEEDS)
    params = network(target=target).get_params()
    graph.load_params(tw.save_param_dict(params))
    graph.run(**FEEDS)
    assert_close([graph.get_output("classes").numpy()], want())


@both_sessions
def test_the_tensor_cache_feeds_a_virtual_machine(far, target, tmp_path):
    session, device = far
    lib, params = detached(target)
    names = [info.name for info in lib.inputs[1:]]
    (tmp_path / "model").mkdir()
    saved = tw.save_param_dict(dict(zip(names, params["main"])))
    (tmp_path / "model" / "weights.safetensors").write_bytes(saved)
    session.upload(tmp_path / "model")
    by_name = session.get_function("vm.builtin.param_array_from_cache_by_name_unpacked")
    try:
        session.get_function("vm.builtin.tensor_cache.load")("model", device)
        weights = by_name(*names)
        with pytest.raises(tw.Error, match="argument 1 has the type int"):
            by_name(names[0], 7)
    finally:
        session.get_function("vm.builtin.tensor_cache.clear")()
    assert {weight.device for weight in weights} == {device}
    vm = tw.VirtualMachine(session.load_module(lib), device)
    (classes,) = vm["main"](FEEDS["image"], *vm["transform_params"](*weights))
    assert_close([classes.numpy()], want())


@cache
def detached(target):
    return tw.detach_params(tw.compile(network_model(), target, keep_params_as_input=True))


@both_sessions
def test_a_model_compiles_for_the_reported_target(far):
    session, device = far
    lib = session.load_module(arithmetic(session.target_for(device)))
    assert session.target == session.target_for("cpu")
    a = normal(100_000 if device.kind == "cpu" else 10, 4)  # More than one chunk each way.
    assert_close(lib.run({"a": a, "b": a[::-1]}), [a + a[::-1], a * a[::-1]], 0)


def test_timing_and_debugging_happen_on_the_server(far, target):
    session, device = far
    lib = session.load_module(network(target=target))
    graph = tw.GraphModule(lib["default"](device))
    timings = [
        graph.benchmark(device, repeat=3, number=1, **FEEDS),
        tw.VirtualMachine(lib, device).time_evaluator("main", device, 1, 3)(FEEDS["image"]),
    ]
    nearby = tw.GraphModule(network(target=target)["default"]()).benchmark(number=1, **FEEDS)
    for timing in timings:
        assert (type(timing), timing.simulated) == (type(nearby), nearby.simulated)
        assert len(timing.results) == 3

    debug = tw.DebugGraphModule(lib["debug_create"]("default", device))
    debug.run(**FEEDS)
    steps = debug.get_steps()
    assert_close([steps[-1].outputs[0].numpy().reshape(1, 10)], want())
    assert [step.name for step in debug.profile(2)] == [step.name for step in steps]


@pytest.mark.cuda
def test_cuda_graphs_replay_on_the_server(gpu_remote):
    lib = gpu_remote.load_module(network(target="cuda"))
    graph = tw.CudaGraphModule(lib["cuda_graph_create"](gpu_remote.cuda()))
    for _ in range(3):
        graph.run(**FEEDS)
    assert graph.get_num_captures() == 1
    assert_close([graph.get_output(0).copyto(gpu_remote.cpu()).numpy()], want())
    assert gpu_remote.cuda().exist


def test_a_module_describes_itself(remote):
    nearby = network()
    lib = remote.load_module(nearby)
    assert (lib.inputs, lib.outputs) == (nearby.inputs, nearby.outputs)
    assert lib.get_source() == nearby.get_source()
    assert tw.VirtualMachine(lib).as_text() == tw.VirtualMachine(nearby).as_text()
    assert "main" in lib
    with pytest.raises(tw.Error, match="no function 'other'; use one of default"):
        lib["other"]
    graph_json, code, params = lib
    graph = tw.GraphModule.create(graph_json, code, remote.cpu())
    graph.set_input(**params)
    graph.run(**FEEDS)
    assert_close([graph.get_output(0).numpy()], want())
    assert tw.save_param_dict(params) == tw.save_param_dict(nearby.get_params())


def test_mistakes_read_as_they_do_in_process_and_the_session_goes_on(remote):
    lib = remote.load_module(lookup())
    for feeds in ({"ids": [9]}, {"ids": np.float32([1])}, {"other": [1]}, [1]):
        with pytest.raises(tw.Error) as nearby:
            lookup().run(feeds)
        with pytest.raises(tw.Error) as far:
            lib.run(feeds)
        assert str(far.value) == str(nearby.value)
    np.testing.assert_array_equal(lib.run({"ids": [3]})[0], np.eye(5)[[3]])
    where, _ = remote.load_module(nonzero()).run({"x": np.zeros(3, "f")})
    assert where.shape == (1, 0)
    with pytest.raises(tw.Error, match="ZeroDivisionError"):
        remote.get_function("test.divide")(1, 0)
    with pytest.raises(tw.Error, match="no global function is named 'absent'"):
        remote.get_function("absent")
    with pytest.raises(tw.Error, match="cannot send a function"):
        remote.get_function("test.echo")(want.__wrapped__)


def test_memory_used_in_place_must_be_on_the_server(remote):
    device, x = remote.cpu(), normal(3, 4)
    graph = tw.GraphModule(remote.load_module(arithmetic())["default"](device))
    a, total = tw.tensor(x, device), tw.empty((3, 4), device=device)
    for bind in (graph.set_input_zero_copy, graph.set_output_zero_copy):
        with pytest.raises(tw.Error, match="must be on the server"):
            bind(0, tw.tensor(x))
    graph.set_input_zero_copy(a=a, b=a)
    graph.set_output_zero_copy("sum", total)
    a.copyfrom(2 * x)
    graph.run()
    np.testing.assert_array_equal(total.numpy(), 4 * x)
    for out in (np.zeros((3, 4), "f"), tw.empty((3, 4)), tw.empty((3, 4), device=device)):
        graph.get_output("product", out)
        np.testing.assert_array_equal(tw.tensor(out).numpy(), 4 * x * x)

    add, row = remote.load_module(tw.build(ADD))["add"], tw.empty(4, device=device)
    add(x[0], x[1], row)
    np.testing.assert_array_equal(row.numpy(), x[0] + x[1])
    with pytest.raises(tw.Error, match=r"is written to.*made on remote.cpu\(\)"):
        add(x[0], x[1], tw.empty(4))


def test_a_small_result_comes_along_but_is_never_stale(remote):
    graph = tw.GraphModule(remote.load_module(arithmetic())["default"]())
    x = normal(3, 4)
    graph.run(a=x, b=x)
    total = graph.get_output("sum")
    with mock.patch.object(Connection, "exchange", side_effect=AssertionError):
        first = total.numpy()
    np.testing.assert_array_equal(first, x + x)
    first[:] = 0
    np.testing.assert_array_equal(total.numpy(), x + x)
    total = graph.get_output("sum")
    graph.run(b=-x)
    assert not total.numpy().any()


@pytest.mark.parametrize("convert", [np.array, tw.tensor])
def test_an_inference_like_the_last_is_one_exchange(remote, convert):
    graph = tw.GraphModule(remote.load_module(arithmetic())["default"]())

    def infer(x):
        graph.set_input("a", given := convert(x))
        np.asarray(given)[:] = 0  # It has been copied.
        graph["set_input"](1, convert(2 * x))
        graph.run()
        got = [graph.get_output("sum").numpy(), graph.get_output(1, np.empty_like(x)).numpy()]
        assert_close(got, [x + 2 * x, x * (2 * x)], 0)

    infer(normal(3, 4))
    with mock.patch.object(Connection, "exchange", autospec=True) as exchange:
        exchange.side_effect = EXCHANGE
        for seed in range(3):
            infer(normal(3, 4, seed=seed + 1))
    assert exchange.call_count == 3
    for rows in (5, 5, 150_000, 150_000):  # The last are too large to be held back together.
        infer(normal(rows, 4))


def test_an_input_that_is_held_back_is_as_good_as_set(remote):
    graph, x = tw.GraphModule(remote.load_module(arithmetic())["default"]()), normal(3, 4)
    graph.run(a=x, b=x)
    graph.set_input(0, x)
    bound = graph.get_input("a")
    graph.set_input("a", -x)
    np.testing.assert_array_equal(bound.numpy(), -x)
    for key, value, text in [
        ("a", x.astype("f8"), "must be float32"),
        ("a", x.T, "has size 3 on axis 1"),
        ("c", x, "no input 'c'"),
        (0.0, x, "no input 0.0"),
    ] * 2:
        with pytest.raises(tw.Error, match=text):
            graph["set_input"](key, value)
    graph.set_input("b", 3 * x)
    graph.module.time_evaluator("run", number=1)()
    np.testing.assert_array_equal(graph.get_output("sum").numpy(), 3 * x - x)


def test_an_output_that_came_with_a_run_is_never_stale(server):
    with connect(server) as remote:
        graph = tw.GraphModule(remote.load_module(lookup())["default"]())
        for run in (graph.run, graph.module.time_evaluator("run", number=1)):
            graph.run(ids=np.int64([1]))
            assert graph.get_output(0).numpy().argmax() == 1
            graph.run(ids=np.int64([2]))
            graph.set_input("ids", np.int64([9]))
            with pytest.raises(tw.Error):
                run()
            with pytest.raises(tw.Error, match="call run first"):
                graph.get_output(0)
    with pytest.raises(tw.Error, match="has ended"):
        graph.set_input("ids", np.int64([1]))


def test_tensors_of_every_type_travel_between_devices(far):
    _, device = far
    for name in dtypes.ALL:
        array = np.arange(6).reshape(2, 3).astype(dtypes.to_numpy(name))
        there = tw.tensor(array).copyto(device)
        assert isinstance(there, tw.Tensor)
        assert (there.shape, there.dtype, there.device) == ((2, 3), name, device)
        back = there.copyto(tw.empty((2, 3), name, device)).copyto(tw.empty((2, 3), name))
        assert back.numpy().tobytes() == array.tobytes()
    with pytest.raises(tw.Error, match="cannot copy"):
        there.copyfrom(np.zeros(1))


def test_a_remote_object_is_not_mistaken_for_a_local_one(remote, server):
    x = normal(1, 4)
    there = tw.tensor(x, remote.cpu())
    assert there.device != tw.cpu()
    assert remote.cpu().exist
    assert not remote.cuda(99).exist
    for share in (np.asarray, np.from_dlpack, tw.from_dlpack):
        with pytest.raises(tw.Error, match="cannot be shared"):
            share(there)
    for duplicate in (pickle.dumps, copy.deepcopy):
        for thing in (there, remote):
            with pytest.raises(tw.Error, match="cannot be pickled"):
                duplicate(thing)
    with pytest.raises(tw.Error, match="is on a server"):
        tw.VirtualMachine(arithmetic(), remote.cpu())
    assert_close(arithmetic().run({"a": there, "b": x}), [x + x, x * x], 0)
    with connect(server) as other:
        np.testing.assert_array_equal(there.copyto(other.cpu()).numpy(), x)
        with pytest.raises(tw.Error, match="another session"):
            other.get_function("test.echo")(remote.cpu())


def test_what_the_client_drops_is_freed(remote):
    count = remote.get_function("test.tensors")
    gc.collect()
    before = count()
    tensors = [tw.empty(4, device=remote.cpu()) for _ in range(20)]
    assert count() == before + 20
    del tensors
    with pytest.raises(tw.Error, match="cannot send a set"):
        remote.get_function("test.echo")({1})
    with pytest.raises(tw.Error, match="holds a set"):
        remote.get_function("test.unsendable")()
    assert count() == before


def test_a_worker_imports_no_compiler_and_no_grpc(remote):
    assert not {"onnx", "xdsl", "grpc"} & set(remote.get_function("test.modules")())


def test_an_executor_keeps_its_state_on_the_server(remote):
    case = stateful.window()
    lib = remote.load_module(tw.compile(case.model, states=case.states))
    module = tw.GraphModule(lib["default"](remote.cpu()))
    for _ in range(2):
        held = case.start
        for feeds in case.steps:
            module.run(**feeds)
            wanted, held = case.expected(held, feeds)
            assert_close([module.get_output(0).numpy()], wanted)
        module.reset_state()
    with pytest.raises(tw.Error, match="use a GraphModule"):
        lib.run(case.steps[0])
