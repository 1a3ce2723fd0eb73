"""The schedule that makes any kernel run on a GPU, by binding whatever is still unbound."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import (
    GreedyRewritePatternApplier,
    PatternRewriter,
    PatternRewriteWalker,
    RewritePattern,
)

from tilewright.dialects import symbolic as sym
from tilewright.dialects import tir
from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir import Alloc, Barrier, Buffer, For, If, Kernel, Stmt, expr, stmt
from tilewright.passes.gpu.tiles import THREADS
from tilewright.passes.schedule.nests import grid_loops
from tilewright.passes.schedule.primitives import Schedule
from tilewright.passes.schedule.rules import apply_rule
from tilewright.passes.schedule.stages import Stage

# Every resident thread has its own copy of a local buffer, so a large one goes in global memory.
# So does one of an open size, however small, since a local array has a fixed one.
_LOCAL_BYTES = 4096


def _thread_for_each_element(s: Schedule) -> Sequence[Stage]:
    for stage in s.stages if not s.ranges else ():
        if stage.spatial:
            s.bind("grid", *map(stage.loop, stage.spatial), threads=THREADS)
    return ()


def _is_bound(x: Stmt) -> bool:
    return isinstance(x, For) and x.kind == "blocks"


def _for_one_thread(
    body: Sequence[Stmt], task: Dim, tasks: Dim, workspace: list[Stmt]
) -> tuple[Stmt, ...]:
    """Statements with nothing left in them that needs other threads, or too much local memory."""
    allocated = stmt.allocations(body)
    large = [
        x for x in allocated if not isinstance(x.size, int) or x.size * x.itemsize > _LOCAL_BYTES
    ]
    moved = {x: Buffer(x.name, x.dtype, (tasks, *x.shape)) for x in large}
    workspace += map(Alloc, moved.values())

    def access(x: tir.Load) -> tir.Load:
        return tir.Load(moved[x.buffer], (task, *x.indices), x.where) if x.buffer in moved else x

    def visit(statements: Sequence[Stmt]) -> tuple[Stmt, ...]:
        result: list[Stmt] = []
        for x in statements:
            if isinstance(x, For):
                x = replace(
                    x, kind="serial" if x.kind == "parallel" else x.kind, body=visit(x.body)
                )
            elif isinstance(x, If):
                x = If(x.condition, visit(x.then), visit(x.otherwise))
            elif isinstance(x, tir.Store):
                x = replace(x, buffer=access(x.target).buffer, indices=access(x.target).indices)
            if not (
                isinstance(x, Barrier | tir.Prefetch)
                or (isinstance(x, Alloc) and x.buffer in moved)
            ):
                result.append(x)
        return tuple(result)

    return stmt.map_values(visit(body), lambda value, _: expr.replace_loads(value, access))


def _bind_loops(kernel: Kernel) -> Kernel:
    """A parallel loop gets a thread for each turn. Anything else has an order, so gets just one."""
    # A buffer that outlives a launch cannot be a thread's own.
    outliving = {
        x.buffer: replace(x.buffer, scope="global")
        for x in kernel.body
        if isinstance(x, Alloc) and x.buffer.scope == "local"
    }
    statements = stmt.rename(kernel.body, outliving)
    workspace: list[Stmt] = [x for x in statements if isinstance(x, Alloc)]
    launches: list[Stmt] = []

    def is_launch(x: Stmt) -> bool:
        return _is_bound(x) or (isinstance(x, For) and x.kind == "parallel")

    work = (x for x in statements if not isinstance(x, Alloc | Barrier))
    for separate, group in groupby(work, is_launch):
        if not separate:
            body = _for_one_thread(list(group), 0, 1, workspace)
            launches.append(For("%only", 1, "blocks", body, lanes=1))
            continue
        for x in group:
            if isinstance(x, For) and x.kind == "parallel":
                body = _for_one_thread(x.body, sym.var(x.name), x.extent, workspace)
                x = grid_loops(x.name, x.extent, THREADS, body)
            launches.append(x)
    return replace(kernel, body=(*workspace, *launches))


@dataclass
class _KernelPattern(RewritePattern):
    applies: Callable[[Kernel], object]
    change: Callable[[Kernel], Kernel]

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter, /) -> None:
        if isinstance(op, tir.FuncOp) and self.applies(kernel := tir.read_kernel(op)):
            rewriter.replace(op, tir.write_kernel(self.change(kernel)))


@dataclass(frozen=True)
class DefaultGpuSchedule(ModulePass):
    """Binds all that is still unscheduled to blocks and threads, and leaves the rest alone."""

    name = "tir-default-gpu-schedule"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        patterns: list[RewritePattern] = [
            _KernelPattern(lambda k: k.blocks, lambda k: apply_rule(k, _thread_for_each_element)),
            _KernelPattern(
                lambda k: not all(isinstance(x, Alloc) or _is_bound(x) for x in k.body), _bind_loops
            ),
        ]
        PatternRewriteWalker(
            GreedyRewritePatternApplier(patterns, dce_enabled=False)
        ).rewrite_module(op)
