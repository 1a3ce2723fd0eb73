"""A format that holds a matrix of bfloat16 weights in about 12 bits each, and loses nothing.

Nearly all of a matrix's exponents lie in a window of 15. A weight's *code* is the weight divided
by the matrix's *scale*, a power of two that moves this window to the lowest exponents of normal
floats. The exponent's four high bits are then 0, and are not stored. The few weights outside the
window are *outliers*. They have the code 0, and are listed apart for each block of a panel.

Three words hold a *group* of eight terms of one column. Each half of a word is a code as a
bfloat16, whose four spare bits hold a third of the seventh or the eighth code.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from tilewright.dialects import symbolic as sym
from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir import Buffer, Expr, Kernel, KernelBuilder, expr
from tilewright.dtypes import Array
from tilewright.passes.graph.merging import with_parameters
from tilewright.passes.schedule.long_sums import LONGEST_CHAIN

GROUP_TERMS, GROUP_WORDS = 8, 3
OUTLIERS_AT_ONCE = 4
"""A block's list of outliers is filled up to a multiple of this, with weights of 0."""
_WINDOW = 15  # Exponents. The sixteenth stands for zero.
_MANTISSA_BITS, _EXPONENT_BIAS = 23, 127
_CODE, _UPPER_HALF, _BOTH_HALVES = 0x87FF0000, 0xFFFF0000, 0x00010001
# As floats, a block's weights fit in the first-level cache.
_BLOCK_WEIGHTS = 8192
# A block has room for one outlier in so many weights. Trained matrices have one in 1,000 to 5,000.
_WEIGHTS_PER_OUTLIER = 64
# A whole matrix may have one in so many. Each takes about 9 cycles, and with one in 110, a row's
# product was measured to be slower than in 16 bits.
_WEIGHTS_PER_OUTLIER_OVERALL = 256
_SAMPLE, _CHUNK = 1 << 12, 1 << 17  # Weights that choose the scale, and that are checked at once.


def _shifted(x: Expr, left: int) -> Expr:
    return expr.apply("shl" if left > 0 else "shr", x, abs(left)) if left else x


