"""Separating a module from the weights that its `main` takes as arguments."""

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from tilewright.dtypes import Array
from tilewright.errors import Error
from tilewright.runtime.cpu.code import Code
from tilewright.runtime.host.features import best_level
from tilewright.runtime.module import Module
from tilewright.runtime.program.artifact import Artifact, Level, Levels
from tilewright.runtime.program.program import (
    CODE_MARK,
    MODEL_PARAMS,
    Copy,
    Function,
    Output,
    Program,
)
from tilewright.runtime.tensors.tensor import Tensor, tensor


def detach_params(lib: Module) -> tuple[Module, dict[str, list[Tensor]]]:
    """The module without its weights, and the weights in the order that `main` takes them."""
    if not isinstance(cast(object, lib), Module):
        raise Error(f"cannot detach the weights of a {type(lib).__name__}; pass a module")
    artifact = lib.artifact
    if (last := artifact.program.functions[-1]).name != MODEL_PARAMS:
        raise Error(
            "the module has no weights to detach; compile it with keep_params_as_input=True"
        )
    if not artifact.weights:  # Otherwise this would pack them, which another machine's code cannot.
        lib.runner.weights.require_all()
    arrays, levels = tuple(artifact.weights), artifact.levels
    sources = levels.level_of(artifact).sources if levels else range(len(arrays))
    values = [tensor(arrays[sources[n]]) for n in _returned(last)]
    if levels:
        artifact = _levels_without_params(levels, arrays)
    else:
        program, kept = _without_params(artifact.program)
        artifact = replace(artifact, program=program, weights=tuple(arrays[n] for n in kept))
    host = lib.code if isinstance(lib.code, Code) else lib.code.host
    return Module.from_artifact(artifact, host and host.library), {"main": values}


def _returned(function: Function) -> list[int]:
    """The weights that the function returns. It only copies them, so it need not be run."""
    steps = function.prologue + function.body
    outputs = sorted((s for s in steps if isinstance(s, Output)), key=lambda s: s.index)
    sources = {s.target.base: s.source for s in steps if isinstance(s, Copy)}
    return [int(sources[s.register].base) for s in outputs]


def _without_params(program: Program) -> tuple[Program, list[int]]:
    """The program without its last function, and which of its weights it keeps."""
    *functions, last = program.functions
    # Weights are numbered by first use, so those that only `model_params` uses come last.
    infos = program.weights
    marks = [n for n, info in enumerate(infos) if info.name == CODE_MARK]
    used = len(infos) - len(marks) - len(last.outputs)
    kept = [*range(used), *marks] if used else []
    return replace(program, functions=tuple(functions), weights=tuple(infos[n] for n in kept)), kept


def _levels_without_params(levels: Levels, arrays: Sequence[Array]) -> Artifact:
    each: list[Level] = []
    for level in levels.each:
        program, kept = _without_params(level.artifact.program)
        sources = tuple(level.sources[n] for n in kept)
        each.append(Level(replace(level.artifact, program=program), sources, level.packing))
    used = {n for level in each for x in (level, level.packing) if x for n in x.sources if n >= 0}
    marks = {n for n, info in enumerate(levels.weights) if info.name == CODE_MARK and used}
    places = {old: new for new, old in enumerate(sorted(used | marks))}

    def renumbered(level: Level) -> Level:
        sources = tuple(places.get(n, n) for n in level.sources)
        return Level(level.artifact, sources, level.packing and renumbered(level.packing))

    infos = tuple(levels.weights[n] for n in places)
    rest = Levels(levels.target, infos, tuple(map(renumbered, each)))
    return best_level(rest, tuple(arrays[n] for n in places))
