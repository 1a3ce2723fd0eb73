"""One launch of a kernel, as a `__global__` function."""

from collections import Counter
from collections.abc import Generator, Sequence
from contextlib import contextmanager, nullcontext

from tilewright.backends.cuda.arithmetic import C_TYPES, arithmetic, constant, operation
from tilewright.backends.cuda.fragments import Fragments, Nest
from tilewright.backends.cuda.products import emit_product
from tilewright.backends.cuda.source import Source, bare
from tilewright.backends.cuda.swizzle import swizzled
from tilewright.backends.shared_memory import dynamic_offsets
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
    Wait,
    expr,
    stmt,
)
from tilewright.dialects.tir.index_width import fits_32_bits
from tilewright.dialects.tir.stmt import WARP
from tilewright.target import Target

_VECTOR_BYTES = 16
# The sizes that an asynchronous copy can have.
_ASYNC_BYTES = (4, 8, 16)
# A thread's turns of a `threads` loop are unrolled up to this count. Their addresses then differ by
# constants, and need no registers of their own.
_UNROLLED_TURNS = 8


def _index_type(kernel: Kernel, launch: For) -> str:
    places = (step for step in stmt.host_steps(kernel.body) if step.stmt is launch)
    return "int" if all(fits_32_bits(launch, x.facts) == 0 for x in places) else "long long"


def _is_atomic(store: Store) -> bool:
    """Threads may meet at an index from data, and the extreme of their values has no order."""
    is_extreme = store.combiner in ("max", "min") and store.buffer.dtype == "int64"
    return is_extreme and bool(store.target.children) and store.buffer.scope == "global"


def _first(access: Load, loop: For) -> Load:
    """The element of a vectorized loop's first lane."""
    start = expr.substitute(Load(access.buffer, access.indices, ()), {loop.name: 0})
    assert isinstance(start, Load)
    return start


def _by_turns(loop: For, threads: int) -> For:
    """A `threads` loop as an unrolled loop around one in which each thread has a single turn."""
    name = f"{loop.name}.turn"
    body = stmt.rename(loop.body, {}, {loop.name: sym.var(name) * threads + sym.var(loop.name)})
    return For(
        name, loop.extent // threads, "unrolled", (For(loop.name, threads, "threads", body),)
    )


