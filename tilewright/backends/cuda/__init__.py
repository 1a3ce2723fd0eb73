"""The GPU backend: it writes kernels as CUDA C, and compiles that with NVRTC. Start reading at
`codegen.py`."""
