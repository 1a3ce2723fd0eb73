"""Calls a program's functions from any number of threads."""

import copy
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

from tilewright.dtypes import Array
from tilewright.errors import Error
from tilewright.runtime.execution.context import Context
from tilewright.runtime.execution.entry import Entry
from tilewright.runtime.execution.state import State
from tilewright.runtime.execution.stepped_entry import SteppedEntry
from tilewright.runtime.program.program import PACKED
from tilewright.runtime.tensors.buffers import device_of, on_host
from tilewright.runtime.tensors.device import CPU, Device, cuda
from tilewright.runtime.tensors.signature import Signature
from tilewright.runtime.tensors.tensor import Tensor
from tilewright.runtime.tensors.weights import Weights

_Lent = tuple[Context, dict[Signature, Entry]]


@dataclass(eq=False)
class Runner:
    """Lends each call a context, and keeps as many contexts as were ever in use at once."""

    signatures: dict[str, Signature]
    weights: Weights
    new_context: Callable[[Weights, Device, int], Context]
    """Takes the weights, the device and the number of threads."""
    new_entry: Callable[[Signature, Any], Entry]
    """Takes a signature and one of those contexts."""
    device: Device | None
    """`None` runs each call on the GPU of its first tensor that is on one, or else on `cuda:0`."""
    threads: int = 0
    """For the CPU contexts that are made from now on. 0 stands for `num_threads()`."""
    # By the device's index. `pop` and `append` are atomic, so no lock is needed.
    _idle: dict[int, list[_Lent]] = field(default_factory=lambda: defaultdict(list))

    def on(self, device: Device, *, stepping: bool) -> Self:
        """A runner for one device. Unless it is `stepping`, it shares this one's contexts."""
        runner = copy.copy(self)
        runner.device = device
        if stepping:
            runner.new_entry, runner._idle = SteppedEntry, defaultdict(list)
        return runner

    def run(
        self,
        signature: Signature,
        inputs: Mapping[str, object],
        state: State | None = None,
        commit: bool = True,
    ) -> list[Array]:
        """Without `commit`, the state stays as it was."""
        results = self._call(signature, signature.in_order(inputs), state, commit)
        return results if self.device is CPU else [on_host(array) for array in results]

    def call_with_tensors(
        self, signature: Signature, *tensors: object, state: State | None = None
    ) -> tuple[Tensor, ...]:
        """Calls the function's twin for packed weights if only the twin takes so many tensors."""
        if len(tensors) != len(signature.function.inputs):
            twin = self.signatures.get(signature.function.name + PACKED, signature)
            signature = twin if len(tensors) == len(twin.function.inputs) else signature
        return tuple(map(Tensor, self._call(signature, tensors, state)))

    def _call(
        self,
        signature: Signature,
        values: Sequence[object],
        state: State | None,
        commit: bool = True,
    ) -> list[Any]:
        device = self.device
        if state is not None or signature.function.states:
            device = self._checked_state(signature, state).device
        if device and device.kind == "cpu":
            arrays = signature.for_cpu(values)
        else:
            arrays = signature.for_gpu(values)
            device = device or next((x for x in map(device_of, arrays) if x is not CPU), cuda(0))
        if signature.others:
            signature = signature.for_shapes([array.shape for array in arrays])
        idle = self._idle[device.index]
        try:
            lent: _Lent = idle.pop()
        except IndexError:
            self.weights.require_all()
            lent = self.new_context(self.weights, device, self.threads), {}
        try:
            context, entries = lent
            if signature not in entries:
                entries[signature] = self.new_entry(signature, context)
            entry = entries[signature]
            if state is None:
                return entry.call(arrays)
            shapes = [array.shape for array in arrays]
            return entry.with_state(state, shapes, partial(entry.call, arrays), commit=commit)
        finally:
            idle.append(lent)

    def _checked_state(self, signature: Signature, state: object) -> State:
        function = signature.function
        if not function.states:
            raise Error(f"'{function.name}' has no states; leave out `state`, or compile with some")
        if not isinstance(state, State):
            raise Error(
                f"'{function.name}' has states; pass state=lib.new_state() to it, or use a "
                "GraphModule, which keeps a state of its own and works on a server too"
            )
        if state.function is not function:
            raise Error("the state belongs to another module; use lib.new_state(dict(state))")
        if self.device and state.device is not self.device and state.device != self.device:
            raise Error(f"the state is on {state.device}; make one for {self.device}")
        return state
