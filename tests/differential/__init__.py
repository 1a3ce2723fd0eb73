"""Seeded random graphs against ONNX Runtime. docs/testing.md says how to run them."""
