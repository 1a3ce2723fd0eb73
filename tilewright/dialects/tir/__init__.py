"""The loop-level dialect: kernels over buffers, both as xDSL operations and as trees."""

from tilewright.dialects.tir import expr, ops, stmt
from tilewright.dialects.tir.builder import Element, KernelBuilder, Names
from tilewright.dialects.tir.expr import Apply, Buffer, Const, Expr, Index, Load, Subscript, Test
from tilewright.dialects.tir.function import (
    FuncOp,
    keep_trees,
    keeps_trees,
    read_kernel,
    write_kernel,
)
from tilewright.dialects.tir.stmt import (
    NUM_THREADS,
    Alloc,
    AllReduce,
    Axis,
    Barrier,
    Block,
    For,
    If,
    Kernel,
    LoopKind,
    Prefetch,
    Stmt,
    Store,
    Wait,
)

__all__ = [
    "NUM_THREADS", "AllReduce", "Alloc", "Apply", "Axis", "Barrier", "Block", "Buffer", "Const",
    "Element", "Expr", "For", "FuncOp", "If", "Index", "Kernel", "KernelBuilder", "Load",
    "LoopKind", "Names", "Prefetch", "Stmt", "Store", "Subscript", "Test", "Wait", "expr",
    "keep_trees", "keeps_trees", "ops", "read_kernel", "stmt", "write_kernel",
]  # fmt: skip
