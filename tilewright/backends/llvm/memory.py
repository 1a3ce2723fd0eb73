"""Reading and writing buffers, as scalars or vectors: masks, gathers and transposes."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial, reduce
from typing import NamedTuple

from tilewright.backends.llvm import types as t
from tilewright.backends.llvm.builder import Builder
from tilewright.backends.llvm.indices import Indices, along
from tilewright.backends.llvm.types import Type, Value
from tilewright.dialects import symbolic as sym
from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir import Buffer, Load, expr
from tilewright.target import Target

MAX_VECTOR_BYTES = 1024


class Lanes(NamedTuple):
    """A vectorized loop. The default stands for scalar code."""

    name: str = ""
    width: int = 0
    active: tuple[Dim, ...] = ()
    """A lane is within the loop's extent where this is >= 0. It is empty if all lanes are."""

    @property
    def filled(self) -> int | None:
        """How many lanes are active, if that is a constant and not all of them."""
        last = self.active[0] + sym.var(self.name) if self.active else None
        return last + 1 if isinstance(last, int) else None


_Place = tuple[Dim, int, int | None]
"""The `parts` of the first lane's offset, and the step from lane to lane.

If the step is not a constant it is None, and the parts are those of any lane's offset.
"""


def _slot(place: _Place, lanes: Lanes) -> int | None:
    """The offset of an access to a local buffer, if its stores can be held back.

    The offset must be a constant multiple of the lanes, so that two slots never half overlap.
    """
    rest, offset, step = place
    if rest != 0 or step != bool(lanes.width) or (lanes.width and offset % lanes.width):
        return None
    return offset


