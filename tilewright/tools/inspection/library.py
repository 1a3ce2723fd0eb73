"""A compiled module's target, interface, weights, kernels and memory."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tilewright.runtime.host.features import can_run
from tilewright.runtime.host.weight_blocks import weight_size
from tilewright.runtime.program import program as vm
from tilewright.runtime.program.artifact import Artifact, Level
from tilewright.runtime.program.listing import format_expr
from tilewright.runtime.program.program import evaluate
from tilewright.tools.inspection.tensors import (
    Described,
    Weight,
    WeightSummary,
    open_dimensions,
    summarize_weights,
)


@dataclass(frozen=True)
class KernelFacts:
    name: str
    calls: int
    """The number of call sites, in all functions."""
    parallel: bool


@dataclass(frozen=True)
class Arena:
    bytes: int
    scratch_bytes_per_thread: int
    dims: dict[str, int]
    """The sizes of the open dimensions that these figures are for."""
    exact: bool
    """False if some sizes depend on the data, so that a run may need more."""


@dataclass(frozen=True)
class LevelFacts:
    target: str
    features: tuple[str, ...]
    runs_here: bool
    """Whether it is the one that this machine's loader picks."""
    kernels: int
    code_bytes: int
    """With the code that packs its weights."""
    weight_bytes: int
    """In memory, once they are packed."""


@dataclass(frozen=True)
class LibraryFacts:
    target: str
    triple: str
    features: tuple[str, ...]
    gpu: str
    functions: tuple[str, ...]
    inputs: tuple[Described, ...]
    outputs: tuple[Described, ...]
    states: tuple[vm.StateInfo, ...]
    open_dimensions: tuple[str, ...]
    weights: WeightSummary
    has_weights: bool
    """False after `remove_params`."""
    code_bytes: int
    kernels: tuple[KernelFacts, ...]
    arena: Arena
    levels: tuple[LevelFacts, ...]
    """Of a library for several CPUs, the best first. Then `weights` are the stored ones, and the
    other facts are of the level that runs here, or else of the oldest."""


def main_function(program: vm.Program) -> vm.Function:
    return next((x for x in program.functions if x.name == "main"), program.functions[0])


def _described(infos: Sequence[vm.TensorInfo]) -> tuple[Described, ...]:
    return tuple(
        Described(
            x.name, x.dtype, tuple(d if isinstance(d, int) else format_expr(d) for d in x.shape)
        )
        for x in infos
    )


def _arena(function: vm.Function, dims: Mapping[str, int]) -> Arena:
    """Adds up the arenas by evaluating the host program's sizes, except those that need data."""
    registers, slots, scratch, exact = dict(dims), dict[int, int](), 0, True
    for outer in function.prologue + function.body:
        for step in vm.walk([outer]):
            try:
                if isinstance(step, vm.Assign) and step is outer:
                    registers[step.register] = evaluate(step.value, registers)
                elif isinstance(step, vm.Assign):
                    registers.pop(step.register, None)  # A branch or a loop decides it.
                elif isinstance(step, vm.MakeRoom):
                    registers[function.states[step.index].room] = evaluate(step.length, registers)
                elif isinstance(step, vm.Call):
                    scratch = max(scratch, evaluate(step.scratch, registers))
                elif isinstance(step, vm.Reserve) and step is outer:
                    slots[step.slot] = evaluate(step.size, registers)
                elif isinstance(step, vm.Reserve):
                    exact = False
            except KeyError:
                exact = exact and isinstance(step, vm.Assign)
    return Arena(sum(slots.values()), scratch, dict(dims), exact)


def _weight(info: vm.WeightInfo) -> Weight:
    return Weight(info.name, info.dtype, info.shape, math.prod(info.shape), weight_size(info))


def _level(level: Level, chosen: Artifact) -> LevelFacts:
    machine, program = level.artifact.machine, level.artifact.program
    return LevelFacts(
        machine.target,
        machine.features,
        machine == chosen.machine and can_run(machine),
        len(program.kernels),
        sum(len(x.artifact.code) for x in (level, level.packing) if x),
        sum(map(weight_size, program.weights)),
    )


def inspect_library(artifact: Artifact, dims: Mapping[str, int]) -> LibraryFacts:
    """`dims` has a size for each open dimension of the main function."""
    program, machine = artifact.program, artifact.machine
    main = main_function(program)
    steps = (step for function in program.functions for step in vm.walk(function.body))
    calls = Counter(step.kernel for step in steps if isinstance(step, vm.Call))
    return LibraryFacts(
        artifact.target,
        machine.triple,
        machine.features,
        machine.gpu,
        tuple(function.name for function in program.functions),
        inputs := _described(main.inputs),
        _described(main.outputs),
        main.states,
        open_dimensions(inputs),
        summarize_weights(list(map(_weight, artifact.stored))),
        len(artifact.weights) == len(artifact.stored),
        len(artifact.code),
        tuple(KernelFacts(x.name, calls[n], x.parallel) for n, x in enumerate(program.kernels)),
        _arena(main, dims),
        tuple(_level(x, artifact) for x in artifact.levels.each) if artifact.levels else (),
    )
