"""An executor that runs one kernel at a time, and remembers what each did."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tilewright.errors import Error
from tilewright.runtime.arguments import whole
from tilewright.runtime.execution.context import Context
from tilewright.runtime.execution.executor import Executor
from tilewright.runtime.execution.stepped_entry import SteppedEntry
from tilewright.runtime.program import program as vm
from tilewright.runtime.tensors.buffers import Buffer
from tilewright.runtime.tensors.signature import Signature
from tilewright.runtime.tensors.tensor import Tensor


@dataclass(frozen=True)
class Step:
    """One call of a kernel."""

    name: str
    nodes: tuple[str, ...]
    """The model's nodes that it came from."""
    seconds: float
    shapes: tuple[tuple[int, ...], ...]
    """The shapes of the tensors that it wrote."""
    outputs: tuple[Tensor, ...]
    """Host copies of those tensors, in the compiler's layout. Empty in a profile."""


class _Recorder:
    """The stepper's observer. As a method of the executor, it would make a reference cycle."""

    def __init__(self, program: vm.Program) -> None:
        self._kernels = program.kernels
        self.steps: list[Step] = []
        self.copying = True

    def __call__(self, call: vm.Call, seconds: float, written: Sequence[Buffer], _: object) -> None:
        shapes = tuple(array.shape for array in written)
        outputs = tuple(Tensor(Tensor(array).numpy()) for array in written) if self.copying else ()
        name = self._kernels[call.kernel].name
        self.steps.append(Step(name, call.nodes, seconds, shapes, outputs))


class DebugExecutor(Executor):
    EXPORTED = (*Executor.EXPORTED, "get_steps", "profile")

    def __init__(self, signature: Signature, context: Context) -> None:
        self._recorder = _Recorder(context.program)
        self._steps: list[Step] = []
        super().__init__(SteppedEntry(signature, context, self._recorder))

    def run(self) -> None:
        with self._lock:
            self._steps = []
            self._record(self._steps, copying=True)

    def get_steps(self) -> list[Step]:
        """The calls of the last run, in order. If it failed, those up to the failure."""
        return list(self._steps)

    def profile(self, repeat: int = 10) -> list[Step]:
        """Each call's median time over `repeat` runs, with no copying to disturb the caches."""
        if whole(repeat, "repeat") < 1:
            raise Error(f"cannot profile {repeat} runs; repeat must be at least 1")
        runs: list[list[Step]] = [[] for _ in range(repeat + 1)]
        with self._lock:
            for steps in runs:
                self._record(steps, copying=False)
        return [
            replace(same[0], seconds=float(np.median([step.seconds for step in same])))
            for same in zip(*runs[1:])  # The first run warms up.
        ]

    def _record(self, steps: list[Step], *, copying: bool) -> None:
        self._recorder.steps, self._recorder.copying = steps, copying
        self.run_once(commit=copying)  # Each run of a profile starts from the same state.
