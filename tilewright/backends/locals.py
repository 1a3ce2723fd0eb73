"""Where a kernel's local buffers live: on the stack, or in the thread's scratch space."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from tilewright.dialects import symbolic as sym
from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir import Alloc, Buffer, Const, Kernel, Load, Stmt, Store, stmt
from tilewright.runtime.host.memory import ALIGNMENT

# LLVM can keep only stack buffers in registers, and a buffer larger than this would not fit there.
_STACK_BYTES = 4096


@dataclass
class Locals:
    """Each buffer has `padding` spare elements, so that reading its last vector needs no mask."""

    padding: int
    totals: set[Buffer]
    """Kept off the stack, or LLVM would try to hold them in the registers that the sums need."""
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
                if isinstance(count, int) and is_small and x.buffer not in self.totals:
                    self.stack[x.buffer] = count
                else:
                    self.scratch[x.buffer] = top
                    top += sym.ceildiv(count * itemsize, ALIGNMENT) * ALIGNMENT
                    self.scratch_bytes = sym.maximum(self.scratch_bytes, top)
            for inner in stmt.bodies(x):
                self.place(inner, top)


def _totals(statements: Sequence[Stmt]) -> set[Buffer]:
    """The tiles to which a long sum adds its blocks. A block starts from a constant, and grows."""
    stores = [x for x in statements if isinstance(x, Store)]
    growing = [x for x in stores if x.combiner and x.buffer.shape]
    blocks = {x.buffer for x in stores if isinstance(x.value, Const)} & {x.buffer for x in growing}
    return {x.buffer for x in growing if isinstance(x.value, Load) and x.value.buffer in blocks}


def plan_locals(kernel: Kernel) -> Locals:
    statements = list(stmt.walk(kernel.body))
    plan = Locals(max((getattr(x, "lanes", 0) for x in statements), default=0), _totals(statements))
    plan.place(kernel.body, 0)
    return plan