def decoded(words: Sequence[Expr], n: int) -> Expr:
    """The `n`th code in a group's words, as a float."""
    if n // 2 < GROUP_WORDS:
        pair = words[n // 2]
    else:  # For each field: its word, its shift to the left, and its place in a bfloat16.
        fields = (0, -11, 0x000F), (1, -7, 0x00F0), (2, -3, 0x0700), (2, 1, 0x8000)
        parts = (_shifted(words[x], by) & mask * _BOTH_HALVES for x, by, mask in fields)
        pair = reduce(Expr.__or__, parts)
    return expr.bitcast(_shifted(pair, n % 2 * 16) & _CODE, "float32")


def outlier(word: Expr, width: int) -> tuple[Expr, Expr, Expr]:
    """Its term within the block, its column within the panel, and its value."""
    place, divisor = word & 0xFFFF, expr.const(width, "uint32")
    term, column = (expr.cast(expr.apply(op, place, divisor), "int64") for op in ("div", "rem"))
    return term, column, expr.bitcast(word & _UPPER_HALF, "float32")


def _best_shift(matrix: Array) -> int | None:
    """What to take from the exponents, going by a sample. None if that has too many outliers."""
    places = np.random.default_rng(0).integers(0, matrix.shape, (_SAMPLE, 2))
    sample = matrix[places[:, 0], places[:, 1]] << 1
    counts = np.bincount(sample[sample != 0] >> 24, minlength=256)
    inside = np.convolve(counts[1:], np.ones(_WINDOW), "valid")[: _EXPONENT_BIAS + 1]
    fits = (counts.sum() - inside.max()) * _WEIGHTS_PER_OUTLIER <= _SAMPLE
    return int(inside.argmax()) if fits else None


def _find_outliers(matrix: Array, shift: int) -> tuple[Array, ...]:
    """Their rows and columns, from the bits of float32 weights."""
    if matrix.strides[0] < matrix.strides[1]:
        return _find_outliers(matrix.T, shift)[::-1]
    columns: int = matrix.shape[1]
    step = sym.ceildiv(_CHUNK, columns)

    def search(first: int) -> Array:
        bits = matrix[first : first + step].reshape(-1)
        exponents = bits << 1  # In the top byte.
        exponents -= shift + 1 << 24
        places = np.flatnonzero(exponents >= _WINDOW << 24)
        return places[bits[places] << 1 != 0] + first * columns

    return np.divmod(np.concatenate([*map(search, range(0, len(matrix), step))]), columns)


@dataclass(frozen=True)
class Layout:
    """A matrix of `depth` terms by `columns`, in panels of `width` columns."""

    depth: int
    columns: int
    width: int

    @property
    def panels(self) -> int:
        return sym.ceildiv(self.columns, self.width)

    @property
    def groups(self) -> int:
        return self.depth // GROUP_TERMS

    @property
    def block_groups(self) -> int:
        """In each block but the last, which may have fewer."""
        most = min(LONGEST_CHAIN, _BLOCK_WEIGHTS // self.width) // GROUP_TERMS
        return sym.ceildiv(self.groups, sym.ceildiv(self.groups, most))

    @property
    def block_terms(self) -> int:
        return self.block_groups * GROUP_TERMS

    @property
    def blocks(self) -> int:
        return sym.ceildiv(self.groups, self.block_groups)

    @property
    def room(self) -> int:
        """For the outliers of one block."""
        weights = self.block_terms * self.width
        return sym.ceildiv(weights, _WEIGHTS_PER_OUTLIER * OUTLIERS_AT_ONCE) * OUTLIERS_AT_ONCE

    def buffers(self) -> list[Buffer]:
        """What `packing` makes, and then the `tables`."""
        words = self.panels, self.groups, GROUP_WORDS, self.width
        return [
            Buffer("words", "uint32", words, "constant"),
            Buffer("weight_scale", "float32", (1,), "constant"),
            Buffer("outlier_counts", "int32", (self.panels, self.blocks), "constant"),
            Buffer("outliers", "uint32", (self.panels, self.blocks, self.room), "constant"),
        ]

    def tables(self, weights: Array) -> list[Array] | None:
        """The scale, each block's number of outliers, and their words. None if there are many."""
        if (shift := _best_shift(matrix := weights.view(np.uint32))) is None:
            return None
        found, shape = _find_outliers(matrix, shift), (self.panels, self.blocks)
        block, term = np.divmod(found[0], self.block_terms)
        panel, column = np.divmod(found[1], self.width)
        lists = panel * self.blocks + block
        counts = np.bincount(lists, minlength=self.panels * self.blocks)
        if counts.max() > self.room or counts.sum() * _WEIGHTS_PER_OUTLIER_OVERALL > matrix.size:
            return None
        words = np.zeros((*shape, self.room), np.uint32)
        is_used = np.arange(self.room) < counts.reshape(*shape, 1)
        places = term * self.width + column
        words[is_used] = (matrix[found] | places)[np.lexsort((places, lists))]
        return [np.array([2.0**shift], np.float32), counts.astype(np.int32).reshape(shape), words]

    def packing(self, weights: Buffer, transposed: bool) -> Kernel:
        """The kernel that makes the words from the weights and their scale."""
        words, scale = (Buffer(x.name, x.dtype, x.shape) for x in self.buffers()[:2])
        k = KernelBuilder([weights, scale])
        shift = expr.bitcast(scale[0], "uint32") - (_EXPONENT_BIAS << _MANTISSA_BITS)

        def code(term: Dim, column: Dim) -> Expr:
            weight = weights[column, term] if transposed else weights[term, column]
            weight = expr.guarded(weight, [self.columns - 1 - column])
            bits = expr.bitcast(weight, "uint32") - shift
            inside = expr.apply("lt", _shifted(bits, 1) - (1 << 24), _WINDOW << 24)
            return bits * expr.cast(inside, "uint32")  # NumPy is slower to select.

        def word(panel: Dim, group: Dim, index: Dim, lane: Dim) -> Expr:
            def pair(n: Dim) -> Expr:
                term, column = group * GROUP_TERMS + 2 * n, panel * self.width + lane
                return code(term, column) | _shifted(code(term + 1, column), -16)

            last = pair(GROUP_WORDS)
            closed = last & 0x07FF * _BOTH_HALVES | _shifted(last & 0x8000 * _BOTH_HALVES, -4)
            third = expr.apply("shr", closed, expr.cast(expr.index(4 * index), "uint32"))
            return pair(index) | _shifted(third & 0xF * _BOTH_HALVES, 11)

        k.block(words, word)
        return with_parameters("pack", [weights, scale], [words], k.body)
