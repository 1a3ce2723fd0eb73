"""Expressions and stores, as scalars or across the lanes of a vectorized loop.

A value stays a scalar until it is combined with one that differs from lane to lane.
"""

from collections.abc import Sequence
from functools import reduce

from llvmlite import ir

from tilewright.backends.llvm import dot_products
from tilewright.backends.llvm import types as t
from tilewright.backends.llvm.approximations import expand
from tilewright.backends.llvm.arithmetic import emit_arithmetic, emit_horizontal
from tilewright.backends.llvm.memory import Lanes, Memory
from tilewright.dialects import symbolic as sym
from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir import Apply, Const, Expr, Index, Load, Store, Test, expr
from tilewright.errors import Error


class Values:
    def __init__(self, memory: Memory) -> None:
        self.memory, self.indices, self.target = memory, memory.indices, memory.target
        self.lanes = Lanes()
        self.shared: dict[Expr, ir.Value] | None = None
        """Unless None, the values that one store computed, which the next store may reuse."""

    def _undecided(self, conditions: Sequence[Dim]) -> tuple[Dim, ...] | None:
        return expr.undecided([self.indices.fixed(c) for c in conditions], self.indices.ranges)

    def value(self, root: Expr) -> ir.Value:
        done: dict[Expr, ir.Value] = {} if self.shared is None else self.shared
        for node in expr.walk(root := expand(root, self.target.converts_float16)):
            match node:
                case _ if node in done:
                    pass
                case Apply():
                    done[node] = emit_arithmetic(
                        self.indices.builder,
                        node,
                        self.memory.alike([done[x] for x in node.args]),
                        self.target,
                    )
                case Const():
                    done[node] = t.constant(node.value, node.dtype)
                case Load():
                    done[node] = self.load(node)
                case Test():
                    left = self._undecided(node.conditions)
                    done[node] = (
                        self.memory.all(left, self.lanes)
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
                x, last, zero, scale = self.memory.alike(
                    [self.value(index), *map(self.indices.scalar, (extent - 1, 0, step))]
                )
                parts.append(
                    b.mul(t.intrinsic(b, "smax", t.intrinsic(b, "smin", x, last), zero), scale)
                )
        return reduce(lambda x, y: b.add(*self.memory.alike([x, y])), parts) if parts else None

    def load(self, node: Load) -> ir.Value:
        if (where := self._undecided(node.where)) is None:
            return t.constant(0, node.dtype)
        if node.children:
            axes = zip(node.buffer.shape, node.indices, strict=True)
            filled = [n - 1 for n, i in axes if isinstance(i, Expr) and not sym.nonnegative(n - 1)]
            offset, computed = self.indices.fixed(node.offset), self._computed(node)
            raw = self.memory.read(node.buffer, offset, [*where, *filled], computed, self.lanes)
        else:
            raw = self.memory.load(node, where, self.lanes)
        if node.dtype == "bool":
            return self.indices.builder.trunc(raw, t.value_type("bool", t.lanes_of(raw)))
        return raw

    def _combine(self, store: Store, old: ir.Value, new: ir.Value) -> ir.Value:
        b, (old, new) = self.indices.builder, self.memory.alike([old, new])
        if store.combiner == "maxnum":  # `old` is never NaN, so a plain comparison is enough.
            return b.select(b.fcmp_ordered(">", new, old), new, old)
        node = Apply(store.combiner or "", store.buffer.dtype, (store.target, store.value))
        return emit_arithmetic(b, node, [old, new], self.target)

    def _dot_product(self, store: Store) -> ir.Value | None:
        """The store's new sums, if one of the target's dot-product instructions computes them."""
        count = self.lanes.count
        if count < 4 or count & count - 1 or self.lanes.active:
            return None
        if not (found := dot_products.match(store, self.lanes.name, self.target)):
            return None
        words = self.memory.wide(self.memory.whole(found.a, t.I32, self.lanes), count)
        kind = t.value_type("int8", count * found.instruction.terms)
        weights = self.memory.whole(found.b, kind, self.lanes)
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
        pointer, count = self.memory.locate(
            buffer, self.indices.fixed(target.offset), self._computed(target), lanes
        )
        mask = self.memory.all(lanes.active, lanes) if lanes.active else None
        if lanes.count and not count:
            if store.combiner is None:
                raise Error(
                    f"every lane of loop {lanes.name} writes the same element of '{buffer.name}'"
                )
            neutral = t.constant(
                expr.identity(store.combiner, buffer.dtype).value, buffer.dtype, lanes.count
            )
            value = self.memory.wide(value, lanes.count)
            value = emit_horizontal(
                b, store.combiner, buffer.dtype, b.select(mask, value, neutral) if mask else value
            )
            mask = None
        if store.combiner and not summed:
            value = self._combine(store, self.load(target), value)
        return self.memory.write(buffer, pointer, self.memory.wide(value, count), mask, lanes)