class Memory:
    def __init__(self, indices: Indices, pointers: Mapping[Buffer, Value], target: Target) -> None:
        self.indices, self.pointers, self.target = indices, pointers, target
        self._loaded = defaultdict[Buffer, dict[object, Value]](dict)
        """What the present basic block has read, and has not written since."""
        self._held = defaultdict[Buffer, dict[int, Value]](dict)
        """Stores to local buffers that are not yet written, by offset. They are alike in width.

        Each sum of a register tile is updated many times in a block. Only its last value is stored.
        """
        self.sole_store = ""
        """The unrolled loop around, if all that it does is one store, always to the same lanes."""
        self._strands: list[Value] = []
        """The values of that loop's turns so far, if they are to be interleaved."""

    def end(self, buffer: Buffer) -> None:
        """Nothing will read the buffer again, and another may take its place in memory."""
        self._held.pop(buffer, None)

    def settle(self) -> None:
        """Ends a basic block."""
        for buffer in list(self._held):
            self._release(buffer)
        self._loaded.clear()

    def _release(self, buffer: Buffer) -> None:
        for offset, value in self._held.pop(buffer, {}).items():
            address = self.indices.address(self.pointers[buffer], value.type.element, offset)
            self.indices.builder.store(value, address, buffer.itemsize)

    def _address(self, buffer: Buffer, rest: Dim, shift: int) -> Value:
        """Takes an offset's `parts`. Every access to memory starts here."""
        if buffer in self._held:
            self._release(buffer)
        return self.indices.address(self.pointers[buffer], t.memory_type(buffer.dtype), rest, shift)

    def _place(self, access: Load, lanes: Lanes) -> _Place:
        start, step = along(access.offset, lanes.name)
        if type(step) is not int:
            return *self.indices.parts(access.offset), None
        return *self.indices.parts(start), step

    def alike(self, values: Sequence[Value]) -> Sequence[Value]:
        """Broadcasts the scalars among some values, if any of the others is a vector."""
        lanes = values[0].lanes
        for x in values:
            if x.lanes != lanes:
                return [self.indices.builder.broadcast(y, lanes or x.lanes) for y in values]
        return values

    def all(self, conditions: Sequence[Dim], lanes: Lanes) -> Value:
        bits = [self.indices.holds(c, lanes.name, lanes.width) for c in conditions]
        return reduce(lambda x, y: self.indices.builder.binary("and", *self.alike([x, y])), bits)

    def locate(
        self, buffer: Buffer, offset: Dim, computed: Value | None, lanes: Lanes
    ) -> tuple[Value, int]:
        """An address and the number of consecutive lanes there (0 for a scalar), or else a vector
        with each lane's address. `computed` is the part of the offset that comes from data."""
        b, kind = self.indices.builder, t.memory_type(buffer.dtype)
        start, step = self._along(offset, lanes)
        if isinstance(step, int) and abs(step) * lanes.width < 1 << 31:
            base = self._address(buffer, *self.indices.parts(start))
            if computed is not None and computed.lanes:
                steps = t.vector_of(tuple(step * n for n in range(lanes.width)), "int64")
                spread = b.binary("add", computed, steps)
            else:
                base = base if computed is None else b.element_pointer(base, computed, kind)
                if step in (0, 1):
                    return base, lanes.width * step
                spread = t.vector_of(tuple(step * n for n in range(lanes.width)))
        else:
            base = self._address(buffer, 0, 0)
            spread = self.indices.vector(self.indices.fixed(offset), lanes.name, lanes.width)
            if computed is not None:
                spread = b.binary("add", spread, b.broadcast(computed, lanes.width))
        return b.element_pointer(base, spread, kind), lanes.width

    def _along(self, offset: Dim, lanes: Lanes) -> tuple[Dim, Dim | None]:
        """The first lane's offset, and the step. Unrolling may make an uneven step even."""
        start, step = along(offset, lanes.name)
        if isinstance(step, int):
            return start, step
        return along(self.indices.fixed(offset), lanes.name)

    def _or_zeros(self, pointer: Value, where: Sequence[Dim], lanes: Lanes) -> Value:
        """A pointer to zeros unless the conditions hold, which needs no branch and no mask."""
        b = self.indices.builder
        zeros = b.module.constant("tw_zeros", f"[{MAX_VECTOR_BYTES} x i8] zeroinitializer")
        return b.select(self.all(where, lanes), pointer, zeros)

    def _is_split(self, size: int) -> bool:
        """Whether a masked load of so many bytes becomes several of AVX's."""
        return size > 32 and "avx" in self.target.features and "avx512f" not in self.target.features

    def _gathers_tail(self, buffer: Buffer, lanes: Lanes) -> bool:
        """Whether one instruction can load a loop's last lanes, whose number is not a constant.

        Scalar loads would each need a test, which is much code for a vector that seldom runs.
        """
        is_open = bool(lanes.active) and lanes.filled is None
        return is_open and buffer.itemsize >= 4 and "avx2" in self.target.features

    def _lane_by_lane(
        self, buffer: Buffer, offset: Dim, where: Sequence[Dim], lanes: Lanes
    ) -> Value:
        """Scalar loads in place of a gather. Each lane's index then simplifies on its own."""
        ranges, offset = self.indices.ranges, self.indices.fixed(offset)
        result = t.zeros(t.memory_type(buffer.dtype, lanes.width))
        for n in range(lanes.width):
            conditions = [sym.substitute(c, {lanes.name: n}, ranges) for c in where]
            if (left := expr.undecided(conditions, ranges)) is not None:
                place = sym.substitute(offset, {lanes.name: n}, ranges)
                element = self.read(buffer, place, left, None, Lanes())
                result = self.indices.builder.insert(result, element, n)
        return result

    def _broadcast_or_not(
        self, buffer: Buffer, start: Dim, step: Dim, where: Sequence[Dim], lanes: Lanes
    ) -> Value:
        """A load whose step is 0 or 1, as along an open axis that may have the length 1."""
        b = self.indices.builder
        row = self.read(buffer, start + sym.var(lanes.name), [*where, step - 1], None, lanes)
        element = self.read(buffer, start, [*where, -step], None, lanes)
        return b.select(self.indices.holds(step - 1), row, b.broadcast(element, lanes.width))

    def read(
        self,
        buffer: Buffer,
        offset: Dim,
        where: Sequence[Dim],
        computed: Value | None,
        lanes: Lanes,
    ) -> Value:
        b, align = self.indices.builder, buffer.itemsize
        start, step = self._along(offset, lanes)
        if computed is None and isinstance(step, sym.Sym) and sym.bounds(step) == (0, 1):
            return self._broadcast_or_not(buffer, start, step, where, lanes)
        if computed is None and step not in (0, 1) and not self._gathers_tail(buffer, lanes):
            return self._lane_by_lane(buffer, offset, [*where, *lanes.active], lanes)
        pointer, count = self.locate(buffer, offset, computed, lanes)
        varying = [c for c in where if lanes.name in sym.variables(c)]
        if not count and varying:
            pointer, count = b.broadcast(pointer, lanes.width), lanes.width
        scattered, kind = pointer.lanes, t.memory_type(buffer.dtype, count)
        # A local buffer is padded, so lanes past the end of a loop may read it freely.
        active = lanes.active if scattered or (count and buffer.scope != "local") else ()
        if not (scattered or varying or active):
            return b.load(kind, self._or_zeros(pointer, where, lanes) if where else pointer, align)
        if not scattered and len(varying) < len(where) and self._is_split(count * align):
            # LLVM 22 aborts, or drops the mask, where it splits a load whose mask is a
            # broadcast bit in one half and false in the other.
            pointer = self._or_zeros(pointer, [c for c in where if c not in varying], lanes)
            where = varying
        conditions = [*where, *active]
        mask = self.all(conditions, lanes) if conditions else t.constant(1, "bool")
        name = "masked.gather" if scattered else "masked.load"
        operands = pointer, t.int32(align), b.broadcast(mask, count), t.zeros(kind)
        value = b.intrinsic(name, *operands, result=kind, overloads=(kind, pointer.type))
        if not scattered and "avx512f" in self.target.features:
            # LLVM 22 merges a load into its only user if that has the same mask, and may later take
            # it out again with no mask. A second user, which emits no code, prevents that.
            b.fake_use(value)
        return value

    def _transposed(self, node: Load, lanes: Lanes) -> Value | None:
        """Replaces strided loads that cover most of a square with row loads and shuffles."""
        indices, across = self.indices, next(reversed(self.indices.unrolled), None)
        if across is None or lanes.width.bit_count() != 1:
            return None
        if not lanes.width // 2 < sym.constant_term(indices.ranges[across]) <= lanes.width:
            return None
        if sym.stride(node.offset, across) != 1 or sym.stride(node.offset, lanes.name) is None:
            return None
        column = indices.unrolled.pop(across)
        offset, where = indices.fixed(node.offset), [*map(indices.fixed, node.where), *lanes.active]
        known = self._loaded[node.buffer]
        if ((key := (offset, *where)), column) not in known:
            row = partial(self._row, node.buffer, offset, where, lanes, across)
            columns = _transpose(indices.builder, [*map(row, range(lanes.width))])
            known |= {(key, n): x for n, x in enumerate(columns)}
        indices.unrolled[across] = column
        return known[key, column]

    def _row(
        self, buffer: Buffer, offset: Dim, where: Sequence[Dim], lanes: Lanes, across: str, n: int
    ) -> Value:
        """What lane `n` reads in all the turns of the unrolled loop `across`."""
        offset, *where = (sym.substitute(e, {lanes.name: n}) for e in (offset, *where))
        if (left := expr.undecided(where, self.indices.ranges)) is None:
            return t.zeros(t.memory_type(buffer.dtype, lanes.width))
        turns = self.indices.ranges[across]
        active = () if turns == lanes.width else (turns - 1 - sym.var(across),)
        return self.read(buffer, offset, left, None, Lanes(across, lanes.width, active))

    def load(self, node: Load, where: tuple[Dim, ...], lanes: Lanes) -> Value:
        """A load whose indices do not come from data. `where` has its undecided conditions."""
        buffer, b = node.buffer, self.indices.builder
        rest, shift, step = place = self._place(node, lanes)
        if buffer in self._held and not where and (slot := _slot(place, lanes)) is not None:
            held = self._held[buffer]
            if (value := held.get(slot)) and value.lanes == lanes.width:
                return value
            if next(iter(held.values())).lanes == lanes.width:  # It overlaps none of them.
                kind = t.memory_type(buffer.dtype, lanes.width)
                address = self.indices.address(self.pointers[buffer], kind.element, slot)
                return b.load(kind, address, buffer.itemsize)
        known, key = self._loaded[buffer], (place, where, lanes if step != 0 or where else None)
        if (value := known.get(key)) is not None:
            return value
        if step not in (0, 1):
            value = self._transposed(node, lanes)
        elif not (where or lanes.active):  # Nearly all loads are such, and `read` takes longer.
            kind = t.memory_type(buffer.dtype, lanes.width * step)
            value = b.load(kind, self._address(buffer, rest, shift), buffer.itemsize)
        known[key] = value = value or self.read(buffer, node.offset, where, None, lanes)
        return value

    def whole(self, first: Load, kind: Type, lanes: Lanes) -> Value:
        """Loads a value of type `kind` from the address of the element `first`."""
        rest, shift, _ = self._place(first, lanes)
        known = self._loaded[first.buffer]
        if (key := (rest, shift, kind)) not in known:
            address = self._address(first.buffer, rest, shift)
            known[key] = self.indices.builder.load(kind, address, 1)
        return known[key]

    def spreads(self, access: Load, computed: Value | None, lanes: Lanes) -> bool:
        """Whether the lanes of an access may reach more than one element."""
        return self._along(access.offset, lanes)[1] != 0 or bool(computed and computed.lanes)

    def _interleaved(self, target: Load, value: Value, lanes: Lanes) -> bool:
        """Stores in one go what the turns of an unrolled loop put between one another's lanes."""
        indices, (start, step) = self.indices, along(target.offset, lanes.name)
        if not isinstance(step, int) or step not in (2, 4, 8):
            return False
        across = self.sole_store
        if (indices.ranges[across], sym.stride(start, across)) != (step, 1):
            return False
        self._strands.append(value)
        if len(self._strands) == step:
            b, parts, self._strands = indices.builder, self._strands, []
            while len(parts) > 1:
                both = tuple(range(2 * parts[0].lanes))
                parts = [b.shuffle(x, y, both) for x, y in zip(parts[::2], parts[1::2])]
            order = tuple(n % step * lanes.width + n // step for n in range(parts[0].lanes))
            address = self._address(target.buffer, *indices.parts(start + 1 - step))
            self._store(b.shuffle(parts[0], parts[0], order), address, target.buffer, lanes)
        return True

    def _store(self, value: Value, pointer: Value, buffer: Buffer, lanes: Lanes) -> None:
        """Stores the active lanes. If `value` has several elements for each, those are a word."""
        b, each = self.indices.builder, value.lanes // lanes.width if lanes.width else 1
        if not pointer.lanes and (filled := lanes.filled):
            # Shorter stores are many times faster than a masked one, on some CPUs.
            value, lanes = b.shuffle(value, value, tuple(range(filled * each))), Lanes()
        if not (lanes.active or pointer.lanes):
            b.store(value, pointer, buffer.itemsize)
            return
        if each > 1:
            word = t.scalar_type(f"i{8 * buffer.itemsize * each}")
            value = b.cast("bitcast", value, t.vector_type(word, lanes.width))
        name = "masked.scatter" if pointer.lanes else "masked.store"
        mask = self.all(lanes.active, lanes) if lanes.active else t.constant(1, "bool")
        operands = value, pointer, t.int32(buffer.itemsize), b.broadcast(mask, lanes.width)
        b.intrinsic(name, *operands, result=t.VOID, overloads=(value.type, pointer.type))

    def write(self, target: Load, computed: Value | None, value: Value, lanes: Lanes) -> None:
        """`value` has as many lanes as `lanes`."""
        b, buffer, count = self.indices.builder, target.buffer, lanes.width
        if buffer.dtype == "bool":
            value = b.cast("zext", value, t.memory_type("bool", count))
        is_local = buffer.scope == "local" and computed is None
        if lanes.active and is_local and along(target.offset, lanes.name)[1] == 1:
            # A masked store would keep the buffer out of registers.
            value = b.select(self.all(lanes.active, lanes), value, self.load(target, (), lanes))
            lanes = lanes._replace(active=())
        self._loaded.pop(buffer, None)
        if computed is None and self.sole_store and self._interleaved(target, value, lanes):
            return
        rest, shift, step = place = self._place(target, lanes)
        if is_local and (slot := _slot(place, lanes)) is not None:
            if buffer in self._held and next(iter(self._held[buffer].values())).lanes != count:
                self._release(buffer)
            self._held[buffer][slot] = value
        elif computed is None and step in (0, 1):
            self._store(value, self._address(buffer, rest, shift), buffer, lanes)
        else:
            pointer, _ = self.locate(buffer, target.offset, computed, lanes)
            self._store(value, pointer, buffer, lanes)


def _transpose(b: Builder, rows: Sequence[Value]) -> Sequence[Value]:
    """Each round swaps one bit of the row's number with the same bit of the column's."""
    count, rows = len(rows), list(rows)
    for bit in (1 << n for n in range(count.bit_length() - 1)):
        low = tuple(count + n - bit if n & bit else n for n in range(count))
        high = tuple(count + n if n & bit else n + bit for n in range(count))
        for n in (n for n in range(count) if not n & bit):
            rows[n], rows[n + bit] = [b.shuffle(rows[n], rows[n + bit], x) for x in (low, high)]
    return rows
