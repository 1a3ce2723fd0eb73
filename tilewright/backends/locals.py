"""Where a kernel's local buffers live: on the stack, or in the thread's scratch space."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from tilewright.dialects import symbolic as sym
from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir import Alloc, Buffer, Kernel, Stmt, stmt
from tilewright.runtime.host.memory import ALIGNMENT

# LLVM can keep only stack buffers in registers, and a buffer larger than this would not fit there.
_STACK_BYTES = 4096


@dataclass
class Locals:
    """Each buffer has `padding` spare elements, so that reading its last vector needs no mask."""

    padding: int
    stack: dict[Buffer, int] = field(default_factory=dict[Buffer, int])
    """The number of elements to allocate."""
    scratch: dict[Buffer, Dim] = field(default_factory=dict[Buffer, Dim])
    """The offset in bytes."""
    scratch_bytes: Dim = 0

    def place(self, body: Sequence[Stmt], top: Dim) -> None:
        for x in body:
            if isinstance(x, Alloc):
                count, itemsize = x.buffer.size + self.padding, x.buffer.itemsize
                is_small = x.buffer.size * itemsize in range(_STACK_BYTES + 1)
                if isinstance(count, int) and is_small and not x.in_memory:
                    self.stack[x.buffer] = count
                else:
                    self.scratch[x.buffer] = top
                    top += sym.ceildiv(count * itemsize, ALIGNMENT) * ALIGNMENT
                    self.scratch_bytes = sym.maximum(self.scratch_bytes, top)
            for inner in stmt.bodies(x):
                self.place(inner, top)


def plan_locals(kernel: Kernel) -> Locals:
    plan = Locals(max((getattr(x, "lanes", 0) for x in stmt.walk(kernel.body)), default=0))
    plan.place(kernel.body, 0)
    return plan