class _Emitter:
    def __init__(self, kernel: Kernel, launch: For, target: Target) -> None:
        self.target = target
        self.source, self.threads = Source(_index_type(kernel, launch)), launch.lanes
        self.names = {param: self.source.name(param.name) for param in kernel.params}
        self.fragments, self.offsets = Fragments(self, launch), dynamic_offsets(launch)
        self.in_thread_loop = self.is_async = False
        self.staged: dict[Load, str] = {}
        """In a vectorized loop, the local array's element that stands in for each vector access."""

    def element(self, access: Load) -> str:
        if access.buffer.scope == "swizzled":
            return f"{self.names[access.buffer]}[{swizzled(self.source, access)}]"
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

    def _copies_async(self, store: Store, lanes: int) -> bool:
        source = store.value
        if not (self.is_async and isinstance(source, Load)) or source.children or store.combiner:
            return False
        moves = source.buffer.scope in ("global", "constant") and store.buffer.scope in expr.SHARED
        return moves and lanes * source.buffer.itemsize in _ASYNC_BYTES

    def _copy_async(self, target: Load, source: Load, lanes: int, where: Sequence[Dim]) -> str:
        places = f"&{self.element(target)}, &{self.element(source)}"
        size, condition = lanes * source.buffer.itemsize, bare(self.source.condition(where))
        return f"tw_copy_async<{size}>({places}, {condition});"

    def store(self, store: Store) -> None:
        if self.in_thread_loop and not self.staged and self._copies_async(store, 1):
            (load,) = stmt.reads([store])
            self.source.lines.append(self._copy_async(store.target, load, 1, load.where))
            return
        value = self.value(store.value)
        target = self.staged.get(store.target) or self.element(store.target)
        if self.in_thread_loop and _is_atomic(store):
            line = f"atomic{str(store.combiner).title()}(&{target}, {bare(value)});"
        elif store.combiner == "add" and store.buffer.dtype in ("float32", "float64"):
            line = f"{target} += {bare(value)};"
        else:
            combined = (
                operation(store.combiner, store.buffer.dtype, [target, value])
                if store.combiner
                else value
            )
            line = f"{target} = {bare(combined)};"
        # An empty axis has no element to clamp an index to.
        axes = zip(store.buffer.shape, store.target.indices, strict=True)
        filled = self.source.condition([n - 1 for n, index in axes if isinstance(index, Expr)])
        line = line if filled == "true" else f"if ({bare(filled)}) {line}"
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
            scope = source.block(*["#pragma unroll"] * (loop.kind in ("unrolled", "async")), head)
        with scope, source.counter(loop.name, name, loop.extent):
            yield name

    def _whole_vector(self, access: Load, loop: For, active: Sequence[Dim]) -> list[Dim] | None:
        """If an access is one aligned vector, the conditions that all its lanes share."""
        lanes, first, ranges = loop.lanes, {loop.name: 0}, self.source.ranges
        conditions = self.source.undecided([*access.where, *active])
        if access.children or access.buffer.scope == "local" or conditions is None:
            return None
        size = lanes * access.buffer.itemsize
        if lanes == 1 or _VECTOR_BYTES % size or sym.stride(access.offset, loop.name) != 1:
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
        condition, memory = source.condition(conditions), f"&{self.element(_first(access, loop))}"
        zeroed = " = {}" if is_load and condition != "true" else ""
        source.lines.append(f"__align__(16) {C_TYPES[access.dtype]} {array}[{loop.lanes}]{zeroed};")
        self.staged[access] = array
        places = f"{array}, {memory}" if is_load else f"{memory}, {array}"
        move = f"tw_copy<{loop.lanes * access.buffer.itemsize}>({places});"
        return {"true": move, "false": ""}.get(condition, f"if {condition} {move}")

    def _async_vector(self, loop: For, active: Sequence[Dim]) -> str | None:
        """The one statement for a loop that just copies a vector to shared memory, if it is one."""
        match loop.body:
            case (Store(value=Load() as load) as store,) if self._copies_async(store, loop.lanes):
                where = self._whole_vector(load, loop, ())
                needed = self._whole_vector(store.target, loop, active)
                if where is not None and needed == [] and self.in_thread_loop:
                    places = _first(store.target, loop), _first(load, loop)
                    return self._copy_async(*places, loop.lanes, where)
                return None
            case _:
                return None

    def vectorized(self, loop: For) -> None:
        source, written = self.source, stmt.writes(loop.body)
        source.ranges[loop.name] = loop.lanes
        active = [loop.extent - 1 - sym.var(loop.name)]
        if copy := self._async_vector(loop, active):
            source.lines.append(copy)
            del source.ranges[loop.name]
            return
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

    def matrix(self, loop: For) -> None:
        outside, self.in_thread_loop = self.in_thread_loop, True
        # Each thread reads what others of its warp wrote, and no pass puts a barrier between them.
        is_shared = any(x.scope in expr.SHARED for x in stmt.writes(loop.body))
        self.source.lines.extend(["__syncwarp();"] * is_shared)
        with self.source.block(""):
            if len((nest := Nest.of(loop)).axes) == 3:
                emit_product(self.fragments, nest, self.target)
            else:
                self.fragments.each_element(nest)
        self.source.lines.extend(["__syncwarp();"] * is_shared)
        self.in_thread_loop = outside

    def asynchronous(self, loop: For) -> None:
        outside, self.is_async = self.is_async, True
        with self.counting(loop):
            self.body(loop.body)
            self.source.lines.append("tw_commit_copies();")
        self.is_async = outside

    def loop(self, loop: For) -> None:
        if loop.kind == "vectorized":
            return self.vectorized(loop)
        if loop.kind == "matrix":
            return self.matrix(loop)
        if loop.kind == "async":
            return self.asynchronous(loop)
        turns = sym.exact_quotient(loop.extent, self.threads) if loop.kind == "threads" else None
        if turns in range(2, _UNROLLED_TURNS + 1):
            return self.loop(_by_turns(loop, self.threads))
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
        buffer = self.fragments.registers.get(buffer, buffer)
        self.names[buffer] = name = self.source.name(buffer.name)
        kind, shared = C_TYPES[buffer.dtype], buffer.scope in expr.SHARED
        if buffer in self.offsets:
            line = f"{kind}* const {name} = ({kind}*)(tw_shared + {self.offsets[buffer]});"
        else:
            line = f"{kind} {name}[{sym.maximum(buffer.size, 1)}];"
            line = f"__shared__ __align__(16) {line}" if shared else line
        self.source.lines.append(line)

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
            case Wait():
                self.source.lines.extend([f"tw_wait_copies<{x.pending}>();", "__syncthreads();"])
            case stmt.Arrive():
                counter, count = self.element(Load(x.counters, (x.index,), ())), x.count
                arrival = f"tw_arrive(&{counter}, {bare(self.source.index(count))})"
                self.source.lines.append(f"{self.names[x.last]}[0] = {arrival};")
            case Barrier():
                self.source.lines.append("__syncthreads();")
            case AllReduce():
                self.all_reduce(x)
            case _:  # A prefetch is only a hint.
                pass

    def body(self, body: Sequence[Stmt]) -> None:
        for x in body:
            self.statement(x)


def works_on_tiles(kernel: Kernel) -> bool:
    """Whether its code needs `tiles.cuh`."""
    return any(
        isinstance(x, Wait)
        or (isinstance(x, For) and x.kind in ("matrix", "async"))
        or (isinstance(x, Alloc) and x.buffer.scope == "swizzled")
        for x in stmt.walk(kernel.body)
    )


def emit_launch(kernel: Kernel, launch: For, symbol: str, target: Target) -> str:
    emitter, written = _Emitter(kernel, launch, target), stmt.writes(launch.body)
    source = emitter.source
    # `__restrict__` promises that no other thread changes the memory, which lets the compiler move
    # an access across a barrier or a fence. So it is only for what the launch does not write.
    parameters = [
        f"{C_TYPES[p.dtype]}* {emitter.names[p]}"
        if p in written
        else f"const {C_TYPES[p.dtype]}* __restrict__ {emitter.names[p]}"
        for p in kernel.params
    ]
    for dimension in kernel.symbols:
        name, given = source.name(dimension), source.name(f"{dimension} given")
        source.bind(dimension, name)
        source.lines.append(f"const {source.index_type} {name} = {given};")
        parameters.append(f"long long {given}")
    if emitter.offsets:
        source.lines.append("extern __shared__ __align__(16) char tw_shared[];")
    emitter.fragments.declare_lane()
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
