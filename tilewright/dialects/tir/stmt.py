"""The statements of a kernel, as immutable trees. Each stands for one operation of the dialect."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias, cast

from tilewright.dialects import symbolic as sym
from tilewright.dialects.symbolic import Dim, Ranges
from tilewright.dialects.tir import expr
from tilewright.dialects.tir.expr import Apply, Buffer, Expr, Load, Subscript
from tilewright.dialects.tir.lazy import lazy
from tilewright.runtime.program.work import TEAM

LoopKind: TypeAlias = Literal[
    "serial", "parallel", "vectorized", "unrolled",
    "blocks", "threads", "warps", "matrix", "pipelined", "async",
]  # fmt: skip
"""The second row is for GPUs. A `blocks` loop is a launch, with `lanes` threads in each block.
A `threads` loop deals its turns out to them: of 128 threads, thread 5 runs turns 5, 133, 261...
A `warps` loop does the same by warps. Every thread runs the code outside those two kinds of loop.

The threads of a warp share the work of a nest of `matrix` loops, over rows, columns and perhaps
the terms of a product. They also share the local buffers that it writes.

A `pipelined` loop is a serial one that may fill its shared buffers `lanes - 1` turns ahead. Each
turn of an `async` loop starts a group of stores to shared memory, which only a `Wait` completes.
"""

NUM_THREADS = sym.var(TEAM)
"""On a CPU, the size of the team that runs this call of a kernel. Any index may use it."""

WARP = 32
MOST_STAGES = 4
"""Of a pipelined loop."""
SHARED_OUT = ("parallel", "threads", "warps")
"""The kinds of loop whose turns are divided among threads that can wait at a barrier."""

COMBINERS = ("add", "mul", "max", "min", "maxnum")
"""`max` and `min` propagate NaN. `maxnum` skips it, and is cheaper."""


@dataclass(frozen=True)
class Store:
    """Write an element, or with a combiner fold a value into it."""

    buffer: Buffer
    indices: tuple[Subscript, ...]
    value: Expr
    combiner: str | None = None

    @lazy
    def target(self) -> Load:
        return Load(self.buffer, self.indices, ())

    @lazy
    def loads(self) -> tuple[Load, ...]:
        return tuple(expr.loads(*values(self)))

    @lazy
    def variables(self) -> frozenset[str]:
        return sym.variables(*dims_of(self))

    @property
    def factors(self) -> tuple[Expr, ...]:
        """`(a, b)` if this store is `out += a * b`, and otherwise `()`."""
        value = self.value
        is_product = isinstance(value, Apply) and value.op == "mul"
        return value.children if is_product and self.combiner == "add" else ()


@dataclass(frozen=True)
class Axis:
    name: str
    extent: Dim
    reduce: bool = False

    @property
    def var(self) -> Dim:
        return sym.var(self.name)


class _Compound:
    """A statement with others inside it."""

    @lazy
    def inside(self) -> tuple[Stmt, ...]:
        return tuple(walk(sum(bodies(cast(Stmt, self)), ())))


@dataclass(frozen=True)
class Block(_Compound):
    """A store at every point of some axes. It has no loop order until a schedule gives it one.

    Points that differ on a spatial axis write different elements. With a combiner, an element
    starts from the combiner's identity and gathers the values along the reduction axes.
    """

    name: str
    axes: tuple[Axis, ...]
    store: Store

    @property
    def ranges(self) -> dict[str, Dim]:
        return {axis.name: axis.extent for axis in self.axes}

    @property
    def spatial(self) -> tuple[Axis, ...]:
        return tuple(axis for axis in self.axes if not axis.reduce)

    def is_affine(self, access: Load) -> bool:
        """Whether each axis moves an access by a fixed stride, as in `2 * i` but not `i // 2`."""
        return all(sym.stride(access.offset, axis.name) is not None for axis in self.axes)


@dataclass(frozen=True)
class For(_Compound):
    """A loop from 0. A vectorized one is one vector of `lanes`, with the first `extent` active."""

    name: str
    extent: Dim
    kind: LoopKind
    body: tuple[Stmt, ...]
    lanes: int = 0


@dataclass(frozen=True)
class If(_Compound):
    condition: Expr
    then: tuple[Stmt, ...]
    otherwise: tuple[Stmt, ...] = ()


@dataclass(frozen=True)
class Alloc:
    """A buffer that lives to the end of the enclosing body."""

    buffer: Buffer
    in_memory: bool = False
    """A hint to leave the registers to other buffers, because this one is seldom used."""


@dataclass(frozen=True)
class Prefetch:
    """A hint to fetch a flat position into the cache of level 1 or 2. It may lie past the end."""

    buffer: Buffer
    offset: Dim
    level: int = 2


@dataclass(frozen=True)
class Barrier:
    """Every thread waits here for all the others."""


@dataclass(frozen=True)
class Wait(Barrier):
    """A barrier that also completes the `async` groups of stores, except for the last `pending`."""

    pending: int


@dataclass(frozen=True)
class Arrive(Barrier):
    """A barrier at which a GPU's block adds itself to one of some `counters`.

    The local flag `last` tells whether that made `count` blocks. If so, the block sees all that
    the others stored before they arrived, and the counter is 0 again.
    """

    counters: Buffer
    index: Dim
    count: Dim
    last: Buffer


@dataclass(frozen=True)
class AllReduce:
    """Combines a local buffer across a GPU block's threads, and gives each thread the result."""

    buffer: Buffer
    combiner: str


