"""How much a kernel computes and touches, as loop nests that can be counted at any dimensions."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, get_args

import numpy as np

from tilewright.dtypes import Array
from tilewright.runtime.program.program import Expr, Operator

Arithmetic: TypeAlias = Literal["float32", "float64", "integer"]
ARITHMETIC: tuple[Arithmetic, ...] = get_args(Arithmetic)

_CHUNK = 1 << 18
_OPERATORS: dict[Operator, Any] = {
    "add": np.add,
    "mul": np.multiply,
    "floordiv": lambda left, right: left // np.maximum(right, 1),  # pyright: ignore
    "min": np.minimum,
    "max": np.maximum,
    "eq": lambda left, right: np.equal(left, right).astype(np.int64),  # pyright: ignore
}


@dataclass(frozen=True)
class Loop:
    variable: str
    """Its name if an inner loop's extent depends on it, as a last tile's does, or else empty."""
    extent: Expr


@dataclass(frozen=True)
class Nest:
    """Loops from the outermost in, and what one turn of the innermost does."""

    loops: tuple[Loop, ...]
    operations: tuple[int, ...]
    """A count for each kind in `ARITHMETIC`."""
    accesses: tuple[int, ...]
    """Elements read or written, for each tensor argument."""


@dataclass(frozen=True)
class Work:
    dims: tuple[str, ...]
    """The names that extents use for a call's `dims`."""
    nests: tuple[Nest, ...]

    def count(self, dims: Sequence[int]) -> tuple[dict[Arithmetic, int], dict[int, int]]:
        """The operations of one call by kind, and its accesses by the argument's position."""
        operations, accesses = dict.fromkeys(ARITHMETIC, 0), dict[int, int]()
        values = {name: np.array([size], np.int64) for name, size in zip(self.dims, dims)}
        for nest in self.nests:
            turns = _turns(nest.loops, values, np.ones(1, np.int64))
            for kind, each in zip(ARITHMETIC, nest.operations):
                operations[kind] += turns * each
            for position, each in enumerate(nest.accesses):
                accesses[position] = accesses.get(position, 0) + turns * each
        return operations, accesses


def _evaluate(expr: Expr, values: Mapping[str, Array]) -> Any:
    if isinstance(expr, tuple):
        return _OPERATORS[expr[0]](_evaluate(expr[1], values), _evaluate(expr[2], values))
    return values[expr] if isinstance(expr, str) else expr


def _turns(loops: Sequence[Loop], values: Mapping[str, Array], repeats: Array) -> int:
    """Count innermost turns. In case `i`, `x` is `values[x][i]`. It occurs `repeats[i]` times."""
    if not loops:
        return int(repeats.sum())
    loop, inner = loops[0], loops[1:]
    extents = np.broadcast_to(np.maximum(_evaluate(loop.extent, values), 0), repeats.shape)
    if not loop.variable:
        return _turns(inner, values, repeats * extents)
    return sum(
        _turns(inner, {**{x: y[rows] for x, y in values.items()}, loop.variable: at}, repeats[rows])
        for rows, at in _unrolled(extents)
    )


def _unrolled(extents: Array) -> Iterator[tuple[Array, Array]]:
    """Every pair of a case and a turn, in chunks: extents [2, 1] give [0, 0, 1] and [0, 1, 0]."""
    ends = np.cumsum(extents)
    for start in range(0, int(ends[-1]), _CHUNK):
        flat = np.arange(start, min(start + _CHUNK, int(ends[-1])))
        rows = np.searchsorted(ends, flat, side="right")
        yield rows, flat - ends[rows] + extents[rows]
