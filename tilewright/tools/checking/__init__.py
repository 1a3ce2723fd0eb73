"""Comparing a compiled model with ONNX Runtime, and finding where the two part."""
