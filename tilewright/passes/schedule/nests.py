"""Writes one loop of a stage, with separate code for a short last step (its tail) if asked."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

from tilewright.dialects import symbolic as sym
from tilewright.dialects.symbolic import Dim, Ranges
from tilewright.dialects.tir import (
    Buffer,
    Expr,
    For,
    If,
    Load,
    Stmt,
    Store,
    expr,
)
from tilewright.passes.schedule.spans import Span
from tilewright.passes.schedule.stages import Loop, ScheduleError, Stage


@dataclass(frozen=True)
class Scope:
    """What is known at one place in a stage's loop nest."""

    ranges: Ranges
    spans: Mapping[str, Span]
    windows: Mapping[Buffer, tuple[Buffer, Sequence[Dim]]]
    """For a buffer that is computed tile by tile: the local tile, and where in the buffer it is."""
    together: tuple[Stage, Mapping[str, Span]] | None = None
    """Inside a GPU's thread loop: its stage, and the spans that all the threads cover."""

    def narrowed(self, axis: str, span: Span) -> Scope:
        return Scope(self.ranges, {**self.spans, axis: span}, self.windows, self.together)

    def open(self, axis: str, extent: Dim) -> tuple[str, Scope]:
        """A new loop variable, named after an axis."""
        name = next(
            name for n in range(len(self.ranges) + 1) if (name := f"{axis}.{n}") not in self.ranges
        )
        return name, Scope({**self.ranges, name: extent}, self.spans, self.windows, self.together)

    def index(self, e: Dim) -> Dim:
        return sym.substitute(
            e, {name: span.start for name, span in self.spans.items()}, self.ranges
        )

    def value(self, e: Expr) -> Expr:
        starts = {name: span.start for name, span in self.spans.items()}
        return expr.replace_loads(expr.substitute(e, starts, self.ranges), self._in_window)

    def _in_window(self, load: Load) -> Load:
        if load.buffer not in self.windows:
            return load
        part, origin = self.windows[load.buffer]
        pairs = zip(load.indices, origin, strict=True)
        return Load(part, tuple(i if isinstance(i, Expr) else i - o for i, o in pairs), load.where)


Body: TypeAlias = Callable[[Scope], list[Stmt]]


def store_to(target: Expr, value: Expr, combiner: str | None = None) -> list[Stmt]:
    assert isinstance(target, Load)
    return [Store(target.buffer, target.indices, value, combiner)]


def when(condition: Expr, body: Callable[[], list[Stmt]]) -> list[Stmt]:
    if isinstance(condition, expr.Const):
        return body() if condition.value else []
    return [If(condition, tuple(body()))]


def lanes_for(loop: Loop, span: Span) -> int:
    if not isinstance(span.bound, int):
        raise ScheduleError(f"cannot vectorize {loop}: nothing bounds it; split it first")
    return 1 << max(span.bound - 1, 0).bit_length()


def _iterate(
    loop: Loop, count: Dim, scope: Scope, narrow: Callable[[Dim, Ranges], Span], body: Body
) -> list[Stmt]:
    if count == 0 or (count == 1 and loop.kind != "matrix"):
        return body(scope.narrowed(loop.axis, narrow(0, scope.ranges))) if count else []
    if loop.kind == "unrolled" and not isinstance(count, int):
        raise ScheduleError(f"cannot unroll {loop}: it runs {count} times; peel the loop around it")
    lanes = lanes_for(loop, scope.spans[loop.axis]) if loop.kind == "vectorized" else 0
    # The span's bound keeps the count within the lanes, but the verifier sees only the count.
    count = sym.minimum(count, lanes, scope.ranges) if lanes else count
    name, inner = scope.open(loop.axis, count)
    statements = body(inner.narrowed(loop.axis, narrow(sym.var(name), inner.ranges)))
    return [For(name, count, loop.kind, tuple(statements), lanes or loop.stages)]


def _tail(loop: Loop, scope: Scope, body: Body) -> list[Stmt]:
    """What a peeled loop's whole steps leave over."""
    span, ranges = scope.spans[loop.axis], scope.ranges
    rest = span.extent % loop.step
    start, short = span.start + span.extent - rest, span.remainders(loop.step)

    def piece(conditions: list[Dim], part: Span) -> list[Stmt]:
        return when(expr.test(conditions, ranges), partial(body, scope.narrowed(loop.axis, part)))

    if short is not None and len(short) <= 2:
        return [x for n in sorted(short) for x in piece([rest - n, n - rest], Span.fixed(start, n))]
    inner = loop.stage.loops[loop.stage.loops.index(loop) + 1 :]
    following = next(x for x in inner if x.axis == loop.axis)
    if following.kind != "unrolled" or following.step != 1:
        return piece([rest - 1], Span(start, rest, loop.step, None))
    # An unrolled loop needs a constant size, so the rows left over run in tiles of 4, 2 and 1. For
    # example, 5 left over run as 4 + 1, or as 2 + 2 + 1 if the largest tile allowed is 2.
    largest = min(loop.step - 1, loop.largest_tail or loop.step)
    sizes = [1 << bit for bit in reversed(range(largest.bit_length()))]
    statements: list[Stmt] = []
    if 2 * (first := sizes[0]) < loop.step:
        count, sizes = sym.floordiv(rest, first, ranges), sizes[1:]
        statements += _iterate(
            loop, count, scope, lambda i, _: Span.fixed(start + i * first, first), body
        )
    for size in sizes:
        done = sym.floordiv(rest, 2 * size, ranges) * 2 * size
        statements += piece([rest - done - size], Span.fixed(start + done, size))
    return statements


def one_loop(loop: Loop, scope: Scope, body: Body, at_least_once: bool = False) -> list[Stmt]:
    span, step = scope.spans[loop.axis], loop.step
    if loop.guarded:

        def if_inside(inner: Scope) -> list[Stmt]:
            left = span.start + span.extent - 1 - inner.spans[loop.axis].start
            return when(expr.test([left], inner.ranges), lambda: body(inner))

        def part(i: Dim, ranges: Ranges) -> Span:
            return (
                Span.fixed(span.start + i, 1) if step == 1 else span.guarded_step(i, step, ranges)
            )

        return _iterate(loop, sym.ceildiv(span.bound, step), scope, part, if_inside)
    if not loop.peeled or at_least_once:
        count = sym.ceildiv(span.extent, step)
        if step > 1 and isinstance(span.bound, int) and span.bound <= step:
            return body(scope)
        is_filled = (isinstance(count, int) and count) or (span.sizes and min(span.sizes) > 0)
        if at_least_once and not is_filled:
            # An empty reduction still has to store its identity, so its one step is empty.
            return _iterate(
                loop, sym.maximum(count, 1), scope, lambda i, _: span.part(i, step), body
            )
        return _iterate(loop, count, scope, lambda i, ranges: span.step(i, step, ranges), body)
    whole = span.extent // step
    statements = _iterate(
        loop, whole, scope, lambda i, _: Span.fixed(span.start + i * step, step), body
    )
    return statements + _tail(loop, scope, body)


def nest(loops: Sequence[Loop], scope: Scope, body: Body) -> list[Stmt]:
    return (
        one_loop(loops[0], scope, lambda inner: nest(loops[1:], inner, body))
        if loops
        else body(scope)
    )
