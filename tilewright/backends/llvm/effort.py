"""Estimates the instructions in one turn of a parallel loop. The pool picks the threads by that."""

from collections.abc import Sequence
from functools import lru_cache

from tilewright.dialects import symbolic as sym
from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir import Expr, For, If, Stmt, Store, expr


@lru_cache(maxsize=1024)
def _instructions(value: Expr) -> int:
    return 1 + sum(1 for _ in expr.walk(value))


def _turns(loop: For, first_turns: dict[str, Dim]) -> Dim:
    if loop.kind == "vectorized":
        return 1
    return sym.maximum(sym.substitute(loop.extent, first_turns), 0)


def _effort(body: Sequence[Stmt], first_turns: dict[str, Dim]) -> Dim:
    total: Dim = 0
    for x in body:
        if isinstance(x, Store):
            total += _instructions(x.value)
        elif isinstance(x, For) and (turns := _turns(x, first_turns)) != 0:
            total += turns * _effort(x.body, first_turns | {x.name: 0})
        elif isinstance(x, If):
            total += _effort(x.then, first_turns)
    return total


def effort_of_a_turn(loop: For) -> Dim:
    """Every loop's first turn stands for all of them, and every branch counts as taken."""
    return _effort(loop.body, {loop.name: 0})
