"""A compiled module: what `tw.compile`, `tw.build` and `tw.load_module` return."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, cast

from tilewright.dtypes import Array
from tilewright.errors import Error
from tilewright.runtime.arguments import finite, text, whole
from tilewright.runtime.cpu import entry as cpu_entry
from tilewright.runtime.cpu.code import Code, Symbols
from tilewright.runtime.cpu.context import CpuContext
from tilewright.runtime.cpu.packing import PackedWeights, Packer
from tilewright.runtime.cuda import entry as cuda_entry
from tilewright.runtime.cuda.code import CudaCode
from tilewright.runtime.cuda.context import CudaContext
from tilewright.runtime.cuda.executor import CudaGraphExecutor
from tilewright.runtime.cuda.queued import Empty, QueuedRuns, T
from tilewright.runtime.execution.context import Context
from tilewright.runtime.execution.debug import DebugExecutor
from tilewright.runtime.execution.executor import Executor
from tilewright.runtime.execution.functions import Function, FunctionSet
from tilewright.runtime.execution.runner import Runner
from tilewright.runtime.execution.state import State
from tilewright.runtime.execution.timeline import Timeline, time_kernels
from tilewright.runtime.execution.timing import Latencies, time_runs
from tilewright.runtime.files.export import export
from tilewright.runtime.files.paths import as_path
from tilewright.runtime.host.memory import as_aligned
from tilewright.runtime.program.artifact import Artifact
from tilewright.runtime.program.graph_json import graph_json
from tilewright.runtime.program.program import StateInfo, TensorInfo
from tilewright.runtime.program.work import MOST_THREADS
from tilewright.runtime.tensors.device import CPU, Device, cuda, usable
from tilewright.runtime.tensors.signature import Signature
from tilewright.runtime.tensors.tensor import Tensor
from tilewright.runtime.tensors.weights import Weights, some_of


class Module(FunctionSet):
    """Code and weights. The code is loaded at the first run, so any machine can export it."""

    def __init__(self, artifact: Artifact, code: Code | CudaCode) -> None:
        super().__init__(cuda(0) if isinstance(code, CudaCode) else CPU)
        self.artifact, self.code = artifact, code
        program = artifact.program
        signatures = {f.name: Signature(f, program.for_other_ranks(f)) for f in program.functions}
        if artifact.levels and isinstance(code, Code):
            packer = Packer(artifact.levels.level_of(artifact), code)
            weights = PackedWeights(artifact.stored, artifact.weights, packer)
        else:
            weights = Weights(artifact.stored, artifact.weights)
        new_runner = partial(Runner, signatures, weights)
        self._queued_runs: QueuedRuns | None = None
        if isinstance(code, CudaCode):
            self.runner = new_runner(partial(CudaContext, code), cuda_entry.new_entry, None)
            self._queued_runs = QueuedRuns(code, weights) if code.host else None
        else:
            self.runner = new_runner(partial(CpuContext, code), cpu_entry.new_entry, CPU)

    @classmethod
    def from_artifact(cls, artifact: Artifact, symbols: Symbols | None = None) -> Module:
        """`symbols` is a loaded library with the artifact's code and support, in place of a JIT."""
        if not artifact.levels:  # Those may still be in their file, which is read aligned.
            artifact = replace(artifact, weights=tuple(map(as_aligned, artifact.weights)))
        return cls(artifact, (CudaCode if artifact.machine.gpu else Code)(artifact, symbols))

    @property
    def target(self) -> str:
        """What the code is for. Of several CPU levels, the one that this machine runs."""
        return self.artifact.machine.target

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        """The name, element type and shape of each input of `run`."""
        return self.signature.function.inputs

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        return self.signature.function.outputs

    @property
    def states(self) -> tuple[StateInfo, ...]:
        """The name, element type, shape and growing axis of each tensor of a state."""
        return self.signature.function.states

    def new_state(
        self, values: Mapping[str, object] | None = None, device: Device | str | None = None
    ) -> State:
        """A state for `run`. A tensor that `values` lacks is empty if it grows, or else zeros."""
        if not self.states:
            raise Error("the module has no states; compile it with states={'input': 'output'}")
        return State(self.signature.function, self.checked_device(device), values)

    def run(self, inputs: Mapping[str, object], state: State | None = None) -> list[Array]:
        """The model's outputs in order, as new arrays. Several threads may call this at once.

        A module with states needs a `state`, which it updates unless the run fails.
        """
        return self.runner.run(self.signature, inputs, state)

    def enqueue(self, inputs: Mapping[str, object], stream: int, empty: Empty[T]) -> list[T]:
        """Queue a run on a CUDA stream, given by its handle, and return without waiting for it.

        The outputs are what `empty(shape, dtype)` returns. They are ready in the stream's order.
        """
        runs = self._queued()
        if self.states:
            raise Error("a run that is only queued cannot update a state; use run")
        if not 0 <= (stream := whole(stream, "a stream's handle")) < 2**63:
            raise Error(f"{stream} is no stream's handle; pass one such as PyTorch's cuda_stream")
        if not callable(cast(object, empty)):
            raise Error("`empty` makes the outputs; pass a function of a shape and a type's name")
        return runs.enqueue(self.signature, self.signature.in_order(inputs), stream, empty)

    def synchronize(self) -> None:
        """Wait for every run that `enqueue` has queued, and raise if a check failed in one."""
        self._queued().synchronize()

    def get_source(self) -> str:
        return self.artifact.source

    def get_graph_json(self) -> str:
        """The inputs, outputs, weights and kernel calls."""
        return graph_json(self.artifact.program, self.signature.function)

    def get_params(self) -> dict[str, Tensor]:
        """The compiled weights, read-only. One that fits only this code is `NAME@FINGERPRINT`."""
        return {key: Tensor(array) for key, array in self.runner.weights.arrays().items()}

    def remove_params(self) -> Module:
        """A module with the same code and no weights."""
        module = Module(replace(self.artifact, weights=()), self.code)
        module._imports = list(self._imports)
        return module

    def export_library(self, path: str | os.PathLike[str], *, cc: str | None = None) -> None:
        """Write a `.so`, linked by the C compiler `cc`, or a `.tar`, for `tw.load_module`."""
        if self._imports:
            raise Error(
                f"cannot export to {path}: a file holds one module, and this one imports others; "
                "export each before import_module, and import them again after loading"
            )
        export(self.artifact, as_path(path), None if cc is None else text(cc, "cc"))

    def checked_device(self, device: Device | str | None) -> Device:
        """The device, if the code can run there. `None` is the CPU or the first GPU."""
        found = usable(self.device if device is None else device)
        if found.kind != self.device.kind:
            other = "cuda" if found.kind == "cuda" else "llvm"
            raise Error(
                f"the module was compiled for '{self.artifact.machine.target}', so it cannot run "
                f"on {found}; pass tw.{self.device.kind}(), or compile with the target '{other}'"
            )
        return found

    def __iter__(self) -> Iterator[Any]:
        """Allows `graph_json, code, params = lib`."""
        return iter((self.get_graph_json(), self.remove_params(), self.get_params()))

    def __repr__(self) -> str:
        names = ", ".join(self.runner.signatures)
        return f"<tw.Module for '{self.artifact.target}' with {names}>"

    @cached_property
    def signature(self) -> Signature:
        """That of the function which `run` calls."""
        signatures = self.runner.signatures
        if "main" in signatures:
            return signatures["main"]
        if len(signatures) == 1:
            return next(iter(signatures.values()))
        raise Error(
            f"the module has no function 'main'; call one of {some_of(list(signatures))} as "
            "module[name](*tensors)"
        )

    def _queued(self) -> QueuedRuns:
        if self._queued_runs is None:
            raise Error(
                f"the module for '{self.artifact.machine.target}' has no code that queues on a "
                "CUDA stream from this machine; compile it here with the target 'cuda', or use run"
            )
        return self._queued_runs

    def _functions(self) -> Mapping[str, Function]:
        runner = self.runner
        return {
            "default": self._create_executor,
            "debug_create": self._create_debug_executor,
            "cuda_graph_create": self._create_cuda_graph_executor,
            "get_graph_json": self.get_graph_json,
            "get_graph_params": self.get_params,
            "remove_params": self.remove_params,
            "time_kernels": self._time_kernels,
            "time_runs": self._time_runs,
            **{name: partial(runner.call_with_tensors, s) for name, s in runner.signatures.items()},
        }

    def _create_executor(self, device: Device | None = None) -> Executor:
        return Executor(self.runner.new_entry(self.signature, self._new_context(device)))

    def _create_debug_executor(
        self, name: str = "default", device: Device | None = None
    ) -> DebugExecutor:
        if text(name, "an executor's name") != "default":
            raise Error(f"there is no executor {name!r}; call debug_create('default', device)")
        return DebugExecutor(self.signature, self._new_context(device))

    def _create_cuda_graph_executor(self, device: Device | None = None) -> CudaGraphExecutor:
        if not isinstance(self.code, CudaCode):
            raise Error(
                f"the module was compiled for '{self.artifact.machine.target}', which has no CUDA "
                "graphs; compile with the target 'cuda', or use lib['default']"
            )
        return CudaGraphExecutor(self.signature, cast(CudaContext, self._new_context(device)))

    def _time_kernels(
        self, inputs: Mapping[str, object], seconds: float = 1.0, teams: Sequence[int] = ()
    ) -> Timeline:
        device, seconds = self.checked_device(None), finite(seconds, "seconds")
        teams = [whole(count, "a number of threads") for count in teams]
        if not all(0 < count <= MOST_THREADS for count in teams):
            raise Error(f"each number of threads must be from 1 to {MOST_THREADS}, not {teams}")
        return time_kernels(
            self.runner, self.signature, self.artifact.work, device, inputs, seconds, teams
        )

    def _time_runs(self, inputs: Mapping[str, object], seconds: float = 1.0) -> Latencies:
        device, seconds = self.checked_device(None), finite(seconds, "seconds")
        state = self.new_state() if self.states else None
        run = partial(self.runner.run, self.signature, inputs, state, commit=False)
        return time_runs(run, device, seconds)

    def _new_context(self, device: Device | None) -> Context:
        weights = self.runner.weights.for_executor()
        return self.runner.new_context(weights, self.checked_device(device), 0)
