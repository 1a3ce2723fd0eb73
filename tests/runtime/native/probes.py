"""Launches the kernels of probes.ll on the process's pool, with no compiler in between."""

import ctypes
import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

import numpy as np

from tilewright.dtypes import Array
from tilewright.runtime.cpu.code import Code
from tilewright.runtime.cpu.context import CpuContext
from tilewright.runtime.host.memory import address
from tilewright.runtime.native import abi
from tilewright.runtime.program.artifact import Artifact, Machine
from tilewright.runtime.program.program import Program
from tilewright.runtime.tensors.weights import Weights


@cache
def artifact(jit: str = "orcjit") -> Artifact:
    import llvmlite.binding as llvm  # The CUDA tests import this file, and run without it.

    from tilewright.backends.llvm.support import support_object

    triple = llvm.get_process_triple()
    support = support_object(triple)
    source = Path(__file__).with_suffix(".ll").read_text()
    machine = llvm.Target.from_triple(triple).create_target_machine(reloc="pic", codemodel="small")
    code = machine.emit_object(llvm.parse_assembly(source))
    program = Program((), (), (), (), storages=1)
    return Artifact(program, Machine("llvm", triple, (), jit), code, support, (), source)


class Team:
    """A context of its own, on freshly loaded code."""

    def __init__(self, threads: int, jit: str = "orcjit") -> None:
        self.threads = threads
        self.context = CpuContext(Code(artifact(jit)), Weights(()))
        self.context.native.threads = threads
        self._args: list[object] = []

    def call(self, kernel: str, *args: Array | int | abi.Arg, parallel: bool = True) -> abi.Call:
        """An array or a number is passed as an offset from frame slot 0, which holds 0."""
        plain = (address(arg) if isinstance(arg, np.ndarray) else arg for arg in args)
        table = (abi.Arg * len(args))(*(a if isinstance(a, abi.Arg) else (0, a) for a in plain))
        self._args.append((table, args))
        code = self.context.code.address(kernel)
        return abi.Call(code, ctypes.addressof(table), len(args), parallel)

    def launch(self, calls: Sequence[abi.Call], scratch: int = 0, frame: Sequence[int] = ()) -> int:
        table = (abi.Call * len(calls))(*calls)
        slots = (ctypes.c_int64 * (1 + len(frame)))(0, *frame)
        return self.context.support.launch(self.context.address, table, len(calls), slots, scratch)

    def cells(self) -> Array:
        return np.zeros(self.threads, np.int64)

    def census(self) -> list[int]:
        """The team's size as each thread saw it, or 0 for one that took no part."""
        cells = self.cells()
        assert self.launch([self.call("census", cells)]) == abi.OK
        return cells.tolist()


def thread_ids() -> set[int]:
    return set(map(int, os.listdir("/proc/self/task")))


def is_asleep(thread: int) -> bool:
    return Path(f"/proc/self/task/{thread}/stat").read_text().rpartition(")")[2].split()[0] == "S"


def wait_until(condition: Callable[[], object]) -> None:
    """The deadline only turns a hang into a failure."""
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.002)


def in_fresh_process(scenario: Callable[..., None], *args: object) -> None:
    """For a scenario that needs a pool with no workers yet, or that forks or limits the process."""
    code = (
        f"import runpy; runpy.run_path({scenario.__code__.co_filename!r})"
        f"[{scenario.__name__!r}](*{args!r})"
    )
    result = subprocess.run(
        [sys.executable, "-c", code],
        cwd=Path(__file__).parents[3],
        env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr


def in_forked_child(check: Callable[[], bool]) -> None:
    if (child := os.fork()) == 0:
        try:
            os._exit(0 if check() else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
