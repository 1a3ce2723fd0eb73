"""Appends the operations of a host program to a block."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from xdsl.dialects.builtin import UNKNOWN_LOC
from xdsl.ir import Attribute, Block, Region, SSAValue

from tilewright.dialects import tir, vm
from tilewright.dialects.attributes import PlainOp
from tilewright.dialects.relax import Tensor, TensorType, tensor_of
from tilewright.dialects.symbolic import Dim

_Op = TypeVar("_Op", bound=PlainOp)


class HostBuilder:
    def __init__(self, block: Block, slots: Iterator[int], names: tir.Names) -> None:
        """`slots` gives storage slots that are not in use, and `names` new dimensions."""
        self.block, self.slots, self.names = block, slots, names
        self.location = UNKNOWN_LOC

    def add(
        self,
        kind: type[_Op],
        operands: Sequence[SSAValue] = (),
        types: Sequence[Attribute] = (),
        **options: Any,
    ) -> _Op:
        op = kind.make(operands, types, **options)
        op.location = self.location
        self.block.add_op(op)
        return op

    @contextmanager
    def nested(self) -> Generator[Region]:
        """Sends the operations to a new region, for a branch or a loop."""
        outer, self.block = self.block, Block()
        yield Region(self.block)
        self.block = outer

    def let(self, symbols: Sequence[Dim], values: Sequence[Dim]) -> None:
        if pairs := [(a, b) for a, b in zip(symbols, values, strict=True) if a != b]:
            self.add(vm.LetOp, symbols=[a for a, _ in pairs], values=[b for _, b in pairs])

    def in_slot(self, slot: int, tensor: Tensor, keep: bool, offset: Dim = 0) -> SSAValue:
        options = {"slot": slot, "size": offset + tensor.nbytes, "keep": int(keep)}
        storage = self.add(vm.AllocStorageOp, (), [vm.StorageType()], **options).result
        return self.add(vm.ViewStorageOp, [storage], [TensorType(tensor)], offset=offset).result

    def save(self, value: SSAValue, slot: int) -> None:
        self.add(vm.CopyOp, [value, self.in_slot(slot, tensor_of(value), keep=False)])
