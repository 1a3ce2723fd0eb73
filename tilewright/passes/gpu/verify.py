"""Checks that a module's kernels can run on a GPU."""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from tilewright.dialects import symbolic as sym
from tilewright.dialects import tir
from tilewright.dialects.tir import Alloc, AllReduce, Barrier, For, Stmt, expr, stmt
from tilewright.dialects.tir.stmt import WARP
from tilewright.errors import Error
from tilewright.target import MAX_BLOCKS, MAX_LOCAL_BYTES, MAX_THREADS, Target, parse_target


def _check_host_code(x: Stmt) -> None:
    touched = [*stmt.writes([x]), *(load.buffer for load in stmt.reads([x]))]
    if touched:
        name = min(touched, key=lambda buffer: (buffer.scope == "local", buffer.name)).name
        reason = f"host code touches the device buffer '{name}': a thread binding is missing"
        raise Error(f"{reason}; the pass tir-default-gpu-schedule adds one")
    if not isinstance(x, Alloc) or x.buffer.scope in ("local", *expr.SHARED):
        raise Error("only launches and global buffers may be outside a `blocks` loop")


def _check_meetings(body: Sequence[Stmt], threads: int) -> None:
    """Every thread of a block must reach each barrier and reduction, or the others would hang."""
    for x in body:
        if isinstance(x, For) and x.kind in ("blocks", "parallel"):
            raise Error(f"the {x.kind} loop {x.name} is inside a launch")
        by_warps = isinstance(x, AllReduce) or (
            isinstance(x, For) and x.kind in ("warps", "matrix")
        )
        if by_warps and threads % WARP:
            raise Error(f"a block of {threads} threads is not whole warps")
        if isinstance(x, For) and x.kind in ("threads", "warps"):
            waits = any(isinstance(y, Barrier | AllReduce) for y in stmt.walk(x.body))
            meets = waits or stmt.is_parallel(x.body)
            if meets and x.extent * (WARP if x.kind == "warps" else 1) != threads:
                raise Error(
                    f"threads meet inside {x.name}, which not all {threads} of them run once"
                )
        for inner in stmt.bodies(x):
            _check_meetings(inner, threads)


def _check_launch(launch: For, target: Target) -> None:
    if not 1 <= launch.lanes <= MAX_THREADS:
        raise Error(f"{launch.name} has {launch.lanes} threads in a block, not 1 to {MAX_THREADS}")
    if sym.bounds(launch.extent)[0] > MAX_BLOCKS:
        raise Error(f"{launch.name} has {launch.extent} blocks, and the limit is {MAX_BLOCKS}")
    buffers = stmt.allocations(launch.body)
    for scopes, limit in ((expr.SHARED, target.shared_bytes), (("local",), MAX_LOCAL_BYTES)):
        size = sym.total(x.size * x.itemsize for x in buffers if x.scope in scopes)
        if not isinstance(size, int) or size > limit:
            raise Error(
                f"{launch.name} needs {size} bytes of {scopes[0]} memory; the limit is {limit}"
            )
    _check_meetings(launch.body, launch.lanes)


@dataclass(frozen=True)
class VerifyMemory(ModulePass):
    """Refuses host code that touches device memory, and launches that exceed a GPU's limits."""

    name = "tir-verify-memory"
    target: str = "cuda -arch=sm_80"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        target = parse_target(self.target)
        for kernel in (tir.read_kernel(func) for func in op.ops if isinstance(func, tir.FuncOp)):
            try:
                if stmt.depends_on_team(kernel.body):
                    raise Error(f"only a CPU has {tir.NUM_THREADS}; write a number in its place")
                for x in (step.stmt for step in stmt.host_steps(kernel.body)):
                    if isinstance(x, For) and x.kind == "blocks":
                        _check_launch(x, target)
                    else:
                        _check_host_code(x)
            except Error as error:
                raise Error(f"@{kernel.name} cannot run on a GPU: {error}") from None
