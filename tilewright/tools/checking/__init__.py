"""Comparing a compiled model with ONNX Runtime, and finding the node at which they part."""
