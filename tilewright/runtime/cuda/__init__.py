"""Runs programs on NVIDIA GPUs. pycuda and cuda-bindings are imported at first use."""
