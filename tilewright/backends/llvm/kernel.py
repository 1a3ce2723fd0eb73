"""A kernel's statements, as a function that every thread of a team runs."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import groupby

from llvmlite import ir

from tilewright.backends.llvm import types as t
from tilewright.backends.llvm.indices import Indices
from tilewright.backends.llvm.memory import MAX_VECTOR_BYTES, Lanes, Memory
from tilewright.backends.llvm.values import Values
from tilewright.backends.locals import plan_locals
from tilewright.dialects import symbolic as sym
from tilewright.dialects.tir import Barrier, Buffer, For, If, Kernel, Prefetch, Stmt, Store, stmt
from tilewright.errors import Error
from tilewright.runtime.native import abi
from tilewright.target import Target

KERNEL_TYPE = t.function_type(abi.Kernel)
_BARRIER_TYPE = t.function_type(abi.Barrier)


def _needs_team(x: Stmt) -> bool:
    return stmt.is_parallel([x]) or any(isinstance(inner, Barrier) for inner in stmt.walk([x]))


class _Emitter:
    def __init__(self, function: ir.Function, kernel: Kernel, target: Target) -> None:
        self.function = function
        *arguments, self.thread, self.threads, scratch, self.team = function.args
        b = t.builder_at(function.append_basic_block("entry"))
        self.indices = Indices(
            b, dict(zip(kernel.symbols, arguments[len(kernel.params) :], strict=True))
        )
        self.pointers: dict[Buffer, ir.Value] = dict(zip(kernel.params, arguments, strict=False))
        plan = plan_locals(kernel)
        for buffer, count in plan.stack.items():
            self.pointers[buffer] = t.stack_array(
                b, t.memory_type(buffer.dtype), count, buffer.name
            )
        for buffer, offset in plan.scratch.items():
            self.pointers[buffer] = t.element_pointer(b, scratch, self.indices.scalar(offset), t.I8)
        self.memory = Memory(self.indices, self.pointers, target)
        self.values = Values(self.memory)

    def region(self, name: str, body: Callable[[t.Builder], None]) -> tuple[ir.Block, t.Builder]:
        """Emit into new blocks. Returns the first, and a builder at the end of the last."""
        block = self.function.append_basic_block(name)
        self.memory.forget()
        with self.indices.nested(block) as b:
            body(b)
        self.memory.forget()
        return block, b

    def branch(
        self,
        condition: ir.Value,
        then: Callable[[], None],
        otherwise: Callable[[], None] = lambda: None,
    ) -> None:
        arms = [self.region("then", lambda _: then()), self.region("else", lambda _: otherwise())]
        b, after = self.indices.builder, self.function.append_basic_block("joined")
        b.cbranch(condition, arms[0][0], arms[1][0])
        for _, end in arms:
            end.branch(after)
        b.position_at_end(after)

    def loop(self, loop: For, first: ir.Value, end: ir.Value, as_team: bool) -> None:
        def body(inner: t.Builder) -> None:
            self.indices.bind(loop.name, inner.phi(t.I64, loop.name[1:]))
            self.body(loop.body, as_team)

        head, last = self.region("loop", body)
        b, after, counter = (
            self.indices.builder,
            self.function.append_basic_block("done"),
            head.instructions[0],
        )
        following = last.add(counter, t.int64(1), flags=("nuw", "nsw"))
        last.cbranch(last.icmp_signed("!=", following, end), head, after)
        counter.add_incoming(first, b.block)
        counter.add_incoming(following, last.block)
        b.cbranch(b.icmp_signed("<", first, end), head, after)
        b.position_at_end(after)

    def vectorized(self, loop: For) -> None:
        if loop.lanes * 8 > MAX_VECTOR_BYTES:
            raise Error(f"loop {loop.name} has more than {MAX_VECTOR_BYTES // 8} lanes; split it")
        extent = self.indices.fixed(loop.extent)
        active = () if extent == loop.lanes else (extent - 1 - sym.var(loop.name),)

        def run() -> None:
            self.values.lanes = Lanes(loop.name, loop.lanes, active)
            if len(loop.body) > 1:
                read = {load.buffer for load in stmt.reads(loop.body)}
                self.values.shared = {} if read.isdisjoint(stmt.writes(loop.body)) else None
            self.body(loop.body, as_team=False)
            self.values.lanes, self.values.shared = Lanes(), None

        # A value that all lanes share is loaded unmasked, which is safe only if a lane is active.
        if sym.nonnegative(extent - 1, self.indices.ranges):
            run()
        else:
            self.branch(self.indices.holds(extent - 1), run)

    def any_loop(self, loop: For, as_team: bool) -> None:
        indices = self.indices
        if loop.kind in ("blocks", "threads", "warps", "matrix"):
            raise Error(f"the {loop.kind} loop {loop.name} is a GPU's; use a cuda target")
        indices.ranges[loop.name] = extent = indices.fixed(loop.extent)
        if loop.kind == "vectorized":
            self.vectorized(loop)
        elif loop.kind == "unrolled":
            for indices.unrolled[loop.name] in range(sym.constant_term(extent)):
                self.body(loop.body, as_team)
            indices.unrolled.pop(loop.name, None)
        elif loop.kind == "parallel":
            b, count = indices.builder, indices.scalar(sym.maximum(extent, 0))
            cuts = (self.thread, b.add(self.thread, t.int64(1)))
            first, end = (b.udiv(b.mul(count, cut), self.threads) for cut in cuts)
            self.loop(loop, first, end, as_team=False)
        else:
            self.loop(loop, t.int64(0), indices.scalar(extent), as_team)
        del indices.ranges[loop.name]

    def statement(self, x: Stmt, as_team: bool) -> None:
        b = self.indices.builder
        match x:
            case Store():
                self.values.store(x)
            case For():
                self.any_loop(x, as_team)
            case If():
                self.branch(
                    self.values.value(x.condition),
                    lambda: self.body(x.then, as_team),
                    lambda: self.body(x.otherwise, as_team),
                )
            case Prefetch():
                address = self.indices.address(
                    self.pointers[x.buffer], x.buffer.dtype, self.indices.fixed(x.offset)
                )
                read, second_level, data = (ir.Constant(t.I32, n) for n in (0, 2, 1))
                t.intrinsic(b, "prefetch", address, read, second_level, data, result=t.VOID)
            case Barrier():
                if not as_team:
                    raise Error(
                        "a barrier inside a parallel loop would not be reached by every thread"
                    )
                b.call(b.load(self.team, typ=_BARRIER_TYPE.as_pointer()), [self.team])
                self.memory.forget()
            case _:
                pass

    def body(self, body: Sequence[Stmt], as_team: bool) -> None:
        """With `as_team` all threads get here, so only thread 0 runs the serial statements."""
        for shared, group in groupby(body, lambda x: not as_team or _needs_team(x)):
            if shared:
                for x in group:
                    self.statement(x, as_team)
            else:
                leader = self.indices.builder.icmp_signed("==", self.thread, t.int64(0))
                self.branch(leader, lambda rest=list(group): self.body(rest, as_team=False))

    def kernel(self, kernel: Kernel) -> None:
        """Skips the body if the results are empty: a loop over shape (10**12, 0) takes too long."""
        written = stmt.writes(kernel.body)
        filled = sym.total(
            reduce(sym.minimum, param.shape, 1) for param in kernel.params if param in written
        )
        run = partial(self.body, kernel.body, as_team=any(map(_needs_team, kernel.body)))
        if sym.nonnegative(filled - 1):
            run()
        else:
            self.branch(self.indices.holds(filled - 1), run)


def emit_kernel(module: ir.Module, kernel: Kernel, symbol: str, target: Target) -> ir.Function:
    """The function `symbol` unpacks its arguments for one that has them as typed parameters."""
    kinds = [*[t.POINTER] * len(kernel.params), *[t.I64] * len(kernel.symbols)]
    name = "".join(c if c.isascii() and c.isalnum() else "_" for c in kernel.name)
    inner = ir.Function(
        module, ir.FunctionType(t.VOID, [*kinds, *KERNEL_TYPE.args[1:]]), f"{symbol}_{name}"
    )
    inner.linkage = "internal"
    inner.attributes.add("noinline")
    # With a barrier, threads read what others wrote, so written buffers must not be `noalias`.
    meets = any(isinstance(x, Barrier) for x in stmt.walk(kernel.body))
    shared = stmt.writes(kernel.body) if meets else set[Buffer]()
    for argument, param in zip(inner.args, kernel.params, strict=False):
        argument.name = param.name
        if param not in shared:
            argument.add_attribute("noalias")
    inner.args[-2].add_attribute("noalias")
    emitter = _Emitter(inner, kernel, target)
    emitter.kernel(kernel)
    emitter.indices.builder.ret_void()

    outer = ir.Function(module, KERNEL_TYPE, symbol)
    b = t.builder_at(outer.append_basic_block("entry"))
    packed, *rest = outer.args
    b.call(
        inner,
        [
            *(b.load(t.element_pointer(b, packed, n), typ=kind) for n, kind in enumerate(kinds)),
            *rest,
        ],
    )
    b.ret_void()
    return outer
