"""Three nested `matrix` loops: a warp adds the product of two tiles to its fragments.

On tensor cores the operands go to registers in tiles of 16 lines by 32 bytes of terms, where a
*line* is a row of the left operand or a column of the right one. Such a tile is four *quarters* of
8 lines by 16 bytes. Quad `g` has line `g` of each quarter, and its thread `t` has the `t`th word.

Other types are multiplied by each thread on its own, for the sums that it holds.
"""

from dataclasses import dataclass

from tilewright import dtypes
from tilewright.backends.cuda.fragments import (
    IN_QUAD,
    LANE,
    QUAD,
    QUAD_SIZE,
    SQUARE,
    VECTOR,
    Fragments,
    Nest,
)
from tilewright.backends.cuda.source import bare
from tilewright.dialects import symbolic as sym
from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir import Axis, Buffer, Expr, Load, Store, expr
from tilewright.target import MMA_BYTES, Target

_LINES, _QUARTER_BYTES, _WORD_BYTES = 16, 16, 4
_PTX_TYPES = {"float16": "f16", "bfloat16": "bf16", "float32": "tf32", "int8": "s8", "uint8": "u8"}


@dataclass(frozen=True)
class _Operand:
    load: Load
    line: Axis
    term: Axis
    is_left: bool

    def point(self, line: Dim, term: Dim) -> dict[str, Dim]:
        return {self.line.name: line, self.term.name: term}

    def quarter(self, register: Dim) -> tuple[Dim, Dim]:
        """Which half of the lines and of the terms a register has, in the order of `mma`."""
        low, high = register % 2, register // 2
        return (low, high) if self.is_left else (high, low)

    def has_vectors_along(self, axis: Axis) -> bool:
        """Whether shared memory has it in aligned pieces of 16 bytes along an axis."""
        load, piece = self.load, _QUARTER_BYTES // self.load.buffer.itemsize
        is_plain = load.buffer.scope in expr.SHARED and not (load.where or load.children)
        rest = load.offset - axis.var
        aligned = (
            axis.name not in sym.variables(rest) and sym.exact_quotient(rest, piece) is not None
        )
        return is_plain and aligned


