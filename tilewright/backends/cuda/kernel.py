"""One launch of a kernel, as a `__global__` function."""

from collections import Counter
from collections.abc import Generator, Sequence
from contextlib import contextmanager, nullcontext

from tilewright.backends.cuda import tensor_cores
from tilewright.backends.cuda.arithmetic import C_TYPES, arithmetic, constant, operation
from tilewright.backends.cuda.source import Source, bare
from tilewright.dialects import symbolic as sym
from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir import (
    Alloc,
    AllReduce,
    Apply,
    Barrier,
    Buffer,
    Const,
    Expr,
    For,
    If,
    Index,
    Kernel,
    Load,
    Stmt,
    Store,
    Test,
    expr,
    stmt,
)
from tilewright.dialects.tir.index_width import fits_32_bits
from tilewright.dialects.tir.stmt import WARP

_VECTOR_BYTES = 16


def _index_type(kernel: Kernel, launch: For) -> str:
    places = (step for step in stmt.host_steps(kernel.body) if step.stmt is launch)
    return "int" if all(fits_32_bits(launch, x.facts) == 0 for x in places) else "long long"


class _Emitter:
    def __init__(self, kernel: Kernel, launch: For) -> None:
        self.source, self.threads = Source(_index_type(kernel, launch)), launch.lanes
        self.names = {param: self.source.name(param.name) for param in kernel.params}
        self.fragments = tensor_cores.fragment_buffers(launch)
        self.in_thread_loop = False
        self.staged: dict[Load, str] = {}
        """In a vectorized loop, the local array's element that stands in for each vector access."""

    def element(self, access: Load) -> str:
        source, parts = self.source, [self.source.index(access.offset)]
        for index, extent, step in zip(
            access.indices, access.buffer.shape, sym.strides(access.buffer.shape), strict=True
        ):
            if isinstance(index, Expr):
                last = bare(source.index(extent - 1))
                clamped = f"tw_clamp({bare(self.value(index))}, {last})"
                parts.append(clamped if step == 1 else f"{clamped} * {source.index(step)}")
        offset = " + ".join(bare(part) for part in parts if part != "0") or "0"
        return f"{self.names[access.buffer]}[{offset}]"

    def load(self, node: Load) -> str:
        if node in self.staged:
            return self.staged[node]
        axes = zip(node.buffer.shape, node.indices, strict=True)
        filled = (extent - 1 for extent, index in axes if isinstance(index, Expr))
        condition = self.source.condition([*node.where, *filled])
        zero = constant(expr.const(0, node.dtype))
        if condition in ("true", "false"):
            return self.element(node) if condition == "true" else zero
        return f"({bare(condition)} ? {self.element(node)} : {zero})"

    def value(self, root: Expr) -> str:
        """An expression's C text. Parts that are long or used twice go into variables first."""
        nodes, done = list(expr.walk(root)), dict[Expr, str]()
        uses = Counter(child for node in nodes if isinstance(node, Apply) for child in node.args)
        for node in (node for node in nodes if node is root or uses[node]):
            match node:
                case Apply():
                    text = arithmetic(node, [done[arg] for arg in node.args])
                case Load():
                    text = self.load(node)
                case Test():
                    text = self.source.condition(node.conditions)
                case Index():
                    text = f"(long long){self.source.index(node.value)}"
                case _:
                    assert isinstance(node, Const)
                    text = constant(node)
            if (
                not isinstance(node, Const)
                and node is not root
                and (uses[node] > 1 or len(text) > 60)
            ):
                name = self.source.temporary("t")
                self.source.lines.append(f"const {C_TYPES[node.dtype]} {name} = {bare(text)};")
                text = name
            done[node] = text
        return done[root]

    def store(self, store: Store) -> None:
        value = self.value(store.value)
        target = self.staged.get(store.target) or self.element(store.target)
        if store.combiner == "add" and store.buffer.dtype in ("float32", "float64"):
            line = f"{target} += {bare(value)};"
        else:
            combined = (
                operation(store.combiner, store.buffer.dtype, [target, value])
                if store.combiner
                else value
            )
            line = f"{target} = {bare(combined)};"
        # Outside a thread loop all the threads get here, and one is enough.
        alone = self.in_thread_loop or store.buffer.scope == "local" or self.threads == 1
        self.source.lines.append(line if alone else f"if (threadIdx.x == 0) {line}")

    @contextmanager
    def counting(self, loop: For, first: str = "0", step: int = 1) -> Generator[str]:
        """Opens a C loop, or just declares its variable if each thread has one iteration."""
        source, name = self.source, self.source.name(loop.name)
        extent, kind = bare(source.index(loop.extent)), source.index_type
        if first != "0" and (loop.extent == step or loop.kind == "blocks"):
            source.lines.append(f"const {kind} {name} = {first};")
            scope = nullcontext()
        else:
            increment = f"++{name}" if step == 1 else f"{name} += {step}"
            head = f"for ({kind} {name} = {first}; {name} < {extent}; {increment})"
            scope = source.block(*["#pragma unroll"] * (loop.kind == "unrolled"), head)
        with scope, source.counter(loop.name, name, loop.extent):
            yield name

    def _whole_vector(self, access: Load, loop: For, active: Sequence[Dim]) -> list[Dim] | None:
        """If an access is one aligned 16-byte vector, the conditions that all its lanes share."""
        lanes, first, ranges = loop.lanes, {loop.name: 0}, self.source.ranges
        conditions = self.source.undecided([*access.where, *active])
        if access.children or access.buffer.scope == "local" or conditions is None:
            return None
        if (
            lanes * access.buffer.itemsize != _VECTOR_BYTES
            or sym.stride(access.offset, loop.name) != 1
        ):
            return None
        if sym.exact_quotient(sym.substitute(access.offset, first), lanes) is None:
            return None
        same = {loop.name: sym.var(loop.name)}  # Substituting it simplifies by the ranges.
        if loop.name in sym.variables(
            *(sym.substitute(c // lanes, same, ranges) for c in conditions)
        ):
            return None
        return [sym.substitute(c, first) for c in conditions]

    def _stage(self, access: Load, loop: For, conditions: Sequence[Dim], is_load: bool) -> str:
        """Declare the array that a vector goes through, and return the statement that moves it."""
        source, array = self.source, self.source.temporary("v")
        start = expr.substitute(Load(access.buffer, access.indices, ()), {loop.name: 0})
        assert isinstance(start, Load)
        condition, memory = source.condition(conditions), f"&{self.element(start)}"
        zeroed = " = {}" if is_load and condition != "true" else ""
        source.lines.append(f"__align__(16) {C_TYPES[access.dtype]} {array}[{loop.lanes}]{zeroed};")
        self.staged[access] = array
        move = f"tw_copy16({array}, {memory});" if is_load else f"tw_copy16({memory}, {array});"
        return {"true": move, "false": ""}.get(condition, f"if {condition} {move}")

    def vectorized(self, loop: For) -> None:
        source, written = self.source, stmt.writes(loop.body)
        source.ranges[loop.name] = loop.lanes
        active = [loop.extent - 1 - sym.var(loop.name)]
        stores = [x.target for x in loop.body if isinstance(x, Store) and not x.combiner]
        loads, after = stmt.reads(loop.body), list[str]()
        for access in (x for x in loads if x.buffer not in written):
            if (conditions := self._whole_vector(access, loop, active)) is not None:
                source.lines.append(self._stage(access, loop, conditions, is_load=True))
        if (
            self.in_thread_loop
            and len(loop.body) == 1
            and written.isdisjoint(x.buffer for x in loads)
        ):
            for access in stores:
                if (conditions := self._whole_vector(access, loop, active)) is not None:
                    after.append(self._stage(access, loop, conditions, is_load=False))
        with self.counting(For(loop.name, loop.lanes, "unrolled", ())) as lane:
            self.staged = {access: f"{array}[{lane}]" for access, array in self.staged.items()}
            self.statement(If(expr.test(active, source.ranges), loop.body))
        self.staged = {}
        source.lines.extend(after)

    def loop(self, loop: For) -> None:
        if loop.kind == "vectorized":
            return self.vectorized(loop)
        if loop.kind == "matrix":
            return tensor_cores.emit_instruction(self.source, loop, self.names, self.fragments)
        starts = {
            "blocks": ("blockIdx.x", 1),
            "threads": ("threadIdx.x", self.threads),
            "warps": (f"threadIdx.x / {WARP}", self.threads // WARP),
        }
        outside = self.in_thread_loop
        self.in_thread_loop |= loop.kind in ("threads", "warps")
        with self.counting(loop, *starts.get(loop.kind, ("0", 1))):
            self.body(loop.body)
        self.in_thread_loop = outside
        return None

    def alloc(self, buffer: Buffer) -> None:
        self.names[buffer] = name = self.source.name(buffer.name)
        if buffer in self.fragments:
            self.source.lines.append(tensor_cores.declaration(buffer, name))
        else:
            shared = "__shared__ __align__(32) " * (buffer.scope == "shared")
            self.source.lines.append(
                f"{shared}{C_TYPES[buffer.dtype]} {name}[{sym.maximum(buffer.size, 1)}];"
            )

    def branch(self, x: If) -> None:
        if (condition := bare(self.value(x.condition))) in ("true", "false"):
            self.body(x.then if condition == "true" else x.otherwise)
            return
        with self.source.block(f"if ({condition})"):
            self.body(x.then)
        if x.otherwise:
            with self.source.block("else"):
                self.body(x.otherwise)

    def all_reduce(self, x: AllReduce) -> None:
        kind, combined = C_TYPES[x.buffer.dtype], operation(x.combiner, x.buffer.dtype, ["a", "b"])
        combine = f"[]({kind} a, {kind} b) {{ return {bare(combined)}; }}"
        for n in range(sym.constant_term(x.buffer.size)):
            element = f"{self.names[x.buffer]}[{n}]"
            self.source.lines.append(
                f"{element} = tw_all_reduce<{self.threads}>({element}, {combine});"
            )

    def statement(self, x: Stmt) -> None:
        match x:
            case Store():
                self.store(x)
            case For():
                self.loop(x)
            case If():
                self.branch(x)
            case Alloc():
                self.alloc(x.buffer)
            case Barrier():
                self.source.lines.append("__syncthreads();")
            case AllReduce():
                self.all_reduce(x)
            case _:  # A prefetch is only a hint.
                pass

    def body(self, body: Sequence[Stmt]) -> None:
        for x in body:
            self.statement(x)


def emit_launch(kernel: Kernel, launch: For, symbol: str) -> str:
    emitter, written = _Emitter(kernel, launch), stmt.writes(launch.body)
    source = emitter.source
    parameters = [
        f"{'const ' * (p not in written)}{C_TYPES[p.dtype]}* __restrict__ {emitter.names[p]}"
        for p in kernel.params
    ]
    for dimension in kernel.symbols:
        name, given = source.name(dimension), source.name(f"{dimension} given")
        source.bind(dimension, name)
        source.lines.append(f"const {source.index_type} {name} = {given};")
        parameters.append(f"long long {given}")
    emitter.loop(launch)
    title = "".join(c if c.isascii() and c.isalnum() else "_" for c in kernel.name)
    # Requiring only one block on each multiprocessor lets a thread use more registers, not spill.
    head = [
        f"// {title}",
        f'extern "C" __global__ void __launch_bounds__({launch.lanes}, 1) {symbol}(',
    ]
    lines = [
        *head,
        ",\n".join(f"    {x}" for x in parameters) + ") {",
        *(f"  {x}" for x in source.lines if x),
        "}",
    ]
    return "\n".join(lines)
