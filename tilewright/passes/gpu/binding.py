"""Thread binding: the rewrite patterns that put every statement of a kernel in a GPU launch.

A launch is a `blocks` loop at the top level of a kernel, with a turn for each CUDA thread block.
Each turn of a top-level `parallel` loop gets a thread of its own. Other work must keep its order,
so it runs on one thread. Only `LowerBlock` changes what is in a launch already.

The host decides a top-level test of the dimensions that has launches or parallel loops under it.
So the branches of such a test count as the top level too.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, StringAttr, i1
from xdsl.ir import Block, Operation, Region
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import (
    PatternRewriter,
    PatternRewriteWalker,
    RewritePattern,
    op_type_rewrite_pattern,
)
from xdsl.rewriter import InsertPoint

from tilewright import dtypes
from tilewright.dialects import symbolic as sym
from tilewright.dialects import tir
from tilewright.dialects.tir import Alloc, For, Kernel, LoopKind, convert, expr, ops, stmt
from tilewright.dialects.tir.ops import ForOp
from tilewright.errors import Error
from tilewright.passes.gpu.tiles import THREADS
from tilewright.passes.schedule.kernels import rewrite_kernels
from tilewright.passes.schedule.primitives import Schedule
from tilewright.passes.schedule.rules import apply_rule
from tilewright.passes.schedule.stages import Stage

# The largest buffer that a thread keeps in local memory, where every resident thread has a copy.
_LOCAL_BYTES = 4096


def _is_host_branch(op: Operation | None) -> bool:
    if not (isinstance(op, ops.IfOp) and isinstance(op.condition.owner, ops.TestOp)):
        return False
    shared_out = (
        isinstance(x, ops.BlockOp) or _is_loop(x, "blocks", "parallel") for x in op.walk()
    )
    return _is_top_level(op) and any(shared_out)


def _is_top_level(op: Operation) -> bool:
    return isinstance(op.parent_op(), tir.FuncOp) or _is_host_branch(op.parent_op())


def _is_for_host(op: Operation) -> bool:
    """Whether a top-level operation is a launch, will be one, or chooses between some."""
    if isinstance(op, ops.TestOp):
        return any(_is_host_branch(use.operation) for use in op.results[0].uses)
    return _is_loop(op, "blocks", "parallel") or _is_host_branch(op)


def _is_loop(op: Operation, *kinds: LoopKind) -> bool:
    return isinstance(op, ForOp) and op.kind.data in kinds


def _in_launch(op: Operation) -> bool:
    return any(_is_loop(loop, "blocks") for loop in ops.loops_around(op))


class LowerBlock(RewritePattern):
    """A `tir.block` becomes loops. At the top level, one parallel loop covers its spatial axes."""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: ops.BlockOp, rewriter: PatternRewriter, /) -> None:
        def rule(s: Schedule) -> Sequence[Stage]:
            for stage in s.stages if _is_top_level(op) else ():
                s.parallel(*map(stage.loop, stage.spatial))
            return ()

        ranges = {str(loop.variable.data): loop.extent.data for loop in ops.loops_around(op)}
        if 0 not in ranges.values():  # Otherwise the block never runs.
            buffers = [*{x.operands[0]: None for x in op.walk() if isinstance(x, ops.Access)}]
            loops = apply_rule(convert.read_operations("", buffers, [op]), rule, ranges)
            rewriter.inline_block(convert.write_operations(loops), InsertPoint.before(op), buffers)
        rewriter.erase(op)


class SerializeInnerLoop(RewritePattern):
    """A parallel loop below the top level becomes serial, since only the host can launch."""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: ForOp, rewriter: PatternRewriter, /) -> None:
        if _is_loop(op, "parallel") and not _is_top_level(op) and not _in_launch(op):
            op.kind = StringAttr("serial")
            rewriter.notify_op_modified(op)


class EraseCpuHints(RewritePattern):
    """Erases the CPU's prefetches and barriers. A launch waits for the one before it anyway."""

    @op_type_rewrite_pattern
    def match_and_rewrite(
        self, op: ops.BarrierOp | ops.PrefetchOp, rewriter: PatternRewriter, /
    ) -> None:
        if not _in_launch(op):
            rewriter.erase(op)


class GlobalizeTopBuffer(RewritePattern):
    """A local buffer at the top level becomes global, since several launches may use it."""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: ops.AllocOp, rewriter: PatternRewriter, /) -> None:
        if _is_top_level(op) and op.layout.scope == "local":
            kind = ops.BufferType(op.layout._replace(scope="global"))
            rewriter.replace_value_with_new_type(op.buffer, kind)


