"""Resolving launches, on programs that the compiler seldom writes."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

import tilewright as tw
from tilewright.backends.cuda.nvrtc import compile_cuda
from tilewright.runtime.cuda import batch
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
    machine = Machine("cuda", "", (), gpu=architecture())
    return Artifact(program, machine, compiled.cubin, compiled.ptx, (), SOURCE)


def bump(cell: vm.Expr, by: vm.Expr, blocks: vm.Expr = 1) -> vm.Call:
    view = vm.View("input", 0, ("mul", cell, 8), "int64", ())
    return vm.Call(0, (view,), (by,), grids=(blocks,))


def module(*body: vm.Instruction) -> tw.Module:
    """Its `main` updates a row of `n` cells in place."""
    cells = vm.TensorInfo("cells", "int64", ("n",), written=True)
    main = vm.Function("main", "", (cells,), (), (vm.ReadDim("n", 0, 0),), body)
    program = replace(artifact().program, functions=(main,))
    return tw.Module.from_artifact(replace(artifact(), program=program))


def run(lib: tw.Module, n: int) -> list[int]:
    cells = np.zeros(n, "int64")
    lib["main"](cells)
    return cells.tolist()


def test_an_expression_is_evaluated_again_after_its_register_changes() -> None:
    twice = ("mul", "n", 2)
    lib = module(bump(0, twice), vm.Assign("n", ("add", "n", 1)), bump(1, twice))
    assert [run(lib, n) for n in (2, 3, 2)] == [[4, 6], [6, 8, 0], [4, 6]]


def test_an_empty_grid_is_skipped_and_a_huge_one_refused() -> None:
    lib = module(bump(0, 1, blocks=("mul", ("add", "n", -1), 2**31)), bump(0, 10))
    assert run(lib, 1) == [10]
    with pytest.raises(tw.Error, match=f"kernel 'bump' needs a grid of {2**31} blocks"):
        run(lib, 2)


def test_storage_that_does_not_fit_is_an_error() -> None:
    lib = module(vm.Reserve("%0", 0, ("mul", ("add", "n", -1), 2**60), False, 0), bump(0, 1))
    with pytest.raises(tw.Error, match=f"cuda:0 is out of memory: cannot allocate {2**60} bytes"):
        run(lib, 2)
    assert run(lib, 1) == [1]


def test_a_warm_run_evaluates_nothing(monkeypatch: pytest.MonkeyPatch) -> None:
    lib = module(bump(0, ("mul", "n", 2)))
    cold = [run(lib, n) for n in (1, 2)]
    monkeypatch.setattr(batch, "evaluate", None)
    assert [run(lib, n) for n in (1, 2)] == cold == [[2], [4, 0]]


def test_a_loop_is_captured_only_once_its_arguments_recur() -> None:
    turn = (bump("i", ("add", "i", 1)), vm.Assign("i", ("add", "i", 1)))
    lib = module(vm.Assign("i", 0), vm.While(("add", "n", ("mul", "i", -1)), turn))
    graph = tw.CudaGraphModule(lib["cuda_graph_create"]())
    graph.set_input(cells=[0, 0, 0])
    captures = []
    for _ in range(3):
        graph.run()
        captures.append(graph.get_num_captures())
    assert (captures, graph.get_input(0).numpy().tolist()) == ([0, 3, 3], [3, 6, 9])
