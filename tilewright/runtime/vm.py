"""The virtual machine: a compiled module's functions, called on tensors."""

from collections.abc import Mapping
from functools import partial
from typing import cast

from tilewright.errors import Error
from tilewright.runtime.device import CPU, Device, usable
from tilewright.runtime.functions import Function, FunctionSet
from tilewright.runtime.listing import format_program
from tilewright.runtime.module import Module
from tilewright.runtime.runner import Runner


class VirtualMachine(FunctionSet):
    """`vm[name](*tensors)` returns a tuple of new tensors. Several threads may call at once.

    With `stepping`, a Python interpreter takes the place of the native host program.
    """

    def __init__(self, lib: Module, device: Device = CPU, *, stepping: bool = False) -> None:
        super().__init__()
        if not isinstance(cast(object, lib), Module):
            raise Error(
                f"cannot run a {type(lib).__name__}; pass a module that is compiled or loaded"
            )
        self.device = usable(device)
        runner = lib.runner
        self._runner = Runner(runner.code, runner.weights, stepping=True) if stepping else runner

    def as_text(self) -> str:
        """A listing of the program."""
        return format_program(self._runner.code.program)

    def _functions(self) -> Mapping[str, Function]:
        runner = self._runner
        return {name: partial(runner.call_with_tensors, s) for name, s in runner.signatures.items()}
