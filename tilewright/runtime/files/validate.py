"""Checks that a well-typed `Program` refers only to things that it has."""

from collections.abc import Iterable, Sequence

from tilewright import dtypes
from tilewright.runtime.program import program as vm
from tilewright.runtime.program.artifact import Level


def validate(program: vm.Program) -> None:
    """Raises `ValueError` for an index out of range, or an element type that does not exist."""
    validate_weights(program.weights)
    for function in program.functions:
        for tensor in function.arguments + function.outputs:
            _check_dtype(tensor.dtype)
        for state in function.states:
            if state.room or state.axis is not None:
                _check_index("axis", -1 if state.axis is None else state.axis, len(state.shape))
        for instruction in vm.walk(function.prologue + function.body):
            _check_instruction(program, function, instruction)


def validate_weights(weights: Sequence[vm.WeightInfo]) -> None:
    for weight in weights:
        _check_dtype(weight.dtype)
        if any(size < 0 for size in weight.shape):
            raise ValueError(f"weight {weight.name!r} has the shape {weight.shape}")


def validate_sources(level: Level, stored: Sequence[vm.WeightInfo]) -> None:
    """Raises `ValueError` unless each weight has a source of its own type and shape."""
    functions = level.packing.artifact.program.functions if level.packing else ()
    outputs = [output for function in functions for output in function.outputs]
    if sorted(~source for source in level.sources if source < 0) != [*range(len(outputs))]:
        raise ValueError("it does not take each packed weight once")
    for weight, source in zip(level.artifact.program.weights, level.sources, strict=True):
        if source >= 0:
            _check_index("stored weight", source, len(stored))
        found = stored[source] if source >= 0 else outputs[~source]
        if (found.dtype, found.shape) != (weight.dtype, weight.shape):
            raise ValueError(f"weight {weight.name!r} does not fit its source")


def _check_dtype(dtype: str) -> None:
    if dtype not in dtypes.ALL:
        raise ValueError(f"{dtype!r} is not an element type")


def _check_index(what: str, index: int | str, count: int) -> None:
    if isinstance(index, str) or not 0 <= index < count:
        raise ValueError(f"it refers to {what} {index!r}, of {count}")


def _check_instruction(program: vm.Program, function: vm.Function, step: vm.Instruction) -> None:
    views: Iterable[vm.View] = ()
    if isinstance(step, vm.Check | vm.Reserve | vm.Output | vm.Draw | vm.NextState | vm.MakeRoom):
        _check_index("message", step.error, len(program.errors))
    if isinstance(step, vm.Reserve | vm.Output | vm.Draw):
        _check_index("storage slot", step.slot, program.storages)
    if isinstance(step, vm.Output):
        _check_index("output", step.index, len(function.outputs))
    elif isinstance(step, vm.NextState | vm.KeepState | vm.MakeRoom):
        _check_index("state", step.index, len(function.states))
    elif isinstance(step, vm.ReadDim):
        _check_index("input", step.input, len(function.arguments))
        _check_index("axis", step.axis, len(function.arguments[step.input].shape))
    elif isinstance(step, vm.ReadElement):
        views = (step.tensor,)
    elif isinstance(step, vm.Copy):
        views = (step.target, step.source)
    elif isinstance(step, vm.Draw):
        views = (step.target,)
    elif isinstance(step, vm.Call):
        _check_index("kernel", step.kernel, len(program.kernels))
        views = step.tensors
    for view in views:
        _check_dtype(view.dtype)
        if view.space == "input":
            _check_index("input", view.base, len(function.arguments))
        elif view.space == "weight":
            _check_index("weight", view.base, len(program.weights))
