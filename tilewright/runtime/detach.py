"""Separating a module from the weights that its `main` takes as arguments."""

from dataclasses import replace
from typing import cast

from tilewright.errors import Error
from tilewright.runtime.cpu.code import Code
from tilewright.runtime.module import Module
from tilewright.runtime.program.program import CODE_MARK, MODEL_PARAMS, Copy, Function, Output
from tilewright.runtime.tensors.tensor import Tensor, tensor


def detach_params(lib: Module) -> tuple[Module, dict[str, list[Tensor]]]:
    """The module without its weights, and the weights in the order that `main` takes them."""
    if not isinstance(cast(object, lib), Module):
        raise Error(f"cannot detach the weights of a {type(lib).__name__}; pass a module")
    program = lib.artifact.program
    *functions, last = program.functions
    if last.name != MODEL_PARAMS:
        raise Error(
            "the module has no weights to detach; compile it with keep_params_as_input=True"
        )
    # Weights are numbered by first use, so those that only `model_params` uses come last.
    infos, arrays = program.weights, lib.artifact.weights
    marks = [n for n, info in enumerate(infos) if info.name == CODE_MARK]
    used = len(infos) - len(marks) - len(last.outputs)
    kept = [*range(used), *marks] if used else []
    values = _returned(lib, last)
    program = replace(program, functions=tuple(functions), weights=tuple(infos[n] for n in kept))
    artifact = replace(
        lib.artifact, program=program, weights=tuple(arrays[n] for n in kept if arrays)
    )
    host = lib.code if isinstance(lib.code, Code) else lib.code.host
    return Module.from_artifact(artifact, host and host.library), {"main": values}


def _returned(lib: Module, function: Function) -> list[Tensor]:
    """Host copies of the function's results. It only copies weights, so it need not be run."""
    lib.runner.weights.require_all()
    steps = function.prologue + function.body
    outputs = sorted((s for s in steps if isinstance(s, Output)), key=lambda s: s.index)
    sources = {s.target.base: s.source for s in steps if isinstance(s, Copy)}
    return [tensor(lib.artifact.weights[int(sources[s.register].base)]) for s in outputs]
