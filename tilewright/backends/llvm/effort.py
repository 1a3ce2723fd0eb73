"""Estimates the instructions in one turn of a parallel loop. The pool picks the threads by that."""

from collections.abc import Sequence
from functools import lru_cache

from tilewright.dialects import symbolic as sym
from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir import Expr, For, If, Stmt, Store, expr


@lru_cache(maxsize=1024)
def _instructions(value: Expr) -> int:
    return 1 + sum(1 for _ in expr.walk(value))


def _turns(loop: For, around: dict[str, Dim]) -> Dim:
    """`around` has the turns of the loops around it, whose first turn stands for all.

    A loop that starts from a fixed length may grow, as `j < i` does. Then their middle turn counts.
    """
    if loop.kind == "vectorized":
        return 1
    first = sym.maximum(sym.substitute(loop.extent, dict.fromkeys(around, 0)), 0)
    if first == loop.extent or not isinstance(first, int):
        return first
    middle = {name: turns // 2 for name, turns in around.items()}
    return sym.maximum(first, sym.substitute(loop.extent, middle))


def _effort(body: Sequence[Stmt], around: dict[str, Dim]) -> Dim:
    total: Dim = 0
    for x in body:
        if isinstance(x, Store):
            total += _instructions(x.value)
        elif isinstance(x, For) and (turns := _turns(x, around)) != 0:
            total += turns * _effort(x.body, around | {x.name: turns})
        elif isinstance(x, If):
            total += sym.maximum(_effort(x.then, around), _effort(x.otherwise, around))
    return total


def effort_of_a_turn(loop: For) -> Dim:
    """Every branch counts as its longer arm."""
    return _effort(loop.body, {loop.name: loop.extent})
