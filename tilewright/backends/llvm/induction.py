"""A loop's counter, and the pointers that move along with it.

LLVM's loop strength reduction would search for the best set of these, which takes a third of its
time. Our addresses are already sums of an invariant pointer and a multiple of the counter, so there
is little to find. Each increment is therefore opaque, and that pass sees nothing to work on.
"""

from collections import defaultdict

from tilewright.backends.llvm import types as t
from tilewright.backends.llvm.builder import Block, Builder, Function, phi
from tilewright.backends.llvm.types import Type, Value

# A pointer that moves on its own costs an addition in each turn. More than this many with one step
# share an index register instead. Fewer do not, since an indexed access is slower on some CPUs.
_MOST_MOVED_APART = 2


class Induction:
    def __init__(self, function: Function, name: str) -> None:
        self.function, self.name = function, name
        self.counter = Value(t.I64, function.fresh(name[1:]))
        self._pointers = defaultdict[tuple[Type, str], list[tuple[Value, Value]]](list)
        """Each pointer and its start, by the type of its elements and its step."""

    def pointer(self, start: Value, kind: Type, step: Value) -> Value:
        """`start + counter * step`, in a loop that counts from 0 and changes neither of those."""
        pointer = Value(t.POINTER, self.function.fresh("at"))
        self._pointers[kind, step.name].append((pointer, start))
        return pointer

    def close(self, before: Block, head: Block, last: Builder, first: Value) -> Value:
        """Defines the values in `head`, and advances them in `last`. Returns the next count."""
        phis, indexed = list[str](), list[str]()

        def carry(value: Value, start: Value, following: Value) -> None:
            phis.append(f"{value.name} = {phi((start, before), (following, last.block))}")

        for (kind, step), pointers in self._pointers.items():
            if len(pointers) <= _MOST_MOVED_APART:
                hidden = last.opaque(Value(t.I64, step))
                for pointer, start in pointers:
                    carry(pointer, start, last.element_pointer(pointer, hidden, kind))
                continue
            offset = self.function.fresh("offset")
            indexed.append(f"{offset} = mul nsw {self.counter.typed}, {step}")
            indexed += [
                f"{pointer.name} = getelementptr {kind}, {start.typed}, i64 {offset}"
                for pointer, start in pointers
            ]
        following = last.binary("add nuw nsw", self.counter, last.opaque(t.int64(1)))
        carry(self.counter, first, following)
        head.lines[:0] = phis + indexed
        return following