class SpillLargeBuffer(RewritePattern):
    """A large or dynamically sized buffer becomes a global one, with a row for each thread."""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: ops.AllocOp, rewriter: PatternRewriter, /) -> None:
        shape, dtype, _ = op.layout
        size = sym.product(shape) * dtypes.itemsize(dtype)
        if _is_top_level(op) or _in_launch(op) or (isinstance(size, int) and size <= _LOCAL_BYTES):
            return
        top = op
        while not _is_top_level(top):
            top = cast(Operation, top.parent_op())
        row, rows = 0, 1
        if isinstance(top, ForOp) and _is_loop(top, "parallel"):
            row, rows = top.variable.data, top.extent.data
        layout = ops.BufferLayout((rows, *shape), dtype)
        whole = ops.AllocOp.make(result_types=[ops.BufferType(layout)])
        rewriter.insert(whole, InsertPoint.before(top))
        for access in [use.operation for use in op.buffer.uses]:
            if isinstance(access, ops.Access):
                access.prepend_index(row)
        rewriter.replace(op, [], whole.results)


class HoistBranchBuffer(RewritePattern):
    """A global buffer in a branch of the host moves to the kernel's start, where they all are."""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: ops.AllocOp, rewriter: PatternRewriter, /) -> None:
        top = op
        while _is_host_branch(top.parent_op()):
            top = cast(Operation, top.parent_op())
        if top is not op:
            op.detach()
            rewriter.insert(op, InsertPoint.at_start(cast(Block, top.parent)))


class BindParallelLoop(RewritePattern):
    """A parallel loop at the top level becomes a launch, with a thread for each turn."""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: ForOp, rewriter: PatternRewriter, /) -> None:
        if not (_is_loop(op, "parallel") and _is_top_level(op)):
            return
        name, extent = str(op.variable.data), op.extent.data
        if isinstance(extent, int) and extent < 1:
            rewriter.erase(op)
            return
        threads = min(extent, THREADS) if isinstance(extent, int) else THREADS
        block, thread = f"{name}.block", f"{name}.thread"
        ranges = {block: sym.ceildiv(extent, threads), thread: threads}
        turn = sym.var(block) * threads + sym.var(thread)
        body = op.body.detach_block(0)
        ops.substitute(body, {name: turn})
        if expr.undecided([extent - 1 - turn], ranges) != ():  # The last block has spare threads.
            test = ops.TestOp.make(result_types=[i1], conditions=[extent - 1 - turn])
            body = Block([test, ops.IfOp.make(test.results, (), [Region(body), Region(Block())])])
        body = Block([ForOp.over(thread, threads, "threads", body)])
        rewriter.replace(op, ForOp.over(block, ranges[block], "blocks", body, lanes=threads))


class BindSerialWork(RewritePattern):
    """Any other top-level operation runs on one thread, in the same launch as its neighbours."""

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter, /) -> None:
        if isinstance(op, ops.AllocOp) or not _is_top_level(op) or _is_for_host(op):
            return
        launch = rewriter.insert(ForOp.over("%only", 1, "blocks", Block(), lanes=1))
        while (following := launch.next_op) and not _is_for_host(following):
            following.detach()
            if isinstance(following, ops.AllocOp):  # Later launches may use the buffer too.
                rewriter.insert(following, InsertPoint.before(launch))
            else:
                launch.body.block.add_op(following)


# In the order in which they run. Launches are made last, since most patterns skip what is in one.
PATTERNS: dict[str, RewritePattern] = {
    "lower-block": LowerBlock(),
    "serialize-inner-loop": SerializeInnerLoop(),
    "erase-cpu-hints": EraseCpuHints(),
    "globalize-top-buffer": GlobalizeTopBuffer(),
    "spill-large-buffer": SpillLargeBuffer(),
    "hoist-branch-buffer": HoistBranchBuffer(),
    "bind-parallel-loop": BindParallelLoop(),
    "bind-serial-work": BindSerialWork(),
}


@dataclass(frozen=True)
class DefaultGpuSchedule(ModulePass):
    """Binds to blocks and threads whatever is not in a launch yet, by rewrite patterns."""

    name = "tir-default-gpu-schedule"
    patterns: tuple[str, ...] = tuple(PATTERNS)

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if unknown := set(self.patterns) - set(PATTERNS):
            raise Error(f"there is no pattern {min(unknown)!r}; use {', '.join(PATTERNS)}")
        rewrite_kernels(op, self._bind)

    def _bind(self, kernel: Kernel) -> Kernel:
        work = [x.stmt for x in stmt.host_steps(kernel.body) if not isinstance(x.stmt, Alloc)]
        if not kernel.blocks and all(isinstance(x, For) and x.kind == "blocks" for x in work):
            return kernel
        func = tir.write_kernel(kernel)  # Statements share no SSA value, so patterns may move them.
        for name in self.patterns:
            PatternRewriteWalker(PATTERNS[name], apply_recursively=False).rewrite_region(func.body)
        return tir.read_kernel(func)
