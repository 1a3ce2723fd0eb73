"""The native host program on a GPU, mostly on programs that the compiler seldom writes."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

import tilewright as tw
from tests.cuda_sim.calls import calls_between_python
from tests.models import assert_close, normal, reference
from tests.runtime import samples
from tilewright.backends.cuda.nvrtc import compile_cuda
from tilewright.backends.llvm.gpu_host import host_object
from tilewright.runtime.host.features import host_architecture
from tilewright.runtime.program import program as vm
from tilewright.runtime.program.artifact import Artifact, Machine
from tilewright.runtime.tensors.cuda.driver import architecture

pytestmark = pytest.mark.cuda

SOURCE = 'extern "C" __global__ void bump_0(long long* cell, long long by) { *cell += by; }'


@cache
def artifact() -> Artifact:
    compiled = compile_cuda(SOURCE, architecture())
    kernel = vm.Kernel("bump", "bump", ("write",), parallel=False, threads=(1,))
    program = vm.Program((), (kernel,), (), (("cannot allocate ", " bytes"),), 1)
    machine = Machine("cuda", f"{host_architecture()}-unknown-linux-gnu", (), gpu=architecture())
    return Artifact(program, machine, compiled.cubin, compiled.ptx, (), SOURCE)


def bump(cell: vm.Expr, by: vm.Expr, blocks: vm.Expr = 1) -> vm.Call:
    view = vm.View("input", 0, ("mul", cell, 8), "int64", ())
    return vm.Call(0, (view,), (by,), grids=(blocks,))


def module(*body: vm.Instruction) -> tw.Module:
    """Its `main` updates a row of `n` cells in place."""
    cells = vm.TensorInfo("cells", "int64", ("n",), written=True)
    main = vm.Function("main", "entry", (cells,), (), (vm.ReadDim("n", 0, 0),), body)
    program = replace(artifact().program, functions=(main,))
    host = host_object(program, artifact().machine.triple)
    return tw.Module.from_artifact(replace(artifact(), program=program, host=host))


@pytest.fixture(params=[False, True], ids=["native", "stepped"])
def run(request):
    def cells_after(lib: tw.Module, n: int) -> list[int]:
        cells = np.zeros(n, "int64")
        tw.VirtualMachine(lib, stepping=request.param)["main"](cells)
        return cells.tolist()

    return cells_after


def test_an_expression_is_evaluated_again_after_its_register_changes(run) -> None:
    twice = ("mul", "n", 2)
    lib = module(bump(0, twice), vm.Assign("n", ("add", "n", 1)), bump(1, twice))
    assert [run(lib, n) for n in (2, 3, 2)] == [[4, 6], [6, 8, 0], [4, 6]]


def test_an_empty_grid_is_skipped_and_a_huge_one_refused(run) -> None:
    lib = module(bump(0, 1, blocks=("mul", ("add", "n", -1), 2**31)), bump(0, 10))
    assert run(lib, 1) == [10]
    with pytest.raises(tw.Error, match=f"kernel 'bump' needs a grid of {2**31} blocks"):
        run(lib, 2)


def test_storage_that_does_not_fit_is_an_error(run) -> None:
    lib = module(vm.Reserve("%0", 0, ("mul", ("add", "n", -1), 2**60), False, 0), bump(0, 1))
    with pytest.raises(tw.Error, match=f"cuda:0 is out of memory: cannot allocate {2**60} bytes"):
        run(lib, 2)
    assert run(lib, 1) == [1]


def counting_loop(*turn: vm.Instruction) -> tw.Module:
    turn += (vm.Assign("i", ("add", "i", 1)),)
    return module(vm.Assign("i", 0), vm.While(("add", "n", ("mul", "i", -1)), turn))


def test_a_loop_is_captured_only_once_its_arguments_recur() -> None:
    graph = tw.CudaGraphModule(counting_loop(bump("i", ("add", "i", 1)))["cuda_graph_create"]())
    graph.set_input(cells=[0, 0, 0])
    captures = []
    for _ in range(3):
        graph.run()
        captures.append(graph.get_num_captures())
    assert (captures, graph.get_input(0).numpy().tolist()) == ([0, 1, 1], [3, 6, 9])


def test_a_long_run_is_cut_into_graphs_that_recur(simulator) -> None:
    main, cells = counting_loop(bump("i", "i"))["main"], tw.tensor(np.zeros(5000, int), "cuda")
    for _ in range(3):
        simulator.take_calls()
        main(cells)
    assert simulator.take_calls().count("cuGraphLaunch") == 2
    assert cells.numpy().tolist() == list(range(0, 15000, 3))


def test_more_batches_than_are_remembered_are_not_captured_again_and_again() -> None:
    read = vm.ReadElement("seen", vm.View("input", 0, 0, "int64", (1,)), 0)
    lib = counting_loop(bump("i", 1), bump("i", "i"), read)
    graph, captures = tw.CudaGraphModule(lib["cuda_graph_create"]()), []
    graph.set_input(cells=np.zeros(200, int))
    for _ in range(4):
        graph.run()
        captures.append(graph.get_num_captures())
    assert captures[0] == 0 < captures[1] == captures[3] < 200
    assert graph.get_input(0).numpy().tolist() == [4 * (1 + i) for i in range(200)]


def test_a_storage_that_grows_keeps_what_queued_launches_wrote(run) -> None:
    def stored(cell: int) -> vm.View:
        return vm.View("register", "%0", 8 * cell, "int64", ())

    first = vm.View("input", 0, 0, "int64", ())
    lib = module(
        vm.Reserve("%0", 0, 8, True, 0),
        vm.Copy(stored(0), first, 8),
        vm.Call(0, (stored(0),), (7,), grids=(1,)),
        vm.Reserve("%0", 0, 4096, True, 0),
        vm.Copy(first, stored(0), 8),
    )
    assert run(lib, 1) == [7]


def test_ctrl_c_during_an_allocation_is_not_lost(monkeypatch: pytest.MonkeyPatch) -> None:
    def interrupted(*_: object) -> None:
        raise KeyboardInterrupt

    main = module(vm.Reserve("%0", 0, 8, False, 0), bump(0, 1))["main"]
    cells = tw.tensor([0], "cuda")
    monkeypatch.setattr("tilewright.runtime.cuda.host.Block", interrupted)
    with pytest.raises(KeyboardInterrupt):
        main(cells)
    monkeypatch.undo()
    main(cells)
    assert cells.numpy().tolist() == [1]


@pytest.mark.parametrize("graphs", ["", "off"])
@pytest.mark.parametrize("sample", ["network", "lookup"])
def test_a_warm_run_only_launches_and_then_waits(simulator, monkeypatch, sample, graphs) -> None:
    monkeypatch.setenv("TILEWRIGHT_CUDA_GRAPHS", graphs)
    if sample == "network":
        lib, x = samples.network(target="cuda"), normal(*samples.IMAGE)
        want = reference(samples.network_model(), {"image": x})
    else:
        lib, x, want = samples.lookup("cuda"), np.array([4, 1]), [np.eye(5, dtype="f")[[4, 1]]]
    main, tensor = tw.Module(lib.artifact, lib.code)["main"], tw.tensor(x, "cuda")
    for _ in range(2):
        main(tensor)
    # Nothing but the context is touched outside the one native call.
    enter, native, leave = calls_between_python(lambda: main(tensor))
    assert (enter, leave) == (["cuCtxPushCurrent"], ["cuCtxPopCurrent"])
    *launches, last = native
    assert last == "cuStreamSynchronize"
    if graphs == "off":
        assert launches == ["cuLaunchKernel"] * max(len(launches), 2)
    else:
        assert launches == ["cuGraphLaunch"]
    assert_close([main(tensor)[0].numpy()], want)


def test_a_module_for_another_host_is_stepped_through() -> None:
    lib = samples.lookup("cuda")
    other = "aarch64" if host_architecture() == "x86_64" else "x86_64"
    machine = replace(lib.artifact.machine, triple=f"{other}-unknown-linux-gnu")
    host = host_object(lib.artifact.program, machine.triple)
    foreign = tw.Module.from_artifact(replace(lib.artifact, machine=machine, host=host))
    assert foreign.run({"ids": [1]})[0].tolist() == [[0, 1, 0, 0, 0]]
