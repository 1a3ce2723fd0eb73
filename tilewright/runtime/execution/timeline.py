"""Every kernel call of a run, with its time, its arithmetic and its memory."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Literal

import numpy as np

from tilewright import dtypes
from tilewright.runtime.execution.executor import Executor
from tilewright.runtime.execution.runner import Runner
from tilewright.runtime.execution.stepped_entry import SteppedEntry
from tilewright.runtime.execution.timing import conditions
from tilewright.runtime.program import program as vm
from tilewright.runtime.program.work import Arithmetic, Work
from tilewright.runtime.tensors.device import Device
from tilewright.runtime.tensors.signature import Signature


@dataclass(frozen=True)
class Argument:
    role: vm.Role
    space: Literal["input", "output", "weight", "arena"]
    base: str
    """The input's or output's name, the weight's index, or the arena's register."""
    offset: int
    dtype: str
    shape: tuple[int, ...]
    size: int
    touched: int
    """The bytes that the call accesses. Less than `size` if it uses a part, as Gather does."""


@dataclass(frozen=True)
class TimedCall:
    kernel: str
    nodes: tuple[str, ...]
    parallel: bool
    seconds: float
    """The median over the runs, with the wait for the slowest thread."""
    least_seconds: float
    operations: dict[Arithmetic, int] | None
    """Unknown for a library that has no `work.json`."""
    arguments: tuple[Argument, ...]
    busiest: dict[int, int] | None = None
    """For each number of threads that was asked about, the steps of work of the busiest one."""


@dataclass(frozen=True)
class Timeline:
    calls: tuple[TimedCall, ...]
    runs: int
    threads: int
    """0 on a GPU."""
    gpu: str = ""
    simulated: bool = False
    """The GPU is simulated, so the times mean nothing."""


def _arguments(
    function: vm.Function,
    kernel: vm.Kernel,
    call: vm.Call,
    registers: dict[str, int],
    accesses: Mapping[int, int] | None,
    outputs: Mapping[int | str, str],
) -> tuple[Argument, ...]:
    arguments: list[Argument] = []
    for position, (view, role) in enumerate(zip(call.tensors, kernel.roles)):
        shape = tuple(vm.evaluate(dim, registers) for dim in view.shape)
        count, each = math.prod(shape), dtypes.itemsize(view.dtype)
        touched = count if accesses is None else min(count, accesses.get(position, 0))
        if view.space == "register":
            space = "output" if view.base in outputs else "arena"
            base = outputs.get(view.base, str(view.base))
        else:
            space = view.space
            base = function.arguments[int(view.base)].name if space == "input" else str(view.base)
        offset = vm.evaluate(view.offset, registers)
        arguments.append(
            Argument(role, space, base, offset, view.dtype, shape, count * each, touched * each)
        )
    return tuple(arguments)


def time_kernels(
    runner: Runner,
    signature: Signature,
    work: Sequence[Work],
    device: Device,
    inputs: Mapping[str, object],
    seconds: float,
    teams: Sequence[int] = (),
) -> Timeline:
    """Run for about `seconds`, and at least three times."""
    context = runner.new_context(runner.weights, device, 0)
    values = signature.in_order(inputs)  # `load_params` would take another name for a weight's.
    if signature.others:
        signature = signature.for_shapes([x.shape for x in signature.for_gpu(values)])
    function, program = signature.function, context.program
    seen: list[tuple[vm.Call, dict[str, int], float]] = []

    def observe(call: vm.Call, elapsed: float, _: object, registers: Mapping[str, int]) -> None:
        seen.append((call, dict(registers), elapsed))

    def stepped_times() -> list[float]:
        seen.clear()
        executor.run_once(commit=False)
        return [elapsed for _, _, elapsed in seen]

    def native_times() -> list[float] | None:
        if executor.state is None:
            return entry.time_calls(values)
        shapes = [array.shape for array in signature.for_gpu(values)]
        timed = partial(entry.time_calls, values)
        return entry.with_state(executor.state, shapes, timed, commit=False)

    executor = Executor(SteppedEntry(signature, context, observe))
    executor.load_params(inputs)
    first, calls, entry = stepped_times(), list(seen), runner.new_entry(signature, context)
    native_times()  # To warm up.
    threads, gpu, simulated = conditions(device)
    runs = [first] if simulated else []
    deadline = time.perf_counter() + seconds
    while not simulated and (len(runs) < 3 or time.perf_counter() < deadline):
        # Inside one native run, caches and threads behave as they do in use.
        runs.append(native_times() or stepped_times())

    steps = vm.walk(function.prologue + function.body)
    outputs: dict[int | str, str] = {
        x.register: function.outputs[x.index].name for x in steps if isinstance(x, vm.Output)
    }
    counters = [cache(each.count) for each in work]
    spans = [cache(each.busiest) for each in work]
    has_steps = not gpu and any(nest.steps for each in work for nest in each.nests)
    timed: list[TimedCall] = []
    for (call, registers, _), times in zip(calls, zip(*runs)):
        kernel, dims = (
            program.kernels[call.kernel],
            tuple(vm.evaluate(x, registers) for x in call.dims),
        )
        operations, accesses = counters[call.kernel](dims, threads) if work else (None, None)
        busiest = {n: spans[call.kernel](dims, n) for n in teams if has_steps} or None
        arguments = _arguments(function, kernel, call, registers, accesses, outputs)
        timing = float(np.median(times)), min(times)
        timed.append(
            TimedCall(
                kernel.name, call.nodes, kernel.parallel, *timing, operations, arguments, busiest
            )
        )
    return Timeline(tuple(timed), len(runs), threads, gpu, simulated)