Stmt: TypeAlias = Store | Block | For | If | Alloc | Prefetch | Barrier | AllReduce


@dataclass(frozen=True)
class Kernel:
    """A function over buffers. Its inputs come first among the parameters, then its outputs."""

    name: str
    params: tuple[Buffer, ...]
    body: tuple[Stmt, ...]

    @lazy
    def symbols(self) -> tuple[str, ...]:
        """The dimensions that it takes as arguments."""
        dims = [dim for param in self.params for dim in param.shape]
        names = sym.variables(*dims).union(*map(variables_of, walk(self.body)))
        return tuple(sorted(name for name in names if not name.startswith("%")))

    @lazy
    def blocks(self) -> tuple[Block, ...]:
        return tuple(stmt for stmt in walk(self.body) if isinstance(stmt, Block))

    def named(self, name: str) -> Kernel:
        """The same kernel under another name. It keeps what has been worked out about it."""
        new = Kernel(name, self.params, self.body)
        vars(new).update(vars(self), name=name, _hash=self._hash)
        return new

    def __hash__(self) -> int:
        return self._hash

    @lazy
    def _hash(self) -> int:
        """It leaves out the name, so that `named` can keep it."""
        return hash((self.params, self.body))


def bodies(stmt: Stmt) -> tuple[tuple[Stmt, ...], ...]:
    if isinstance(stmt, For):
        return (stmt.body,)
    if isinstance(stmt, If):
        return stmt.then, stmt.otherwise
    return ((stmt.store,),) if isinstance(stmt, Block) else ()


def walk(body: Sequence[Stmt]) -> list[Stmt]:
    """Each statement, before those inside it."""
    found: list[Stmt] = []
    for stmt in body:
        found.append(stmt)
        if isinstance(stmt, _Compound):
            found += stmt.inside
    return found


def values(stmt: Stmt) -> tuple[Expr, ...]:
    """The expressions that one statement evaluates, apart from those of its children."""
    if isinstance(stmt, Store):
        return stmt.value, *stmt.target.children
    return (stmt.condition,) if isinstance(stmt, If) else ()


def _own_dims(stmt: Stmt) -> Sequence[Dim]:
    match stmt:
        case Store():
            return expr.dims_of(stmt.target)
        case Block():
            return [axis.extent for axis in stmt.axes]
        case For():
            return [stmt.extent]
        case Alloc():
            return stmt.buffer.shape
        case Prefetch():
            return [stmt.offset]
        case Arrive():
            return [stmt.index, stmt.count]
        case _:
            return []


