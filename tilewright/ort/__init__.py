"""Tilewright for programs that were written for ONNX Runtime.

`session.py` has ONNX Runtime's names, so that a script switches with `from tilewright import ort`.
"""

from tilewright.ort.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
    disable_telemetry_events,
    set_default_logger_severity,
)
from tilewright.ort.session import InferenceSession, get_available_providers, get_device

__version__ = "1.32.0"
"""The release of ONNX Runtime whose behaviour this follows. Packages compare it with others."""

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "InferenceSession",
    "RunOptions",
    "SessionOptions",
    "disable_telemetry_events",
    "get_available_providers",
    "get_device",
    "set_default_logger_severity",
]
