"""What a kernel needs so that a team of threads can run it: barriers and shared workspace."""

from collections.abc import Sequence
from dataclasses import replace

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from tilewright.dialects import relax, tir
from tilewright.dialects.tir import Alloc, Barrier, For, If, Kernel, Stmt, Wait, stmt
from tilewright.passes.schedule.kernels import rewrite_kernels


def _conflict(earlier: Sequence[Stmt], later: Stmt) -> bool:
    """Whether two pieces of work touch the same buffer, and one of them writes it."""
    wrote, writes = stmt.writes(earlier), stmt.writes([later])
    read, reads = ({load.buffer for load in stmt.reads(body)} for body in (earlier, [later]))
    return any(buffer.scope != "local" for buffer in (wrote & (reads | writes)) | (read & writes))


def _branch(choice: If, body: tuple[Stmt, ...]) -> tuple[Stmt, ...]:
    """If the condition loads, start with a barrier, so no thread writes before all have read."""
    waits = tir.expr.loads(choice.condition) and body[:1] != (Barrier(),)
    return (Barrier(), *body) if waits else body


def _with_barriers(body: Sequence[Stmt], repeated: bool = False) -> tuple[Stmt, ...]:
    result: list[Stmt] = []
    since: list[Stmt] = []
    for x in body:
        if isinstance(x, For) and x.kind == "blocks":  # One launch ends before the next begins.
            result.append(replace(x, body=_with_barriers(x.body)))
            continue
        if isinstance(x, If) and stmt.is_host_branch(x):
            result.append(If(x.condition, *map(_with_barriers, stmt.bodies(x))))
            continue
        if isinstance(x, For) and x.kind == "async":  # Its stores count only from their `Wait`.
            result.append(x)
            continue
        # Serial statements all run on thread 0, so two of them cannot race.
        rivals = since if stmt.is_parallel([x]) else [y for y in since if stmt.is_parallel([y])]
        if isinstance(x, Barrier) or _conflict(rivals, x):
            result += [] if isinstance(x, Barrier) else [Barrier()]
            since = []
        since.append(x)
        if isinstance(x, For) and stmt.is_parallel(x.body):
            repeats = x.kind in ("serial", "unrolled", "pipelined")
            x = replace(x, body=_with_barriers(x.body, repeats))
        elif isinstance(x, If) and stmt.is_parallel([x]):
            x = If(x.condition, *(_with_barriers(_branch(x, body)) for body in stmt.bodies(x)))
        result.append(x)
    if repeated and not isinstance(result[-1], Barrier) and not isinstance(result[0], Wait):
        result.append(Barrier())
    return tuple(result)


def synchronized(kernel: Kernel) -> Kernel:
    return replace(kernel, body=_with_barriers(kernel.body))


class InsertBarriers(ModulePass):
    """Puts a barrier between a parallel loop and any work that it could race with."""

    name = "tir-insert-barriers"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        rewrite_kernels(op, synchronized)


def lifted(kernel: Kernel) -> Kernel:
    """A kernel with its shared temporaries as parameters, after all the others."""
    scopes = ("global", "constant", "counters")
    shared = [x for x in kernel.body if isinstance(x, Alloc) and x.buffer.scope in scopes]
    body = tuple(x for x in kernel.body if not any(x is alloc for alloc in shared))
    return Kernel(kernel.name, (*kernel.params, *(alloc.buffer for alloc in shared)), body)


class LiftWorkspace(ModulePass):
    """Turns a kernel's global temporaries into parameters, so that the host plans their memory."""

    name = "tir-lift-workspace"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        with relax.KernelTable(op) as kernels:
            for call in kernels.calls():
                (kernel,), binding = kernels.renumbered(call)
                if len((changed := lifted(kernel)).params) > len(kernel.params):
                    new = kernels.call(changed, call.inputs, binding)
                    new.location = call.location
                    Rewriter.replace_op(call, new, new.outputs[: len(call.outputs)])