def dims_of(stmt: Stmt) -> list[Dim]:
    """The index expressions in one statement and its values, apart from those of its children."""
    nodes = expr.walk(*values(stmt))
    return [*_own_dims(stmt), *(dim for node in nodes for dim in expr.dims_of(node))]


def variables_of(stmt: Stmt) -> frozenset[str]:
    """The variables that one statement mentions, apart from those of its children."""
    if isinstance(stmt, Store):
        return stmt.variables
    return sym.variables(stmt.extent) if isinstance(stmt, For) else sym.variables(*dims_of(stmt))


def depends_on_team(body: Sequence[Stmt]) -> bool:
    return any(TEAM in variables_of(stmt) for stmt in walk(body))


def allocations(body: Sequence[Stmt]) -> list[Buffer]:
    return [stmt.buffer for stmt in walk(body) if isinstance(stmt, Alloc)]


def reads(body: Sequence[Stmt]) -> list[Load]:
    found: list[Load] = []
    for stmt in walk(body):
        if isinstance(stmt, Store):
            found += stmt.loads
        elif isinstance(stmt, If):
            found += expr.loads(stmt.condition)
    return list(dict.fromkeys(found))


def writes(body: Sequence[Stmt]) -> set[Buffer]:
    written: set[Buffer] = set()
    for stmt in walk(body):
        if isinstance(stmt, Store):
            written.add(stmt.buffer)
        elif type(stmt) is Arrive:
            written |= {stmt.counters, stmt.last}
    return written


def is_parallel(body: Sequence[Stmt]) -> bool:
    return any(isinstance(stmt, For) and stmt.kind in SHARED_OUT for stmt in walk(body))


def is_host_branch(stmt: Stmt) -> bool:
    """Whether a statement tests the dimensions to choose between a GPU's launches."""
    is_test = isinstance(stmt, If) and isinstance(stmt.condition, expr.Test)
    return is_test and any(isinstance(x, For) and x.kind == "blocks" for x in walk([stmt]))


@dataclass(frozen=True)
class HostStep:
    """A statement that is outside any launch, or is one, with the host's branches around it."""

    stmt: Stmt
    taken: Dim = 1
    """1 if those branches lead here, and otherwise 0."""
    facts: tuple[Dim, ...] = ()
    """Expressions that are at least 0 here."""


def host_steps(body: Sequence[Stmt]) -> Iterator[HostStep]:
    for x in body:
        if isinstance(x, If) and isinstance(x.condition, expr.Test) and is_host_branch(x):
            tests = x.condition.conditions
            taken = sym.product(sym.at_least(test, 0) for test in tests)
            yield from (
                HostStep(y.stmt, y.taken * taken, (*tests, *y.facts)) for y in host_steps(x.then)
            )
            yield from (replace(y, taken=y.taken * (1 - taken)) for y in host_steps(x.otherwise))
        else:
            yield HostStep(x)


def launches(kernel: Kernel) -> list[For]:
    return [stmt for stmt in walk(kernel.body) if isinstance(stmt, For) and stmt.kind == "blocks"]


def grids(kernel: Kernel) -> list[Dim]:
    """The number of blocks of each launch. It is 0 in a branch that the host does not take."""
    steps = host_steps(kernel.body) if launches(kernel) else ()
    return [x.stmt.extent * x.taken for x in steps if isinstance(x.stmt, For)]


