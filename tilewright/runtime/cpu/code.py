"""A program's machine code, which is loaded when it is first needed."""

import os
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import TypeAlias

from tilewright.errors import Error
from tilewright.runtime.host.features import check_machine
from tilewright.runtime.host.footprint import release_llvm_pages
from tilewright.runtime.native import abi
from tilewright.runtime.program.artifact import Artifact

Symbols: TypeAlias = Callable[[str], int]
"""Gives a symbol's address. The code stays loaded at least as long as this object lives."""


class Support:
    """The allocator and the thread pool."""

    def __init__(self, symbols: Symbols) -> None:
        self._symbols = symbols
        self.reserve_address = symbols("tw_reserve")
        self.launch_address = symbols("tw_launch")
        self.reserve = abi.Reserve(self.reserve_address)
        self.launch = abi.Launch(self.launch_address)
        self.release = abi.Release(symbols("tw_release"))
        self.pool = abi.GetPool(symbols("tw_pool"))


# The one that all models of a `Machine.interface` share. It is never dropped, since threads and a
# fork handler run its code.
_supports: dict[int, Support] = {}

_loading = threading.RLock()
_held_over_fork = ExitStack()


def _finish_loading() -> None:
    """Before a fork, take the loader's and LLVM's locks, or the child could find them held."""
    _held_over_fork.enter_context(_loading)
    library = getattr(sys.modules.get("llvmlite.binding.ffi"), "lib", None)
    if lock := getattr(library, "_lock", None):
        _held_over_fork.enter_context(lock)


def _resume_loading() -> None:
    _held_over_fork.pop_all().close()


os.register_at_fork(
    before=_finish_loading, after_in_parent=_resume_loading, after_in_child=_resume_loading
)


def _jit() -> ModuleType:
    """Imported late, since a process that loads only `.so` files needs no LLVM."""
    try:
        from tilewright.runtime.cpu import jit
    except ImportError as error:
        raise Error(
            f"code that is not from a .so needs llvmlite ({error}); install it, or export a .so"
        ) from None
    return jit


class Code:
    """Machine code without weights, so a module and its `remove_params()` can share it."""

    def __init__(self, artifact: Artifact, symbols: Symbols | None = None) -> None:
        """`symbols` stands for a library that is already linked, with its support code."""
        self.program = artifact.program
        self._machine = artifact.machine
        self._object = artifact.code
        self._support_object = artifact.support
        self.library = symbols
        self._linked: Symbols | None = None

    def address(self, symbol: str) -> int:
        with _loading:
            if self._linked is None:
                self._linked = self._link(self._object)
            return self._linked(symbol)

    def support(self) -> Support:
        """The process's one thread pool and allocator, linked from the first model that runs."""
        interface = self._machine.interface
        with _loading:
            if interface not in _supports:
                _supports[interface] = Support(self._link(self._support_object))
        return _supports[interface]

    def link_and_shrink(self) -> None:
        """Link everything now, and give back the memory that LLVM took to do it."""
        self.support()
        for function in self.program.functions:
            self.address(function.symbol)
            self.address(function.shapes_symbol)
        release_llvm_pages()

    def _link(self, code: bytes) -> Symbols:
        check_machine(self._machine)
        return self.library or _jit().link(code, self._machine.jit)
