"""Measures Tilewright beside its peers. README.md in this folder gives the method."""

import os

# Otherwise importing ONNX Runtime reports to its makers.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