def map_values(
    body: Sequence[Stmt], change: Callable[[Expr, Ranges], Expr], ranges: Ranges = sym.NO_RANGES
) -> tuple[Stmt, ...]:
    """Apply `change` to each expression that is evaluated, with the loop ranges around it."""

    def one(stmt: Stmt) -> Stmt:
        match stmt:
            case Store():
                indices = (change(i, ranges) if isinstance(i, Expr) else i for i in stmt.indices)
                return Store(stmt.buffer, tuple(indices), change(stmt.value, ranges), stmt.combiner)
            case Block():
                (store,) = map_values([stmt.store], change, {**ranges, **stmt.ranges})
                return Block(stmt.name, stmt.axes, cast(Store, store))
            case For():
                inner = {**ranges, stmt.name: stmt.extent}
                return replace(stmt, body=map_values(stmt.body, change, inner))
            case If():
                branches = (map_values(branch, change, ranges) for branch in bodies(stmt))
                return If(change(stmt.condition, ranges), *branches)
            case _:
                return stmt

    return tuple(map(one, body))


def move_stores(
    body: Sequence[Stmt], buffer: Buffer, move: Callable[[Store], Store]
) -> tuple[Stmt, ...]:
    """Replace each store to `buffer` by `move(store)`, and drop the buffer's prefetches."""

    def store(old: Store) -> Store:
        return move(old) if old.buffer == buffer else old

    def one(stmt: Stmt) -> Stmt:
        match stmt:
            case Store():
                return store(stmt)
            case Block():
                return replace(stmt, store=store(stmt.store))
            case For():
                return replace(stmt, body=move_stores(stmt.body, buffer, move))
            case If():
                return If(stmt.condition, *(move_stores(x, buffer, move) for x in bodies(stmt)))
            case _:
                return stmt

    return tuple(one(x) for x in body if not (isinstance(x, Prefetch) and x.buffer == buffer))


def rename(
    body: Sequence[Stmt], buffers: Mapping[Buffer, Buffer], dims: Mapping[str, Dim] = sym.NO_RANGES
) -> tuple[Stmt, ...]:
    """Replace buffers by others of the same shape, and dimensions by expressions."""
    renamed = dict(buffers)
    changed = {old for old, new in buffers.items() if old is not new}
    if not changed and not dims:
        return tuple(body)

    def dim(e: Dim) -> Dim:
        return sym.substitute(e, dims)

    def buffer(old: Buffer) -> Buffer:
        if old not in renamed:
            renamed[old] = old.substitute(dims)
        return renamed[old]

    def value(e: Expr) -> Expr:
        e = expr.substitute(e, dims) if dims else e
        return expr.replace_loads(e, lambda x: Load(buffer(x.buffer), x.indices, x.where))

    def store(old: Store) -> Store:
        indices = old.indices
        if not dims and changed.isdisjoint([x.buffer for x in old.loads]):
            is_same = old.buffer not in changed
            return old if is_same else Store(buffer(old.buffer), indices, old.value, old.combiner)
        if dims or old.target.children:
            indices = tuple([value(i) if isinstance(i, Expr) else dim(i) for i in indices])
        return Store(buffer(old.buffer), indices, value(old.value), old.combiner)

    def one(stmt: Stmt) -> Stmt:
        match stmt:
            case Store():
                return store(stmt)
            case Block():
                axes = (Axis(x.name, dim(x.extent), x.reduce) for x in stmt.axes)
                return Block(stmt.name, tuple(axes) if dims else stmt.axes, store(stmt.store))
            case For():
                inner = tuple(map(one, stmt.body))
                return For(stmt.name, dim(stmt.extent), stmt.kind, inner, stmt.lanes)
            case If():
                return If(value(stmt.condition), *(tuple(map(one, b)) for b in bodies(stmt)))
            case Alloc():
                return Alloc(buffer(stmt.buffer), stmt.in_memory)
            case Prefetch():
                return Prefetch(buffer(stmt.buffer), dim(stmt.offset), stmt.level)
            case AllReduce():
                return AllReduce(buffer(stmt.buffer), stmt.combiner)
            case Arrive():
                place = buffer(stmt.counters), dim(stmt.index)
                return Arrive(*place, dim(stmt.count), buffer(stmt.last))
            case Barrier():
                return stmt

    return tuple(map(one, body))
