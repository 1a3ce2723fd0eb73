"""The numeric operators of `ai.onnx.ml`, which skl2onnx and its relatives write."""

# pyright: reportUnusedImport=false
# ruff: noqa: F401

from tilewright.frontend.operators.ml import features, linear, support_vectors, trees
