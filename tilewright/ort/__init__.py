"""Tilewright for programs that were written for ONNX Runtime.

`session.py` has ONNX Runtime's names, so that a script switches with `from tilewright import ort`.
"""

from tilewright.ort.session import (
    ExecutionMode,
    GraphOptimizationLevel,
    InferenceSession,
    SessionOptions,
    get_available_providers,
)

__all__ = [
    "ExecutionMode",
    "GraphOptimizationLevel",
    "InferenceSession",
    "SessionOptions",
    "get_available_providers",
]
