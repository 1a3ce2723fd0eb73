"""Separating a module from the weights that its `main` takes as arguments."""

from dataclasses import replace

from tilewright.errors import Error
from tilewright.runtime.module import Module
from tilewright.runtime.program import MODEL_PARAMS
from tilewright.runtime.tensor import Tensor

__all__ = ["detach_params"]


def detach_params(lib: Module) -> tuple[Module, dict[str, list[Tensor]]]:
    """A module without the model's weights, and those weights in the order that `main` takes them."""
    program = lib.artifact.program
    *functions, last = program.functions
    if last.name != MODEL_PARAMS:
        raise Error(
            "the module has no weights to detach; compile it with keep_params_as_input=True"
        )
    # Weights are numbered by first use, so those that only the last function has are the last.
    kept = len(program.weights) - len(last.outputs)
    values = list(lib[MODEL_PARAMS]())
    program = replace(program, functions=tuple(functions), weights=program.weights[:kept])
    artifact = replace(lib.artifact, program=program, weights=lib.artifact.weights[:kept])
    return Module.from_artifact(artifact), {"main": values}