class _Product:
    def __init__(self, fragments: Fragments, nest: Nest) -> None:
        self.fragments, self.nest, self.emitter = fragments, nest, fragments.emitter
        self.store = store = nest.stores[0]
        rows, columns, terms = nest.axes
        loads = [x for factor in store.factors for x in expr.loads(factor)]
        loads.sort(key=lambda x: columns.name in sym.variables(*expr.dims_of(x)))
        if len(nest.stores) > 1 or len(loads) != 2 or store.buffer not in fragments.registers:
            nest.refuse("three loops must add a product of two loads to a local buffer")
        self.left = _Operand(loads[0], rows, terms, is_left=True)
        self.right = _Operand(loads[1], columns, terms, is_left=False)
        for load, other in zip(loads, (columns, rows), strict=True):
            if other.name in sym.variables(*expr.dims_of(load)) or load.children:
                nest.refuse("one load must follow the rows, and the other the columns")
        if loads[1].buffer in fragments.registers:
            nest.refuse("only the left operand can be in a local buffer")
        self.is_held = loads[0].buffer in fragments.registers
        self.rows, self.columns, self.terms = (sym.constant_term(x.extent) for x in nest.axes)
        is_whole = self.rows % SQUARE == self.columns % SQUARE == self.terms % QUAD_SIZE == 0
        if not is_whole or sym.variables(*(x.extent for x in nest.axes)):
            nest.refuse("a product needs a constant multiple of 8 rows, 8 columns and 4 terms")

    def suits_tensor_cores(self, target: Target) -> bool:
        a, b, total = self.left.load, self.right.load, self.store.buffer.dtype
        is_plain = set(self.store.factors) == {expr.cast(x, total) for x in (a, b)}
        is_whole = self.rows % _LINES == self.columns % _LINES == 0
        is_whole &= self.terms * a.buffer.itemsize % MMA_BYTES == 0
        is_usable = not self.is_held or a.dtype in dtypes.FLOATS
        return (
            is_plain and is_whole and is_usable and target.has_tensor_cores(a.dtype, b.dtype, total)
        )

    def _sum(self, down: Dim, across: Dim, column: Dim = 0) -> Load:
        squares = {self.left.line.name: down, self.right.line.name: across}
        return self.fragments.held(self.nest, squares, self.store.target, column)

    def _held(self, down: Dim, across: Dim, column: Dim) -> Load:
        return self.fragments.held(self.nest, self.left.point(down, across), self.left.load, column)

    def _address(self, access: Expr) -> str:
        assert isinstance(access, Load)
        return f"&{self.emitter.element(access)}"

    def _line(self, text: str) -> None:
        self.emitter.source.lines.append(text)

    # On tensor cores.

    def _load_matrices(self, x: _Operand, tile: Dim, step: Dim, into: Load, along: Axis) -> None:
        """Each thread names one 16-byte piece, and eight threads in turn name a quarter."""
        half, piece = _QUARTER_BYTES // x.load.buffer.itemsize, LANE % SQUARE
        lines, terms = x.quarter(LANE // SQUARE)
        line, term = tile * _LINES + lines * SQUARE, (2 * step + terms) * half
        point = x.point(line, term + piece) if along == x.line else x.point(line + piece, term)
        name = "tw_load_matrices" + "_transposed" * (along == x.line)
        source = self.fragments.at(x.load, point)
        self._line(f"{name}({self._address(into)}, {self._address(source)});")

    def _word(self, x: _Operand, tile: Dim, step: Dim, register: int) -> list[Expr]:
        """The elements of one register, for an operand that `ldmatrix` cannot load."""
        count, (lines, terms) = _WORD_BYTES // x.load.buffer.itemsize, x.quarter(register)
        down, first = 2 * tile + lines, ((2 * step + terms) * QUAD_SIZE + IN_QUAD) * count
        if x.is_left and self.is_held:
            places = (
                [(2 * step + terms, 0), (2 * step + terms, 1)] if count == 2 else [(step, terms)]
            )
            return [self._held(down, *place) for place in places]
        if self.is_held and count == 1:
            # Thread t has the left operand's terms 2t and 2t + 1, where `mma` expects t and t + 4.
            # The order of a sum's terms is free, so the right operand follows suit.
            first = step * SQUARE + 2 * IN_QUAD + terms
        points = (x.point(down * SQUARE + QUAD, first + n) for n in range(count))
        return [self.fragments.at(x.load, point) for point in points]

    def _load_tiles(self, x: _Operand, step: Dim) -> Buffer:
        count, itemsize = sym.constant_term(x.line.extent) // _LINES, x.load.buffer.itemsize
        registers = self.fragments.array("uint32", count, 4)
        # Only 16-bit elements can be transposed on the way.
        axes = [x.term] * (itemsize < 4 or not self.is_held) + [x.line] * (itemsize == 2)
        along = next(filter(x.has_vectors_along, axes), None)
        with self.fragments.unrolled(count) as tile:
            words = [Load(registers, (tile, n), ()) for n in range(4)]
            if along:
                self._load_matrices(x, tile, step, words[0], along)
            for n, word in enumerate(map(self.emitter.element, words)):
                if not along:
                    parts = [bare(self.emitter.value(e)) for e in self._word(x, tile, step, n)]
                    self._line(f"{word} = tw_word({', '.join(parts)});")
                if itemsize == 4:
                    self._line(f"{word} = tw_to_tf32({word});")
        return registers

    def on_tensor_cores(self) -> None:
        types, unrolled = [x.load.dtype for x in (self.left, self.right)], self.fragments.unrolled
        name = "_".join(["tw_mma", *(_PTX_TYPES[dtype] for dtype in types)])
        with unrolled(self.terms * dtypes.itemsize(types[0]) // MMA_BYTES) as step:
            a, b = (self._load_tiles(x, step) for x in (self.left, self.right))
            with unrolled(self.rows // _LINES) as m, unrolled(self.columns // SQUARE) as n:
                sums = [self._sum(2 * m + half, n) for half in range(2)]
                operands = Load(a, (m, 0), ()), Load(b, (n // 2, n % 2 * 2), ())
                self._line(f"{name}({', '.join(map(self._address, (*sums, *operands)))});")

    # In each thread.

    def _fetch(self, x: _Operand, into: Buffer, place: Dim, line: Dim, first: Dim) -> None:
        """One line's next few terms."""
        count = sym.constant_term(into.shape[1])
        value = self.fragments.at(x.load, x.point(line, first + VECTOR), count)
        self.fragments.vector(count, count, [Store(into, (place, VECTOR), value)])

    def _left_terms(self, first: Dim, count: int) -> Buffer:
        a = self.fragments.array(self.left.load.dtype, self.rows // SQUARE, count)
        with self.fragments.unrolled(self.rows // SQUARE) as m:
            self._fetch(self.left, a, m, m * SQUARE + QUAD, first)
        return a

    def _right_terms(self, across: Dim, first: Dim, count: int) -> Buffer:
        x, column = self.right, across * SQUARE + 2 * IN_QUAD
        b = self.fragments.array(x.load.dtype, 2, count)
        if x.has_vectors_along(x.line):
            with self.fragments.unrolled(count) as k:
                value = self.fragments.at(x.load, x.point(column + VECTOR, first + k), 2)
                self.fragments.vector(2, 2, [Store(b, (VECTOR, k), value)])
        else:
            with self.fragments.unrolled(2) as n:
                self._fetch(x, b, n, column + n, first)
        return b

    def in_each_thread(self) -> None:
        unrolled, loads = self.fragments.unrolled, (self.left.load, self.right.load)
        count = min(QUAD_SIZE, _QUARTER_BYTES // max(x.buffer.itemsize for x in loads))
        with unrolled(self.terms // count) as step:
            a = self._left_terms(step * count, count)
            with unrolled(self.columns // SQUARE) as across:
                b = self._right_terms(across, step * count, count)
                with unrolled(count) as k, unrolled(self.rows // SQUARE) as m, unrolled(2) as n:
                    own: dict[Expr, Expr] = {
                        loads[0]: Load(a, (m, k), ()),
                        loads[1]: Load(b, (n, k), ()),
                    }
                    total, term = self._sum(m, across, n), expr.replace_nodes(self.store.value, own)
                    self.emitter.statement(Store(total.buffer, total.indices, term, "add"))


def emit_product(fragments: Fragments, nest: Nest, target: Target) -> None:
    product = _Product(fragments, nest)
    if product.suits_tensor_cores(target):
        product.on_tensor_cores()
    elif product.is_held:
        nest.refuse("only tensor cores can take an operand from a local buffer")
    else:
        product.in_each_thread()
