"""Turns the operations in a `tir.func` into a `Kernel` tree, and a tree into operations."""

from collections.abc import Iterable, Sequence

from xdsl import ir
from xdsl.dialects import builtin
from xdsl.ir import Operation, Region, SSAValue
from xdsl.utils.exceptions import VerifyException

from tilewright.dialects import symbolic as sym
from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir import expr, ops
from tilewright.dialects.tir.builder import Names
from tilewright.dialects.tir.expr import Apply, Buffer, Const, Expr, Index, Load, Subscript, Test
from tilewright.dialects.tir.stmt import (
    Alloc,
    AllReduce,
    Arrive,
    Axis,
    Barrier,
    Block,
    For,
    If,
    Kernel,
    Prefetch,
    Stmt,
    Store,
    Wait,
    values,
)


def _type_of(buffer: Buffer) -> ops.BufferType:
    return ops.BufferType(ops.BufferLayout(buffer.shape, buffer.dtype, buffer.scope))


class _Writer:
    def __init__(self) -> None:
        self.buffers: dict[Buffer, SSAValue] = {}

    def declare(self, buffer: Buffer, value: SSAValue) -> None:
        self.buffers[buffer] = value
        value.name_hint = buffer.name

    def block(self, body: Sequence[Stmt], params: Sequence[Buffer] = ()) -> ir.Block:
        block = ir.Block(arg_types=map(_type_of, params))
        for param, argument in zip(params, block.args, strict=True):
            self.declare(param, argument)
        for stmt in body:
            done: dict[Expr, SSAValue] = {}
            for node in expr.walk(*values(stmt)):
                if (op := self.value(node, done)) is None:
                    done[node] = done[node.children[0]]
                else:
                    block.add_op(op)
                    done[node] = op.results[0]
            block.add_op(self.statement(stmt, done))
        return block

    def value(self, node: Expr, done: dict[Expr, SSAValue]) -> Operation | None:
        from tilewright.dialects.tir import arithmetic  # Slow to import, and often not needed.

        match node:
            case Const():
                return arithmetic.write_constant(node)
            case Index():
                return ops.IndexOp.make(result_types=[builtin.i64], value=node.value)
            case Test():
                return ops.TestOp.make(result_types=[builtin.i1], conditions=node.conditions)
            case Load():
                subscripts = [done[i] if isinstance(i, Expr) else i for i in node.indices]
                result = [ops.VALUE_TYPES[node.dtype]]
                return ops.LoadOp.at(
                    [self.buffers[node.buffer]], subscripts, result, where=node.where
                )
            case _:
                assert isinstance(node, Apply)
                return arithmetic.write_arithmetic(node, [done[arg] for arg in node.args])

    def statement(self, stmt: Stmt, done: dict[Expr, SSAValue]) -> Operation:
        match stmt:
            case Store():
                subscripts = [done[i] if isinstance(i, Expr) else i for i in stmt.indices]
                operands = [self.buffers[stmt.buffer], done[stmt.value]]
                return ops.StoreOp.at(operands, subscripts, combiner=stmt.combiner or "")
            case Block():
                axes = sorted(stmt.axes, key=lambda axis: axis.reduce)
                return ops.BlockOp.make(
                    regions=[Region(self.block([stmt.store]))],
                    label=stmt.name,
                    axes=[axis.var for axis in axes],
                    extents=[axis.extent for axis in axes],
                    spatial=len(stmt.spatial),
                )
            case For():
                body = self.block(stmt.body)
                return ops.ForOp.over(stmt.name, stmt.extent, stmt.kind, body, stmt.lanes)
            case If():
                branches = [Region(self.block(stmt.then)), Region(self.block(stmt.otherwise))]
                return ops.IfOp.make([done[stmt.condition]], (), branches)
            case Alloc():
                op = ops.AllocOp.make((), [_type_of(stmt.buffer)], in_memory=int(stmt.in_memory))
                self.declare(stmt.buffer, op.buffer)
                return op
            case Prefetch():
                return ops.PrefetchOp.make(
                    [self.buffers[stmt.buffer]], offset=stmt.offset, level=stmt.level
                )
            case AllReduce():
                return ops.AllReduceOp.make([self.buffers[stmt.buffer]], combiner=stmt.combiner)
            case Arrive():
                buffers = [self.buffers[stmt.counters], self.buffers[stmt.last]]
                return ops.ArriveOp.make(buffers, index=stmt.index, count=stmt.count)
            case Wait():
                return ops.WaitOp.make(pending=stmt.pending)
            case Barrier():
                return ops.BarrierOp.make()


