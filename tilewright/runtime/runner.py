"""Calls a program's functions from any number of threads."""

from collections.abc import Sequence

from tilewright.dtypes import Array
from tilewright.runtime.code import Code
from tilewright.runtime.context import Context
from tilewright.runtime.entry import Entry
from tilewright.runtime.interpreter import Interpreter
from tilewright.runtime.program import PACKED
from tilewright.runtime.signature import Signature
from tilewright.runtime.tensor import Tensor
from tilewright.runtime.weights import Weights


class Runner:
    """Lends each call a context. It keeps as many as were ever in use at once."""

    def __init__(self, code: Code, weights: Weights, *, stepping: bool = False) -> None:
        self.code = code
        self.weights = weights
        self.signatures = {f.name: Signature(f) for f in code.program.functions}
        self._stepping = stepping
        # `pop` and `append` are atomic, so there is no lock to wait for, or for a fork to catch.
        self._idle: list[tuple[Context, dict[Signature, Entry]]] = []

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
        if len(tensors) != len(signature.function.inputs):
            twin = self.signatures.get(signature.function.name + PACKED)
            signature = twin if twin and len(twin.function.inputs) == len(tensors) else signature
        return tuple(map(Tensor, self.call(signature, signature.by_position(tensors))))

    def _new_context(self) -> tuple[Context, dict[Signature, Entry]]:
        self.weights.require_all()
        return Context(self.code, self.weights), {}
