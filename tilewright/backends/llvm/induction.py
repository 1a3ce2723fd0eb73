"""A loop's counter, and the pointers that move along with it.

LLVM's loop strength reduction would search for the best set of these, which takes a third of its
time. Our addresses are already sums of an invariant pointer and a multiple of the counter, so there
is little to find. Each increment is therefore opaque, and that pass sees nothing to work on.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import partial

from tilewright.backends.llvm import types as t
from tilewright.backends.llvm.builder import Block, Builder, Function, phi
from tilewright.backends.llvm.types import Type, Value
from tilewright.target import Target

_Advance = Callable[[Builder, Value, Value], Value]
"""Adds a distance to a pointer or an integer."""


def _add(b: Builder, x: Value, distance: Value) -> Value:
    return b.binary("add nsw", x, distance)


def _move(kind: Type, b: Builder, pointer: Value, distance: Value) -> Value:
    return b.element_pointer(pointer, distance, kind)


class Induction:
    def __init__(self, function: Function, name: str, target: Target) -> None:
        self.function, self.name = function, name
        self._shares_index = target.architecture == "x86_64"
        """Whether an address can have both an index register and a constant.

        Then pointers with the same step stand still, and one addition moves their index.
        """
        self.counter = Value(t.I64, function.fresh(name[1:]))
        self._pointers = defaultdict[tuple[Type, str], list[tuple[Value, Value]]](list)
        """Each pointer and its start, by the type of its elements and its step."""

    def pointer(self, start: Value, kind: Type, step: Value) -> Value:
        """`start + counter * step`, in a loop that counts from 0 and changes neither of those."""
        pointer = Value(t.POINTER, self.function.fresh("at"))
        self._pointers[kind, step.name].append((pointer, start))
        return pointer

    def close(self, before: Builder, head: Block, last: Builder, first: Value, end: Value) -> Value:
        """Defines the values in `head`, and advances them in `last`. Returns whether to go on.

        That test is on a pointer if possible, so that a counter with no other use can be dropped.
        """
        moved, indexed = list[tuple[Value, Value, Value, _Advance]](), list[str]()
        for (kind, name), pointers in self._pointers.items():
            step = Value(t.I64, name)
            if len(pointers) == 1 or not self._shares_index:
                moved += [(x, start, step, partial(_move, kind)) for x, start in pointers]
                continue
            offset = Value(t.I64, self.function.fresh("offset"))
            moved.append((offset, t.int64(0), step, _add))
            indexed += [
                f"{x.name} = getelementptr {kind}, {start.typed}, {offset.typed}"
                for x, start in pointers
            ]
        phis, more = list[str](), None

        def carry(value: Value, start: Value, step: Value, advance: _Advance) -> Value:
            following = advance(last, value, last.opaque(step))
            phis.append(f"{value.name} = {phi((start, before.block), (following, last.block))}")
            return following

        for value, start, step, advance in moved:
            following = carry(value, start, step, advance)
            if not more and step.is_constant:  # Any other step might be 0.
                limit = advance(before, start, before.binary("mul", end, step))
                more = last.compare("icmp ne", following, limit)
        following = carry(self.counter, first, t.int64(1), _add)
        head.lines[:0] = phis + indexed
        return more or last.compare("icmp ne", following, end)
