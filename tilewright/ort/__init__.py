"""Tilewright for programs that were written for ONNX Runtime.

`provider/` plugs into ONNX Runtime, and needs no change to the program.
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
from tilewright.ort.provider.installing import install
from tilewright.ort.provider.library import provider_library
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
    "install",
    "provider_library",
    "set_default_logger_severity",
]
