"""Runs a compiled module with its buffers against guard pages, and full of poison."""

import ctypes
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import tilewright as tw
from tests.guard_pages import fenced, guarded
from tilewright import dtypes
from tilewright.dtypes import Array
from tilewright.runtime.cpu.context import CpuContext
from tilewright.runtime.cpu.entry import new_entry
from tilewright.runtime.execution.stepped_entry import SteppedEntry
from tilewright.runtime.host.memory import ALIGNMENT, address
from tilewright.runtime.native import abi
from tilewright.runtime.program import program as vm
from tilewright.runtime.tensors.signature import Signature

_POISON = 0xFF  # NaN in every float type, and no valid bool.
_ROOM = 64 << 20


@cache
def _room(index: int) -> Array:
    """For a kernel's argument of this index. Pages that are never touched cost nothing."""
    return fenced(_ROOM)


def _isolated(steps: Sequence[vm.Instruction], at_end: bool) -> tuple[vm.Instruction, ...]:
    """Gives every kernel copies of its tensors that touch guard pages, as an arena's do not."""
    result: list[vm.Instruction] = []
    for x in steps:
        if isinstance(x, vm.If):
            x = vm.If(x.condition, _isolated(x.then, at_end), _isolated(x.otherwise, at_end))
        elif isinstance(x, vm.While):
            x = vm.While(x.condition, _isolated(x.body, at_end))
        if not isinstance(x, vm.Call):
            result.append(x)
            continue
        moves: dict[vm.View, vm.Copy] = {}
        for index, view in enumerate(dict.fromkeys(x.tensors)):
            size: vm.Expr = dtypes.itemsize(view.dtype)
            for dim in view.shape:
                size = ("mul", size, dim)
            offset: vm.Expr = ("add", _ROOM, ("mul", -1, size)) if at_end else 0
            result.append(vm.Assign(start := f"%room{index}", address(_room(index))))
            moves[view] = vm.Copy(
                replace(view, space="register", base=start, offset=offset), view, size
            )
        result += [*moves.values(), replace(x, tensors=tuple(moves[v].target for v in x.tensors))]
        result += [
            vm.Copy(c.source, c.target, c.size)
            for c in moves.values()
            if c.source.space == "register"
        ]
    return tuple(result)


def _poisoned(size: int, at_end: bool) -> Array:
    block = fenced(size, at_end)
    block[:] = _POISON
    return block


class _Storages:
    """Stands in for the allocator of arenas and scratch space, which rounds sizes up."""

    def __init__(self, at_end: bool) -> None:
        self._at_end = at_end
        self._blocks: dict[int, list[Array]] = {}

    def reserve(self, storage: int, size: int, keep: int) -> int:
        blocks = self._blocks.setdefault(storage, [])
        if not blocks or blocks[-1].size < size:
            blocks.append(_poisoned(size + -size % ALIGNMENT, self._at_end))
            if keep and len(blocks) > 1:
                blocks[-1][: blocks[-2].size] = blocks[-2]
        return address(blocks[-1])


def run_guarded(
    lib: tw.Module, inputs: Sequence[Array], *, threads: int, at_end: bool, isolate: bool
) -> list[Array]:
    """Inputs, outputs, arenas and scratch space end at guard pages, or start at them.

    With `isolate`, Python steps through the program, and every tensor does.
    """
    signature, storages = lib.runner.signatures["main"], _Storages(at_end)
    lib.runner.weights.require_all()  # A library for several CPU levels packs them here.
    function, context = signature.function, CpuContext(lib.code, lib.runner.weights)
    reserve = abi.Reserve(storages.reserve)
    context.native.reserve = ctypes.cast(reserve, ctypes.c_void_p)
    context.native.threads = threads
    if isolate:
        isolated = replace(function, body=_isolated(function.body, at_end))
        entry = SteppedEntry(Signature(isolated), context)
    else:
        entry = new_entry(signature, context)

    arrays = [guarded(x, at_end) for x in inputs]
    entry.bind_shapes([x.shape for x in arrays])
    entry.bind_inputs(arrays)
    outputs: dict[int, Array] = {}
    for index, info in enumerate(function.outputs):
        if index in entry.early_outputs:
            shape, dtype = entry.output_shape(index), dtypes.to_numpy(info.dtype)
            block = _poisoned(math.prod(shape) * dtype.itemsize, at_end)
            outputs[index] = block.view(dtype).reshape(shape)
        entry.bind_output(index, outputs.get(index))
    entry.invoke()
    assert all(a.tobytes() == b.tobytes() for a, b in zip(arrays, inputs)), "an input was written"
    outputs |= {index: entry.copy_output(index) for index in entry.late_outputs}
    return [outputs[index] for index in sorted(outputs)]
