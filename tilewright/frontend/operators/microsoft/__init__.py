"""The `com.microsoft` operators that ONNX Runtime's optimizers and quantizers write."""

# pyright: reportUnusedImport=false
# ruff: noqa: F401

from tilewright.frontend.operators.microsoft import (
    attention,
    fused,
    grouped_attention,
    low_bit,
    norms,
    positions,
    quantized,
)
