"""Reading parts of an ONNX file without importing onnx, which takes longer than a warm start.

The compile cache, the frontend and the reader of checkpoints share these.
"""
