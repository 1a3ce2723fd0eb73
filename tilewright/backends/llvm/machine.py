"""LLVM's side of the backend: it parses, optimizes and compiles IR text for a target machine."""

import ctypes
import os
import threading
import weakref
from collections.abc import Generator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Literal

from llvmlite import binding
from llvmlite.binding import ffi

from tilewright.runtime.host.interrupts import postponing_ctrl_c

_BASELINE_CPUS = {"x86_64": "x86-64", "aarch64": "generic"}

CodeKind = Literal["host", "kernels", "support"]
# The level of LLVM's code generator. Host code takes a tiny share of a run. Level 2 adds a second
# scheduling of instructions, which kernels are no faster for.
_LEVELS: dict[CodeKind, int] = {"host": 0, "kernels": 1, "support": 2}

# A fork waits until no thread is inside LLVM, or the child could find one of LLVM's locks held.
_calls, _calls_changed = set[object](), threading.Condition()


def _wait_for_calls() -> None:
    _calls_changed.acquire()
    _calls_changed.wait_for(lambda: not _calls)


os.register_at_fork(
    before=_wait_for_calls,
    after_in_parent=_calls_changed.release,
    after_in_child=_calls_changed.release,
)


@contextmanager
def _holding_forks_back() -> Generator[None]:
    call = object()
    try:
        with _calls_changed:
            _calls.add(call)
        yield
    finally:
        with _calls_changed:
            _calls.discard(call)
            _calls_changed.notify_all()


def _unlocked(function: Any, *args: object) -> Any:
    """Calls llvmlite's C function without its lock, which lets only one thread into LLVM at once.

    LLVM needs none between threads that share no context and no target machine.
    """
    return function._cfn(*args)


def compile_ir(
    source: str,
    triple: str,
    features: Sequence[str] = (),
    kind: CodeKind = "kernels",
    *,
    as_object: bool = True,
) -> bytes:
    """An object file, or else assembly with comments that mark loops and spills.

    The code is position-independent, for the architecture's oldest CPU plus `features`.
    Threads may call this side by side.
    """
    with _holding_forks_back():
        unit = _Unit(source, triple, features, kind)
        unit.compile(as_object)
        return unit.output()


class _Unit:
    """A parsed module with a target machine of its own.

    Ctrl-C waits while it is made and freed, since an interrupted llvmlite may free memory twice.
    """

    @postponing_ctrl_c()
    def __init__(self, source: str, triple: str, features: Sequence[str], kind: CodeKind) -> None:
        # A module must be freed before its context, and the garbage collector keeps no such order.
        parts = ExitStack()
        self._free = weakref.finalize(self, postponing_ctrl_c()(parts.close))
        self._free.atexit = False
        binding.initialize_all_targets()
        binding.initialize_all_asmprinters()
        self._machine = binding.Target.from_triple(triple).create_target_machine(
            cpu=_BASELINE_CPUS[triple.partition("-")[0]],
            features=",".join(f"+{feature}" for feature in features),
            opt=_LEVELS[kind],
            reloc="pic",
            codemodel="small",
        )
        parts.callback(self._machine.close)
        context = parts.enter_context(binding.create_context())
        self._module = parts.enter_context(binding.parse_assembly(source, context))
        self._module.data_layout = str(self._machine.target_data)
        self._module.verify()
        # Only the passes that put local buffers in registers run, in a third of the time of -O2.
        # The schedule has already vectorized and unrolled, and `indices.py` has hoisted invariants.
        self._passes = parts.enter_context(binding.create_new_module_pass_manager())
        if kind == "kernels":
            self._passes.add_simplify_cfg_pass()
            self._passes.add_sroa_pass()
            self._passes.add_instruction_combine_pass()
        options = binding.create_pipeline_tuning_options()
        self._builder = parts.enter_context(binding.create_pass_builder(self._machine, options))
        self._error, self._output = ffi.OutputString(), None

    def compile(self, as_object: bool) -> None:
        if not as_object:
            self._machine.set_asm_verbosity(True)
        _unlocked(ffi.lib.LLVMPY_RunNewModulePassManager, self._passes, self._module, self._builder)
        emit = ffi.lib.LLVMPY_TargetMachineEmitToMemory
        self._output = _unlocked(emit, self._machine, self._module, int(as_object), self._error)

    @postponing_ctrl_c()
    def output(self) -> bytes:
        """Takes what `compile` made, and frees the rest."""
        if not self._output:
            raise RuntimeError(str(self._error))
        start, size = ffi.lib.LLVMPY_GetBufferStart, ffi.lib.LLVMPY_GetBufferSize
        data = ctypes.string_at(start(self._output), size(self._output))
        ffi.lib.LLVMPY_DisposeMemoryBuffer(self._output)
        self._free()
        return data
