"""What running a program needs from a device: memory, copies and kernel launches."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from tilewright.runtime.execution.state import State
from tilewright.runtime.program import program as vm
from tilewright.runtime.tensors.buffers import Buffer
from tilewright.runtime.tensors.device import Device
from tilewright.runtime.tensors.signature import Shape
from tilewright.runtime.tensors.weights import Weights


@dataclass
class Frame:
    """The variables of one run that Python steps through. Addresses are the device's."""

    registers: dict[str, int]
    input_shapes: Sequence[Shape]
    addresses: Mapping[str, Any] = field(default_factory=dict[str, Any])
    """`addresses[view.space][view.base]` is the address that a view's offset counts from."""
    outputs: dict[int, tuple[int, int]] | None = None
    """The address and capacity of each output that has memory. `None` asks only for shapes."""
    output_shapes: dict[int, Shape] = field(default_factory=dict[int, Shape])
    before_turn: Callable[[], None] = lambda: None
    """Called before each turn of a loop."""
    state: State | None = None

    def value(self, expr: vm.Expr) -> int:
        return vm.evaluate(expr, self.registers)

    def address(self, view: vm.View) -> int:
        return (self.addresses[view.space][view.base] or 0) + self.value(view.offset)


Action: TypeAlias = Callable[[Frame], object]
"""Carries out instructions."""


class Context(ABC):
    """Owns the storage for one run at a time, and keeps the code and the weights alive."""

    def __init__(self, program: vm.Program, weights: Weights, device: Device) -> None:
        self.program = program
        self.weights = weights
        self.device = device
        self.draws = 0
        """How many `Draw` instructions the stepper has run here."""

    @abstractmethod
    def weight_addresses(self) -> Any:
        """A table of the weights' addresses on the device, by index."""

    @abstractmethod
    def reserve(self, step: vm.Reserve | vm.Output, size: int, *, keep: bool = False) -> int:
        """Grow the step's storage slot to `size` bytes and return its address, or raise."""

    @abstractmethod
    def allocator(self, step: vm.Output, dtype: np.dtype[Any]) -> Callable[[Shape, int], Buffer]:
        """A function that makes an array for the step's output from its shape and its bytes."""

    @abstractmethod
    def view(self, start: int, shape: Sequence[int], dtype: np.dtype[Any]) -> Buffer:
        """An array over memory at an address. It does not keep that memory alive."""

    @abstractmethod
    def copy(self, target: int, source: int, size: int) -> None: ...

    @abstractmethod
    def store(self, target: int, value: int) -> None:
        """Write one int64, which is not negative."""

    @abstractmethod
    def launcher(self, call: vm.Call) -> Callable[[Frame], float]:
        """A function that runs the call's kernel, waits for it and returns its seconds."""

    def has_memory(self, size: int) -> bool:
        """False if the system would grant so many bytes without being able to supply them."""
        return True

    def running(self) -> AbstractContextManager[None]:
        """Surrounds a stepped run. When it exits, even on an error, the device has finished."""
        return nullcontext()

    def staged(self, key: Hashable, array: Buffer) -> Buffer:
        """The array if kernels can use it in place, or else room for a copy, kept under `key`."""
        return array
