"""How a warp's threads share the buffers of `matrix` loops, and the loops that are no product.

A local buffer that such loops write is held in *fragments*: each thread has a few of its elements
in registers, as the sums of `mma.sync` are laid out. The threads form 8 *quads* of 4. In every
8 × 8 square, quad `g` has row `g`, and its thread `t` has columns `2t` and `2t + 1`. A buffer with
one value for each row is held by all four threads of the row's quad.
"""

from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NoReturn, Protocol

from tilewright.backends.cuda.arithmetic import C_TYPES, operation
from tilewright.backends.cuda.source import Source, bare
from tilewright.dialects import symbolic as sym
from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir import (
    Alloc,
    Axis,
    Buffer,
    Expr,
    For,
    If,
    Load,
    Stmt,
    Store,
    expr,
    stmt,
)
from tilewright.dialects.tir.stmt import WARP
from tilewright.errors import Error

SQUARE, QUAD_SIZE = 8, 4
# Along one axis. The loops over squares are unrolled.
_MOST_SQUARES = 64
_LANE, _VECTOR = "%lane of warp", "%of vector"
LANE, VECTOR = sym.var(_LANE), sym.var(_VECTOR)
QUAD, IN_QUAD = LANE // QUAD_SIZE, LANE % QUAD_SIZE


class Emitter(Protocol):
    """What writes the code of a single thread."""

    source: Source

    def element(self, access: Load) -> str: ...
    def value(self, root: Expr) -> str: ...
    def statement(self, x: Stmt) -> None: ...
    def counting(self, loop: For) -> AbstractContextManager[str]: ...


@dataclass(frozen=True)
class Nest:
    """`matrix` loops over rows, and perhaps over columns and terms, with stores inside them."""

    axes: tuple[Axis, ...]
    stores: tuple[Store, ...]

    @staticmethod
    def of(loop: For) -> "Nest":
        axes, body = list[Axis](), (loop,)
        while len(body) == 1 and isinstance(x := body[0], For) and x.kind == "matrix":
            axes, body = [*axes, Axis(x.name, x.extent)], x.body
        nest = Nest(tuple(axes), tuple(x for x in body if isinstance(x, Store)))
        if len(axes) > 3 or len(nest.stores) < len(body):
            nest.refuse("there may be three at most, with only stores inside")
        return nest

    def refuse(self, reason: str) -> NoReturn:
        raise Error(f"a warp cannot run the matrix loops at {self.axes[0].name}: {reason}")

    def is_by_rows(self, access: Load) -> bool:
        """Whether all the columns of a row access the same element."""
        return len(self.axes) == 1 or self.axes[1].name not in sym.variables(access.offset)


def _store(target: Expr, value: Expr, combiner: str | None = None) -> Store:
    assert isinstance(target, Load)
    return Store(target.buffer, target.indices, value, combiner)


def _registers(buffer: Buffer, by_rows: bool) -> Buffer:
    """One thread's part of a buffer."""
    shape = [sym.ceildiv(buffer.size, SQUARE)]
    if not by_rows:
        squares = sym.product(buffer.shape[:-1]), buffer.shape[-1]
        shape = [*(sym.ceildiv(n, SQUARE) for n in squares), 2]
    return Buffer(f"{buffer.name}.part", buffer.dtype, shape, "local")


def _outermost_nests(body: Sequence[Stmt]) -> tuple[list[For], set[Buffer]]:
    """The nests, and the buffers that are touched outside them."""
    nests, touched = list[For](), set[Buffer]()
    for x in body:
        if isinstance(x, For) and x.kind == "matrix":
            nests.append(x)
            continue
        touched |= {load.buffer for load in expr.loads(*stmt.values(x))}
        touched |= {x.buffer} if isinstance(x, Store | stmt.AllReduce) else set[Buffer]()
        for inner, its in map(_outermost_nests, stmt.bodies(x)):
            nests, touched = nests + inner, touched | its
    return nests, touched


