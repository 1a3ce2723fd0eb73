"""The virtual machine: a compiled module's functions, called on tensors."""

from collections.abc import Mapping
from functools import partial
from typing import Self

from tilewright.errors import Error
from tilewright.runtime.arguments import flag, text
from tilewright.runtime.execution.functions import Function, FunctionSet
from tilewright.runtime.execution.state import State
from tilewright.runtime.module import Module
from tilewright.runtime.program.listing import format_program
from tilewright.runtime.tensors.device import Device, RemoteDevice


class VirtualMachine(FunctionSet):
    """`vm[name](*tensors)` returns a tuple of new tensors. Several threads may call at once.

    With `stepping`, Python steps through the host program, which is slow but easy to debug.
    """

    def __new__(
        cls, lib: FunctionSet, device: Device | None = None, *, stepping: bool = False
    ) -> Self:
        """For a module on a server, the machine is made there, and this gives its proxy."""
        if isinstance(place := getattr(lib, "device", None), RemoteDevice):
            return place.peer.request("virtual_machine", lib, device, stepping)
        return super().__new__(cls)

    def __init__(
        self, lib: FunctionSet, device: Device | None = None, *, stepping: bool = False
    ) -> None:
        if not isinstance(lib, Module):
            raise Error(
                f"cannot run a {type(lib).__name__}; pass a module that is compiled or loaded"
            )
        super().__init__(lib.checked_device(device))
        self._program = lib.artifact.program
        self._runner = lib.runner.on(self.device, stepping=flag(stepping, "stepping"))
        self._states = {x.name: State(x, self.device) for x in self._program.functions if x.states}

    def get_state(self, name: str = "main") -> State:
        """The state that a function keeps between calls, unless a call passes its own `state`."""
        if text(name, "a function's name") not in self._states:
            raise Error(f"there is no function {name!r} with states; compile it with some")
        return self._states[name]

    def as_text(self) -> str:
        """A listing of the program."""
        return format_program(self._program)

    def _functions(self) -> Mapping[str, Function]:
        runner = self._runner
        return {
            name: partial(runner.call_with_tensors, signature, state=self._states.get(name))
            for name, signature in runner.signatures.items()
        }
