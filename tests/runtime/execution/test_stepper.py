"""Hand-written programs, run by the stepper and as native code."""

import itertools
from collections.abc import Sequence

import numpy as np
import pytest

import tilewright as tw
from tests.models import make_model, node
from tests.runtime.native import probes
from tilewright.backends.llvm.builder import Module
from tilewright.backends.llvm.host import emit_host
from tilewright.backends.llvm.machine import compile_ir
from tilewright.runtime.program import program as vm
from tilewright.runtime.program.artifact import Artifact

ERRORS = (("no room for ", " bytes"), ("", " is below ", "!"))
EDGES = (-(2**63), -(2**32), -7, -1, 0, 1, 2, 7, 2**32, 2**63 - 1)
NUMBERS = vm.View("input", 0, 0, "int64", (2,))
READ = (vm.ReadElement("a", NUMBERS, 0), vm.ReadElement("b", NUMBERS, 1))


def both_ways(body: Sequence[vm.Instruction], *numbers: Sequence[int]) -> list[object]:
    """What a function of the registers `a` and `b` gives for each pair: a list, or a message."""
    inputs, outputs = (vm.TensorInfo("x", "int64", (2,)),), (vm.TensorInfo("y", "int64", ("m",)),)
    function = vm.Function("main", "entry", inputs, outputs, (), (*READ, *body))
    program = vm.Program((function,), (), (), ERRORS, storages=2)
    host, module = probes.artifact(), Module()
    emit_host(module, program)
    code = compile_ir(module.text(host.machine.triple), host.machine.triple)
    lib = tw.Module.from_artifact(Artifact(program, host.machine, code, host.support, (), ""))

    def outcome(main, pair: Sequence[int]) -> object:
        try:
            return main(pair)[0].numpy().tolist()
        except tw.Error as error:
            return str(error)

    native, stepping = (
        [outcome(tw.VirtualMachine(lib, stepping=way)["main"], pair) for pair in numbers]
        for way in (False, True)
    )
    assert native == stepping
    return native


def at(register: str, offset: vm.Expr = 0) -> vm.View:
    return vm.View("register", register, offset, "int64", ())


def result(length: vm.Expr) -> vm.Output:
    return vm.Output("y", 0, (length,), ("mul", length, 8), slot=1, error=0)


@pytest.mark.parametrize(
    ("operator", "examples"),
    [
        ("add", {(7, -1): 6, (2**63 - 1, 1): 2**63 - 1, (-(2**63), -1): -(2**63)}),
        ("mul", {(7, -7): -49, (2**32, 2**32): 2**63 - 1, (-(2**32), 2**32): -(2**63)}),
        ("floordiv", {(7, 2): 3, (-7, 2): -4, (7, 0): 7, (7, -7): 7}),
        ("min", {(-1, 2): -1}),
        ("max", {(-1, 2): 2}),
    ],
)
def test_arithmetic_at_the_limits(operator: vm.Operator, examples: dict) -> None:
    pairs = list(itertools.product(EDGES, repeat=2))
    messages = both_ways([vm.Check(0, 0, ((operator, "a", "b"),))], *pairs)
    for pair, value in examples.items():
        assert messages[pairs.index(pair)] == f"no room for {value} bytes"


def test_a_loop_appends_to_storage_that_keeps_its_contents() -> None:
    """`a` copies of the input, of which those at even places are swapped."""
    second = vm.View("input", 0, 8, "int64", ())
    place, next_place = ("mul", "i", 16), ("add", ("mul", "i", 16), 8)
    odd = ("add", "i", ("mul", ("floordiv", "i", 2), -2))
    append = (
        vm.Reserve("list", 0, ("add", place, 16), keep=True, error=0),
        vm.If(
            odd,
            (vm.Copy(at("list", place), NUMBERS, 16),),
            (vm.Copy(at("list", place), second, 8), vm.Copy(at("list", next_place), NUMBERS, 8)),
        ),
        vm.Assign("i", ("add", "i", 1)),
    )
    body = [
        vm.Assign("i", 0),
        vm.Reserve("list", 0, 0, keep=False, error=0),
        vm.While(("add", "a", ("mul", "i", -1)), append),
        result(("mul", "i", 2)),
        vm.Copy(at("y"), at("list"), place),
    ]
    got = both_ways(body, (3, 9), (0, 9), (1000, 9))
    assert got == [[9, 3, 3, 9, 9, 3], [], [9, 1000, 1000, 9] * 500]


def test_failures_carry_their_values_and_do_no_harm() -> None:
    body = [
        vm.Check(("max", ("add", ("add", "a", 1), ("mul", "b", -1)), 0), 1, ("a", "b")),
        vm.Reserve("spare", 0, "b", keep=False, error=0),
        result("a"),
        vm.Copy(at("y"), NUMBERS, 16),
    ]
    assert both_ways(body, (2, 3), (2, -1), (2**50, 0), (2, 1)) == [
        "2 is below 3!",
        "no room for -1 bytes",
        f"no room for {2**53} bytes",
        [2, 1],
    ]


def test_seeded_draws_follow_the_native_sequence(target: str) -> None:
    model = make_model([node("RandomUniformLike", "x", "y", seed=3.0)], {"x": (8,)})
    native, stepped = (
        [main(np.zeros(8, np.float32))[0].numpy() for _ in range(3)]
        for main in (
            tw.compile(model)["main"],
            tw.VirtualMachine(tw.compile(model, target), stepping=True)["main"],
        )
    )
    np.testing.assert_array_equal(stepped, native)
    assert len(np.unique(native)) == 3 * 8
