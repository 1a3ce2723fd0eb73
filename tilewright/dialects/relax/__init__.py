"""The graph-level dialect: pure operations on tensors whose dimensions may be symbolic."""

from xdsl.ir import Dialect

from tilewright.dialects.relax.attention import AttentionOp, RotaryOp
from tilewright.dialects.relax.builder import Builder
from tilewright.dialects.relax.constants import (
    ConstantOp,
    WeightAttr,
    array_of,
    attach_weights,
    scalar_of,
    weight_table,
)
from tilewright.dialects.relax.elementwise import ELEMENTWISE, CastOp, ElementwiseOp, WhereOp
from tilewright.dialects.relax.kernels import KernelTable, define_kernel, definition_of
from tilewright.dialects.relax.movement import (
    BroadcastToOp,
    ConcatOp,
    PadOp,
    ReshapeOp,
    ShapeTensorOp,
    SliceOp,
    TakeOp,
    TransposeOp,
)
from tilewright.dialects.relax.ordered import ScanOp, TopKOp
from tilewright.dialects.relax.reductions import (
    LayerNormOp,
    LogSoftmaxOp,
    MatmulOp,
    ReduceOp,
    RmsNormOp,
    SoftmaxOp,
)
from tilewright.dialects.relax.states import AppendOp, WithRoomOp
from tilewright.dialects.relax.structure import (
    CallOp,
    CallTirOp,
    CheckOp,
    DrawOp,
    FuncOp,
    IfOp,
    JoinOp,
    LetOp,
    LoopOp,
    MatchCastOp,
    ReturnOp,
    ViewOp,
    YieldOp,
    erase_unused,
    is_dead,
    join_of,
)
from tilewright.dialects.relax.tensor import (
    Tensor,
    TensorOp,
    TensorType,
    dtype_of,
    shape_of,
    tensor_of,
)
from tilewright.dialects.relax.windows import ConvOp, PoolOp, WindowOp

RELAX = Dialect(
    "relax",
    [
        *(FuncOp, ReturnOp, CallOp, CallTirOp, IfOp, LoopOp, YieldOp),
        *(MatchCastOp, LetOp, CheckOp, ConstantOp, DrawOp, ShapeTensorOp, ViewOp),
        *(AppendOp, WithRoomOp, JoinOp),
        *(ReshapeOp, TransposeOp, BroadcastToOp, SliceOp, ConcatOp, PadOp, TakeOp),
        *(MatmulOp, ConvOp, PoolOp, ReduceOp, SoftmaxOp, LogSoftmaxOp, LayerNormOp, RmsNormOp),
        *(AttentionOp, RotaryOp, ScanOp, TopKOp, CastOp, *ELEMENTWISE.values()),
    ],
    [TensorType, WeightAttr],
)

__all__ = [
    "ELEMENTWISE",
    "RELAX",
    "AppendOp",
    "AttentionOp",
    "BroadcastToOp",
    "Builder",
    "CallOp",
    "CallTirOp",
    "CastOp",
    "CheckOp",
    "ConcatOp",
    "ConstantOp",
    "ConvOp",
    "DrawOp",
    "ElementwiseOp",
    "FuncOp",
    "IfOp",
    "JoinOp",
    "KernelTable",
    "LayerNormOp",
    "LetOp",
    "LogSoftmaxOp",
    "LoopOp",
    "MatchCastOp",
    "MatmulOp",
    "PadOp",
    "PoolOp",
    "ReduceOp",
    "ReshapeOp",
    "ReturnOp",
    "RmsNormOp",
    "RotaryOp",
    "ScanOp",
    "ShapeTensorOp",
    "SliceOp",
    "SoftmaxOp",
    "TakeOp",
    "Tensor",
    "TensorOp",
    "TensorType",
    "TopKOp",
    "TransposeOp",
    "ViewOp",
    "WhereOp",
    "WindowOp",
    "WithRoomOp",
    "YieldOp",
    "array_of",
    "attach_weights",
    "define_kernel",
    "definition_of",
    "dtype_of",
    "erase_unused",
    "is_dead",
    "join_of",
    "scalar_of",
    "shape_of",
    "tensor_of",
    "weight_table",
]  # fmt: skip
