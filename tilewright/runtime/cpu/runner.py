"""Calls a program's functions from any number of threads."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tilewright.dtypes import Array
from tilewright.runtime.cpu.code import Code
from tilewright.runtime.cpu.context import Context
from tilewright.runtime.cpu.entry import Entry
from tilewright.runtime.execution.interpreter import Interpreter, Observer
from tilewright.runtime.tensors.device import Device
from tilewright.runtime.tensors.signature import Signature, overload
from tilewright.runtime.tensors.tensor import Tensor
from tilewright.runtime.tensors.weights import Weights


class Runner:
    """Lends each call a context. It keeps as many as were ever in use at once."""

    def __init__(self, code: Code, weights: Weights, *, stepping: bool = False) -> None:
        self.code = code
        self.weights = weights
        self.signatures = {f.name: Signature(f) for f in code.program.functions}
        self.threads = 0
        """For the contexts that it makes from now on. 0 stands for `num_threads()`."""
        self._stepping = stepping
        # `pop` and `append` are atomic, so there is no lock to wait for, or for a fork to catch.
        self._idle: list[tuple[Context, dict[Signature, Entry]]] = []

    def on(self, device: Device, *, stepping: bool = False) -> Runner:
        """The runner for a virtual machine."""
        return Runner(self.code, self.weights, stepping=True) if stepping else self

    def entry(
        self,
        signature: Signature,
        weights: Weights,
        device: Device,
        observer: Observer | None = None,
    ) -> Entry:
        """For an executor, with its own context and table of weights."""
        context = Context(self.code, weights)
        interpreter = Interpreter(signature.function, context, observer) if observer else None
        return Entry(signature, context, interpreter)

    def run(self, signature: Signature, inputs: Mapping[str, object]) -> list[Array]:
        return self.call(signature, signature.by_position(signature.in_order(inputs)))

    def call(self, signature: Signature, arrays: Sequence[Array]) -> list[Array]:
        try:
            lent = self._idle.pop()
        except IndexError:
            lent = self._new_context()
        try:
            context, entries = lent
            if signature not in entries:
                interpreter = Interpreter(signature.function, context) if self._stepping else None
                entries[signature] = Entry(signature, context, interpreter)
            return entries[signature].call(arrays)
        finally:
            self._idle.append(lent)

    def call_with_tensors(self, signature: Signature, *tensors: object) -> tuple[Tensor, ...]:
        signature = overload(self.signatures, signature, len(tensors))
        return tuple(map(Tensor, self.call(signature, signature.by_position(tensors))))

    def _new_context(self) -> tuple[Context, dict[Signature, Entry]]:
        self.weights.require_all()
        context = Context(self.code, self.weights)
        context.native.threads = self.threads or context.native.threads
        return context, {}
