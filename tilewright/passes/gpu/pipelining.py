"""Software pipelining: a loop fetches the operands of later turns while it computes this one.

With 3 stages, each shared buffer that the loop fills gets 3 slots. Turns 0 and 1 are fetched before
the loop. Turn `k` then waits for its own slot, and starts to fetch turn `k + 2` into the slot that
turn `k - 1` read. The wait is also a barrier, so every thread has finished with that slot.
"""

from collections.abc import Sequence
from dataclasses import replace

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from tilewright.dialects import symbolic as sym
from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir import Alloc, Buffer, Expr, For, If, Load, Stmt, Wait, expr, stmt
from tilewright.passes.schedule.kernels import rewrite_kernels
from tilewright.passes.schedule.nests import when


def _leading_copies(loop: For) -> tuple[list[Buffer], list[Stmt], Sequence[Stmt]]:
    """The shared buffers that start a turn, what fills them, and the rest of the turn.

    A copy can run early only if it reads nothing that the loop writes.
    """
    buffers, copies, written, body = list[Buffer](), list[Stmt](), stmt.writes(loop.body), loop.body
    while True:
        match body:
            case (Alloc(buffer), For(kind="threads") as copy, *rest) if (
                buffer.scope in expr.SHARED
                and stmt.writes([copy]) == {buffer}
                and buffer not in stmt.writes(rest)
                and written.isdisjoint(x.buffer for x in stmt.reads([copy]))
            ):
                buffers, copies, body = [*buffers, buffer], [*copies, copy], rest
            case _:
                return buffers, copies, body


def _pipelined(loop: For) -> list[Stmt]:
    buffers, copies, rest = _leading_copies(loop)
    if not copies:
        return [replace(loop, kind="serial", lanes=0)]
    stages, this = loop.lanes, sym.var(loop.name)
    slots = {x: replace(x, shape=(stages, *x.shape)) for x in buffers}

    def in_slot(body: Sequence[Stmt], slot: Dim) -> tuple[Stmt, ...]:
        def load(x: Load) -> Expr:
            return Load(slots[x.buffer], (slot, *x.indices), x.where) if x.buffer in slots else x

        for buffer in buffers:
            body = stmt.move_stores(
                body,
                buffer,
                lambda x: replace(x, buffer=slots[x.buffer], indices=(slot, *x.indices)),
            )
        return stmt.map_values(body, lambda value, _: expr.replace_loads(value, load))

    def fetch(turn: Dim, slot: Dim, ranges: sym.Ranges) -> tuple[Stmt, ...]:
        """Past the last turn the group is empty, but it still counts towards `pending`."""
        early = in_slot(stmt.rename(copies, {}, {loop.name: turn}), slot)
        return tuple(when(expr.test([loop.extent - 1 - turn], ranges), lambda: [*early]))

    later = this + stages - 1
    ahead = For(f"{loop.name}.ahead", 1, "async", fetch(later, later % stages, {}))
    return [
        *map(Alloc, slots.values()),
        For(loop.name, stages - 1, "async", fetch(this, this, {loop.name: stages - 1})),
        For(
            loop.name,
            loop.extent,
            "serial",
            (Wait(stages - 2), ahead, *in_slot(rest, this % stages)),
        ),
    ]


def _expand(body: Sequence[Stmt]) -> tuple[Stmt, ...]:
    result: list[Stmt] = []
    for x in body:
        if isinstance(x, If):
            result.append(If(x.condition, _expand(x.then), _expand(x.otherwise)))
        elif isinstance(x, For):
            loop = replace(x, body=_expand(x.body))
            result += _pipelined(loop) if loop.kind == "pipelined" else [loop]
        else:
            result.append(x)
    return tuple(result)


class PipelineCopies(ModulePass):
    """Makes each `pipelined` loop copy to shared memory asynchronously, some turns ahead."""

    name = "tir-pipeline-copies"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        rewrite_kernels(op, lambda kernel: replace(kernel, body=_expand(kernel.body)))
