"""A kernel's statements, as a function that every thread of a team runs."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import groupby

from tilewright.backends.llvm import types as t
from tilewright.backends.llvm.builder import Block, Builder, Function, Module, phi
from tilewright.backends.llvm.indices import Indices
from tilewright.backends.llvm.memory import MAX_VECTOR_BYTES, Lanes, Memory
from tilewright.backends.llvm.types import Value
from tilewright.backends.llvm.values import Values
from tilewright.backends.locals import plan_locals
from tilewright.dialects import symbolic as sym
from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir import (
    Alloc,
    Barrier,
    Buffer,
    For,
    If,
    Kernel,
    Prefetch,
    Stmt,
    Store,
    Test,
    stmt,
)
from tilewright.errors import Error
from tilewright.target import Target

# What a kernel takes after its own arguments, as `Kernel` in runtime/native/abi.h has it.
_TEAM = (("thread", t.I64), ("threads", t.I64), ("scratch", t.POINTER), ("team", t.POINTER))


def _needs_team(x: Stmt) -> bool:
    return stmt.is_parallel([x]) or any(isinstance(inner, Barrier) for inner in stmt.walk([x]))


def _nothing() -> None:
    pass


class _Emitter:
    def __init__(self, function: Function, kernel: Kernel, target: Target) -> None:
        self.function = function
        # With a barrier, threads read what others wrote, so written buffers must not be `noalias`.
        meets = any(isinstance(x, Barrier) for x in stmt.walk(kernel.body))
        shared = stmt.writes(kernel.body) if meets else set[Buffer]()
        self.pointers = {
            x: function.param(t.POINTER, x.name, "" if x in shared else "noalias")
            for x in kernel.params
        }
        symbols = {name: function.param(t.I64, "dim") for name in kernel.symbols}
        self.thread, self.threads, scratch, self.team = (
            function.param(kind, name, "noalias" * (name == "scratch")) for name, kind in _TEAM
        )
        b = Builder(function, function.block("entry"))
        self.indices = Indices(b, symbols)
        plan = plan_locals(kernel)
        for buffer, count in plan.stack.items():
            self.pointers[buffer] = b.stack_array(t.memory_type(buffer.dtype), count, buffer.name)
        for buffer, offset in plan.scratch.items():
            self.pointers[buffer] = b.element_pointer(scratch, self.indices.scalar(offset), t.I8)
        self.memory = Memory(self.indices, self.pointers, target)
        self.values = Values(self.memory)

    def region(
        self, name: str, body: Callable[[], None], facts: Sequence[Dim] = ()
    ) -> tuple[Block, Builder]:
        """Emit into new blocks. Returns the first, and a builder at the end of the last."""
        self.memory.settle()
        block = self.function.block(name)
        with self.indices.nested(block, facts) as b:
            body()
            self.memory.settle()
        return block, b

    def branch(
        self,
        condition: Value,
        then: Callable[[], None],
        otherwise: Callable[[], None] = _nothing,
        facts: Sequence[Dim] = (),
    ) -> None:
        """`facts` are at least 0 wherever the condition holds."""
        arms = [self.region("then", then, facts), self.region("else", otherwise)]
        b, after = self.indices.builder, self.function.block("joined")
        b.branch(condition, arms[0][0], arms[1][0])
        for _, end in arms:
            end.jump(after)
        b.block = after

    def provided(self, condition: Dim, body: Callable[[], None]) -> None:
        """Emits code that runs only if `condition >= 0`."""
        if self.indices.undecided([condition]) == ():
            body()
        else:
            self.branch(self.indices.holds(condition), body, facts=[condition])

    def scope(self, body: Sequence[Stmt], as_team: bool) -> None:
        """The whole body of a loop or a branch, with which its local buffers end."""
        self.body(body, as_team)
        for x in body:
            if type(x) is Alloc:
                self.memory.end(x.buffer)

    def loop(self, loop: For, first: Value, end: Value, as_team: bool) -> None:
        counter = Value(t.I64, self.function.fresh(loop.name[1:]))

        def body() -> None:
            self.indices.bind(loop.name, counter)
            self.scope(loop.body, as_team)

        head, last = self.region("loop", body)
        b, after = self.indices.builder, self.function.block("done")
        following = last.binary("add nuw nsw", counter, t.int64(1))
        last.branch(last.compare("icmp ne", following, end), head, after)
        head.lines.insert(0, f"{counter.name} = {phi((first, b.block), (following, last.block))}")
        b.branch(b.compare("icmp slt", first, end), head, after)
        b.block = after

    def vectorized(self, loop: For, extent: Dim) -> None:
        if loop.lanes * 8 > MAX_VECTOR_BYTES:
            raise Error(f"loop {loop.name} has more than {MAX_VECTOR_BYTES // 8} lanes; split it")
        active = () if extent == loop.lanes else (extent - 1 - sym.var(loop.name),)
        self.values.lanes = Lanes(loop.name, loop.lanes, active)
        if len(loop.body) > 1:
            read = {load.buffer for load in stmt.reads(loop.body)}
            self.values.shared = {} if read.isdisjoint(stmt.writes(loop.body)) else None
        self.body(loop.body, as_team=False)
        self.values.lanes, self.values.shared = Lanes(), None

    def unrolled(self, loop: For, extent: Dim, as_team: bool) -> None:
        def turns() -> None:
            for self.indices.unrolled[loop.name] in range(sym.constant_term(extent)):
                self.scope(loop.body, as_team)
            self.indices.unrolled.pop(loop.name, None)

        # Test once whether a vector inside has an active lane, so that all turns are one block.
        match loop.body:
            case (For(kind="vectorized", extent=lanes),) if loop.name not in sym.variables(lanes):
                self.provided(self.indices.fixed(lanes) - 1, turns)
            case _:
                turns()

    def any_loop(self, loop: For, as_team: bool) -> None:
        indices = self.indices
        indices.ranges[loop.name] = extent = indices.fixed(loop.extent)
        if loop.kind == "vectorized" and extent == loop.lanes:
            self.vectorized(loop, extent)
        elif loop.kind == "vectorized":
            # A value that all lanes share is loaded unmasked, which is safe only if one is active.
            self.provided(extent - 1, partial(self.vectorized, loop, extent))
        elif loop.kind == "unrolled":
            self.unrolled(loop, extent, as_team)
        elif loop.kind == "parallel":
            b, count = indices.builder, indices.scalar(sym.maximum(extent, 0))
            cuts = (self.thread, b.binary("add", self.thread, t.int64(1)))
            first, end = (b.binary("udiv", b.binary("mul", count, x), self.threads) for x in cuts)
            self.loop(loop, first, end, as_team=False)
        elif loop.kind == "serial":
            self.loop(loop, t.int64(0), indices.scalar(extent), as_team)
        else:
            raise Error(f"the {loop.kind} loop {loop.name} is a GPU's; use a cuda target")
        del indices.ranges[loop.name]

    def statement(self, x: Stmt, as_team: bool) -> None:
        b = self.indices.builder
        match x:
            case Store():
                self.values.store(x)
            case For():
                self.any_loop(x, as_team)
            case If():
                tests = x.condition.conditions if isinstance(x.condition, Test) else ()
                then, otherwise = (partial(self.scope, arm, as_team) for arm in stmt.bodies(x))
                facts = [*map(self.indices.fixed, tests)]
                self.branch(self.values.value(x.condition), then, otherwise, facts)
            case Prefetch():
                base, kind = self.pointers[x.buffer], t.memory_type(x.buffer.dtype)
                address = self.indices.address(base, kind, *self.indices.parts(x.offset))
                read, second_level, data = map(t.int32, (0, 2, 1))
                b.intrinsic("prefetch", address, read, second_level, data, result=t.VOID)
            case Barrier():
                if not as_team:
                    raise Error(
                        "a barrier inside a parallel loop would not be reached by every thread"
                    )
                self.memory.settle()
                b.call(b.load(t.POINTER, self.team), t.VOID, self.team)
            case _:
                pass

    def body(self, body: Sequence[Stmt], as_team: bool) -> None:
        """With `as_team` all threads get here, so only thread 0 runs the serial statements."""
        groups = groupby(body, _needs_team) if as_team else [(True, body)]
        for by_all, group in groups:
            if by_all:
                for x in group:
                    self.statement(x, as_team)
            else:
                leader = self.indices.builder.compare("icmp eq", self.thread, t.int64(0))
                self.branch(leader, partial(self.body, list(group), as_team=False))

    def kernel(self, kernel: Kernel) -> None:
        """Skips the body if the results are empty: a loop over shape (10**12, 0) takes too long."""
        written = stmt.writes(kernel.body)
        filled = sym.total(
            reduce(sym.minimum, param.shape, 1) for param in kernel.params if param in written
        )
        as_team = any(map(_needs_team, kernel.body))
        self.provided(filled - 1, partial(self.scope, kernel.body, as_team))
        self.indices.builder.effect("ret void")


def emit_kernel(module: Module, kernel: Kernel, symbol: str, target: Target) -> None:
    """The function `symbol` unpacks its arguments for one that has them as typed parameters."""
    attributes = f'nounwind "tune-cpu"="{target.cpu}" "no-builtins"'
    inner = Function(module, f"{symbol}_{t.identifier(kernel.name)}", t.VOID)
    _Emitter(inner, kernel, target).kernel(kernel)
    callee = inner.finish(f"noinline {attributes}", linkage="internal")

    outer = Function(module, symbol, t.VOID)
    packed, *team = (outer.param(kind, name) for name, kind in (("args", t.POINTER), *_TEAM))
    b = Builder(outer, outer.block("entry"))
    kinds = [*[t.POINTER] * len(kernel.params), *[t.I64] * len(kernel.symbols)]
    arguments = [b.load(kind, b.element_pointer(packed, n)) for n, kind in enumerate(kinds)]
    b.call(callee, t.VOID, *arguments, *team)
    b.effect("ret void")
    outer.finish(f"noinline optnone {attributes}")  # It is too simple to be worth LLVM's time.
