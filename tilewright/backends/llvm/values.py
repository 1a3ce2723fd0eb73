"""Expressions and stores, as scalars or across the lanes of a vectorized loop.

A value stays a scalar until it meets something that differs from lane to lane.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce

from llvmlite import ir

from tilewright import dtypes
from tilewright.backends.llvm import dot_products
from tilewright.backends.llvm import types as t
from tilewright.backends.llvm.approximations import expand
from tilewright.backends.llvm.arithmetic import emit_arithmetic, emit_horizontal
from tilewright.backends.llvm.indices import Indices
from tilewright.dialects import symbolic as sym
from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir import Apply, Buffer, Const, Expr, Index, Load, Store, Test, expr
from tilewright.errors import Error
from tilewright.target import Target

MAX_VECTOR_BYTES = 1024


@dataclass(frozen=True)
class Lanes:
    """A vectorized loop. The default stands for scalar code."""

    name: str = ""
    count: int = 0
    active: tuple[Dim, ...] = ()
    """The condition for a lane to be inside the loop, unless all of them are."""

    @property
    def filled(self) -> int | None:
        """How many lanes are active, if that is a constant and not all of them."""
        last = self.active[0] + sym.var(self.name) if self.active else None
        return last + 1 if isinstance(last, int) else None


@lru_cache(maxsize=1024)
def _order(root: Expr) -> tuple[Expr, ...]:
    return tuple(expr.walk(root))


class Values:
    def __init__(
        self, indices: Indices, pointers: Mapping[Buffer, ir.Value], target: Target
    ) -> None:
        self.indices, self.pointers, self.target = indices, pointers, target
        self.lanes = Lanes()
        self.loaded: dict[Buffer, dict[object, ir.Value]] = {}
        """What the present basic block has read, and has not written since."""
        self.shared: dict[Expr, ir.Value] | None = None
        """If not None, the values that one store has computed are kept here for the next."""
        self._broadcasts: dict[tuple[int, int], ir.Value] = {}

    def forget(self) -> None:
        self.loaded.clear()
        self._broadcasts.clear()

    def _wide(self, value: ir.Value, lanes: int) -> ir.Value:
        if not lanes or t.lanes_of(value) or isinstance(value, ir.Constant):
            return t.broadcast(self.indices.builder, value, lanes)
        if (key := (id(value), lanes)) not in self._broadcasts:
            self._broadcasts[key] = t.broadcast(self.indices.builder, value, lanes)
        return self._broadcasts[key]

    def _alike(self, values: Sequence[ir.Value]) -> list[ir.Value]:
        lanes = max(map(t.lanes_of, values))
        return [self._wide(value, lanes) for value in values]

    def _undecided(self, conditions: Sequence[Dim]) -> tuple[Dim, ...] | None:
        return expr.undecided([self.indices.fixed(c) for c in conditions], self.indices.ranges)

    def _all(self, conditions: Sequence[Dim], lanes: Lanes) -> ir.Value:
        bits = [self.indices.holds(c, lanes.name, lanes.count) for c in conditions]
        return reduce(lambda a, b: self.indices.builder.and_(*self._alike([a, b])), bits)

    def value(self, root: Expr) -> ir.Value:
        done: dict[Expr, ir.Value] = {} if self.shared is None else self.shared
        for node in _order(root := expand(root, self.target.converts_float16)):
            match node:
                case _ if node in done:
                    pass
                case Apply():
                    done[node] = emit_arithmetic(
                        self.indices.builder,
                        node,
                        self._alike([done[x] for x in node.args]),
                        self.target,
                    )
                case Const():
                    done[node] = t.constant(node.value, node.dtype)
                case Load():
                    done[node] = self.load(node)
                case Test():
                    left = self._undecided(node.conditions)
                    done[node] = (
                        self._all(left, self.lanes)
                        if left
                        else t.constant(left is not None, "bool")
                    )
                case _:
                    assert isinstance(node, Index)
                    done[node] = self._index(self.indices.fixed(node.value))
        return done[root]

    def _index(self, e: Dim) -> ir.Value:
        if self.lanes.name in sym.variables(e):
            return self.indices.vector(e, self.lanes.name, self.lanes.count)
        return self.indices.scalar(e)

    def _computed(self, access: Load) -> ir.Value | None:
        """The part of an offset that comes from data, with each index clamped to its axis."""
        b, parts = self.indices.builder, list[ir.Value]()
        for index, extent, step in zip(
            access.indices, access.buffer.shape, sym.strides(access.buffer.shape), strict=True
        ):
            if isinstance(index, Expr):
                x, last, zero, scale = self._alike(
                    [self.value(index), *map(self.indices.scalar, (extent - 1, 0, step))]
                )
                parts.append(
                    b.mul(t.intrinsic(b, "smax", t.intrinsic(b, "smin", x, last), zero), scale)
                )
        return reduce(lambda x, y: b.add(*self._alike([x, y])), parts) if parts else None

    def _locate(
        self, buffer: Buffer, offset: Dim, computed: ir.Value | None, lanes: Lanes
    ) -> tuple[ir.Value, int]:
        """The first element's address and how many follow it, or else a vector of addresses."""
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
            spread = (
                spread if computed is None else b.add(spread, self._wide(computed, lanes.count))
            )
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
        """Each lane's index simplifies on its own, where a gather would compute them all."""
        ranges = self.indices.ranges
        result: ir.Value = ir.Constant(t.memory_type(buffer.dtype, lanes.count), None)
        for n in range(lanes.count):
            place, *conditions = (
                sym.substitute(e, {lanes.name: n}, ranges) for e in (offset, *where)
            )
            if (left := expr.undecided(conditions, ranges)) is not None:
                element = self._read(buffer, place, left, None, Lanes())
                result = self.indices.builder.insert_element(result, element, ir.Constant(t.I32, n))
        return result

    def _read(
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
        pointer, count = self._locate(buffer, offset, computed, lanes)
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
                pointer = b.select(self._all(uniform, lanes), pointer, self._zeros())
                where = varying
            conditions = [*where, *active]
            mask = self._wide(
                self._all(conditions, lanes) if conditions else t.constant(1, "bool"), count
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
            pointer = b.select(self._all(where, lanes), pointer, self._zeros())
        return b.load(pointer, typ=kind, align=align)

    def _transposed(self, node: Load) -> ir.Value | None:
        """A strided load as one column of a square tile, if an unrolled loop reads all of them."""
        lanes, indices = self.lanes, self.indices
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
        known = self.loaded.setdefault(node.buffer, {})
        if (offset, column, *where) not in known:
            rows: list[ir.Value] = []
            for row in ({lanes.name: n} for n in range(lanes.count)):
                left = expr.undecided([sym.substitute(c, row) for c in where], indices.ranges)
                zero = ir.Constant(t.memory_type(node.dtype, lanes.count), None)
                rows.append(
                    zero
                    if left is None
                    else self._read(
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

    def load(self, node: Load) -> ir.Value:
        where, offset = self._undecided(node.where), self.indices.fixed(node.offset)
        if where is None:
            return t.constant(0, node.dtype)
        if node.children:
            filled = [
                n - 1
                for n, i in zip(node.buffer.shape, node.indices, strict=True)
                if isinstance(i, Expr)
            ]
            raw = self._read(
                node.buffer,
                offset,
                [*where, *(c for c in filled if not sym.nonnegative(c))],
                self._computed(node),
                self.lanes,
            )
        else:
            known = self.loaded.setdefault(node.buffer, {})
            key = (
                offset,
                where,
                self.lanes if self.lanes.name in sym.variables(offset, *where) else None,
            )
            if key not in known:
                known[key] = self._transposed(node) or self._read(
                    node.buffer, offset, where, None, self.lanes
                )
            raw = known[key]
        return (
            self.indices.builder.trunc(raw, t.value_type("bool", t.lanes_of(raw)))
            if node.dtype == "bool"
            else raw
        )

    def _combine(self, store: Store, old: ir.Value, new: ir.Value) -> ir.Value:
        b, (old, new) = self.indices.builder, self._alike([old, new])
        if store.combiner == "maxnum":  # The running value is never NaN, so one instruction does.
            return b.select(b.fcmp_ordered(">", new, old), new, old)
        node = Apply(store.combiner or "", store.buffer.dtype, (store.target, store.value))
        return emit_arithmetic(b, node, [old, new], self.target)

    def _whole(self, first: Load, kind: ir.Type) -> ir.Value:
        """The memory from an element on, as another type."""
        offset = sym.substitute(self.indices.fixed(first.offset), {self.lanes.name: 0})
        known = self.loaded.setdefault(first.buffer, {})
        if (offset, kind) not in known:
            address = self.indices.address(self.pointers[first.buffer], first.dtype, offset)
            known[offset, kind] = self.indices.builder.load(address, typ=kind, align=1)
        return known[offset, kind]

    def _dot_product(self, store: Store) -> ir.Value | None:
        """The new sums, if one instruction gives them."""
        count = self.lanes.count
        if count < 4 or count & count - 1 or self.lanes.active:
            return None
        if not (found := dot_products.match(store, self.lanes.name, self.target)):
            return None
        words = self._wide(self._whole(found.a, t.I32), count)
        weights = self._whole(found.b, t.value_type("int8", count * found.instruction.terms))
        operands = (self.load(store.target), words, weights)
        return dot_products.emit(self.indices.builder, found.instruction, operands, self.target)

    def store(self, store: Store) -> None:
        b, lanes, buffer, target = self.indices.builder, self.lanes, store.buffer, store.target
        if store.combiner and buffer.dtype in expr.HALVES:
            return self.store(
                Store(buffer, store.indices, expr.apply(store.combiner, target, store.value))
            )
        summed = self._dot_product(store)
        value = summed or self.value(store.value)
        pointer, count = self._locate(
            buffer, self.indices.fixed(target.offset), self._computed(target), lanes
        )
        mask = self._all(lanes.active, lanes) if lanes.active else None
        if lanes.count and not count:
            if store.combiner is None:
                raise Error(
                    f"every lane of loop {lanes.name} writes the same element of '{buffer.name}'"
                )
            neutral = t.constant(
                expr.identity(store.combiner, buffer.dtype).value, buffer.dtype, lanes.count
            )
            value = self._wide(value, lanes.count)
            value = emit_horizontal(
                b, store.combiner, buffer.dtype, b.select(mask, value, neutral) if mask else value
            )
            mask = None
        if store.combiner and not summed:
            value = self._combine(store, self.load(target), value)
        value, align = self._wide(value, count), dtypes.itemsize(buffer.dtype)
        kind = t.memory_type(buffer.dtype, count)
        value = b.zext(value, kind) if buffer.dtype == "bool" else value
        self.loaded.pop(buffer, None)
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
        return None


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
