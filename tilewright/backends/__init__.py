"""Code generation from scheduled kernels (tir) and the host program (vm). The backends know loops
and arithmetic, but no ONNX operator. The files here are shared by `llvm/` and `cuda/`."""
