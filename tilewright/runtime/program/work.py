"""How much a kernel computes and touches, as loop nests that can be counted at any dimensions."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, get_args

import numpy as np

from tilewright.dtypes import Array
from tilewright.runtime.program.program import Expr, Operator

Arithmetic: TypeAlias = Literal["float32", "float64", "integer"]
ARITHMETIC: tuple[Arithmetic, ...] = get_args(Arithmetic)

TEAM = "%num_threads"
"""The name by which an extent refers to the number of threads that run its kernel."""
MOST_THREADS = 4096
"""That work can be counted for."""

_CHUNK = 1 << 18
# With more turns than this for each thread, they are not dealt out one by one.
_DEALT_TURNS = 64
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
    parallel: int = 0
    """If threads share its turns, its number among the kernel's parallel loops, from 1."""


@dataclass(frozen=True)
class Nest:
    """Loops from the outermost in, and what one turn of the innermost does."""

    loops: tuple[Loop, ...]
    operations: tuple[int, ...]
    """A count for each kind in `ARITHMETIC`."""
    accesses: tuple[int, ...]
    """Elements read or written, for each tensor argument."""
    steps: int = 0
    """The operations of all kinds, where a store that only copies counts as one."""

    @property
    def shared_at(self) -> int | None:
        """The position of its parallel loop."""
        return next((n for n, loop in enumerate(self.loops) if loop.parallel), None)


@dataclass(frozen=True)
class Work:
    dims: tuple[str, ...]
    """The names that extents use for a call's `dims`."""
    nests: tuple[Nest, ...]

    def count(
        self, dims: Sequence[int], threads: int = 1
    ) -> tuple[dict[Arithmetic, int], dict[int, int]]:
        """The operations of one call by kind, and its accesses by the argument's position."""
        operations, accesses = dict.fromkeys(ARITHMETIC, 0), dict[int, int]()
        values = self._values(dims, threads)
        for nest in self.nests:
            turns = int(_turns(nest.loops, values)[0])
            for kind, each in zip(ARITHMETIC, nest.operations):
                operations[kind] += turns * each
            for position, each in enumerate(nest.accesses):
                accesses[position] = accesses.get(position, 0) + turns * each
        return operations, accesses

    def busiest(self, dims: Sequence[int], threads: int) -> int:
        """The steps that one call takes if each parallel loop lasts as long as its busiest thread.

        Work outside the parallel loops counts whole. It is 0 if the library recorded no steps.
        """
        values, steps = self._values(dims, threads), 0
        shared = defaultdict[int, list[Nest]](list)
        for nest in self.nests:
            if (position := nest.shared_at) is None:
                steps += nest.steps * int(_turns(nest.loops, values)[0])
            else:
                shared[nest.loops[position].parallel].append(nest)
        return steps + sum(_busiest(nests, 0, values, threads) for nests in shared.values())

    def _values(self, dims: Sequence[int], threads: int) -> dict[str, Array]:
        sizes = (*zip(self.dims, dims), (TEAM, threads))
        return {name: np.array([size], np.int64) for name, size in sizes}


def _busiest(nests: Sequence[Nest], depth: int, values: Mapping[str, Array], threads: int) -> int:
    """For the nests of one parallel loop, which have the same loops as far in as that one."""
    loop = nests[0].loops[depth]
    extent = int(_extents(loop, values)[0])
    name = max(nest.loops[depth].variable for nest in nests)
    if not loop.parallel:
        if not name:
            return extent * _busiest(nests, depth + 1, values, threads)
        cases = ({**values, name: np.array([turn])} for turn in range(extent))
        return sum(_busiest(nests, depth + 1, case, threads) for case in cases)
    cases = {x: y.repeat(extent) for x, y in values.items()} | {name: np.arange(extent)}
    steps = np.zeros(extent, np.int64)
    for nest in nests if extent else ():
        steps += nest.steps * _turns(nest.loops[depth + 1 :], cases)
    return _dealt_out(steps, threads)


def _dealt_out(steps: Array, threads: int) -> int:
    """The most steps that a thread gets, if each turn goes to the first thread that is free."""
    if len(steps) > _DEALT_TURNS * threads:  # No thread is idle before the last turn has started.
        return (int(steps.sum()) + int(steps.max()) * (threads - 1)) // threads
    busy = [0] * min(threads, len(steps))
    for each in steps.tolist():
        heapq.heapreplace(busy, busy[0] + each)
    return max(busy, default=0)


def _evaluate(expr: Expr, values: Mapping[str, Array]) -> Any:
    if isinstance(expr, tuple):
        return _OPERATORS[expr[0]](_evaluate(expr[1], values), _evaluate(expr[2], values))
    return values[expr] if isinstance(expr, str) else expr


def _extents(loop: Loop, values: Mapping[str, Array]) -> Array:
    return np.broadcast_to(np.maximum(_evaluate(loop.extent, values), 0), values[TEAM].shape)


def _turns(loops: Sequence[Loop], values: Mapping[str, Array]) -> Array:
    """The innermost turns in each of some cases. In case `i`, `x` is `values[x][i]`."""
    if not loops:
        return np.ones_like(values[TEAM])
    loop, inner = loops[0], loops[1:]
    extents = _extents(loop, values)
    if not loop.variable:
        return extents * _turns(inner, values)
    turns = np.zeros_like(extents)
    for rows, at in _unrolled(extents):
        cases = {x: y[rows] for x, y in values.items()} | {loop.variable: at}
        np.add.at(turns, rows, _turns(inner, cases))
    return turns


def _unrolled(extents: Array) -> Iterator[tuple[Array, Array]]:
    """Every pair of a case and a turn, in chunks: extents [2, 1] give [0, 0, 1] and [0, 1, 0]."""
    ends = np.cumsum(extents)
    for start in range(0, int(ends[-1]), _CHUNK):
        flat = np.arange(start, min(start + _CHUNK, int(ends[-1])))
        rows = np.searchsorted(ends, flat, side="right")
        yield rows, flat - ends[rows] + extents[rows]
