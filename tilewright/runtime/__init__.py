"""Loads and runs compiled programs. It imports neither the compiler, nor xDSL, nor ONNX."""
