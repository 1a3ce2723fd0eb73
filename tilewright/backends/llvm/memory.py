"""Reading and writing buffers, as scalars or vectors: masks, gathers and transposes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce

from llvmlite import ir

from tilewright import dtypes
from tilewright.backends.llvm import types as t
from tilewright.backends.llvm.indices import Indices
from tilewright.dialects import symbolic as sym
from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir import Buffer, Load, expr
from tilewright.target import Target

MAX_VECTOR_BYTES = 1024


@dataclass(frozen=True)
class Lanes:
    """A vectorized loop. The default stands for scalar code."""

    name: str = ""
    count: int = 0
    active: tuple[Dim, ...] = ()
    """A lane is within the loop's extent where this is >= 0. It is empty if all lanes are."""

    @property
    def filled(self) -> int | None:
        """How many lanes are active, if that is a constant and not all of them."""
        last = self.active[0] + sym.var(self.name) if self.active else None
        return last + 1 if isinstance(last, int) else None


class Memory:
    def __init__(
        self, indices: Indices, pointers: Mapping[Buffer, ir.Value], target: Target
    ) -> None:
        self.indices, self.pointers, self.target = indices, pointers, target
        self._loaded: dict[Buffer, dict[object, ir.Value]] = {}
        """What the present basic block has read, and has not written since."""
        self._broadcasts: dict[tuple[int, int], ir.Value] = {}

    def forget(self) -> None:
        self._loaded.clear()
        self._broadcasts.clear()

    def wide(self, value: ir.Value, lanes: int) -> ir.Value:
        """Broadcasts a scalar to so many lanes. A vector is returned as it is."""
        if not lanes or t.lanes_of(value) or isinstance(value, ir.Constant):
            return t.broadcast(self.indices.builder, value, lanes)
        if (key := (id(value), lanes)) not in self._broadcasts:
            self._broadcasts[key] = t.broadcast(self.indices.builder, value, lanes)
        return self._broadcasts[key]

    def alike(self, values: Sequence[ir.Value]) -> list[ir.Value]:
        lanes = max(map(t.lanes_of, values))
        return [self.wide(value, lanes) for value in values]

    def all(self, conditions: Sequence[Dim], lanes: Lanes) -> ir.Value:
        bits = [self.indices.holds(c, lanes.name, lanes.count) for c in conditions]
        return reduce(lambda a, b: self.indices.builder.and_(*self.alike([a, b])), bits)

    def locate(
        self, buffer: Buffer, offset: Dim, computed: ir.Value | None, lanes: Lanes
    ) -> tuple[ir.Value, int]:
        """An address and the number of consecutive lanes there (0 for a scalar), or else a vector
        with each lane's address. `computed` is the part of the offset that comes from data."""
        b, kind, base = self.indices.builder, t.memory_type(buffer.dtype), self.pointers[buffer]
        step = sym.stride(offset, lanes.name)
        spread: ir.Value | None = None
        if isinstance(step, int) and abs(step) * lanes.count < 1 << 31:
            base = self.indices.address(
                base, buffer.dtype, offset - step * sym.var(lanes.name) if step else offset
            )
            if computed is not None and t.lanes_of(computed):
                spread = b.add(
                    computed, t.vector_of(tuple(step * n for n in range(lanes.count)), "int64")
                )
            else:
                base = base if computed is None else t.element_pointer(b, base, computed, kind)
                if step in (0, 1):
                    return base, lanes.count * step
                spread = t.vector_of(tuple(step * n for n in range(lanes.count)))
        else:
            spread = self.indices.vector(offset, lanes.name, lanes.count)
            spread = spread if computed is None else b.add(spread, self.wide(computed, lanes.count))
        addresses = b.gep(base, [spread], source_etype=kind)
        addresses.type = ir.VectorType(t.POINTER, lanes.count)
        return addresses, lanes.count

    def _zeros(self) -> ir.Value:
        module = self.indices.builder.module
        if "tw_zeros" not in module.globals:
            zeros = ir.Constant(ir.ArrayType(t.I8, MAX_VECTOR_BYTES), None)
            t.constant_global(module, "tw_zeros", zeros)
        return module.globals["tw_zeros"]

    def _is_split(self, size: int) -> bool:
        """Whether a masked load of so many bytes becomes several of AVX's."""
        return size > 32 and "avx" in self.target.features and "avx512f" not in self.target.features

    def _lane_by_lane(
        self, buffer: Buffer, offset: Dim, where: Sequence[Dim], lanes: Lanes
    ) -> ir.Value:
        """Scalar loads in place of a gather. Each lane's index then simplifies on its own."""
        ranges = self.indices.ranges
        result: ir.Value = ir.Constant(t.memory_type(buffer.dtype, lanes.count), None)
        for n in range(lanes.count):
            place, *conditions = (
                sym.substitute(e, {lanes.name: n}, ranges) for e in (offset, *where)
            )
            if (left := expr.undecided(conditions, ranges)) is not None:
                element = self.read(buffer, place, left, None, Lanes())
                result = self.indices.builder.insert_element(result, element, ir.Constant(t.I32, n))
        return result

    def read(
        self,
        buffer: Buffer,
        offset: Dim,
        where: Sequence[Dim],
        computed: ir.Value | None,
        lanes: Lanes,
    ) -> ir.Value:
        b, align = self.indices.builder, dtypes.itemsize(buffer.dtype)
        if computed is None and sym.stride(offset, lanes.name) not in (0, 1):
            return self._lane_by_lane(buffer, offset, [*where, *lanes.active], lanes)
        pointer, count = self.locate(buffer, offset, computed, lanes)
        varying = [c for c in where if lanes.name in sym.variables(c)]
        if not count and varying:
            pointer, count = t.broadcast(b, pointer, lanes.count), lanes.count
        scattered, kind = t.lanes_of(pointer), t.memory_type(buffer.dtype, count)
        # A local buffer is padded, so lanes past the end of a loop may read it freely.
        active = lanes.active if scattered or (count and buffer.scope != "local") else ()
        if scattered or varying or active:
            if not scattered and len(varying) < len(where) and self._is_split(count * align):
                # LLVM 22 aborts, or drops the mask, where it splits a load whose mask is a
                # broadcast bit in one half and false in the other.
                uniform = [c for c in where if c not in varying]
                pointer = b.select(self.all(uniform, lanes), pointer, self._zeros())
                where = varying
            conditions = [*where, *active]
            mask = self.wide(
                self.all(conditions, lanes) if conditions else t.constant(1, "bool"), count
            )
            name, zero = "masked.gather" if scattered else "masked.load", ir.Constant(kind, None)
            return t.intrinsic(
                b,
                name,
                pointer,
                ir.Constant(t.I32, align),
                mask,
                zero,
                result=kind,
                overloads=(kind, t.type_of(pointer)),
            )
        if where:  # Reading zeros instead needs neither a branch nor masked instructions.
            pointer = b.select(self.all(where, lanes), pointer, self._zeros())
        return b.load(pointer, typ=kind, align=align)

    def _transposed(self, node: Load, lanes: Lanes) -> ir.Value | None:
        """Replaces strided loads that cover a square tile with loads of its rows and shuffles."""
        indices = self.indices
        across = next(reversed(indices.unrolled), None)
        if (
            across is None
            or indices.ranges[across] != lanes.count
            or lanes.count & lanes.count - 1
            or node.children
        ):
            return None
        if sym.stride(node.offset, across) != 1 or sym.stride(node.offset, lanes.name) in (
            None,
            0,
            1,
        ):
            return None
        column = indices.unrolled.pop(across)
        offset, where = indices.fixed(node.offset), [*map(indices.fixed, node.where), *lanes.active]
        indices.unrolled[across] = column
        known = self._loaded.setdefault(node.buffer, {})
        if (offset, column, *where) not in known:
            rows: list[ir.Value] = []
            for row in ({lanes.name: n} for n in range(lanes.count)):
                left = expr.undecided([sym.substitute(c, row) for c in where], indices.ranges)
                zero = ir.Constant(t.memory_type(node.dtype, lanes.count), None)
                rows.append(
                    zero
                    if left is None
                    else self.read(
                        node.buffer,
                        sym.substitute(offset, row),
                        left,
                        None,
                        Lanes(across, lanes.count),
                    )
                )
            for n, value in enumerate(_transpose(indices.builder, rows)):
                known[offset, n, *where] = value
        return known[offset, column, *where]

    def load(self, node: Load, where: tuple[Dim, ...], lanes: Lanes) -> ir.Value:
        """A load whose indices do not come from data. `where` has its undecided conditions."""
        offset, known = self.indices.fixed(node.offset), self._loaded.setdefault(node.buffer, {})
        key = (offset, where, lanes if lanes.name in sym.variables(offset, *where) else None)
        if key not in known:
            transposed = self._transposed(node, lanes)
            known[key] = transposed or self.read(node.buffer, offset, where, None, lanes)
        return known[key]

    def whole(self, first: Load, kind: ir.Type, lanes: Lanes) -> ir.Value:
        """Loads a value of type `kind` from the address of the element `first`."""
        offset = sym.substitute(self.indices.fixed(first.offset), {lanes.name: 0})
        known = self._loaded.setdefault(first.buffer, {})
        if (offset, kind) not in known:
            address = self.indices.address(self.pointers[first.buffer], first.dtype, offset)
            known[offset, kind] = self.indices.builder.load(address, typ=kind, align=1)
        return known[offset, kind]

    def write(
        self,
        buffer: Buffer,
        pointer: ir.Value,
        value: ir.Value,
        mask: ir.Value | None,
        lanes: Lanes,
    ) -> None:
        """`pointer` comes from `locate`, and `value` has as many lanes as that reported."""
        b, align, count = self.indices.builder, dtypes.itemsize(buffer.dtype), t.lanes_of(value)
        kind = t.memory_type(buffer.dtype, count)
        value = b.zext(value, kind) if buffer.dtype == "bool" else value
        self._loaded.pop(buffer, None)
        if mask and buffer.scope == "local" and not t.lanes_of(pointer):
            # A masked store would keep the buffer out of registers.
            value, mask = b.select(mask, value, b.load(pointer, typ=kind, align=align)), None
        if mask and not t.lanes_of(pointer) and (filled := lanes.filled):
            # Shorter stores are many times faster than a masked one, on some CPUs.
            value, mask = b.shuffle_vector(value, value, t.vector_of(tuple(range(filled)))), None
        if mask or t.lanes_of(pointer):
            name, mask = (
                "masked.scatter" if t.lanes_of(pointer) else "masked.store",
                mask or t.constant(1, "bool", count),
            )
            t.intrinsic(
                b,
                name,
                value,
                pointer,
                ir.Constant(t.I32, align),
                mask,
                result=t.VOID,
                overloads=(kind, t.type_of(pointer)),
            )
        else:
            b.store(value, pointer, align=align)


def _transpose(b: t.Builder, rows: Sequence[ir.Value]) -> Sequence[ir.Value]:
    """Each round swaps one bit of the row's number with the same bit of the column's."""
    count, rows = len(rows), list(rows)
    for bit in (1 << n for n in range(count.bit_length() - 1)):
        low = t.vector_of(tuple(count + n - bit if n & bit else n for n in range(count)))
        high = t.vector_of(tuple(count + n if n & bit else n + bit for n in range(count)))
        for n in (n for n in range(count) if not n & bit):
            rows[n], rows[n + bit] = [
                b.shuffle_vector(rows[n], rows[n + bit], mask) for mask in (low, high)
            ]
    return rows
