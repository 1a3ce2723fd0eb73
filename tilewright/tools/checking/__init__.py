"""Comparing a compiled model with ONNX Runtime, and finding the first node that differs."""
