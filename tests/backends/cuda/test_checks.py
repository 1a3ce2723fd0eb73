"""Checks of data that run on the GPU. The stepper, which checks on the host, is the reference."""

from dataclasses import replace
from importlib.resources import files
from itertools import product

import numpy as np
import pytest

import tilewright as tw
from tests.models import make_model, node
from tests.runtime.cuda.test_entry import SOURCE, artifact, bump
from tilewright.backends.cuda.checks import defer_checks
from tilewright.backends.cuda.nvrtc import compile_cuda
from tilewright.backends.llvm.gpu_host import host_object
from tilewright.runtime.program import program as vm

CELLS = vm.View("input", 0, 0, "int64", (4,))
READS = tuple(vm.ReadElement(name, CELLS, n) for n, name in enumerate("abc"))
ERRORS = (("got ", ", ", ", ", ", ", ", ", ""), ("the host saw ", ""), ("the second saw ", ""))


def program(*body: vm.Instruction) -> vm.Program:
    cells = vm.TensorInfo("cells", "int64", ("n",), written=True)
    main = vm.Function("main", "entry", (cells,), (), (vm.ReadDim("n", 0, 0),), body)
    return vm.Program((main,), (vm.Kernel("bump", "bump", ("write",), False, (1,)),), (), ERRORS, 0)


def reads_left(*body: vm.Instruction) -> int:
    (main,) = defer_checks(program(*body)).program.functions
    return sum(isinstance(step, vm.ReadElement) for step in vm.walk(main.body))


def test_only_values_that_nothing_but_checks_need_stay_on_the_gpu():
    check = vm.Check(("min", "a", "n"), 1, ("b",))
    assert reads_left(*READS, check, bump(0, 1)) == 0
    assert reads_left(vm.While("n", (vm.If("n", (*READS, check), ()),))) == 0
    assert reads_left(*READS, check, bump(0, "c")) == 3
    assert reads_left(*READS, check, vm.Assign("d", "a")) == 3
    assert reads_left(*READS, bump(0, 1), check) == 3  # The kernel may have overwritten them.
    assert reads_left(*READS, vm.Check(("eq", "a", "n"), 1)) == 3


def test_checks_of_one_form_share_a_kernel():
    steps = []
    for n, read in enumerate(READS[:1] * 3):
        steps += [replace(read, register=f"r{n}"), vm.Check(("add", f"r{n}", n), n), bump(0, 1)]
    assert defer_checks(program(*steps)).source.count("__global__") == 1


@pytest.mark.cuda
def test_the_gpu_computes_what_the_host_would_and_the_first_failure_is_reported():
    values = tuple((name, "a", "b") for name in ("add", "mul", "floordiv", "min", "max"))
    original = program(
        *READS,
        vm.Check("c", 0, values),
        bump(3, 1),
        vm.ReadElement("d", CELLS, 2),
        vm.Check(("max", "d", 0), 2, ("d",)),
        vm.Check(("eq", "n", 4), 1, ("n",)),
    )
    deferred = defer_checks(original)
    source = (files("tilewright.backends.cuda") / "prelude.cuh").read_text() + SOURCE
    compiled = compile_cuda(source + deferred.source, (machine := artifact().machine).gpu)
    host = host_object(deferred.program, machine.triple)
    parts = {"program": original, "code": compiled.cubin, "support": compiled.ptx, "host": host}
    lib = tw.Module.from_artifact(replace(artifact(), **parts))
    native, stepped = (tw.VirtualMachine(lib, stepping=x)["main"] for x in (False, True))

    def message(main, cells: list[int]) -> str:
        with pytest.raises(tw.Error) as raised:
            main(tw.tensor(cells, "cuda"))
        return str(raised.value)

    edges = (-(2**63), -(2**32), -7, -1, 0, 3, 2**32, 2**63 - 1)
    cases = [[a, b, 0, 0] for a, b in product(edges, edges)]
    for cells in (*cases, [1, 2, -1, 0], [1, 2, 1, 0, 0], [1, 2, 0, 0, 0], [1, 2, -1, 0, 0]):
        assert message(native, cells) == message(stepped, cells)
    native(tw.tensor([1, 2, 3, 0], "cuda"))


@pytest.mark.cuda
def test_kernels_after_a_failed_check_stay_inside_even_an_empty_tensor():
    nodes = [node("ScatterElements", "x at new", "y"), node("GatherElements", "x at", "z")]
    inputs = {"x": ("n", 99), "at": ("int64", (1, 99)), "new": (1, 99)}
    lib = tw.compile(make_model(nodes, inputs, outputs=["y", "z"]), "cuda")
    assert "tw_check" in lib.get_source()
    for size, index in ((0, 0), (3, 2**40), (3, -4)):
        feed = {"x": np.zeros((size, 99), "f"), "at": [[index] * 99], "new": [[1] * 99]}
        with pytest.raises(tw.Error, match=f"index {index} is out of range"):
            lib.run(feed)