def write_operations(kernel: Kernel) -> ir.Block:
    """The kernel's body, with an argument for each parameter.

    Each statement comes directly after the operations that compute its values, and shares none
    of them with another statement.
    """
    return _Writer().block(kernel.body, kernel.params)


class _Reader:
    def __init__(self) -> None:
        self.names = Names()
        self.buffers: dict[SSAValue, Buffer] = {}
        self.values: dict[SSAValue, Expr] = {}

    def declare(self, value: SSAValue) -> Buffer:
        if not isinstance(value.type, ops.BufferType):
            raise VerifyException(f"a kernel's parameters are buffers, not {value.type}")
        shape, dtype, scope = value.type.data
        name = self.names.fresh(value.name_hint or "buffer")
        self.buffers[value] = buffer = Buffer(name, dtype, shape, scope)
        return buffer

    def subscripts(self, subscripts: Sequence[Dim | SSAValue]) -> tuple[Subscript, ...]:
        return tuple(
            expr.cast(self.values[s], "int64") if isinstance(s, SSAValue) else s for s in subscripts
        )

    def body(self, operations: Iterable[Operation]) -> tuple[Stmt, ...]:
        return tuple(stmt for op in operations if (stmt := self.operation(op)) is not None)

    def operation(self, op: Operation) -> Stmt | None:
        if not all(x in self.values or x in self.buffers for x in op.operands):
            raise VerifyException(f"{op.name} uses a value before its definition")
        match op:
            case ops.StoreOp():
                buffer = self.buffers[op.buffer]
                value = expr.cast(self.values[op.value], buffer.dtype)
                return Store(
                    buffer, self.subscripts(op.subscripts), value, op.combiner.data or None
                )
            case ops.BlockOp():
                return self.block(op)
            case ops.ForOp():
                o, body = op.options, self.body(op.body.ops)
                return For(str(o["variable"]), o["extent"], o["kind"], body, o["lanes"])
            case ops.IfOp():
                return If(self.values[op.condition], *(self.body(x.ops) for x in op.regions))
            case ops.AllocOp():
                return Alloc(self.declare(op.buffer), op.in_memory.data != 0)
            case ops.PrefetchOp():
                return Prefetch(
                    self.buffers[op.buffer], op.offset.data, sym.constant_term(op.level.data)
                )
            case ops.AllReduceOp():
                return AllReduce(self.buffers[op.buffer], op.combiner.data)
            case ops.ArriveOp():
                counters, last = self.buffers[op.counters], self.buffers[op.last]
                return Arrive(counters, op.index.data, op.count.data, last)
            case ops.WaitOp():
                return Wait(op.options["pending"])
            case ops.BarrierOp():
                return Barrier()
            case ops.LoadOp():
                value = Load(self.buffers[op.buffer], self.subscripts(op.subscripts), op.where.data)
            case ops.IndexOp():
                value = expr.index(op.value.data)
            case ops.TestOp():
                value = Test(op.conditions.data)
            case _:
                from tilewright.dialects.tir import arithmetic

                value = arithmetic.read_arithmetic(
                    op, [self.values[x] for x in op.operands if x in self.values]
                )
        self.values[op.results[0]] = value
        return None

    def block(self, op: ops.BlockOp) -> Block:
        body = self.body(op.body.ops)
        if len(body) != 1 or not isinstance(body[0], Store):
            raise VerifyException(f"block '{op.label.data}' must have exactly one store")
        pairs, spatial = zip(op.axes.data, op.extents.data, strict=True), op.options["spatial"]
        axes = (Axis(str(axis), extent, n >= spatial) for n, (axis, extent) in enumerate(pairs))
        return Block(op.label.data, tuple(axes), body[0])


def read_operations(name: str, buffers: Iterable[SSAValue], body: Iterable[Operation]) -> Kernel:
    """Some operations as a kernel. `buffers`, which they use but do not define, are its params."""
    reader = _Reader()
    params = tuple(map(reader.declare, buffers))
    return Kernel(name, params, reader.body(body))
