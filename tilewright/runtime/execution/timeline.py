"""Every kernel call of a run, with its time, its arithmetic and its memory."""

import ctypes
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Literal

import numpy as np

from tilewright import dtypes
from tilewright.runtime.cpu.context import Context
from tilewright.runtime.cpu.entry import Entry
from tilewright.runtime.cpu.runner import Runner
from tilewright.runtime.cuda.runner import CudaRunner
from tilewright.runtime.execution.executor import Executor
from tilewright.runtime.execution.interpreter import evaluate
from tilewright.runtime.host.threads import num_threads
from tilewright.runtime.program import program as vm
from tilewright.runtime.program.work import Arithmetic, Work
from tilewright.runtime.tensors.buffers import Buffer
from tilewright.runtime.tensors.cuda.driver import open_gpu
from tilewright.runtime.tensors.device import Device
from tilewright.runtime.tensors.signature import Signature


@dataclass(frozen=True)
class Argument:
    role: vm.Role
    space: Literal["input", "output", "weight", "arena"]
    base: str
    """Which one of that space."""
    offset: int
    dtype: str
    shape: tuple[int, ...]
    size: int
    touched: int
    """The bytes that the call needs: `size`, unless it makes too few accesses for that."""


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


@dataclass(frozen=True)
class Timeline:
    calls: tuple[TimedCall, ...]
    runs: int
    threads: int
    """0 on a GPU."""
    gpu: str = ""
    simulated: bool = False
    """The GPU is simulated, so the times mean nothing."""


class _Recorder:
    def __init__(self) -> None:
        self.calls: list[tuple[vm.Call, dict[str, int]]] = []
        self.seconds: list[float] = []

    def __call__(
        self, call: vm.Call, seconds: float, _: Sequence[Buffer], registers: Mapping[str, int]
    ) -> None:
        self.calls.append((call, dict(registers)))
        self.seconds.append(seconds)

    def run(self, executor: Executor) -> list[float]:
        self.calls, self.seconds = [], []
        executor.run()
        return self.seconds


def _native_timer(
    runner: Runner, signature: Signature, inputs: Mapping[str, object]
) -> Callable[[], list[float]]:
    """Times the calls inside one native run, so that caches and threads behave as they do in use.

    The function must have no loop, or there could be more calls than room for their times.
    """
    most = sum(isinstance(step, vm.Call) for step in vm.walk(signature.function.body))
    nanoseconds = (ctypes.c_int64 * most)()
    start = ctypes.addressof(nanoseconds)
    context = Context(runner.code, runner.weights)
    entry, arrays = Entry(signature, context), signature.by_position(signature.in_order(inputs))

    def run() -> list[float]:
        context.native.times = start
        entry.call(arrays)
        return [x * 1e-9 for x in nanoseconds[: (context.native.times - start) // 8]]

    run()  # To grow the arena.
    return run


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
        shape = tuple(evaluate(dim, registers) for dim in view.shape)
        count, each = math.prod(shape), dtypes.itemsize(view.dtype)
        touched = count if accesses is None else min(count, accesses.get(position, 0))
        if view.space == "register":
            space = "output" if view.base in outputs else "arena"
            base = outputs.get(view.base, str(view.base))
        else:
            space = view.space
            base = function.inputs[int(view.base)].name if space == "input" else str(view.base)
        offset = evaluate(view.offset, registers)
        arguments.append(
            Argument(role, space, base, offset, view.dtype, shape, count * each, touched * each)
        )
    return tuple(arguments)


def time_kernels(
    runner: Runner | CudaRunner,
    signature: Signature,
    work: Sequence[Work],
    device: Device,
    inputs: Mapping[str, object],
    seconds: float,
) -> Timeline:
    """Run for about `seconds`, and at least three times."""
    function, program, recorder = signature.function, runner.code.program, _Recorder()
    entry = runner.entry(signature, runner.weights, device, recorder)
    executor = Executor(signature, runner.weights, entry, device)
    signature.in_order(inputs)  # Any other name would be taken for a weight's.
    executor.load_params(inputs)
    recorder.run(executor)
    calls, timer = recorder.calls, partial(recorder.run, executor)
    steps = list(vm.walk(function.prologue + function.body))
    if isinstance(runner, Runner) and not any(isinstance(step, vm.While) for step in steps):
        timer = _native_timer(runner, signature, inputs)

    gpu = open_gpu(device.index) if device.kind == "cuda" else None
    simulated = gpu is not None and gpu.simulated
    runs = [recorder.seconds] if simulated else []
    deadline = time.perf_counter() + seconds
    while not simulated and (len(runs) < 3 or time.perf_counter() < deadline):
        runs.append(timer())

    outputs: dict[int | str, str] = {
        x.register: function.outputs[x.index].name for x in steps if isinstance(x, vm.Output)
    }
    counters = [cache(each.count) for each in work]
    timed: list[TimedCall] = []
    for (call, registers), times in zip(calls, zip(*runs)):
        kernel, dims = program.kernels[call.kernel], [evaluate(x, registers) for x in call.dims]
        operations, accesses = counters[call.kernel](tuple(dims)) if work else (None, None)
        arguments = _arguments(function, kernel, call, registers, accesses, outputs)
        timing = float(np.median(times)), min(times)
        timed.append(
            TimedCall(kernel.name, call.nodes, kernel.parallel, *timing, operations, arguments)
        )
    if gpu is None:
        return Timeline(tuple(timed), len(runs), num_threads())
    return Timeline(tuple(timed), len(runs), 0, gpu.name, simulated)