class Fragments:
    def __init__(self, emitter: Emitter, launch: For) -> None:
        loops, touched = _outermost_nests(launch.body)
        self.emitter, self.nests = emitter, list(map(Nest.of, loops))
        self.registers: dict[Buffer, Buffer] = {}
        """For each buffer that is held in fragments, the part that one thread has."""
        for nest in self.nests:
            for store in (x for x in nest.stores if x.buffer.scope == "local"):
                part = _registers(store.buffer, nest.is_by_rows(store.target))
                if self.registers.setdefault(store.buffer, part) != part or store.buffer in touched:
                    nest.refuse(f"'{store.buffer.name}' is also used in another way")

    def declare_lane(self) -> None:
        if self.nests:
            source = self.emitter.source
            source.bind(_LANE, name := source.name("lane"))
            source.ranges[_LANE] = WARP
            source.lines.append(f"const {source.index_type} {name} = threadIdx.x % {WARP};")

    @contextmanager
    def unrolled(self, count: int) -> Generator[Dim]:
        """A loop that may index registers."""
        name = f"%u{len(self.emitter.source.ranges)}"
        if count == 1:
            yield 0
        else:
            with self.emitter.counting(For(name, count, "unrolled", ())):
                yield sym.var(name)

    def array(self, dtype: str, *shape: int) -> Buffer:
        buffer = Buffer(self.emitter.source.temporary("f"), dtype, shape, "local")
        self.emitter.statement(Alloc(buffer))
        return buffer

    def vector(self, count: Dim, lanes: int, stores: Sequence[Store]) -> None:
        """Run some stores for the first `count` values of `VECTOR`."""
        self.emitter.statement(For(_VECTOR, count, "vectorized", tuple(stores), lanes))

    def at(self, value: Expr, point: Mapping[str, Dim], lanes: int = 1) -> Expr:
        return expr.substitute(value, point, {**self.emitter.source.ranges, _VECTOR: lanes})

    def held(self, nest: Nest, squares: Mapping[str, Dim], access: Load, column: Dim = 0) -> Load:
        """The register with one square's element in this thread's first or second `column`.

        `squares` counts, for the axis along the rows and then the one along the columns, the
        squares that come before.
        """
        part, names = self.registers[access.buffer], list(squares)
        *leading, last = expr.dims_of(access)[: len(access.indices)] or (0,)
        place = [sym.flatten(leading, access.buffer.shape[:-1]), last]
        place = [access.offset] if len(part.shape) == 1 else place
        indices: list[Dim | None] = []
        for index, name in zip(place, names, strict=False):
            start = index - sym.var(name)
            is_uniform = sym.variables(start).isdisjoint(axis.name for axis in nest.axes)
            first = sym.exact_quotient(start, SQUARE) if is_uniform else None
            indices.append(None if first is None else first + squares[name])
        known = [index for index in indices if index is not None]
        if len(known) < len(place) or access.children:
            nest.refuse(f"they move the elements of '{access.buffer.name}' between threads")
        return Load(part, (*known, *[column] * (len(place) - 1)), access.where)

    def _squares(self, nest: Nest, axis: Axis) -> int:
        """The fewest squares that cover an axis. Plain bounds would miss `n - max(n - 1, 0)`."""
        count = 0
        while not sym.nonnegative(count * SQUARE - axis.extent, self.emitter.source.ranges):
            if (count := count + 1) > _MOST_SQUARES:
                nest.refuse(f"{axis.name} may take more than {_MOST_SQUARES * SQUARE} turns")
        return count

    def _of_thread(
        self, nest: Nest, own: Callable[[Load], Load], point: Mapping[str, Dim], lanes: int = 1
    ) -> tuple[Store, ...]:
        """A nest's stores at a point. `own` gives the register of each access to fragments."""

        def rewritten(value: Expr) -> Expr:
            value = expr.replace_loads(value, lambda x: own(x) if x.buffer in self.registers else x)
            return self.at(value, point, lanes)

        return tuple(
            _store(rewritten(x.target), rewritten(x.value), x.combiner) for x in nest.stores
        )

    def each_element(self, nest: Nest) -> None:
        """A nest over rows, or over rows and columns."""
        rows, *columns = nest.axes
        by_rows = [nest.is_by_rows(x.target) for x in nest.stores]
        if any(by_rows) and any(x.buffer not in self.registers for x in nest.stores):
            nest.refuse("only a local buffer can have one value for each row")
        with self.unrolled(self._squares(nest, rows)) as down:
            if not columns:
                self._one_row(nest, down)
            elif any(by_rows):
                self._reduce_row(nest, down)
            elif self._gains_from_fours(nest):
                self._row_in_fours(nest, down)
            else:
                self._row_in_pairs(nest, down)

    def _when(self, conditions: Sequence[Dim]) -> AbstractContextManager[None]:
        source = self.emitter.source
        condition = source.condition(conditions)
        return source.block("" if condition == "true" else f"if ({bare(condition)})")

    def _one_row(self, nest: Nest, down: Dim) -> None:
        (rows,), row = nest.axes, down * SQUARE + QUAD
        stores = self._of_thread(
            nest, partial(self.held, nest, {rows.name: down}), {rows.name: row}
        )
        inside = expr.test([rows.extent - 1 - row], self.emitter.source.ranges)
        self.emitter.statement(If(inside, stores))

    def _row_in_pairs(self, nest: Nest, down: Dim) -> None:
        (rows, columns), row = nest.axes, down * SQUARE + QUAD
        with self._when([rows.extent - 1 - row]), self.unrolled(self._squares(nest, columns)) as n:
            squares, first = {rows.name: down, columns.name: n}, n * SQUARE + 2 * IN_QUAD
            point = {rows.name: row, columns.name: first + VECTOR}
            own = partial(self.held, nest, squares, column=VECTOR)
            stores = self._of_thread(nest, own, point, 2)
            self.vector(
                sym.minimum(2, columns.extent - first, self.emitter.source.ranges), 2, stores
            )

    def _gains_from_fours(self, nest: Nest) -> bool:
        """With pairs of narrow elements, a quad would use only part of a 32-byte sector."""
        accessed = [*stmt.writes(nest.stores), *(x.buffer for x in stmt.reads(nest.stores))]
        is_narrow = any(x.scope != "local" and x.itemsize < 4 for x in accessed)
        only_reads = self.registers.keys().isdisjoint(stmt.writes(nest.stores))
        return is_narrow and only_reads and self._squares(nest, nest.axes[1]) % 2 == 0

    def _row_in_fours(self, nest: Nest, down: Dim) -> None:
        """Neighbouring threads trade pairs, so that each has four neighbouring columns."""
        (rows, columns), row, source = nest.axes, down * SQUARE + QUAD, self.emitter.source
        with self.unrolled(self._squares(nest, columns) // 2) as n, source.block(""):
            squares, traded = {rows.name: down, columns.name: 2 * n}, dict[Load, Load]()
            for load in (x for x in stmt.reads(nest.stores) if x.buffer in self.registers):
                traded[load] = pairs = self.held(nest, squares, load)
                if len(pairs.indices) > 1:
                    four = self.array(load.dtype, 4)
                    places = (f"&{self.emitter.element(x)}" for x in (Load(four, (0,), ()), pairs))
                    source.lines.append(f"tw_trade_pairs({', '.join(places)});")
                    traded[load] = Load(four, (VECTOR,), load.where)
            first = 2 * SQUARE * n + SQUARE * (IN_QUAD % 2) + 4 * (IN_QUAD // 2)
            point = {rows.name: row, columns.name: first + VECTOR}
            stores = self._of_thread(nest, traded.__getitem__, point, 4)
            with self._when([rows.extent - 1 - row]):
                self.vector(sym.minimum(4, columns.extent - first, source.ranges), 4, stores)

    def _reduce_row(self, nest: Nest, down: Dim) -> None:
        """Each thread combines its own columns, and then the quad combines its four results."""
        store, emitter = nest.stores[0], self.emitter
        if len(nest.stores) > 1 or not store.combiner:
            nest.refuse("the columns of a row need one store that combines them")
        dtype = store.buffer.dtype
        own = Load(self.array(dtype), (), ())
        emitter.statement(_store(own, expr.identity(store.combiner, dtype)))
        self._row_in_pairs(Nest(nest.axes, (_store(own, store.value, store.combiner),)), down)
        kind, combined = C_TYPES[dtype], operation(store.combiner, dtype, ["a", "b"])
        combine = f"[]({kind} a, {kind} b) {{ return {bare(combined)}; }}"
        name = emitter.element(own)
        emitter.source.lines.append(f"{name} = tw_quad_reduce({name}, {combine});")
        self._one_row(Nest(nest.axes[:1], (_store(store.target, own, store.combiner),)), down)
