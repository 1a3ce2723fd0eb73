"""The `Dialect` that a parser needs. It stands apart because `arith` is slow to import."""

from xdsl.ir import Dialect

from tilewright.dialects.attributes import ATTRIBUTES
from tilewright.dialects.tir import ops
from tilewright.dialects.tir.arithmetic import RemfOp
from tilewright.dialects.tir.function import FuncOp

TIR = Dialect("tir", [FuncOp, *ops.OPERATIONS, RemfOp], [ops.BufferType, *ATTRIBUTES])
